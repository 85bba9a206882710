//! Compresses large responses that the proxy has written. Upstream compresses those that are only forwarded.

use std::{convert::Infallible, future::ready};

use futures_util::{FutureExt, StreamExt, stream};
use http::{HeaderValue, StatusCode, header};
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use tower::{ServiceExt, service_fn};
use tower_http::{CompressionLevel, compression::Compression};

use crate::api::{Response, Status, body};

/// The API server's own threshold.
const MIN_BYTES: usize = 128 << 10;

/// Reads enough of the body to know whether it is large, since tower-http takes every stream for large.
pub async fn compress_if_large(response: Response, accept_encoding: HeaderValue) -> Result<Response, Status> {
    let (mut head, mut rest) = response.into_parts();
    head.headers.append(header::VARY, HeaderValue::from_static("Accept-Encoding"));
    let mut start = Vec::new();
    while start.len() < MIN_BYTES {
        let broken = |error| {
            Status::new(StatusCode::BAD_GATEWAY, format!("vwproxy: upstream's answer failed: {error}"))
        };
        match rest.frame().await.transpose().map_err(broken)? {
            Some(frame) => start.extend_from_slice(&frame.into_data().unwrap_or_default()),
            None => return Ok(Response::from_parts(head, body::full(start))),
        }
    }
    let whole = stream::iter([Ok(Frame::data(start.into()))]).chain(BodyStream::new(rest));
    Ok(compress(Response::from_parts(head, StreamBody::new(whole).boxed_unsync()), accept_encoding))
}

/// Runs tower-http's negotiation and encoder around a service that only returns `response`.
fn compress(response: Response, accept_encoding: HeaderValue) -> Response {
    let (code, mut response) = (response.status(), Some(response));
    let inner = service_fn(move |_| ready(Ok::<_, Infallible>(response.take().expect("it is called once"))));
    let mut request = http::Request::new(());
    request.headers_mut().insert(header::ACCEPT_ENCODING, accept_encoding);
    let compressing = Compression::new(inner).quality(CompressionLevel::Fastest).oneshot(request);
    let Ok(mut response) = compressing.now_or_never().expect("the inner service is always ready");
    // tower-http sends 406 if the client accepts neither gzip nor identity, which an API server ignores.
    *response.status_mut() = code;
    response.map(BodyExt::boxed_unsync)
}
