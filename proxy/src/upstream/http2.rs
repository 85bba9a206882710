//! One HTTP/2 connection to a server. It uses h2 directly, since hyper's client would pass each request
//! through two more tasks.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{Either, select},
};
use h2::{Ping, PingPong, Reason, RecvStream, SendStream, client::SendRequest};
use http::{
    HeaderMap, Method, Uri, Version,
    header::CONTENT_LENGTH,
    request::Parts,
    uri::{Authority, Scheme},
};
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::dial::Stream;
use crate::{
    api::{
        Body, Response,
        body::{BoxError, Polled},
    },
    socket::{Cork, corked},
};

const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_STREAMS: usize = 100;
const STREAM_WINDOW: u32 = 256 << 10;
/// Larger than all stream windows together, so that unread responses cannot block the other streams.
const CONNECTION_WINDOW: u32 = STREAM_WINDOW * (MAX_STREAMS as u32 + 1);
/// h2 charges each unread DATA frame 256 bytes less its size, and closes the connection when this is spent.
/// It allows for windows that are all full of 64-byte frames, which is less than any watch event takes.
const SMALL_FRAME_BUDGET: usize = 3 * CONNECTION_WINDOW as usize;
const MAX_FRAME: u32 = 64 << 10;

pub type RequestSender = SendRequest<Bytes>;

pub struct Failure {
    pub error: h2::Error,
    /// Whether the request was never sent, or the server guarantees that it did not process it.
    pub is_unprocessed: bool,
}

