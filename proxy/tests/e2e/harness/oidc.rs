//! An OpenID provider that real servers accept: its discovery, its key and its tokens.

use aws_lc_rs::{
    rand::SystemRandom,
    rsa::{KeySize, PublicKeyComponents},
    signature::{KeyPair, RSA_PKCS1_SHA256, RsaKeyPair},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD as BASE64};
use serde_json::{Value, json};

use super::{fake::Fake, scene::unique};

pub struct Issuer {
    pub fake: Fake,
    key: RsaKeyPair,
    key_id: String,
}

impl Issuer {
    pub async fn start() -> Self {
        let fake = Fake::start("h2").await;
        let url = fake.server.url();
        fake.respond("/openid-configuration", 200, json!({"issuer": url, "jwks_uri": format!("{url}/keys")}));
        Self::with_new_key(fake)
    }

    /// Publishes a new key in place of the present one.
    pub fn rotated(self) -> Self {
        Self::with_new_key(self.fake)
    }

    fn with_new_key(fake: Fake) -> Self {
        let (key, key_id) = (RsaKeyPair::generate(KeySize::Rsa2048).unwrap(), unique("key"));
        let PublicKeyComponents::<Vec<u8>> { n, e } = key.public_key().into();
        let public = json!({"kty": "RSA", "alg": "RS256", "kid": key_id, "n": BASE64.encode(n), "e": BASE64.encode(e)});
        fake.respond("/keys", 200, json!({"keys": [public]}));
        Self { fake, key, key_id }
    }

    /// The API server flags that trust this issuer. They expect its CA in `oidc.crt`.
    pub fn flags(&self) -> Vec<String> {
        let flags = ["ca-file=oidc.crt", "client-id=kcp", "username-prefix=oidc:"];
        let url = format!("issuer-url={}", self.fake.server.url());
        flags.into_iter().chain([url.as_str()]).map(|flag| format!("--oidc-{flag}")).collect()
    }

    pub fn token(&self, subject: &str, audience: &str) -> String {
        self.sign(json!({"sub": subject, "aud": audience}))
    }

    /// A token for carol and the audience `kcp` that lasts an hour, unless `claims` say otherwise. Null removes a claim.
    pub fn sign(&self, claims: Value) -> String {
        let expiry = time::OffsetDateTime::now_utc().unix_timestamp() + 3600;
        let mut all = json!({"iss": self.fake.server.url(), "aud": "kcp", "sub": "carol", "exp": expiry});
        json_patch::merge(&mut all, &claims);
        let signed = [json!({"alg": "RS256", "kid": self.key_id}), all]
            .map(|part| BASE64.encode(part.to_string()))
            .join(".");
        let mut signature = vec![0; self.key.public_modulus_len()];
        self.key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature).unwrap();
        format!("{signed}.{}", BASE64.encode(signature))
    }
}
