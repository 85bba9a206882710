//! Decides who gets in at all, and as whom.

use std::sync::Arc;

use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL},
};

use super::{ClientCa, Presented};
use crate::{
    api::Status,
    digest::{self, Digest},
};

pub enum Door {
    /// Everyone: upstream checks their tokens.
    Gateway,
    /// The same, and those with a certificate are vouched for.
    Certificates { ca: Arc<ClientCa>, drop_groups: Vec<String> },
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
            _ => Err(unauthorized("use the kubeconfig in this vwproxy sidecar's stateDir")),
        }
    }

    /// Puts a certificate's user in the place of any token. One that cannot be relayed leaves the
    /// request to its token, if there is one.
    pub fn vouch(
        &self,
        certificate: &Presented,
        to_kcp: bool,
        headers: &mut HeaderMap,
    ) -> Result<(), Status> {
        let refusal = match self.user_of(certificate) {
            Ok(user) if to_kcp => {
                headers.remove(AUTHORIZATION);
                remove_token_protocol(headers);
                headers.extend(user);
                return Ok(());
            }
            Ok(_) => "vwproxy relays client certificates to kcp only; a plain cluster takes a token".into(),
            Err(why) => format!("vwproxy does not accept the client certificate: {why}"),
        };
        if headers.contains_key(AUTHORIZATION) { Ok(()) } else { Err(unauthorized(&refusal)) }
    }

    /// The `X-Remote-*` headers for a certificate.
    pub fn user_of(&self, certificate: &Presented) -> Result<HeaderMap, String> {
        match self {
            Self::Certificates { ca, drop_groups } => Ok(certificate.user(ca)?.headers(drop_groups)),
            _ => Err("listen.clientCAFile is no longer set".into()),
        }
    }
}

/// A browser sends its token as one of a WebSocket's protocols.
fn remove_token_protocol(headers: &mut HeaderMap) {
    let offered = headers.get_all(SEC_WEBSOCKET_PROTOCOL).into_iter().filter_map(|value| value.to_str().ok());
    let kept: Vec<&str> = offered
        .flat_map(|value| value.split(',').map(str::trim))
        .filter(|protocol| !protocol.starts_with("base64url.bearer.authorization.k8s.io."))
        .collect();
    match HeaderValue::try_from(kept.join(", ")) {
        Ok(kept) if !kept.is_empty() => headers.insert(SEC_WEBSOCKET_PROTOCOL, kept),
        _ => headers.remove(SEC_WEBSOCKET_PROTOCOL),
    };
}

fn unauthorized(why: &str) -> Status {
    Status::new(StatusCode::UNAUTHORIZED, format!("Unauthorized: {why}"))
}
