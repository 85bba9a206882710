//! Verifies client certificates, and reads the user and the groups from them.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::Result;
use encoding_rs::{UTF_16BE, mem::decode_latin1};
use http::{HeaderMap, HeaderValue};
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

use crate::{
    api::REMOTE_USER,
    digest::{self, Digest},
    sync::lock,
    tls::{self, Roots, Usage},
};

/// How often an open connection's certificate is verified again.
pub const REVERIFY_INTERVAL: Duration = Duration::from_secs(10);

/// The CA bundle in `listen.clientCAFile`.
#[derive(Debug)]
pub struct ClientCa {
    roots: Roots,
    digest: Digest,
}

/// The chain that a client presented. The handshake proves only that the client has the private key.
pub struct ClientCertificate {
    chain: Vec<CertificateDer<'static>>,
    verified: Mutex<Option<(Digest, Instant, Verified)>>,
}

type Verified = Result<Arc<User>, String>;

pub struct User {
    name: HeaderValue,
    groups: Vec<HeaderValue>,
}

impl ClientCa {
    pub fn parse(pem: &[u8]) -> Result<Self> {
        Ok(Self { roots: Roots::new(tls::pem_certificates(pem))?, digest: digest::of([pem]) })
    }
}

impl ClientCertificate {
    pub fn new(chain: &[CertificateDer<'static>]) -> Self {
        Self { chain: chain.to_vec(), verified: Mutex::default() }
    }

    /// Returns the certificate's user. Called for each request, since a connection can outlive a certificate or a CA.
    pub fn user(&self, ca: &ClientCa) -> Verified {
        let mut verified = lock(&self.verified);
        verified.take_if(|(by, since, _)| *by != ca.digest || since.elapsed() >= REVERIFY_INTERVAL);
        verified.get_or_insert_with(|| (ca.digest, Instant::now(), self.verify(ca))).2.clone()
    }

    fn verify(&self, ca: &ClientCa) -> Verified {
        let (own, intermediates) = self.chain.split_first().ok_or("there is none")?;
        ca.roots
            .verify(own, intermediates, Usage::Client, UnixTime::now())
            .map_err(|error| error.to_string())?;
        let parsed = tls::parse(own).map_err(|error| error.to_string())?;
        let subject = parsed.subject();
        Ok(Arc::new(User {
            name: header(subject.iter_common_name().last().ok_or("it has no common name")?)?,
            groups: subject.iter_organization().map(header).collect::<Result<_, _>>()?,
        }))
    }
}

/// Converts a subject attribute to a header value. Rejects surrounding spaces: servers trim them,
/// so " system:masters" would bypass `dropGroups`.
fn header(attribute: &AttributeTypeAndValue<'_>) -> Result<HeaderValue, &'static str> {
    let value = attribute.attr_value();
    let text = match value.tag() {
        Tag::TeletexString => Some(decode_latin1(value.data)),
        Tag::BmpString => UTF_16BE.decode_without_bom_handling_and_without_replacement(value.data),
        _ => attribute.as_str().ok().map(Into::into),
    };
    let text = text.filter(|text| !text.is_empty() && text.trim() == *text);
    text.and_then(|text| HeaderValue::from_bytes(text.as_bytes()).ok())
        .ok_or("its common name or an organization is empty, has a control character, or starts or ends with a space")
}

impl User {
    pub fn headers(&self, drop_groups: &[String]) -> HeaderMap {
        let is_dropped = |group: &[u8]| {
            drop_groups.iter().any(|dropped| match dropped.strip_suffix('*') {
                Some(start) => group.starts_with(start.as_bytes()),
                None => group == dropped.as_bytes(),
            })
        };
        let mut headers = HeaderMap::from_iter([(REMOTE_USER, self.name.clone())]);
        for group in self.groups.iter().filter(|group| !is_dropped(group.as_bytes())) {
            headers.append("x-remote-group", group.clone());
        }
        headers
    }
}

/// As on an API server, the handshake checks only that the client has the private key. A request with a
/// certificate from another CA then falls back to its token, or gets a 401 that gives the reason.
impl ClientCertVerifier for ClientCa {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.roots.subjects()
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
/// `verify` refuses that certificate later, so the client can only use a token.
fn if_parsable(
    certificate: &CertificateDer<'_>,
    verify: impl FnOnce(&SubjectPublicKeyInfo<'_>) -> Result<HandshakeSignatureValid, rustls::Error>,
) -> Result<HandshakeSignatureValid, rustls::Error> {
    tls::parse(certificate).map_or(Ok(HandshakeSignatureValid::assertion()), |it| verify(it.public_key()))
}
