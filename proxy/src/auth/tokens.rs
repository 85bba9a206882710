//! Finds the user of a bearer token, by the methods in `authentication`, and caches it.

mod claims;
mod file;
mod issuer;
mod issuer_spec;
mod jwt;
mod review;
mod service_accounts;

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::{HeaderValue, StatusCode};
use issuer::Issuer;
use jwt::Jwt;
use review::Webhook;
use service_accounts::ServiceAccounts;

use super::user::{GroupFilter, RelayedUser, User};
use crate::{
    api::{REMOTE_USER, Status, token_in},
    cache::Cache,
    config::{Config, OtherTokens, Report},
    digest::{self, Digest},
    files::Files,
    workspace::{Workspaces, service_account_cluster},
};

const MAX_CACHED: u64 = 20_000;
/// A larger user is not kept, so that the cache has a bound in bytes too.
const MAX_CACHED_BYTES: usize = 16 << 10;
/// About what a header takes in memory besides its text.
const HEADER_OVERHEAD: usize = 72;
/// As in kcp-front-proxy.
const ACCEPTED_TTL: Duration = Duration::from_secs(10);
const REFUSED_TTL: Duration = Duration::from_secs(2);
/// The extra that confines a user to the workspace whose identity provider has named it.
const SCOPES: &str = "x-remote-extra-authentication.kcp.io%2fscopes";

/// A user, a 401 that says why there is none, or the 503 of an outage.
type Outcome = Result<RelayedUser, Status>;

pub struct Tokens {
    pub others: OtherTokens,
    /// By the digest of the token.
    file: HashMap<Digest, RelayedUser>,
    service_accounts: Option<ServiceAccounts>,
    issuers: Vec<Arc<Issuer>>,
    webhook: Option<Webhook>,
    has_workspace_oidc: bool,
    groups: GroupFilter,
    /// By the digest of the token, or of the token and the workspace in which it was reviewed.
    outcomes: Cache<Digest, Outcome>,
}

/// What matters of the request that has the token.
#[derive(Clone, Copy)]
pub struct TokenContext<'a> {
    pub workspaces: &'a Workspaces,
    /// The workspace that the request is for.
    pub workspace: Option<&'a str>,
    pub recipient: Recipient,
}

/// Who gets the request.
#[derive(Clone, Copy, PartialEq)]
pub enum Recipient {
    Kcp,
    /// kcp, by way of a URL that a tenant has written.
    MountedKcp,
    ThirdParty,
    /// The proxy answers it itself.
    Nobody,
}

impl Recipient {
    pub(super) fn may_get_token(self) -> bool {
        matches!(self, Self::Kcp | Self::Nobody)
    }
}

impl Default for Tokens {
    fn default() -> Self {
        Self {
            others: OtherTokens::Pass,
            file: HashMap::new(),
            service_accounts: None,
            issuers: Vec::new(),
            webhook: None,
            has_workspace_oidc: false,
            groups: GroupFilter::default(),
            outcomes: Cache::new(MAX_CACHED),
        }
    }
}

impl Tokens {
    /// Reads the files that `authentication` names. Errors are added to `report`.
    pub async fn load(config: &Config, files: &mut Files, report: &mut Report) -> Self {
        let (keys, groups) = (&config.authentication, GroupFilter::of(config));
        let mut tokens = Self {
            others: keys.other_tokens(),
            has_workspace_oidc: keys.workspace_oidc,
            groups,
            ..Self::default()
        };
        if let Some(path) = &keys.token_file {
            tokens.file = report
                .ok("authentication.tokenFile", file::load(path, &tokens.groups, files))
                .unwrap_or_default();
        }
        if let Some(keys) = &keys.service_accounts {
            tokens.service_accounts =
                report.ok("authentication.serviceAccounts", ServiceAccounts::load(keys, files));
        }
        if let Some(keys) = &keys.oidc {
            tokens.issuers.extend(report.ok("authentication.oidc", Issuer::from_keys(keys, files).await));
        }
        if let Some(path) = &keys.config_file {
            tokens.issuers.extend(
                report
                    .ok("authentication.configFile", Issuer::from_file(path, files).await)
                    .into_iter()
                    .flatten(),
            );
        }
        if let Some(keys) = &keys.webhook {
            tokens.webhook = report.ok("authentication.webhook", Webhook::load(keys, files).await);
        }
        tokens
    }

