//! The `Authorization` and impersonation headers of a kubeconfig's user.

use std::future::ready;

use anyhow::{Context, anyhow};
use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderMap, HeaderValue, header::AUTHORIZATION};
use kube_client::{
    Config,
    client::{ConfigExt, middleware::AuthLayer},
};
use secrecy::ExposeSecret;
use tower::{Layer, Service, ServiceExt, util::BoxCloneSyncService};

use super::Error;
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
    /// Any other source that kube-client supports, such as an exec plugin. It refreshes the token itself.
    Kube(AuthLayer),
}

impl Credentials {
    pub async fn new(config: &Config) -> anyhow::Result<Self> {
        let token = match &config.auth_info.token {
            Some(token) => Token::Fixed(Some(bearer(token.expose_secret())?)),
            // The cause is dropped, since it can quote the plugin's output, which may hold a token.
            None => config
                .auth_layer()
                .map_err(|_| anyhow!("the user's credential plugin failed; try it with kubectl"))?
                .map_or(Token::Fixed(None), Token::Kube),
        };
        let impersonation = headers_added_by(&config.extra_headers_layer()?).await.unwrap_or_default();
        Ok(Self { token, impersonation })
    }

    pub fn impersonates(&self) -> bool {
        !self.impersonation.is_empty()
    }

    pub async fn authorization(&self) -> Result<Option<HeaderValue>, Error> {
        match &self.token {
            Token::Fixed(token) => Ok(token.clone()),
            Token::Kube(layer) => match headers_added_by(layer).await {
                Some(mut headers) => Ok(headers.remove(AUTHORIZATION)),
                None => Err(Error::Unreachable("cannot refresh its credentials: the plugin failed".into())),
            },
        }
    }

    pub async fn apply(&self, headers: &mut HeaderMap) -> Result<(), Error> {
        if let Some(authorization) = self.authorization().await? {
            headers.insert(AUTHORIZATION, authorization);
        }
        if self.impersonates() {
            headers.extend(self.impersonation.clone());
        }
        Ok(())
    }
}

pub fn bearer(token: &str) -> anyhow::Result<HeaderValue> {
    let value = HeaderValue::try_from(format!("Bearer {token}"));
    let mut value =
        value.ok().context("the token has a line break or another character that HTTP forbids")?;
    value.set_sensitive(true);
    Ok(value)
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
