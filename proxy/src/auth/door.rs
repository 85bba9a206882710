//! Decides who gets in at all, and as whom.

use std::sync::Arc;

use http::{HeaderMap, StatusCode, header::AUTHORIZATION};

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

fn unauthorized(why: &str) -> Status {
    Status::new(StatusCode::UNAUTHORIZED, format!("Unauthorized: {why}"))
}