    /// The user of an `Authorization` header, or `None` if the header goes to kcp as it is.
    pub async fn user(
        &self,
        authorization: &HeaderValue,
        context: TokenContext<'_>,
    ) -> Result<Option<RelayedUser>, Status> {
        let others = match self.others {
            OtherTokens::Pass if !context.recipient.may_get_token() => OtherTokens::Review,
            others => others,
        };
        if others == OtherTokens::Pass && !self.has_methods() {
            return Ok(None);
        }
        let outcome = match token_in(authorization).and_then(|token| str::from_utf8(token).ok()) {
            None => Err(Status::unauthorized("the Authorization header holds no bearer token")),
            Some(token) => {
                let key = digest::of([token]);
                match self.file.get(&key).cloned().or_else(|| self.outcomes.get(&key)?.ok()) {
                    Some(user) => Ok(user),
                    None => Box::pin(self.find(token, authorization, others, context)).await,
                }
            }
        };
        match outcome {
            Err(status) if status.code == StatusCode::UNAUTHORIZED && others == OtherTokens::Pass => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Fetches each issuer's keys, and returns its URL with the result.
    pub async fn try_issuers(&self) -> Vec<(&str, Result<(), Status>)> {
        join_all(self.issuers.iter().map(async |issuer| (issuer.url.as_str(), issuer.fetch_keys().await)))
            .await
    }

    fn has_methods(&self) -> bool {
        let asks_servers =
            self.service_accounts.is_some() || self.webhook.is_some() || self.has_workspace_oidc;
        asks_servers || !self.file.is_empty() || !self.issuers.is_empty()
    }

    /// Tries the methods that hold in every workspace, and then asks kcp.
    async fn find(
        &self,
        token: &str,
        authorization: &HeaderValue,
        others: OtherTokens,
        context: TokenContext<'_>,
    ) -> Outcome {
        let TokenContext { workspaces, workspace, .. } = context;
        let (issued_in, reviews_all) =
            (service_account_cluster(authorization), others == OtherTokens::Review);
        let review_in = |workspace: &str| {
            let (key, workspace) = (digest::of([token, workspace]), workspace.to_owned());
            self.cached(
                key,
                async move { (review::in_workspace(workspaces, &workspace, token, &[]).await, None) },
            )
        };

        let mut outcome =
            self.cached(digest::of([token]), self.try_methods(token, issued_in.as_deref(), workspaces)).await;
        // One review in root holds for all the workspaces that the caller uses.
        if outcome.is_err() && reviews_all {
            outcome = either(review_in(issued_in.as_deref().unwrap_or("root")).await, outcome);
        }
        if let Some(workspace) = workspace.filter(|_| outcome.is_err() && issued_in.is_none())
            && (reviews_all || self.has_workspace_oidc && Jwt::parse(token).is_some())
        {
            let is_accepted = |user: &RelayedUser| reviews_all || is_workspaces_own(user);
            let reviewed = review_in(workspace).await;
            outcome =
                either(outcome, reviewed.and_then(|user| Some(user).filter(is_accepted).ok_or_else(unknown)));
        }
        outcome
    }

    /// Returns the outcome, and how long to keep it if that is not the usual time.
    async fn try_methods(
        &self,
        token: &str,
        issued_in: Option<&str>,
        workspaces: &Workspaces,
    ) -> (Result<User, Status>, Option<Duration>) {
        let mut outcome = Err(unknown());
        if let Some(jwt) = Jwt::parse(token) {
            if let Some((accounts, cluster)) = self.service_accounts.as_ref().zip(issued_in) {
                outcome = accounts.user(&jwt, cluster, workspaces).await;
            } else if let Some(issuer) = self.issuers.iter().find(|issuer| jwt.claims["iss"] == issuer.url) {
                outcome = issuer.user(&jwt).await;
            }
        }
        match &self.webhook {
            Some(webhook) if outcome.is_err() => {
                // A refusal by another method may soon be out of date.
                let is_webhooks_alone = outcome.as_ref().err() == Some(&unknown());
                let outcome = either(outcome, webhook.user(token).await);
                let ttl = (is_webhooks_alone || outcome.is_ok()).then_some(webhook.ttl);
                (outcome, ttl)
            }
            _ => (outcome, None),
        }
    }

    async fn cached(
        &self,
        key: Digest,
        ask: impl Future<Output = (Result<User, Status>, Option<Duration>)>,
    ) -> Outcome {
        let load = || async {
            let (user, ttl) = ask.await;
            let unfit = |why| Status::unauthorized(format!("vwproxy does not accept the token: {why}"));
            let outcome = user.and_then(|user| self.groups.relay(&user).map_err(unfit));
            let ttl = match &outcome {
                Ok(_) => ttl.unwrap_or(ACCEPTED_TTL),
                Err(status) => ttl.filter(|_| status.code == StatusCode::UNAUTHORIZED).unwrap_or(REFUSED_TTL),
            };
            (outcome, ttl)
        };
        let outcome = self.outcomes.get_or_load(key, load).await;
        let size = |user: &RelayedUser| {
            user.iter().map(|(name, value)| name.as_str().len() + value.len() + HEADER_OVERHEAD).sum()
        };
        if outcome.as_ref().map_or(0, size) > MAX_CACHED_BYTES {
            self.outcomes.remove(&key);
        }
        outcome
    }
}

/// A user from either outcome. Failing that, an outage, since it may hide a user, or else the first refusal with a reason.
fn either<T>(first: Result<T, Status>, second: Result<T, Status>) -> Result<T, Status> {
    match (first, second) {
        (Ok(user), _) | (_, Ok(user)) => Ok(user),
        (Err(first), Err(second)) if first == unknown() || second.code != StatusCode::UNAUTHORIZED => {
            Err(second)
        }
        (first, _) => first,
    }
}

/// A review also accepts the shard's own tokens, which `workspaceOIDC` does not cover.
fn is_workspaces_own(user: &RelayedUser) -> bool {
    user.contains_key(SCOPES) && !user[REMOTE_USER].as_bytes().starts_with(b"system:")
}

fn unknown() -> Status {
    Status::unauthorized("none of vwproxy's methods of authentication accepts the token")
}
