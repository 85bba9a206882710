//! Finds out who a caller is, as far as the proxy checks credentials itself. The order is kcp-front-proxy's:
//! a trusted proxy's headers, then a client certificate, then a token.

use std::{path::Path, sync::Arc};

use anyhow::Result;
use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL},
};

use super::{
    Basis, CertificateRequest, ClientCertificate, Credential, Identity, certificate,
    client_certificate::Verdict,
    identity::{TOKEN_PROTOCOL, websocket_protocols},
    tokens::{Recipient, TokenContext, Tokens},
    trusted_proxy::TrustedProxy,
    user::{GroupFilter, RelayedUser},
};
use crate::{
    api::{Status, token_in},
    config::{Config, OtherTokens, Report},
    digest::{self, Digest},
    files::Files,
    tls::Roots,
    upstream::kubeconfig::load_ca,
    workspace::Backend,
};

/// The default leaves every credential to the API server.
#[derive(Default)]
pub struct Authenticator {
    /// Tells the verdicts that a connection has kept from those of another generation.
    id: u64,
    /// The digest is compared, so that timing tells nothing about the token.
    sidecar_token: Option<Digest>,
    client_ca: Option<Roots>,
    trusted_proxy: Option<TrustedProxy>,
    groups: GroupFilter,
    refuses_anonymous: bool,
    pub tokens: Tokens,
}

impl Authenticator {
    /// Accepts one token, and nothing else.
    pub fn sidecar(token: &str) -> Self {
        Self { sidecar_token: Some(digest::of([token])), ..Self::default() }
    }

    /// Reads the files of `listen.clientCAFile` and `authentication`. Errors are added to `report`.
    pub async fn load(config: &Config, files: &mut Files, report: &mut Report) -> Self {
        let mut roots =
            |path: &Path| -> Result<Roots> { Roots::new(load_ca(path, files)?.into_iter().map(Into::into)) };
        let client_ca = config.listen.client_ca_file.as_ref();
        let client_ca = client_ca.and_then(|path| report.ok("listen.clientCAFile", roots(path)));
        let trusted_proxy = config.authentication.trusted_proxy.as_ref().and_then(|keys| {
            let ca = report.ok("authentication.trustedProxy.clientCAFile", roots(&keys.client_ca_file))?;
            // A wrong header name has been reported already.
            TrustedProxy::new(keys, ca).ok()
        });
        Self {
            id: fastrand::u64(1..),
            sidecar_token: None,
            client_ca,
            trusted_proxy,
            groups: GroupFilter::of(config),
            refuses_anonymous: config.authentication.refuse_anonymous,
            tokens: Tokens::load(config, files, report).await,
        }
    }

    /// `None` if the proxy has no use for client certificates.
    pub fn certificate_request(&self) -> Option<Arc<CertificateRequest>> {
        let cas = self.client_ca.iter().chain(self.trusted_proxy.as_ref().map(|proxy| &proxy.ca));
        let subjects: Vec<_> = cas.flat_map(Roots::subjects).cloned().collect();
        (!subjects.is_empty()).then(|| Arc::new(CertificateRequest(subjects)))
    }

    /// In a sidecar, refuses a request without the sidecar's token. Removes the token, which upstream does not know.
    pub fn take_sidecar_token(&self, headers: &mut HeaderMap) -> Result<(), Status> {
        let Some(expected) = self.sidecar_token else { return Ok(()) };
        let is_expected =
            |value: &HeaderValue| token_in(value).is_some_and(|token| digest::of([token]) == expected);
        if !matches!(Credential::from_headers(headers), Credential::Token(value) if is_expected(&value)) {
            return Err(Status::unauthorized("use the kubeconfig in this vwproxy sidecar's stateDir"));
        }
        remove_tokens(headers);
        Ok(())
    }

    /// Returns the user that a trusted proxy names, and removes the headers in which it would.
    pub fn take_forwarded_user(
        &self,
        headers: &mut HeaderMap,
        certificate: Option<&ClientCertificate>,
    ) -> Result<Option<RelayedUser>, Status> {
        let Some(proxy) = &self.trusted_proxy else { return Ok(None) };
        let user =
            certificate.filter(|it| self.verdict(it).is_trusted_proxy).and_then(|_| proxy.user_in(headers));
        proxy.remove_headers(headers);
        let refused =
            |why| Status::unauthorized(format!("vwproxy does not accept the request's headers: {why}"));
        user.map(|user| self.groups.relay(&user).map_err(refused)).transpose()
    }

