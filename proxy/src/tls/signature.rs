//! Checks signatures with the algorithms of rustls, whose own functions take only version 3 certificates.

use std::sync::{
    LazyLock,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use rustls::{
    CertificateError, DigitallySignedStruct, Error, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::{WebPkiSupportedAlgorithms, aws_lc_rs::default_provider, verify_tls13_signature_with_raw_key},
    pki_types::SignatureVerificationAlgorithm,
};
use x509_parser::{
    asn1_rs::{Any, FromDer, Oid},
    x509::{AlgorithmIdentifier, SubjectPublicKeyInfo},
};
use x509_validator::{CryptoError, SignatureVerifier};

pub(super) static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> =
    LazyLock::new(|| default_provider().signature_verification_algorithms);

/// The most signatures that the search for one chain may check, as in Go. The peer chooses the intermediates,
/// and could otherwise make the search take exponential time.
const MAX_CHECKED: u32 = 100;
/// The most of those that may be valid. The search copies the chain for each, and that needs no trusted CA.
const MAX_VALID: u32 = 16;

/// Checks the signatures on certificates during the search for one chain, and counts them.
#[derive(Debug, Default)]
pub(super) struct ChainSignatures {
    checked: AtomicU32,
    valid: AtomicU32,
}

impl SignatureVerifier for ChainSignatures {
    fn verify_signature(
        &self,
        algorithm: &AlgorithmIdentifier<'_>,
        key: &SubjectPublicKeyInfo<'_>,
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), CryptoError> {
        let candidates = ALGORITHMS.all.iter().filter(|it| is_encoded_as(algorithm, &it.signature_alg_id()));
        let is_valid = self.checked.fetch_add(1, Relaxed) < MAX_CHECKED
            && verifies(candidates, key, message, signature)
            && self.valid.fetch_add(1, Relaxed) < MAX_VALID;
        is_valid.then_some(()).ok_or(CryptoError::VerificationFailed)
    }
}

pub fn schemes() -> Vec<SignatureScheme> {
    ALGORITHMS.supported_schemes()
}

/// Checks that the peer of a TLS 1.2 handshake has the private half of `key`.
pub fn verify_tls12(
    message: &[u8],
    key: &SubjectPublicKeyInfo<'_>,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let candidates = ALGORITHMS.mapping.iter().filter(|it| it.0 == signed.scheme).flat_map(|it| it.1);
    let is_valid = verifies(candidates, key, message, signed.signature());
    is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
}

/// The same for TLS 1.3.
pub fn verify_tls13(
    message: &[u8],
    key: &SubjectPublicKeyInfo<'_>,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    verify_tls13_signature_with_raw_key(message, &key.raw.into(), signed, &ALGORITHMS)
}

/// Checks a signature with the candidate that is for this type of key.
fn verifies<'a>(
    mut candidates: impl Iterator<Item = &'a &'static dyn SignatureVerificationAlgorithm>,
    key: &SubjectPublicKeyInfo<'_>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    candidates
        .find(|it| is_encoded_as(&key.algorithm, &it.public_key_alg_id()))
        .is_some_and(|it| it.verify_signature(&key.subject_public_key.data, message, signature).is_ok())
}

/// Compares with an identifier as rustls holds it: the DER of an OID, followed by that of any parameters.
fn is_encoded_as(algorithm: &AlgorithmIdentifier<'_>, der: &[u8]) -> bool {
    Oid::from_der(der).is_ok_and(|(rest, oid)| {
        let parameters = Any::from_der(rest).ok().map(|(_, any)| (any.tag(), any.data));
        oid == algorithm.algorithm && parameters == algorithm.parameters().map(|any| (any.tag(), any.data))
    })
}
