//! Lets the pages of `listen.corsOrigins` call the proxy from a browser, with the headers of kcp-front-proxy.

use std::convert::Infallible;

use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderName, Method, StatusCode, header};
use regex::RegexSet;
use tower::{Layer, Service, service_fn};
use tower_http::cors::{AllowOrigin, CorsLayer};

use crate::api::{Request, Response};

const METHODS: [Method; 6] =
    [Method::POST, Method::GET, Method::OPTIONS, Method::PUT, Method::DELETE, Method::PATCH];
const HEADERS: [&str; 7] = [
    "content-type",
    "content-length",
    "accept-encoding",
    "x-csrf-token",
    "authorization",
    "x-requested-with",
    "if-modified-since",
];

pub struct Cors {
    origins: RegexSet,
    layer: CorsLayer,
}

impl Cors {
    /// `None` if there are no origins.
    pub fn new(origins: &[String]) -> Result<Option<Self>, regex::Error> {
        if origins.is_empty() {
            return Ok(None);
        }
        let layer = CorsLayer::new()
            .allow_origin(AllowOrigin::mirror_request())
            .allow_credentials(true)
            .allow_methods(METHODS)
            .allow_headers(HEADERS.map(HeaderName::from_static))
            .expose_headers([header::DATE]);
        Ok(Some(Self { origins: RegexSet::new(origins)?, layer }))
    }

    /// Only these requests go through `serve`, since the layer would answer every OPTIONS itself.
    pub fn allows(&self, request: &Request) -> bool {
        let origin = request.headers().get(header::ORIGIN).and_then(|origin| origin.to_str().ok());
        origin.is_some_and(|origin| self.origins.is_match(origin))
    }

    /// Answers a preflight request, which has no credential. Any other goes to `next`.
    /// Not an `async fn`, since rustc cannot prove the service `Send` across an `await`.
    pub fn serve<'a, F: Future<Output = Response> + Send + 'a>(
        &self,
        request: Request,
        mut next: impl FnMut(Request) -> F,
    ) -> BoxFuture<'a, Response> {
        let is_preflight = request.method() == Method::OPTIONS;
        let mut service = self.layer.layer(service_fn(move |request| next(request).map(Ok::<_, Infallible>)));
        // The service is always ready, so it needs no `poll_ready`.
        Box::pin(service.call(request).map(move |Ok(mut response)| {
            if is_preflight {
                *response.status_mut() = StatusCode::NO_CONTENT;
            }
            response
        }))
    }
}
