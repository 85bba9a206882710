//! Checks the credentials that the proxy can check itself: a sidecar's token, and client certificates.

use std::sync::Arc;

use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL},
};

use super::{
    ClientCa, ClientCertificate, Credential, Identity,
    identity::{TOKEN_PROTOCOL, websocket_protocols},
};
use crate::{
    api::{Status, token_in},
    digest::{self, Digest},
    workspace::Backend,
};

pub enum Authenticator {
    /// Leaves every credential to the API server.
    PassThrough,
    /// Also verifies client certificates, and relays their users as `X-Remote-*`.
    Certificates { ca: Arc<ClientCa>, drop_groups: Vec<String> },
    /// Accepts one token. Its digest is compared, so that timing tells nothing about it.
    Sidecar(Digest),
}

impl Authenticator {
    pub fn sidecar(token: &str) -> Self {
        Self::Sidecar(digest::of([token]))
    }

    /// In a sidecar, refuses a request without the sidecar's token. Removes the token, which upstream does not know.
    pub fn take_sidecar_token(&self, headers: &mut HeaderMap) -> Result<(), Status> {
        let Self::Sidecar(expected) = self else { return Ok(()) };
        let is_expected =
            |value: &HeaderValue| token_in(value).is_some_and(|token| digest::of([token]) == *expected);
        if !matches!(Credential::from_headers(headers), Credential::Token(value) if is_expected(&value)) {
            return Err(unauthorized("use the kubeconfig in this vwproxy sidecar's stateDir"));
        }
        remove_tokens(headers);
        Ok(())
    }

    /// Returns the caller's identity, and leaves in `headers` what `backend` must get for it.
    pub fn identify(
        &self,
        headers: &mut HeaderMap,
        certificate: Option<&ClientCertificate>,
        backend: &Backend,
    ) -> Result<Identity, Status> {
        let identity = Identity::new(self.credential(headers, certificate, backend.is_kcp())?, headers);
        if identity.impersonates() && backend.callers.impersonates() {
            let message = "this sidecar's kubeconfig already impersonates a user, so --as cannot be honoured";
            return Err(Status::new(StatusCode::FORBIDDEN, message));
        }
        if identity.impersonates() && identity.impersonated_user().is_none_or(HeaderValue::is_empty) {
            return Err(Status::bad_request(
                "impersonating a group, UID or extra needs a user too: add --as",
            ));
        }
        Ok(identity)
    }

    /// The `X-Remote-*` headers for a certificate's user.
    pub fn user_of(&self, certificate: &ClientCertificate) -> Result<HeaderMap, String> {
        match self {
            Self::Certificates { ca, drop_groups } => Ok(certificate.user(ca)?.headers(drop_groups)),
            _ => Err("listen.clientCAFile is no longer set".into()),
        }
    }

    /// A valid certificate replaces any token. A certificate that cannot be relayed is ignored if there is a token.
    fn credential(
        &self,
        headers: &mut HeaderMap,
        certificate: Option<&ClientCertificate>,
        is_kcp: bool,
    ) -> Result<Credential, Status> {
        let refusal = match certificate.map(|certificate| self.user_of(certificate)) {
            None if matches!(self, Self::Sidecar(_)) => return Ok(Credential::Sidecar),
            None => return Ok(Credential::from_headers(headers)),
            Some(Ok(user)) if is_kcp => {
                remove_tokens(headers);
                headers.extend(user.clone());
                return Ok(Credential::Certificate(Arc::new(user)));
            }
            Some(Ok(_)) => {
                "vwproxy relays client certificates to kcp only; a plain cluster takes a token".into()
            }
            Some(Err(why)) => format!("vwproxy does not accept the client certificate: {why}"),
        };
        Some(Credential::from_headers(headers))
            .filter(|it| *it != Credential::None)
            .ok_or(unauthorized(&refusal))
    }
}

fn remove_tokens(headers: &mut HeaderMap) {
    headers.remove(AUTHORIZATION);
    let kept: Vec<&str> = websocket_protocols(headers).filter(|it| !it.starts_with(TOKEN_PROTOCOL)).collect();
    match HeaderValue::try_from(kept.join(", ")) {
        Ok(kept) if !kept.is_empty() => headers.insert(SEC_WEBSOCKET_PROTOCOL, kept),
        _ => headers.remove(SEC_WEBSOCKET_PROTOCOL),
    };
}

fn unauthorized(why: &str) -> Status {
    Status::new(StatusCode::UNAUTHORIZED, format!("Unauthorized: {why}"))
}