/// Starts HTTP/2 on `stream`. Returns the sender, and a semaphore with one permit for each stream that may be
/// open. When the connection ends, the semaphore is closed and `slot` is dropped.
pub async fn handshake(
    stream: Stream,
    slot: impl Send + 'static,
) -> Result<(RequestSender, Arc<Semaphore>), BoxError> {
    let (stream, cork) = corked(stream);
    let (sender, mut connection) = h2::client::Builder::new()
        .enable_push(false)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .data_frame_budget(SMALL_FRAME_BUDGET)
        .max_frame_size(MAX_FRAME)
        .max_header_list_size(1 << 20)
        .initial_max_send_streams(0)
        .handshake(stream)
        .await?;
    let mut step = |cx: &mut Context<'_>| match Pin::new(&mut connection).poll(cx) {
        Poll::Ready(ended) => Poll::Ready(Err(
            ended.map_or_else(BoxError::from, |()| "the server closed the connection".into())
        )),
        Poll::Pending => match (cork.pull(cx), connection.max_concurrent_send_streams()) {
            (Poll::Ready(error), _) => Poll::Ready(Err(error.into())),
            // The stream limit is 0 until the server's SETTINGS frame arrives.
            (_, 0) => Poll::Pending,
            (_, limit) => Poll::Ready(Ok(limit)),
        },
    };
    let streams = Arc::new(Semaphore::new(poll_fn(&mut step).await?.min(MAX_STREAMS)));
    let (permits, pings) = (streams.clone(), connection.ping_pong().ok_or("the connection has no pings")?);
    tokio::spawn(async move {
        let mut until_unresponsive = pin!(until_unresponsive(pings, &cork));
        poll_fn(|cx| {
            let has_ended = until_unresponsive.as_mut().poll(cx).is_ready()
                || Pin::new(&mut connection).poll(cx).is_ready()
                || cork.pull(cx).is_ready();
            if has_ended { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        permits.close();
        drop(slot);
    });
    Ok((sender, streams))
}

/// Pings the server, and returns once it neither replies to a ping nor sends anything else.
async fn until_unresponsive(mut pings: PingPong, cork: &Cork<Stream>) {
    loop {
        sleep(PING_INTERVAL).await;
        cork.has_read();
        let mut pong = pin!(pings.ping(Ping::opaque()));
        while timeout(PING_TIMEOUT, &mut pong).await.is_err() {
            if !cork.has_read() {
                return;
            }
        }
    }
}

/// Starts a request, and returns the future of its response. The URI in `head` is only a path and query.
/// `guard` is held until the response's body is dropped.
pub fn send<G: Send + Unpin + 'static>(
    sender: &mut RequestSender,
    server: &Authority,
    head: &Parts,
    body: Body,
    guard: G,
) -> Result<impl Future<Output = Result<Response, Failure>> + use<G>, Failure> {
    let mut request = http::Request::from_parts(head.clone(), ());
    let mut uri = std::mem::take(request.uri_mut()).into_parts();
    (uri.scheme, uri.authority) = (Some(Scheme::HTTPS), Some(server.clone()));
    *request.uri_mut() = Uri::from_parts(uri).expect("it has all three parts");
    *request.version_mut() = Version::HTTP_2;
    let is_empty = body.is_end_stream();
    let takes_body = !is_empty || matches!(head.method, Method::POST | Method::PUT | Method::PATCH);
    if let Some(length) = body.size_hint().exact().filter(|_| takes_body) {
        request.headers_mut().entry(CONTENT_LENGTH).or_insert(length.into());
    }
    let (response, stream) =
        sender.send_request(request, is_empty).map_err(|error| Failure { error, is_unprocessed: true })?;
    let sending = (!is_empty).then(|| AbortOnDropHandle::new(tokio::spawn(send_body(body, stream))));
    Ok(response.map(|response| {
        let (head, stream) = response.map_err(Failure::after_sending)?.into_parts();
        let remaining = length(&head.headers).filter(|_| !stream.is_end_stream());
        Ok(Response::from_parts(
            head,
            ResponseBody { stream, remaining, has_all_data: false, _guard: (sending, guard) }.boxed_unsync(),
        ))
    }))
}

fn length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

impl Failure {
    fn after_sending(error: h2::Error) -> Self {
        // A graceful GOAWAY fails only the streams that the server promises not to process.
        let is_unprocessed = match error.reason() {
            Some(Reason::NO_ERROR) => error.is_go_away() && error.is_remote(),
            reason => reason == Some(Reason::REFUSED_STREAM),
        };
        Self { error, is_unprocessed }
    }
}

/// Sends a request's body. If reading the body fails, the stream is reset, so the server never takes a
/// truncated body for a complete one.
async fn send_body(mut body: Body, mut stream: SendStream<Bytes>) -> Option<()> {
    loop {
        let frame = match select(body.frame(), poll_fn(|cx| stream.poll_reset(cx))).await {
            Either::Left((frame, _)) => frame,
            Either::Right(_) => return None,
        };
        let data = match frame.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(data))) => data,
            Some(Ok(Err(trailers))) => return stream.send_trailers(trailers.into_trailers().ok()?).ok(),
            Some(Err(_)) => {
                stream.send_reset(Reason::CANCEL);
                return None;
            }
            None => return stream.send_data(Bytes::new(), true).ok(),
        };
        // Waits for flow-control capacity first, since h2 would otherwise buffer the data without limit.
        stream.reserve_capacity(1);
        while stream.capacity() == 0 {
            poll_fn(|cx| stream.poll_capacity(cx)).await?.ok()?;
        }
        let is_last = body.is_end_stream();
        stream.send_data(data, is_last).ok().filter(|()| !is_last)?;
    }
}

/// A response's body.
struct ResponseBody<G> {
    stream: RecvStream,
    /// The bytes that are still to come, if the response has a `Content-Length`.
    remaining: Option<u64>,
    has_all_data: bool,
    _guard: G,
}

impl<G: Unpin> http_body::Body for ResponseBody<G> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        if !self.has_all_data
            && let Some(data) = ready!(self.stream.poll_data(cx)).transpose()?
        {
            // Fails only for a stream that has closed.
            drop(self.stream.flow_control().release_capacity(data.len()));
            self.remaining = self.remaining.map(|remaining| remaining.saturating_sub(data.len() as u64));
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        self.has_all_data = true;
        Poll::Ready(ready!(self.stream.poll_trailers(cx))?.map(|trailers| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.remaining.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}
