//! kcp-front-proxy's flags for authentication.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Settings, absolute, csv_list, joined};
use crate::expression::parse_duration;

const DEFAULT_ISSUER: &str = "https://kcp.default.svc";

#[derive(clap::Args)]
pub struct AuthenticationFlags {
    /// Accept client certificates that this CA has signed
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    client_ca_file: Option<PathBuf>,
    /// Groups that shards never get; a final * matches any suffix [default: kcp's privileged groups]
    #[arg(long, value_name = "LIST", value_parser = group_list)]
    authentication_drop_groups: Vec<Vec<String>>,
    /// The only groups that shards get, unless they are dropped [default: all]
    #[arg(long, value_name = "LIST", value_parser = group_list)]
    authentication_pass_on_groups: Vec<Vec<String>>,

    /// Take the user from the headers of a proxy whose certificate this CA has signed
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    requestheader_client_ca_file: Option<PathBuf>,
    /// The common names that this proxy may have [default: any]
    #[arg(long, value_name = "LIST", value_parser = csv_list)]
    requestheader_allowed_names: Vec<Vec<String>>,
    /// The headers in which this proxy names the user
    #[arg(long, value_name = "LIST", value_parser = csv_list)]
    requestheader_username_headers: Vec<Vec<String>>,
    /// The headers in which this proxy names groups
    #[arg(long, value_name = "LIST", value_parser = csv_list)]
    requestheader_group_headers: Vec<Vec<String>>,
    /// The starts of the headers in which this proxy gives extras
    #[arg(long, value_name = "LIST", value_parser = csv_list)]
    requestheader_extra_headers_prefix: Vec<Vec<String>>,

    /// Accept the static tokens in this CSV file
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    token_auth_file: Option<PathBuf>,

    /// Accept service-account tokens that this key has signed, once their shard has reviewed them
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    service_account_key_file: Vec<PathBuf>,
    /// The issuer of service-account tokens
    #[arg(long, value_name = "URL", default_value = DEFAULT_ISSUER)]
    service_account_issuer: Vec<String>,
    /// The audiences of service-account tokens [default: their issuers]
    #[arg(long, value_name = "LIST", value_parser = csv_list)]
    api_audiences: Vec<Vec<String>>,

    /// Verify the tokens of the issuers in this AuthenticationConfiguration
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    authentication_config: Option<PathBuf>,
    /// Verify the ID tokens of this OpenID provider
    #[arg(long, value_name = "URL")]
    oidc_issuer_url: Option<String>,
    /// The audience that an ID token must have
    #[arg(long, value_name = "ID")]
    oidc_client_id: Option<String>,
    /// The CA of the provider's certificate [default: the system's CAs]
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    oidc_ca_file: Option<PathBuf>,
    /// The claim that names the user [default: sub]
    #[arg(long, value_name = "CLAIM")]
    oidc_username_claim: Option<String>,
    /// Put before the user's name; - means none [default: the issuer and #, unless the claim is email]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    oidc_username_prefix: Option<String>,
    /// The claim that names the groups
    #[arg(long, value_name = "CLAIM")]
    oidc_groups_claim: Option<String>,
    /// Put before each group
    #[arg(long, value_name = "TEXT")]
    oidc_groups_prefix: Option<String>,
    /// A claim that an ID token must have
    #[arg(long, value_name = "CLAIM=VALUE", value_parser = claim_and_value)]
    oidc_required_claim: Vec<(String, String)>,
    /// The algorithms with which an ID token may be signed [default: RS256]
    #[arg(long, value_name = "LIST", value_parser = csv_list)]
    oidc_signing_algs: Vec<Vec<String>>,

    /// Ask the webhook in this kubeconfig about tokens
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    authentication_token_webhook_config_file: Option<PathBuf>,
    /// The version of TokenReview that the webhook gets [default: v1beta1]
    #[arg(long, value_name = "VERSION", value_parser = ["v1", "v1beta1"])]
    authentication_token_webhook_version: Option<String>,
    /// How long the webhook's answers are reused [default: 2m]
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    authentication_token_webhook_cache_ttl: Option<u64>,
}

