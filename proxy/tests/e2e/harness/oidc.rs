//! An OpenID provider that real servers accept: its discovery, its key and its tokens.

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD as BASE64};
use serde_json::json;

use super::fake::Fake;

pub struct Issuer {
    pub fake: Fake,
    key: EcdsaKeyPair,
}

impl Issuer {
    pub async fn start() -> Self {
        let (fake, key) =
            (Fake::start("h2").await, EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap());
        let (url, (x, y)) = (fake.server.url(), key.public_key().as_ref()[1..].split_at(32));
        fake.respond("/openid-configuration", 200, json!({"issuer": url, "jwks_uri": format!("{url}/keys")}));
        let public = json!({"kty": "EC", "crv": "P-256", "alg": "ES256", "x": BASE64.encode(x), "y": BASE64.encode(y)});
        fake.respond("/keys", 200, json!({"keys": [public]}));
        Self { fake, key }
    }

    /// The API server flags that trust this issuer. They expect its CA in `oidc.crt`.
    pub fn flags(&self) -> Vec<String> {
        let flags = ["ca-file=oidc.crt", "client-id=kcp", "signing-algs=ES256", "username-prefix=oidc:"];
        let url = format!("issuer-url={}", self.fake.server.url());
        flags.into_iter().chain([url.as_str()]).map(|flag| format!("--oidc-{flag}")).collect()
    }

    pub fn token(&self, subject: &str, audience: &str) -> String {
        let expiry = time::OffsetDateTime::now_utc().unix_timestamp() + 3600;
        let claims = json!({"iss": self.fake.server.url(), "aud": audience, "sub": subject, "exp": expiry});
        let signed = [json!({"alg": "ES256"}), claims].map(|part| BASE64.encode(part.to_string())).join(".");
        format!("{signed}.{}", BASE64.encode(self.key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap()))
    }
}
