//! `authentication`: the credentials that the proxy checks itself, besides client certificates.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Config, Mode, field::Field};

/// The credentials that the proxy checks itself. Their users go to kcp in X-Remote-* headers, so this needs upstream.requestHeader.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Authentication {
    pub trusted_proxy: Option<TrustedProxy>,
    /// A CSV file with a line token,user,uid,"group,group" for each static token.
    pub token_file: Option<PathBuf>,
    pub service_accounts: Option<ServiceAccounts>,
    pub oidc: Option<Oidc>,
    /// A Kubernetes AuthenticationConfiguration. Its issuers' tokens are verified like those of oidc.
    pub config_file: Option<PathBuf>,
    pub webhook: Option<TokenWebhook>,
    /// Accept the users of a workspace's own identity provider in that workspace, by a TokenReview there.
    #[serde(rename = "workspaceOIDC")]
    pub workspace_oidc: bool,
    /// What happens to a token that no other key accepts. refuse: 401, also for a request with no credential. review: kcp names its user in a TokenReview. pass: it goes to kcp unread. Default: refuse if another key accepts tokens, or else pass.
    other_tokens: Option<OtherTokens>,
    /// Send 401 to a request for kcp that has no token and no certificate, even if other tokens are not refused.
    pub refuse_anonymous: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OtherTokens {
    Refuse,
    Review,
    #[default]
    Pass,
}

/// Take the user from the headers of a proxy in front of this one, which shows a client certificate.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct TrustedProxy {
    /// The CA that signs the proxy's certificate.
    #[serde(rename = "clientCAFile")]
    pub client_ca_file: PathBuf,
    /// The common names that the certificate may have. Default: any.
    #[serde(default)]
    pub allowed_names: Vec<String>,
    /// The first of these headers that is set names the user.
    #[serde(default = "remote_user")]
    pub username_headers: Vec<String>,
    #[serde(default = "remote_group")]
    pub group_headers: Vec<String>,
    #[serde(default = "remote_extra")]
    pub extra_header_prefixes: Vec<String>,
}

fn remote_user() -> Vec<String> {
    vec!["X-Remote-User".into()]
}

fn remote_group() -> Vec<String> {
    vec!["X-Remote-Group".into()]
}

fn remote_extra() -> Vec<String> {
    vec!["X-Remote-Extra-".into()]
}

/// Accept service-account tokens, by a TokenReview in the workspace that issued them.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ServiceAccounts {
    /// PEM files with keys or certificates. If there are any, only a token that one of them has signed is reviewed.
    pub key_files: Vec<PathBuf>,
    /// The values that a token's iss claim may have. Default: any.
    pub issuers: Vec<String>,
    /// A token must be for one of these audiences. Default: the shard's own.
    pub audiences: Vec<String>,
}

/// Verify the ID tokens of an OpenID provider. The keys mean what an API server's --oidc-* flags mean.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Oidc {
    #[serde(rename = "issuerURL")]
    pub issuer_url: String,
    /// The audience that a token must have.
    #[serde(rename = "clientID")]
    pub client_id: String,
    /// The CA of the provider's certificate. Default: the system's CAs.
    pub ca_file: Option<PathBuf>,
    /// Default: sub
    pub username_claim: Option<String>,
    /// Default: the issuer's URL and #, or none if the claim is email. - means none.
    pub username_prefix: Option<String>,
    pub groups_claim: Option<String>,
    pub groups_prefix: Option<String>,
    /// Claims that a token must have, with these values.
    #[serde(default)]
    pub required_claims: BTreeMap<String, String>,
    /// Default: RS256
    #[serde(default)]
    pub signing_algorithms: Vec<String>,
}

/// Ask a server about tokens, with a TokenReview.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct TokenWebhook {
    /// A kubeconfig with the webhook's whole URL and its CA, and the proxy's credentials for it.
    pub kubeconfig: PathBuf,
    /// The version of TokenReview to send. Default: v1beta1
    #[schemars(extend("enum" = ["v1", "v1beta1"]))]
    pub version: Option<String>,
    /// How long an answer is reused. Default: 120
    #[schemars(range(min = 0, max = 86_400))]
    pub cache_seconds: Option<u64>,
}

impl Authentication {
    pub fn other_tokens(&self) -> OtherTokens {
        let checks_tokens =
            Self { trusted_proxy: None, refuse_anonymous: false, ..self.clone() } != Self::default();
        self.other_tokens.unwrap_or(if checks_tokens { OtherTokens::Refuse } else { OtherTokens::Pass })
    }

    /// Whether the proxy may send TokenReviews to kcp for requests that go to kcp.
    pub fn needs_reviews(&self) -> bool {
        self.service_accounts.is_some() || self.workspace_oidc || self.other_tokens() == OtherTokens::Review
    }

    pub(super) fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        (self.token_file.iter_mut().chain(&mut self.config_file))
            .chain(self.trusted_proxy.iter_mut().map(|proxy| &mut proxy.client_ca_file))
            .chain(self.service_accounts.iter_mut().flat_map(|accounts| &mut accounts.key_files))
            .chain(self.oidc.iter_mut().flat_map(|oidc| &mut oidc.ca_file))
            .chain(self.webhook.iter_mut().map(|webhook| &mut webhook.kubeconfig))
    }
}

pub fn validate(config: &Config, root: &Field) {
    let (keys, at) = (&config.authentication, root.get("authentication"));
    if *keys == Authentication::default() {
        return;
    }
    at.error_if(config.mode == Mode::Sidecar, "a sidecar accepts its own token only; remove the key");
    root.needs_request_header(config, "authentication");
    if let Some(proxy) = &keys.trusted_proxy {
        for (key, names) in [
            ("usernameHeaders", &proxy.username_headers),
            ("groupHeaders", &proxy.group_headers),
            ("extraHeaderPrefixes", &proxy.extra_header_prefixes),
        ] {
            at.get("trustedProxy").get(key).items(names).for_each(|(name, at)| at.header_name(name));
        }
    }
    if let Some(oidc) = &keys.oidc {
        at.get("oidc.issuerURL").https_url(&oidc.issuer_url);
        at.get("oidc.clientID").error_if(oidc.client_id.is_empty(), "must not be empty");
        at.get("configFile")
            .error_if(keys.config_file.is_some(), "replaces the OIDC settings; keep one of the two");
    }
}
