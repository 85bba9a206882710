//! A set of trusted certificates, and the search for a chain that ends in one.

use anyhow::{Result, anyhow};
use rustls::{
    DistinguishedName,
    pki_types::{CertificateDer, UnixTime},
};
use x509_validator::{Validator, store::CertificateStore};

use super::{
    certificate::parse,
    path_rules::{PathRules, Usage},
    signature::ChainSignatures,
};

#[derive(Debug, Default)]
pub struct Roots {
    certificates: Vec<CertificateDer<'static>>,
    /// The subject of each certificate, in the same order.
    subjects: Vec<DistinguishedName>,
}

impl Roots {
    /// As in Go, certificates that cannot be used are skipped, as long as one remains.
    pub fn new(certificates: impl IntoIterator<Item = CertificateDer<'static>>) -> Result<Self> {
        let (mut roots, mut error) = (Self::default(), anyhow!("it holds no certificate in PEM form"));
        for certificate in certificates {
            match parse(&certificate).map(|parsed| parsed.subject().as_raw().to_vec()) {
                Ok(subject) => {
                    roots.subjects.push(subject.into());
                    roots.certificates.push(certificate);
                }
                Err(cause) => error = cause,
            }
        }
        if roots.certificates.is_empty() { Err(error) } else { Ok(roots) }
    }

    pub fn subjects(&self) -> &[DistinguishedName] {
        &self.subjects
    }

    /// Checks that `leaf` is one of these certificates, or has a valid chain to one. Host names are not checked.
    pub fn verify(
        &self,
        leaf: &[u8],
        intermediates: &[CertificateDer<'_>],
        usage: Usage,
        now: UnixTime,
    ) -> Result<()> {
        let leaf = parse(leaf)?;
        let intermediates = intermediates.iter().map(|der| parse(der)).collect::<Result<Vec<_>>>()?;
        // A system's store has over a hundred roots, so only those that the chain names are parsed.
        let issuers = intermediates.iter().chain([&leaf]).map(|certificate| certificate.issuer());
        let names: Vec<&[u8]> = issuers.chain([leaf.subject()]).map(|name| name.as_raw()).collect();
        let named = self.certificates.iter().zip(&self.subjects).filter(|it| names.contains(&it.1.as_ref()));
        let roots = named.map(|(der, _)| parse(der)).collect::<Result<_>>()?;

        let signatures = ChainSignatures::default();
        let validator = Validator::with_policy_and_backend(roots, PathRules { usage, now }, &signatures);
        match validator.validate(&leaf, &CertificateStore::from_iter(intermediates)) {
            Ok(_) => Ok(()),
            Err(failures) => Err(match failures.first() {
                Some(failure) => anyhow!("{failure}"),
                None => anyhow!(
                    "unknown issuer: no trusted CA has signed it, or only with SHA-1 or an unknown critical extension"
                ),
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

    use super::*;

    fn ca(name: &str) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
    }

    #[test]
    fn a_peer_cannot_make_the_search_long() {
        let [root_key, issuer_key, other_key] = [(); 3].map(|()| KeyPair::generate().unwrap());
        let roots = Roots::new([ca("root").self_signed(&root_key).unwrap().into()]).unwrap();
        let root = Issuer::new(ca("root"), &root_key);
        let leaf = ca("leaf").signed_by(&other_key, &Issuer::new(ca("issuer"), &issuer_key)).unwrap();
        let [issuer, namesake] = [&issuer_key, &other_key]
            .map(|key| CertificateDer::from(ca("issuer").signed_by(key, &root).unwrap()));
        for (issuers, namesakes, is_valid) in [(10, 80, true), (20, 0, false), (1, 100, false)] {
            let intermediates = [vec![issuer.clone(); issuers], vec![namesake.clone(); namesakes]].concat();
            let outcome = roots.verify(leaf.der(), &intermediates, Usage::Client, UnixTime::now());
            assert_eq!(outcome.is_ok(), is_valid, "{issuers} issuers and {namesakes} namesakes");
        }
    }
}
