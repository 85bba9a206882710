//! The identity that a request brings.

use http::{HeaderMap, HeaderName, StatusCode, header::AUTHORIZATION};

use crate::{
    api::Status,
    digest::{self, Digest},
    upstream::Client,
};

pub fn is_identity_header(name: &HeaderName) -> bool {
    name == AUTHORIZATION || is_impersonation(name)
}

fn is_impersonation(name: &HeaderName) -> bool {
    name.as_str().starts_with("impersonate-")
}

/// Decides who gets in at all.
pub enum Door {
    /// Everyone: upstream checks their tokens.
    Gateway,
    /// Holds the token's digest, so that comparing leaks nothing through timing.
    Sidecar(Digest),
}

impl Door {
    pub fn sidecar(token: &str) -> Self {
        Self::Sidecar(digest::of([token]))
    }

    /// A sidecar's token is taken off the request: it means nothing upstream.
    pub fn admit(&self, headers: &mut HeaderMap) -> Result<(), Status> {
        let Self::Sidecar(expected) = self else {
            return Ok(());
        };
        let authorization = headers.remove(AUTHORIZATION);
        let presented = authorization.as_ref().and_then(|value| value.to_str().ok()?.split_once(' '));
        match presented {
            Some((scheme, token))
                if scheme.eq_ignore_ascii_case("bearer") && digest::of([token]) == *expected =>
            {
                Ok(())
            }
            _ => Err(Status::new(
                StatusCode::UNAUTHORIZED,
                "Unauthorized: use the kubeconfig in this vwproxy sidecar's stateDir",
            )),
        }
    }
}

/// A request's credential and impersonation, as a review must repeat them.
#[derive(Clone)]
pub struct Caller {
    pub headers: HeaderMap,
}

impl Caller {
    pub fn of(request_headers: &HeaderMap) -> Self {
        let identity = request_headers.iter().filter(|(name, _)| is_identity_header(name));
        Self { headers: identity.map(|(name, value)| (name.clone(), value.clone())).collect() }
    }

    /// Refuses impersonation that `client` could not pass on faithfully.
    pub fn check_impersonation(request_headers: &HeaderMap, client: &Client) -> Result<(), Status> {
        if !request_headers.keys().any(is_impersonation) {
            return Ok(());
        }
        if client.impersonates() {
            let message = "this sidecar's kubeconfig already impersonates a user, so --as cannot be honoured";
            return Err(Status::new(StatusCode::FORBIDDEN, message));
        }
        match request_headers.get("impersonate-user") {
            Some(user) if !user.is_empty() => Ok(()),
            _ => Err(Status::bad_request("impersonating a group, UID or extra needs a user too: add --as")),
        }
    }

    pub(super) fn key_parts(&self) -> impl Iterator<Item = &[u8]> {
        self.headers.iter().flat_map(|(name, value)| [name.as_ref(), value.as_bytes()])
    }
}
