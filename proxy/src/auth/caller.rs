//! The identity that a request brings.

use http::{HeaderMap, HeaderName, StatusCode, header::AUTHORIZATION};

use crate::{api::Status, upstream::Client};

pub fn is_identity_header(name: &HeaderName) -> bool {
    name == AUTHORIZATION || is_impersonation(name) || name.as_str().starts_with("x-remote-")
}

fn is_impersonation(name: &HeaderName) -> bool {
    name.as_str().starts_with("impersonate-")
}

/// A request's credential and impersonation, as a review must repeat them.
#[derive(Clone)]
pub struct Caller {
    pub headers: HeaderMap,
}

impl Caller {
    pub fn of(request_headers: &HeaderMap) -> Self {
        Self::with_only(request_headers, is_identity_header)
    }

    pub(super) fn without_impersonation(&self) -> Self {
        Self::with_only(&self.headers, |name| !is_impersonation(name))
    }

    fn with_only(headers: &HeaderMap, is_kept: fn(&HeaderName) -> bool) -> Self {
        let kept = headers.iter().filter(|(name, _)| is_kept(name));
        Self { headers: kept.map(|(name, value)| (name.clone(), value.clone())).collect() }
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
