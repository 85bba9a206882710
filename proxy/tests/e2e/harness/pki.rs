//! Certificate authorities for servers, users and front proxies.

use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

pub struct Ca {
    pub pem: String,
    issuer: Issuer<'static, KeyPair>,
}

/// A certificate and its key, as PEM.
#[derive(Clone)]
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

impl Ca {
    pub fn new(name: &str) -> Self {
        let (mut params, key) = (subject(name, &[]), KeyPair::generate().unwrap());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self { pem: params.self_signed(&key).unwrap().pem(), issuer: Issuer::new(params, key) }
    }

    pub fn server(&self, host: &str) -> Pair {
        self.issue(CertificateParams::new([host.to_owned()]).unwrap())
    }

    pub fn user(&self, name: &str, groups: &[&str]) -> Pair {
        self.issue(subject(name, groups))
    }

    pub fn issue(&self, params: CertificateParams) -> Pair {
        let key = KeyPair::generate().unwrap();
        Pair { certificate: params.signed_by(&key, &self.issuer).unwrap().pem(), key: key.serialize_pem() }
    }
}

impl Pair {
    pub fn der(&self) -> (CertificateDer<'static>, PrivateKeyDer<'static>) {
        (
            CertificateDer::from_pem_slice(self.certificate.as_bytes()).unwrap(),
            PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap(),
        )
    }

    /// Writes `<name>.crt` and `<name>.key`.
    pub fn write(&self, name: std::path::PathBuf) {
        std::fs::write(name.with_extension("crt"), &self.certificate).unwrap();
        std::fs::write(name.with_extension("key"), &self.key).unwrap();
    }
}

pub fn subject(name: &str, groups: &[&str]) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    // rcgen keeps one value per `DnType`, so a second organization is set by its OID.
    let types = [DnType::OrganizationName, DnType::CustomDnType(vec![2, 5, 4, 10])];
    assert!(groups.len() <= types.len());
    types.into_iter().zip(groups).for_each(|(kind, group)| params.distinguished_name.push(kind, *group));
    params
}
