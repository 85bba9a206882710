//! The `Authorization` and impersonation headers of a kubeconfig's user.

use std::{future::ready, sync::Arc};

use anyhow::anyhow;
use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderMap, HeaderValue, header::AUTHORIZATION};
use kube_client::{
    Config,
    client::{ConfigExt, middleware::AuthLayer},
};
use secrecy::ExposeSecret;
use tower::{Layer, Service, ServiceExt, util::BoxCloneSyncService};

use super::{
    Error, bearer,
    plugin::{Issued, Plugin},
};
use crate::api::{
    Request,
    body::{self, BoxError},
};

pub struct Credentials {
    token: Token,
    impersonation: HeaderMap,
}

enum Token {
    Fixed(Option<HeaderValue>),
    Plugin(Arc<Plugin>),
    /// A user name and password, or an `auth-provider`, which kube-client turns into a header.
    Kube(AuthLayer),
}

impl Credentials {
    pub async fn new(config: &Config) -> anyhow::Result<Self> {
        let mut config = config.clone();
        let (exec, user) = (config.auth_info.exec.take(), &config.auth_info);
        // As in client-go, a plugin is not run for a user who has any other credential.
        let has_other =
            user.client_certificate_data.is_some() || user.username.is_some() || user.auth_provider.is_some();
        let token = match (&user.token, exec) {
            (Some(token), _) => Token::Fixed(Some(bearer(token.expose_secret())?)),
            (None, Some(exec)) if !has_other => {
                Token::Plugin(Plugin::shared(&exec, config.disable_compression)?)
            }
            // The cause is dropped, since it can quote a command's output, which may hold a token.
            (None, _) => config
                .auth_layer()
                .map_err(|_| anyhow!("the user's auth-provider gives no token; use an exec plugin"))?
                .map_or(Token::Fixed(None), Token::Kube),
        };
        let impersonation = headers_added_by(&config.extra_headers_layer()?).await.unwrap_or_default();
        Ok(Self { token, impersonation })
    }

    pub fn impersonates(&self) -> bool {
        !self.impersonation.is_empty()
    }

    pub fn plugin(&self) -> Option<&Arc<Plugin>> {
        if let Token::Plugin(plugin) = &self.token { Some(plugin) } else { None }
    }

    pub async fn authorization(&self) -> Result<Option<HeaderValue>, Error> {
        Ok(self.current().await?.0)
    }

    /// Sets the user's headers. Returns the plugin's credential that they come from, if the user has a plugin.
    pub async fn apply(&self, headers: &mut HeaderMap) -> Result<Option<Arc<Issued>>, Error> {
        let (authorization, issued) = self.current().await?;
        if let Some(authorization) = authorization {
            headers.insert(AUTHORIZATION, authorization);
        }
        if self.impersonates() {
            headers.extend(self.impersonation.clone());
        }
        Ok(issued)
    }

    async fn current(&self) -> Result<(Option<HeaderValue>, Option<Arc<Issued>>), Error> {
        match &self.token {
            Token::Fixed(token) => Ok((token.clone(), None)),
            Token::Plugin(plugin) => {
                plugin.credential().await.map(|issued| (issued.token.clone(), Some(issued)))
            }
            Token::Kube(layer) => match headers_added_by(layer).await {
                Some(mut headers) => Ok((headers.remove(AUTHORIZATION), None)),
                None => Err(Error::Unreachable("cannot refresh the token of its auth-provider".into())),
            },
        }
    }
}

type Echo = BoxCloneSyncService<Request, http::Response<HeaderMap>, BoxError>;

/// Returns the headers that `layer` adds to a request. kube-client exposes its token sources only as tower
/// layers, so this runs the layer over a service that returns the request's headers.
fn headers_added_by<L>(layer: &L) -> BoxFuture<'static, Option<HeaderMap>>
where
    L: Layer<Echo>,
    L::Service: Service<Request, Response = http::Response<HeaderMap>, Future: Send> + Send + 'static,
{
    let echo =
        tower::service_fn(|request: Request| ready(Ok(http::Response::new(request.into_parts().0.headers))));
    let echoed = layer.layer(Echo::new(echo)).oneshot(Request::new(body::empty()));
    Box::pin(echoed.map(|response| Some(response.ok()?.into_body())))
}
