//! The deliberate differences from kcp-front-proxy. Each is a row of the table in `docs/front-proxy.md`.

use super::{callers::Caller, installation::is_recent_kcp};
use crate::harness::*;

const UNKNOWN_WORKSPACES: [&str; 6] = [
    "unknown path",
    "unknown name",
    "malformed path",
    "system cluster",
    "wildcard",
    "service of an unknown cluster",
];

/// Each set of flags that is compared.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flags {
    OperatorByDefault,
    OperatorWithEveryMethod,
    OperatorWithGroupLists,
    ChartWithOidc,
    ChartWithAuthenticationConfig,
}

#[derive(Debug, PartialEq)]
pub struct Answer {
    /// 0 if the connection was closed without a response.
    pub code: u16,
    /// As `kubectl auth whoami` reports it. From the echo server, what that got.
    pub user: Value,
}

/// A request that the two programs have answered differently.
pub struct Case<'a> {
    pub flags: Flags,
    pub caller: &'a Caller,
    pub path: &'a str,
    pub theirs: &'a Answer,
    pub ours: &'a Answer,
    /// Whether the caller forges headers, and gets the same answer from vwproxy without them.
    pub ignores_forgery: bool,
}

impl Flags {
    pub fn is_chart(self) -> bool {
        matches!(self, Self::ChartWithOidc | Self::ChartWithAuthenticationConfig)
    }
}

impl Case<'_> {
    /// The row that explains the difference.
    pub fn deliberate(&self) -> Option<&'static str> {
        let Self { flags, caller, path, theirs, ours, .. } = *self;
        let has_token =
            caller.headers.iter().any(|(name, _)| ["authorization", "sec-websocket-protocol"].contains(name));
        let passes_token = has_token && flags == Flags::OperatorByDefault;
        let is_for_others = ["mount of", "mapp", "backend"].iter().any(|start| path.starts_with(start));
        let holds_secret =
            ["authorization", "system:masters"].iter().any(|it| ours.user.to_string().contains(it));
        let forged = ["x-remote-user", "x-remote-group", "x-remote-extra-a%2fb"];
        Some(match (theirs.code, ours.code) {
            (502, 503) if path.ends_with("that is down") => "A server is down",
            (401, 503) if path.ends_with("that are down") => "An issuer or the webhook is down",
            (200 | 401, 403) if path == "mount of an unknown host" => "A mount names an unknown host",
            (403 | 503, 401) if caller.has_unusable_certificate() => "An unusable certificate",
            (401, _) if caller.has_unusable_certificate() && passes_token => "An unusable certificate",
            (0 | 502, 401) if ["workspace with an issuer", "mapped service"].contains(&path) => {
                "No token for a workspace with an issuer"
            }
            (_, 200 | 201 | 401) if passes_token && is_for_others && !holds_secret => {
                "A token would go to another server"
            }
            (200, 200) if self.ignores_forgery && self.is_same_without(&forged) => "Forged headers",
            (200, 200)
                if caller.certificate.is_some()
                    && has_token
                    && !holds_secret
                    && self.is_same_without(&["authorization"]) =>
            {
                "A token beside a certificate"
            }
            _ => return self.deliberate_on_old_kcp(),
        })
    }

    /// Where 0.26 differs from 0.32, vwproxy does as 0.32 does.
    fn deliberate_on_old_kcp(&self) -> Option<&'static str> {
        let Self { flags, caller, path, theirs, ours, .. } = *self;
        Some(match (theirs.code, ours.code) {
            _ if is_recent_kcp() => return None,
            _ if self.is_same_without(&[]) => "0.26: credential IDs",

            _ if self.ignores_forgery => "0.26: forged headers",
            (0, 404) => "0.26: an unmapped path",
            (200 | 401, 403) if UNKNOWN_WORKSPACES.contains(&path) && !flags.is_chart() => {
                "0.26: an unknown workspace"
            }
            (401, _)
                if caller.name == "service account on the second shard"
                    && flags == Flags::OperatorWithEveryMethod =>
            {
                "0.26: a service account of another shard"
            }
            _ => return None,
        })
    }

    /// Compares the answers without what a row explains, so that the row cannot hide another difference.
    fn is_same_without(&self, keys: &[&str]) -> bool {
        self.theirs.code == self.ours.code
            && without(&self.theirs.user, keys) == without(&self.ours.user, keys)
    }
}

/// Also removes the credential's ID, if kcp is too old to give one.
pub fn without(user: &Value, keys: &[&str]) -> Value {
    let mut user = user.as_object().cloned().unwrap_or_default();
    let is_id = |key: &str| key.ends_with("credential-id") && !is_recent_kcp();
    if let Some(Value::Object(extra)) = user.get_mut("extra") {
        extra.retain(|key, _| !is_id(key));
    }
    user.retain(|key, value| !keys.contains(&&**key) && !is_id(key) && *value != json!({}));
    user.into()
}
