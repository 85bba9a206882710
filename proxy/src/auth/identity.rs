//! The credential and the impersonation that a request carries. No I/O.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use http::{HeaderMap, HeaderName, HeaderValue, header};

use super::RelayedUser;
use crate::{
    api::REMOTE_GROUP,
    digest::{self, Digest},
    upstream::Client,
    workspace::Backend,
};

/// Browsers cannot set headers on a WebSocket, so they send the token as a protocol with this prefix.
pub const TOKEN_PROTOCOL: &str = "base64url.bearer.authorization.k8s.io.";

const SHARD_GROUP: &str = "system:kcp:external-logical-cluster-admin";

pub const IMPERSONATE_USER: HeaderName = HeaderName::from_static("impersonate-user");

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Credential {
    #[default]
    None,
    /// The value of an `Authorization` header that the proxy has not checked.
    Token(HeaderValue),
    /// A user that the proxy has authenticated.
    User(RelayedUser, Basis),
    /// The application beside a sidecar, for which the upstream client adds the credential.
    Sidecar,
}

/// What has proved a user.
#[derive(Clone, Debug, PartialEq)]
pub enum Basis {
    Certificate,
    TrustedProxy,
    /// With the `Authorization` header, which no server gets.
    Token(HeaderValue),
}

/// What the proxy repeats when it makes a request of its own as the caller.
#[derive(Clone, Default)]
pub struct Identity {
    pub credential: Credential,
    impersonation: Vec<(HeaderName, HeaderValue)>,
}

impl Credential {
    /// Finds a token where the API server looks for one.
    pub(super) fn from_headers(headers: &HeaderMap) -> Self {
        let from_websocket = || {
            is_websocket(headers).then_some(())?;
            let encoded = websocket_protocols(headers).find_map(|it| it.strip_prefix(TOKEN_PROTOCOL))?;
            let token = URL_SAFE_NO_PAD.decode(encoded).ok()?;
            let mut value = HeaderValue::from_bytes(&[b"Bearer ", &token[..]].concat()).ok()?;
            value.set_sensitive(true);
            Some(value)
        };
        headers.get(header::AUTHORIZATION).cloned().or_else(from_websocket).map_or(Self::None, Self::Token)
    }
}

impl Identity {
    pub fn new(credential: Credential, headers: &HeaderMap) -> Self {
        let impersonation = headers.iter().filter(|(name, _)| is_impersonation(name));
        Self {
            credential,
            impersonation: impersonation.map(|(name, it)| (name.clone(), it.clone())).collect(),
        }
    }

    pub fn without_impersonation(&self) -> Self {
        Self { credential: self.credential.clone(), impersonation: Vec::new() }
    }

    pub fn impersonates(&self) -> bool {
        !self.impersonation.is_empty()
    }

    /// Whether this is a shard, which calls its front proxy to create and delete workspaces on other shards.
    pub fn is_shard(&self) -> bool {
        let Credential::User(user, _) = &self.credential else { return false };
        !self.impersonates() && user.get_all(REMOTE_GROUP).iter().any(|group| group == SHARD_GROUP)
    }

    pub fn impersonated_user(&self) -> Option<&HeaderValue> {
        self.impersonation.iter().find(|(name, _)| name == IMPERSONATE_USER).map(|(_, user)| user)
    }

    /// The connection pool for this identity. A client certificate beats a token, so a token must
    /// never travel on a connection that shows the proxy's `requestHeader` certificate.
    pub fn client<'a>(&self, backend: &'a Backend) -> &'a Client {
        match self.credential {
            Credential::User(..) => &backend.relay,
            _ => &backend.callers,
        }
    }

    pub fn headers(&self) -> HeaderMap {
        self.pairs().map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    /// A cache key for this identity and `question`, from which the credential cannot be recovered.
    pub(super) fn digest(&self, question: &[&str]) -> Digest {
        let own = self.pairs().flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]);
        digest::of(question.iter().map(|part| part.as_bytes()).chain(own))
    }

    fn pairs(&self) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
        static AUTHORIZATION: HeaderName = header::AUTHORIZATION;
        let (token, user) = match &self.credential {
            Credential::Token(token) => (Some((&AUTHORIZATION, token)), None),
            Credential::User(user, _) => (None, Some(user.iter())),
            Credential::None | Credential::Sidecar => (None, None),
        };
        let impersonation = self.impersonation.iter().map(|(name, value)| (name, value));
        token.into_iter().chain(user.into_iter().flatten()).chain(impersonation)
    }
}

pub fn is_identity_header(name: &HeaderName) -> bool {
    name == header::AUTHORIZATION || is_impersonation(name) || name.as_str().starts_with("x-remote-")
}

fn is_impersonation(name: &HeaderName) -> bool {
    name.as_str().starts_with("impersonate-")
}

pub fn is_websocket(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

pub fn websocket_protocols(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let values =
        headers.get_all(header::SEC_WEBSOCKET_PROTOCOL).into_iter().filter_map(|it| it.to_str().ok());
    values.flat_map(|value| value.split(',').map(str::trim))
}
