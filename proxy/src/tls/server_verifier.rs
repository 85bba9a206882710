//! Verifies the certificate of a server that the proxy dials.

use rustls::{
    DigitallySignedStruct, Error, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use super::{certificate::parse, path_rules::Usage, roots::Roots, signature};

#[derive(Debug)]
pub enum ServerVerifier {
    Trusting(Roots),
    /// For `insecure-skip-tls-verify`.
    Insecure,
}

/// Checks that the certificate is for `name`. As in Go, the common name does not count.
pub fn verify_name(certificate: &CertificateDer<'_>, name: &ServerName<'_>) -> Result<(), Error> {
    if !parse(certificate).map_err(invalid)?.subject_alternative_name().is_ok_and(|names| names.is_some()) {
        return Err(invalid(anyhow::anyhow!("it has no subjectAltName")));
    }
    verify_server_name(&ParsedCertificate::try_from(certificate)?, name)
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Self::Trusting(roots) = self {
            roots.verify(leaf, intermediates, Usage::Server, now).map_err(invalid)?;
            verify_name(leaf, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signature::verify_tls12(message, parse(certificate).map_err(invalid)?.public_key(), signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signature::verify_tls13(message, parse(certificate).map_err(invalid)?.public_key(), signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        signature::schemes()
    }
}

/// Not `CertificateError::Other`, which rustls would print in its debug form.
fn invalid(why: anyhow::Error) -> Error {
    Error::General(format!("invalid peer certificate: {why}"))
}
