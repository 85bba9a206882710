//! A request's body, which is read to its end if the response comes first.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::Version;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::{runtime::Handle, time::timeout};

use crate::api::{Body, Request, body};

const MAX_DISCARDED_BYTES: u64 = 64 << 10;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);

/// Dropping an unread body resets its HTTP/2 stream, and some clients, such as curl 7, then lose the response.
/// The stream counts towards its connection's limit until the body is discarded.
struct DiscardedOnDrop(Option<Incoming>);

pub fn wrap(request: http::Request<Incoming>) -> Request {
    let is_http2 = request.version() == Version::HTTP_2;
    request.map(|incoming| -> Body {
        let is_small = incoming.size_hint().upper().is_some_and(|size| size <= MAX_DISCARDED_BYTES);
        match is_http2 && is_small && !incoming.is_end_stream() {
            true => body::guarded(DiscardedOnDrop(Some(incoming)), ()),
            false => body::guarded(incoming, ()),
        }
    })
}

impl Drop for DiscardedOnDrop {
    fn drop(&mut self) {
        if let Some(mut incoming) = self.0.take().filter(|incoming| !incoming.is_end_stream())
            && let Ok(runtime) = Handle::try_current()
        {
            let discard = async move { while let Some(Ok(_)) = incoming.frame().await {} };
            runtime.spawn(async { timeout(DISCARD_TIMEOUT, discard).await });
        }
    }
}

impl http_body::Body for DiscardedOnDrop {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.0.as_mut().map_or(Poll::Ready(None), |incoming| Pin::new(incoming).poll_frame(cx))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map(Incoming::size_hint).unwrap_or_default()
    }
}
