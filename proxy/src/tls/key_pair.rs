//! Loads a certificate chain with its private key.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::{
    crypto::aws_lc_rs::sign::any_supported_type,
    pki_types::PrivateKeyDer,
    sign::{CertifiedKey, SigningKey},
};

use super::certificate::{parse, pem_blocks, pem_certificates};

/// Takes the certificates in `chain`, and the key in `key` that belongs to the first. Both are PEM.
pub fn key_pair(chain: &[u8], key: &[u8]) -> Result<Arc<CertifiedKey>> {
    let chain = pem_certificates(chain);
    let leaf = parse(chain.first().context("there is no PEM certificate")?)?;
    let (encrypted, plain): (Vec<_>, Vec<_>) = pem_blocks(key)
        .into_iter()
        .filter(|block| block.tag().ends_with("PRIVATE KEY"))
        .partition(|block| block.tag().starts_with("ENCRYPTED") || block.headers().get("DEK-Info").is_some());
    ensure!(!plain.is_empty() || encrypted.is_empty(), "the private key is encrypted");
    ensure!(!plain.is_empty(), "there is no PEM private key");
    let keys: Vec<_> = plain.iter().filter_map(|block| signing_key(block.contents())).collect();
    ensure!(!keys.is_empty(), "the private key is damaged, or is not RSA, P-256, P-384, P-521 or Ed25519");
    let key = keys.into_iter().find(|key| key.public_key().is_some_and(|it| *it == *leaf.public_key().raw));
    let key = key.context("the private key does not match the certificate")?;
    Ok(Arc::new(CertifiedKey::new(chain, key)))
}

/// The `SubjectPublicKeyInfo` of each certificate, public key and private key in a PEM file.
pub fn public_keys(text: &[u8]) -> Vec<Vec<u8>> {
    let public_key = |block: pem::Pem| match block.tag() {
        "CERTIFICATE" => Some(parse(block.contents()).ok()?.public_key().raw.to_vec()),
        "PUBLIC KEY" => Some(block.into_contents()),
        _ => Some(signing_key(block.contents())?.public_key()?.to_vec()),
    };
    pem_blocks(text).into_iter().filter_map(public_key).collect()
}

/// Tries every encoding, since tools put keys under the wrong PEM label, and Go ignores the label.
fn signing_key(der: &[u8]) -> Option<Arc<dyn SigningKey>> {
    [PrivateKeyDer::Pkcs8(der.into()), PrivateKeyDer::Pkcs1(der.into()), PrivateKeyDer::Sec1(der.into())]
        .iter()
        .find_map(|key| any_supported_type(key).ok())
}
