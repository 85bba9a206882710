//! Verifies client certificates, and reads the user and the groups from them.

use anyhow::Result;
use aws_lc_rs::digest::{SHA256, digest};
use encoding_rs::{UTF_16BE, mem::decode_latin1};
use rustls::{
    DigitallySignedStruct, DistinguishedName, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    pki_types::{CertificateDer, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};
use x509_parser::{
    asn1_rs::Tag,
    x509::{AttributeTypeAndValue, SubjectPublicKeyInfo},
};

use super::user::{CREDENTIAL_ID, User};
use crate::tls::{self, Roots, Usage};

/// Asks clients for a certificate from one of the CAs with these subjects.
#[derive(Debug)]
pub struct CertificateRequest(pub Vec<DistinguishedName>);

/// Verifies a client's chain, and returns the user in its subject.
pub fn user_in(chain: &[CertificateDer<'_>], ca: &Roots) -> Result<User, String> {
    let (own, intermediates) = chain.split_first().ok_or("there is none")?;
    ca.verify(own, intermediates, Usage::Client, UnixTime::now()).map_err(|error| error.to_string())?;
    let parsed = tls::parse(own).map_err(|error| error.to_string())?;
    let subject = parsed.subject();
    let fingerprint: String =
        digest(&SHA256, own).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(User {
        name: text(subject.iter_common_name().last().ok_or("it has no common name")?)?,
        groups: subject.iter_organization().map(text).collect::<Result<_, _>>()?,
        extra: vec![(CREDENTIAL_ID.into(), format!("X509SHA256={fingerprint}"))],
    })
}

fn text(attribute: &AttributeTypeAndValue<'_>) -> Result<String, &'static str> {
    let value = attribute.attr_value();
    let text = match value.tag() {
        Tag::TeletexString => Some(decode_latin1(value.data)),
        Tag::BmpString => UTF_16BE.decode_without_bom_handling_and_without_replacement(value.data),
        _ => attribute.as_str().ok().map(Into::into),
    };
    text.filter(|text| !text.is_empty())
        .map(Into::into)
        .ok_or("its common name or an organization is empty, or is not text")
}

/// As on an API server, the handshake checks only that the client has the private key. A request with a
/// certificate from another CA then falls back to its token, or gets a 401 that gives the reason.
impl ClientCertVerifier for CertificateRequest {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.0
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if_parsable(certificate, |key| tls::verify_tls12(message, key, signature))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if_parsable(certificate, |key| tls::verify_tls13(message, key, signature))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        tls::schemes()
    }
}

/// Skips the signature check for a certificate that `tls::parse` refuses, such as one with a short RSA key.
/// `user_in` refuses that certificate later, so the client can only use a token.
fn if_parsable(
    certificate: &CertificateDer<'_>,
    verify: impl FnOnce(&SubjectPublicKeyInfo<'_>) -> Result<HandshakeSignatureValid, rustls::Error>,
) -> Result<HandshakeSignatureValid, rustls::Error> {
    tls::parse(certificate).map_or(Ok(HandshakeSignatureValid::assertion()), |it| verify(it.public_key()))
}
