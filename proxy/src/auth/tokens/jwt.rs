//! JSON Web Tokens. No I/O.

use jsonwebtoken::{
    Algorithm, AlgorithmFamily, DecodingKey, Validation, dangerous::insecure_decode, errors::ErrorKind,
};
use serde_json::Value;

/// How far an issuer's clock may be ahead.
const CLOCK_SKEW_SECONDS: u64 = 60;

/// A token that has been read, and not yet verified.
pub struct Jwt<'a> {
    pub raw: &'a str,
    pub algorithm: Algorithm,
    pub key_id: Option<String>,
    pub claims: Value,
}

impl<'a> Jwt<'a> {
    /// `None` also for a token that is signed with a shared secret, for which a public key must never stand.
    pub fn parse(raw: &'a str) -> Option<Self> {
        let token = insecure_decode::<Value>(raw)
            .ok()
            .filter(|it| it.header.alg.family() != AlgorithmFamily::Hmac)?;
        Some(Self { raw, algorithm: token.header.alg, key_id: token.header.kid, claims: token.claims })
    }

    /// Returns whether one of `keys` has signed the token. An error says why a signed token is not valid.
    /// With `audiences`, it has to expire, and be for one of them.
    pub fn verify<'k>(
        &self,
        keys: impl IntoIterator<Item = &'k DecodingKey>,
        audiences: Option<&[String]>,
    ) -> Result<bool, String> {
        let mut validation = Validation::new(self.algorithm);
        // These two cancel out for `exp`, so the skew applies to `nbf` alone.
        (validation.leeway, validation.reject_tokens_expiring_in_less_than) =
            (CLOCK_SKEW_SECONDS, CLOCK_SKEW_SECONDS);
        (validation.validate_nbf, validation.validate_aud) = (true, audiences.is_some());
        validation.set_audience(audiences.unwrap_or_default());
        validation.set_required_spec_claims(if audiences.is_some() { &["exp", "aud"][..] } else { &[] });

        for key in keys.into_iter().filter(|key| key.family() == self.algorithm.family()) {
            match jsonwebtoken::decode::<serde::de::IgnoredAny>(self.raw, key, &validation)
                .map_err(|it| it.into_kind())
            {
                Ok(_) => return Ok(true),
                Err(ErrorKind::InvalidSignature | ErrorKind::InvalidKeyFormat) => {}
                Err(ErrorKind::ExpiredSignature) => return Err("it has expired".into()),
                Err(ErrorKind::ImmatureSignature) => return Err("it is not valid yet".into()),
                Err(ErrorKind::InvalidAudience) => return Err("it is for another audience".into()),
                Err(ErrorKind::MissingRequiredClaim(claim)) => {
                    return Err(format!("it lacks the claim {claim}"));
                }
                Err(_) => return Err("it is malformed".into()),
            }
        }
        Ok(false)
    }
}
