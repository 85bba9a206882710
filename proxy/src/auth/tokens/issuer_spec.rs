//! Kubernetes' AuthenticationConfiguration, which `authentication.oidc` is converted to as well. No I/O.

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::config::{Oidc, deserialize_yaml};

/// Unknown keys are errors here and below, since any of them may guard something.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Configuration {
    api_version: String,
    kind: String,
    jwt: Option<Vec<IssuerSpec>>,
    /// kcp-front-proxy does not read this key either. `otherTokens` decides about requests with no credential.
    anonymous: Option<serde::de::IgnoredAny>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct IssuerSpec {
    pub issuer: Provider,
    pub claim_validation_rules: Vec<Rule>,
    pub claim_mappings: ClaimMappings,
    pub user_validation_rules: Vec<Rule>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Provider {
    pub url: String,
    #[serde(rename = "discoveryURL")]
    pub discovery_url: Option<String>,
    /// PEM.
    pub certificate_authority: Option<String>,
    pub audiences: Vec<String>,
    audience_match_policy: Option<String>,
}

/// Either a claim with its required value, or an expression.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Rule {
    pub claim: String,
    pub required_value: String,
    pub expression: String,
    pub message: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClaimMappings {
    pub username: ClaimMapping,
    pub groups: ClaimMapping,
    pub uid: ClaimMapping,
    pub extra: Vec<ExtraMapping>,
}

/// A claim with its prefix, an expression, or neither.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClaimMapping {
    pub claim: String,
    pub prefix: Option<String>,
    pub expression: String,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ExtraMapping {
    pub key: String,
    pub value_expression: String,
}

impl IssuerSpec {
    pub fn all_in(file: &[u8]) -> Result<Vec<Self>> {
        let Configuration { api_version, kind, jwt, anonymous: _ } = deserialize_yaml(file)?;
        let is_known =
            kind == "AuthenticationConfiguration" && api_version.starts_with("apiserver.config.k8s.io/");
        ensure!(is_known, "it is not an AuthenticationConfiguration of apiserver.config.k8s.io");
        let specs = jwt.unwrap_or_default();
        for (index, Self { issuer, .. }) in specs.iter().enumerate() {
            ensure!(issuer.url.starts_with("https://"), "jwt[{index}].issuer.url must start with https://");
            ensure!(
                specs[..index].iter().all(|it| it.issuer.url != issuer.url),
                "jwt[{index}] repeats an issuer"
            );
            ensure!(!issuer.audiences.is_empty(), "jwt[{index}].issuer.audiences is empty");
            let matches_any = issuer.audience_match_policy.as_deref() == Some("MatchAny");
            ensure!(
                matches_any || issuer.audiences.len() == 1,
                "jwt[{index}] has several audiences, so it needs audienceMatchPolicy: MatchAny"
            );
        }
        Ok(specs)
    }

    pub fn of(keys: &Oidc) -> Self {
        let claim = keys.username_claim.clone().unwrap_or("sub".into());
        let prefix = match keys.username_prefix.as_deref() {
            Some("-") => String::new(),
            None | Some("") if claim != "email" => format!("{}#", keys.issuer_url),
            prefix => prefix.unwrap_or_default().to_owned(),
        };
        let mapping = |claim, prefix| ClaimMapping { claim, prefix: Some(prefix), expression: String::new() };
        let [groups_claim, groups_prefix] =
            [&keys.groups_claim, &keys.groups_prefix].map(|it| it.clone().unwrap_or_default());
        let required = keys.required_claims.clone().into_iter();
        Self {
            issuer: Provider {
                url: keys.issuer_url.clone(),
                audiences: vec![keys.client_id.clone()],
                ..Provider::default()
            },
            claim_validation_rules: required
                .map(|(claim, required_value)| Rule { claim, required_value, ..Rule::default() })
                .collect(),
            claim_mappings: ClaimMappings {
                username: mapping(claim, prefix),
                groups: mapping(groups_claim, groups_prefix),
                ..ClaimMappings::default()
            },
            user_validation_rules: Vec::new(),
        }
    }
}
