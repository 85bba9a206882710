//! What a chain must satisfy besides its signatures: x509-validator's policies, and Go's further rules.

use rustls::pki_types::{CertificateDer, UnixTime};
use webpki::{EndEntityCert, KeyUsage, anchor_from_trusted_cert};
use x509_parser::{
    asn1_rs::{Oid, oid},
    certificate::X509Certificate,
    extensions::GeneralName,
};
use x509_validator::{
    BasicConstraintsPolicy, EkuPolicy, ExpiryPolicy, PolicyEvaluationResult, PolicyFailureReason,
    ValidationPolicy, eku_oids, unverified_chain::UnverifiedCertificateChain,
};

use super::{certificate::KNOWN_EXTENSIONS, signature::ALGORITHMS};

const ANY_POLICY: Oid<'static> = oid!(2.5.29.32.0);

/// Which side of a connection a certificate is for.
#[derive(Clone, Copy)]
pub enum Usage {
    Server,
    Client,
}

pub(super) struct PathRules {
    pub usage: Usage,
    pub now: UnixTime,
}

impl ValidationPolicy for PathRules {
    fn verifying_critical_extensions(&self) -> Vec<Oid<'static>> {
        KNOWN_EXTENSIONS.into()
    }

    /// The policies' own messages are replaced, since they print whole certificates.
    fn chain_meets_policy_requirements(
        &self,
        chain: &UnverifiedCertificateChain<'_>,
    ) -> PolicyEvaluationResult {
        let meets = |policy: &dyn ValidationPolicy| policy.chain_meets_policy_requirements(chain).is_ok();
        let require = |holds: bool, reason: &str| holds.then_some(()).ok_or(PolicyFailureReason::new(reason));
        let path: Vec<_> = chain.iter().collect();
        let (purpose, wrong_purpose) = match self.usage {
            Usage::Server => (eku_oids::server_auth(), "its extended key usage, or a CA's, lacks serverAuth"),
            Usage::Client => (eku_oids::client_auth(), "its extended key usage, or a CA's, lacks clientAuth"),
        };
        require(
            meets(&ExpiryPolicy::new(self.now.as_secs() as i64)),
            "it or one of its CAs has expired, or is not valid yet",
        )?;
        require(
            meets(&EkuPolicy::key_purposes([purpose, eku_oids::any_extended_key_usage()])),
            wrong_purpose,
        )?;
        require(
            path.iter().all(|it| has_known_names(it)),
            "it or a CA has critical names of an unknown kind",
        )?;
        // A certificate that is itself trusted has signed nothing here, so it need not be a CA.
        if path.len() == 1 {
            return Ok(());
        }
        require(
            meets(&BasicConstraintsPolicy) && (1..path.len()).all(|index| may_sign(&path, index)),
            "one of its issuers may not sign it: see that issuer's basic constraints and key usage",
        )?;
        require(
            !path[..path.len() - 1].iter().any(|it| needs_policy_check(it)),
            "it or a CA requires a certificate policy, which vwproxy does not evaluate",
        )?;
        require(self.meets_name_constraints(&path), "a CA's name constraints do not allow it")
    }
}

impl PathRules {
    /// Leaves the constraints to webpki, which also compares wildcards with excluded names.
    fn meets_name_constraints(&self, path: &[&X509Certificate<'_>]) -> bool {
        let is_constrained = (1..path.len()).any(|index| {
            matches!(path[index].name_constraints(), Ok(Some(_)))
                && path[..index].iter().any(|below| matches!(below.subject_alternative_name(), Ok(Some(_))))
        });
        if !is_constrained {
            return true;
        }
        let path: Vec<_> = path.iter().map(|it| CertificateDer::from(it.as_raw())).collect();
        let [leaf, intermediates @ .., root] = &path[..] else { return false };
        let (Ok(leaf), Ok(root)) = (EndEntityCert::try_from(leaf), anchor_from_trusted_cert(root)) else {
            return false;
        };
        let usage = match self.usage {
            Usage::Server => KeyUsage::server_auth(),
            Usage::Client => KeyUsage::client_auth(),
        };
        // webpki searches again, and must not succeed by leaving out the intermediate that has the constraints.
        leaf.verify_for_usage(ALGORITHMS.all, &[root], intermediates, self.now, usage, None, None)
            .is_ok_and(|found| found.intermediate_certificates().count() == intermediates.len())
    }
}

/// What Go requires of the issuer at `index`, beyond `BasicConstraintsPolicy`. That policy takes any version 1
/// certificate for a CA, so a user with one could sign certificates for other users.
fn may_sign(path: &[&X509Certificate<'_>], index: usize) -> bool {
    let issuer = path[index];
    let max_below = issuer.basic_constraints().ok().flatten().and_then(|it| it.value.path_len_constraint);
    (issuer.is_ca() || index == path.len() - 1)
        && issuer.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()))
        && max_below.is_none_or(|max| index - 1 <= max as usize)
}

/// Whether Go's check of certificate policies could fail because of this certificate.
fn needs_policy_check(certificate: &X509Certificate<'_>) -> bool {
    let constraints = certificate.policy_constraints().ok().flatten();
    let mappings = certificate.policy_mappings().ok().flatten();
    constraints.is_some_and(|it| it.value.require_explicit_policy.is_some())
        || mappings
            .iter()
            .flat_map(|it| &it.value.mappings)
            .any(|it| it.issuer_domain_policy == ANY_POLICY || it.subject_domain_policy == ANY_POLICY)
}

/// Go understands critical name constraints only if it knows every kind of name in them, and critical
/// alternative names only if it knows one.
fn has_known_names(certificate: &X509Certificate<'_>) -> bool {
    use GeneralName::{DNSName, IPAddress, RFC822Name, URI};

    let is_known =
        |name: &GeneralName<'_>| matches!(name, DNSName(_) | IPAddress(_) | RFC822Name(_) | URI(_));
    let names = certificate.subject_alternative_name().ok().flatten().filter(|it| it.critical);
    let constraints = certificate.name_constraints().ok().flatten().filter(|it| it.critical);
    names.is_none_or(|it| it.value.general_names.iter().any(is_known))
        && constraints.is_none_or(|it| {
            let subtrees = it.value.permitted_subtrees.iter().chain(&it.value.excluded_subtrees);
            subtrees.flatten().all(|subtree| is_known(&subtree.base))
        })
}