    /// Returns the caller's identity, and leaves in `headers` what `backend` must get for it. No I/O: `check_token` follows.
    pub fn identify(
        &self,
        headers: &mut HeaderMap,
        forwarded: Option<RelayedUser>,
        certificate: Option<&ClientCertificate>,
        backend: &Backend,
    ) -> Result<Identity, Status> {
        let user = match forwarded {
            Some(user) => Some(Ok((user, Basis::TrustedProxy))),
            None => certificate.map(|it| Ok((self.verdict(it).user?, Basis::Certificate))),
        };
        let identity = Identity::new(self.credential(headers, user, backend.is_kcp())?, headers);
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

    /// Replaces a token with its user, in `identity` and in `headers`, unless the token is left to kcp.
    pub async fn check_token(
        &self,
        identity: &mut Identity,
        headers: &mut HeaderMap,
        context: TokenContext<'_>,
    ) -> Result<(), Status> {
        let is_for_kcp = matches!(context.recipient, Recipient::Kcp | Recipient::MountedKcp);
        let needs_user = self.tokens.others == OtherTokens::Refuse || self.refuses_anonymous && is_for_kcp;
        let anonymous =
            || Err(Status::unauthorized("the request has no bearer token and no client certificate"));
        match &identity.credential {
            Credential::None if needs_user => return anonymous(),
            Credential::Token(header) if needs_user && token_in(header).is_none() => return anonymous(),
            Credential::Token(token) => {
                if let Some(user) = self.tokens.user(token, context).await? {
                    identity.credential = relayed(headers, user, Basis::Token(token.clone()));
                }
            }
            // A token that could not be decoded is still a token.
            Credential::None if !context.recipient.may_get_token() => remove_tokens(headers),
            _ => {}
        }
        Ok(())
    }

    /// Whether the connection's certificate still proves `user`, as it did on this `basis`.
    pub fn still_accepts(&self, certificate: &ClientCertificate, user: &RelayedUser, basis: &Basis) -> bool {
        match basis {
            Basis::TrustedProxy => self.verdict(certificate).is_trusted_proxy,
            _ => self.verdict(certificate).user.as_ref() == Ok(user),
        }
    }

    /// Whether `token` has stopped being `user`'s. An outage does not count.
    pub async fn has_revoked(
        &self,
        token: &HeaderValue,
        user: &RelayedUser,
        context: TokenContext<'_>,
    ) -> bool {
        match self.tokens.user(token, context).await {
            Ok(now) => now.as_ref() != Some(user),
            Err(status) => status.code == StatusCode::UNAUTHORIZED,
        }
    }

    fn verdict(&self, certificate: &ClientCertificate) -> Verdict {
        certificate.verdict(self.id, |chain| Verdict {
            is_trusted_proxy: self.trusted_proxy.as_ref().is_some_and(|proxy| proxy.accepts(chain)),
            user: (self.client_ca.as_ref().ok_or("listen.clientCAFile is not set".to_owned()))
                .and_then(|ca| self.groups.relay(&certificate::user_in(chain, ca)?)),
        })
    }

    /// A user from the connection replaces any token. A certificate that cannot be relayed is ignored if there is a token.
    fn credential(
        &self,
        headers: &mut HeaderMap,
        user: Option<Result<(RelayedUser, Basis), String>>,
        is_kcp: bool,
    ) -> Result<Credential, Status> {
        let refusal = match user {
            None if self.sidecar_token.is_some() => return Ok(Credential::Sidecar),
            None => return Ok(Credential::from_headers(headers)),
            Some(Ok((user, basis))) if is_kcp => return Ok(relayed(headers, user, basis)),
            Some(Ok(_)) => {
                "vwproxy relays client certificates to kcp only; a plain cluster takes a token".into()
            }
            Some(Err(why)) => format!("vwproxy does not accept the client certificate: {why}"),
        };
        Some(Credential::from_headers(headers))
            .filter(|it| *it != Credential::None)
            .ok_or_else(|| Status::unauthorized(refusal))
    }
}

/// Puts `user` into `headers`, in place of any token.
fn relayed(headers: &mut HeaderMap, user: RelayedUser, basis: Basis) -> Credential {
    remove_tokens(headers);
    for (name, value) in user.iter() {
        headers.append(name, value.clone());
    }
    Credential::User(user, basis)
}

fn remove_tokens(headers: &mut HeaderMap) {
    headers.remove(AUTHORIZATION);
    let kept: Vec<&str> = websocket_protocols(headers).filter(|it| !it.starts_with(TOKEN_PROTOCOL)).collect();
    match HeaderValue::try_from(kept.join(", ")) {
        Ok(kept) if !kept.is_empty() => headers.insert(SEC_WEBSOCKET_PROTOCOL, kept),
        _ => headers.remove(SEC_WEBSOCKET_PROTOCOL),
    };
}
