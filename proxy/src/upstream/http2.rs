//! One HTTP/2 connection to a server. hyper's client would add two tasks to each request's way.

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
/// Room for every stream's window, so that unread responses cannot starve the others.
const CONNECTION_WINDOW: u32 = STREAM_WINDOW * (MAX_STREAMS as u32 + 1);
const MAX_FRAME: u32 = 64 << 10;

pub type Sender = SendRequest<Bytes>;

pub struct Failure {
    pub error: h2::Error,
    /// The request never left, or the server promises that it did not process it.
    pub is_unprocessed: bool,
}

/// Also gives a permit for each stream, which are closed with the connection. `slot` is kept until then.
pub async fn handshake(
    stream: Stream,
    slot: impl Send + 'static,
) -> Result<(Sender, Arc<Semaphore>), BoxError> {
    let (stream, cork) = corked(stream);
    let (sender, mut connection) = h2::client::Builder::new()
        .enable_push(false)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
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
            // The limit arrives in the server's SETTINGS.
            (_, 0) => Poll::Pending,
            (_, limit) => Poll::Ready(Ok(limit)),
        },
    };
    let streams = Arc::new(Semaphore::new(poll_fn(&mut step).await?.min(MAX_STREAMS)));
    let (permits, pings) = (streams.clone(), connection.ping_pong().ok_or("the connection has no pings")?);
    tokio::spawn(async move {
        let mut silent = pin!(silent(pings, &cork));
        poll_fn(|cx| {
            let has_ended = silent.as_mut().poll(cx).is_ready()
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

/// Returns once the server neither answers a ping nor sends anything else.
async fn silent(mut pings: PingPong, cork: &Cork<Stream>) {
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

/// `head` has a path and query for its URI. `guard` is kept for as long as the answer's body.
pub fn send<G: Send + Unpin + 'static>(
    sender: &mut Sender,
    server: &Authority,
    head: &Parts,
    content: Body,
    guard: G,
) -> Result<impl Future<Output = Result<Response, Failure>> + use<G>, Failure> {
    let mut request = http::Request::from_parts(head.clone(), ());
    let mut uri = std::mem::take(request.uri_mut()).into_parts();
    (uri.scheme, uri.authority) = (Some(Scheme::HTTPS), Some(server.clone()));
    *request.uri_mut() = Uri::from_parts(uri).expect("it has all three parts");
    *request.version_mut() = Version::HTTP_2;
    let is_empty = content.is_end_stream();
    let takes_body = !is_empty || matches!(head.method, Method::POST | Method::PUT | Method::PATCH);
    if let Some(length) = content.size_hint().exact().filter(|_| takes_body) {
        request.headers_mut().entry(CONTENT_LENGTH).or_insert(length.into());
    }
    let (answer, stream) =
        sender.send_request(request, is_empty).map_err(|error| Failure { error, is_unprocessed: true })?;
    let sending = (!is_empty).then(|| AbortOnDropHandle::new(tokio::spawn(pipe(content, stream))));
    Ok(answer.map(|answer| {
        let (head, stream) = answer.map_err(Failure::after_sending)?.into_parts();
        let left = length(&head.headers).filter(|_| !stream.is_end_stream());
        Ok(Response::from_parts(
            head,
            Received { stream, left, has_all_data: false, _held: (sending, guard) }.boxed_unsync(),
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

/// A body that fails resets the stream, so that the server never takes a part for the whole.
async fn pipe(mut content: Body, mut stream: SendStream<Bytes>) -> Option<()> {
    loop {
        let frame = match select(content.frame(), poll_fn(|cx| stream.poll_reset(cx))).await {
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
        // h2 would buffer without bound.
        stream.reserve_capacity(1);
        while stream.capacity() == 0 {
            poll_fn(|cx| stream.poll_capacity(cx)).await?.ok()?;
        }
        let is_last = content.is_end_stream();
        stream.send_data(data, is_last).ok().filter(|()| !is_last)?;
    }
}

struct Received<G> {
    stream: RecvStream,
    left: Option<u64>,
    has_all_data: bool,
    _held: G,
}

impl<G: Unpin> http_body::Body for Received<G> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        if !self.has_all_data
            && let Some(data) = ready!(self.stream.poll_data(cx)).transpose()?
        {
            // Fails only for a stream that has closed.
            drop(self.stream.flow_control().release_capacity(data.len()));
            self.left = self.left.map(|left| left.saturating_sub(data.len() as u64));
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        self.has_all_data = true;
        Poll::Ready(ready!(self.stream.poll_trailers(cx))?.map(|trailers| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.left.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}