impl AuthenticationFlags {
    pub(super) fn add_settings(&self, has_workspace_oidc: bool, settings: &mut Settings) -> Result<()> {
        let (dropped, passed_on) =
            (joined(&self.authentication_drop_groups), joined(&self.authentication_pass_on_groups));
        let (accounts, oidc, webhook) = (self.service_accounts(), self.oidc(), self.webhook());
        let has_client_id = self.oidc_client_id.as_ref().is_some_and(|id| !id.is_empty());
        ensure!(oidc.is_some() || !has_client_id, "--oidc-client-id needs --oidc-issuer-url");
        // Without one of these three, kcp-front-proxy leaves tokens to the shards, and they have to keep working.
        let refuses = self.token_auth_file.is_some() || accounts.is_some() || oidc.is_some();
        let other_tokens = match has_workspace_oidc {
            _ if refuses => None,
            true => Some("review"),
            false => (webhook.is_some() || self.authentication_config.is_some()).then_some("pass"),
        };
        settings.set("--client-ca-file", "listen.clientCAFile", &self.client_ca_file);
        settings.set("--authentication-drop-groups", "upstream.requestHeader.dropGroups", dropped);
        settings.set("--authentication-pass-on-groups", "upstream.requestHeader.passOnGroups", passed_on);
        settings.set("--requestheader-*", "authentication.trustedProxy", self.trusted_proxy());
        settings.set("--token-auth-file", "authentication.tokenFile", &self.token_auth_file);
        settings.set("--service-account-key-file", "authentication.serviceAccounts", accounts);
        settings.set("--oidc-*", "authentication.oidc", oidc);
        settings.set("--authentication-config", "authentication.configFile", &self.authentication_config);
        settings.set("--authentication-token-webhook-config-file", "authentication.webhook", webhook);
        settings.set("--feature-gates", "authentication.workspaceOIDC", has_workspace_oidc.then_some(true));
        settings.suggest("authentication.otherTokens", other_tokens);
        // kcp-front-proxy shows its certificate with every request, and shards refuse that if nothing names a user.
        settings.suggest("authentication.refuseAnonymous", true);
        Ok(())
    }

    fn trusted_proxy(&self) -> Option<Value> {
        Some(json!({
            "clientCAFile": self.requestheader_client_ca_file.as_ref()?,
            "allowedNames": self.requestheader_allowed_names.concat(),
            "usernameHeaders": self.requestheader_username_headers.concat(),
            "groupHeaders": self.requestheader_group_headers.concat(),
            "extraHeaderPrefixes": self.requestheader_extra_headers_prefix.concat(),
        }))
    }

    fn service_accounts(&self) -> Option<Value> {
        let (keys, issuers) = (&self.service_account_key_file, &self.service_account_issuer);
        let audiences = joined(&self.api_audiences).filter(|audiences| !audiences.is_empty());
        (!keys.is_empty())
            .then(|| json!({"keyFiles": keys, "issuers": issuers, "audiences": audiences.as_ref().unwrap_or(issuers)}))
    }

    fn oidc(&self) -> Option<Value> {
        // kcp's Helm chart passes a flag with no text for each value that is not set.
        let text = |flag: &Option<String>| flag.clone().filter(|text| !text.is_empty());
        Some(json!({
            "issuerURL": text(&self.oidc_issuer_url)?,
            "clientID": text(&self.oidc_client_id).unwrap_or_default(),
            "caFile": self.oidc_ca_file,
            "usernameClaim": text(&self.oidc_username_claim),
            "usernamePrefix": text(&self.oidc_username_prefix),
            "groupsClaim": text(&self.oidc_groups_claim),
            "groupsPrefix": text(&self.oidc_groups_prefix),
            "requiredClaims": BTreeMap::from_iter(self.oidc_required_claim.clone()),
            "signingAlgorithms": self.oidc_signing_algs.concat(),
        }))
    }

    fn webhook(&self) -> Option<Value> {
        Some(json!({
            "kubeconfig": self.authentication_token_webhook_config_file.as_ref()?,
            "version": self.authentication_token_webhook_version,
            "cacheSeconds": self.authentication_token_webhook_cache_ttl,
        }))
    }
}

/// kcp-operator puts quotes around the whole list. Read as CSV, that would be one group, and none would be dropped.
fn group_list(value: &str) -> Result<Vec<String>, csv::Error> {
    let items = csv_list(value)?;
    let groups = items.iter().flat_map(|item| item.split(',')).map(str::trim);
    Ok(groups.filter(|group| !group.is_empty()).map(str::to_owned).collect())
}

fn claim_and_value(text: &str) -> Result<(String, String)> {
    let (claim, value) = text.split_once('=').context("expected a claim, = and its value")?;
    Ok((claim.trim().to_owned(), value.trim().to_owned()))
}

fn seconds(duration: &str) -> Result<u64> {
    let seconds = parse_duration(duration).and_then(|nanos| u64::try_from(nanos / 1_000_000_000).ok());
    seconds.filter(|seconds| *seconds <= 86_400).context("expected a duration of up to 24h, such as 2m0s")
}
