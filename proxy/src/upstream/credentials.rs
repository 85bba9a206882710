//! The headers that prove a kubeconfig user's identity.

use std::{
    future::ready,
    path::{Path, PathBuf},
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow};
use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderMap, HeaderValue, header::AUTHORIZATION};
use kube_client::{
    Config,
    client::{ConfigExt, middleware::AuthLayer},
};
use tower::{Layer, Service, ServiceExt, util::BoxCloneSyncService};

use super::Error;
use crate::{
    api::{
        Request,
        body::{self, BoxError},
    },
    sync::lock,
};

const TOKEN_FILE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Credentials {
    token: Token,
    impersonation: HeaderMap,
}

#[derive(Default)]
enum Token {
    #[default]
    None,
    /// kube's own reader keeps a trailing newline, which no header can hold.
    File {
        path: PathBuf,
        last: Mutex<(HeaderValue, Instant)>,
    },
    Kube(AuthLayer),
}

impl Credentials {
    pub async fn new(config: &Config) -> anyhow::Result<Self> {
        let user = &config.auth_info;
        if let Some(token) = &user.token {
            // kube panics on a token that no header can hold.
            bearer(secrecy::ExposeSecret::expose_secret(token))
                .context("the token has a line break or another character that HTTP forbids")?;
        }
        let token = match &user.token_file {
            Some(path) => {
                let path = PathBuf::from(path);
                Token::File { last: Mutex::new((read_token(&path)?, Instant::now())), path }
            }
            // The cause can quote a plugin's output.
            None => match config
                .auth_layer()
                .map_err(|_| anyhow!("the user's credential plugin failed; try it with kubectl"))?
            {
                Some(layer) => Token::Kube(layer),
                None => Token::None,
            },
        };
        let impersonation = headers_added_by(&config.extra_headers_layer()?).await.unwrap_or_default();
        Ok(Self { token, impersonation })
    }

    pub fn impersonates(&self) -> bool {
        !self.impersonation.is_empty()
    }

    pub async fn authorization(&self) -> Result<Option<HeaderValue>, Error> {
        match &self.token {
            Token::None => Ok(None),
            Token::File { path, last } => {
                let mut last = lock(last);
                if last.1.elapsed() > TOKEN_FILE_INTERVAL {
                    // A file that is being replaced keeps its last good token.
                    *last = (read_token(path).unwrap_or_else(|_| last.0.clone()), Instant::now());
                }
                Ok(Some(last.0.clone()))
            }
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

fn read_token(path: &Path) -> anyhow::Result<HeaderValue> {
    let token = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    bearer(token.trim())
        .filter(|_| !token.trim().is_empty())
        .with_context(|| format!("{} holds no token", path.display()))
}

fn bearer(token: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {token}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

type Echo = BoxCloneSyncService<Request, http::Response<HeaderMap>, BoxError>;

/// kube exposes its token sources only as tower layers, so run one over an echo.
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
