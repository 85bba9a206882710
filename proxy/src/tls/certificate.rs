//! Reads PEM blocks and certificates. No error quotes its input, which may hold a key.

use anyhow::{Result, anyhow, ensure};
use rustls::pki_types::CertificateDer;
use x509_parser::{
    certificate::X509Certificate, extensions::GeneralName, oid_registry::*, prelude::FromDer,
    public_key::PublicKey, x509::X509Version,
};

/// The extensions that Go understands. A certificate with any other critical extension is invalid.
pub(super) const KNOWN_EXTENSIONS: [Oid<'static>; 10] = [
    OID_X509_EXT_BASIC_CONSTRAINTS,
    OID_X509_EXT_CERTIFICATE_POLICIES,
    OID_X509_EXT_CRL_DISTRIBUTION_POINTS,
    OID_X509_EXT_EXTENDED_KEY_USAGE,
    OID_X509_EXT_INHIBIT_ANY_POLICY,
    OID_X509_EXT_KEY_USAGE,
    OID_X509_EXT_NAME_CONSTRAINTS,
    OID_X509_EXT_POLICY_CONSTRAINTS,
    OID_X509_EXT_POLICY_MAPPINGS,
    OID_X509_EXT_SUBJECT_ALT_NAME,
];
const MIN_RSA_BYTES: usize = 2048 / 8;

/// The blocks of a PEM file. As in Go, a block that is damaged or commented out is skipped.
pub(super) fn pem_blocks(text: &[u8]) -> Vec<pem::Pem> {
    const BEGIN: &str = "-----BEGIN ";
    let text = String::from_utf8_lossy(text);
    let pieces: Vec<&str> = text.split(BEGIN).collect();
    let starts_line = |before: &str| {
        let line = before.rsplit('\n').next().unwrap_or_default().trim_matches([' ', '\t', '\u{feff}']);
        // Files that were joined may lack the line break between them.
        line.is_empty() || line.starts_with("-----END ")
    };
    let blocks = pieces.windows(2).filter(|pair| starts_line(pair[0]));
    blocks.filter_map(|pair| pem::parse([BEGIN, pair[1]].concat()).ok()).collect()
}

pub fn pem_certificates(text: &[u8]) -> Vec<CertificateDer<'static>> {
    let blocks = pem_blocks(text).into_iter().filter(|block| block.tag() == "CERTIFICATE");
    blocks.map(|block| block.into_contents().into()).collect()
}

/// Parses a certificate, and refuses the malformed ones that Go refuses and x509-parser lets pass.
pub fn parse(der: &[u8]) -> Result<X509Certificate<'_>> {
    let malformed = || anyhow!("the certificate is malformed");
    let (rest, certificate) = X509Certificate::from_der(der).map_err(|_| malformed())?;
    let extensions = certificate.extensions();
    let is_well_formed = rest.is_empty()
        && certificate.signature_algorithm == certificate.signature
        && (certificate.version == X509Version::V3 || certificate.version.0 < 2 && extensions.is_empty())
        && certificate.extensions_map().is_ok()
        && extensions
            .iter()
            .all(|it| it.parsed_extension().error().is_none() || !KNOWN_EXTENSIONS.contains(&it.oid))
        && certificate
            .subject_alternative_name()
            .is_ok_and(|names| names.iter().flat_map(|it| &it.value.general_names).all(is_well_formed_name));
    ensure!(is_well_formed, malformed());
    ensure!(
        certificate.raw_serial().first().is_some_and(|byte| *byte < 0x80),
        "the certificate's serial number is negative"
    );
    if let Ok(PublicKey::RSA(key)) = certificate.public_key().parsed() {
        ensure!(key.modulus.len() >= MIN_RSA_BYTES, "the certificate's RSA key has fewer than 2048 bits");
    }
    Ok(certificate)
}

fn is_well_formed_name(name: &GeneralName<'_>) -> bool {
    match name {
        GeneralName::DNSName(text) | GeneralName::RFC822Name(text) | GeneralName::URI(text) => {
            text.is_ascii()
        }
        GeneralName::IPAddress(bytes) => matches!(bytes.len(), 4 | 16),
        other => !matches!(other, GeneralName::Invalid(..)),
    }
}
