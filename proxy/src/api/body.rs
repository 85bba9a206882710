//! Request and response bodies, either buffered or streamed from a task.

mod pieces;
mod streamed;

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use http_body_util::{BodyExt, Empty, Full, StreamBody, combinators::UnsyncBoxBody};
pub use pieces::Pieces;
pub use streamed::{Writer, streamed};
use tokio::time::{Sleep, sleep};

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;
pub type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

pub fn empty() -> Body {
    Empty::new().map_err(|never| match never {}).boxed_unsync()
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// A body whose parts are built as the client asks for them. An error aborts the response.
pub fn on_demand<E: Into<BoxError>>(parts: impl Iterator<Item = Result<Pieces, E>> + Send + 'static) -> Body {
    let frames = parts.flat_map(|part| {
        let (mut pieces, error) =
            part.map_or_else(|error| (Pieces::default(), Some(error.into())), |it| (it, None));
        std::iter::from_fn(move || pieces.next_frame())
            .map(|frame| Ok(Frame::data(frame)))
            .chain(error.map(Err))
    });
    StreamBody::new(futures_util::stream::iter(frames)).boxed_unsync()
}

/// The bytes that a watch would keep in memory if its client stopped reading now. It is an extension of
/// the responses that know this.
#[derive(Clone)]
pub struct Backlog(Arc<AtomicUsize>);

impl Backlog {
    /// The bytes that an unread response from upstream can hold: its flow-control window, and the parts
    /// of it that are being rewritten.
    pub const OF_UPSTREAM_RESPONSE: usize = 512 << 10;

    pub fn new() -> Self {
        Self(Arc::new(Self::OF_UPSTREAM_RESPONSE.into()))
    }

    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn set(&self, bytes: usize) {
        self.0.store(bytes, Relaxed);
    }
}

/// Aborts `body`, and calls `on_timeout`, when a frame takes longer than `limit`.
pub fn with_idle_timeout(
    body: Body,
    limit: Duration,
    on_timeout: impl Fn() + Send + Unpin + 'static,
) -> Body {
    IdleTimeoutBody { body, limit, on_timeout, waiting: None }.boxed_unsync()
}

struct IdleTimeoutBody<F> {
    body: Body,
    limit: Duration,
    on_timeout: F,
    waiting: Option<Pin<Box<Sleep>>>,
}

impl<F: Fn() + Unpin> http_body::Body for IdleTimeoutBody<F> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let Self { body, limit, on_timeout, waiting } = &mut *self;
        if let Poll::Ready(frame) = Pin::new(body).poll_frame(cx) {
            *waiting = None;
            return Poll::Ready(frame);
        }
        ready!(waiting.get_or_insert_with(|| Box::pin(sleep(*limit))).as_mut().poll(cx));
        on_timeout();
        Poll::Ready(Some(Err(format!("the body was silent for {limit:?}").into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Keeps `guard` alive for as long as `body` is.
pub fn guarded(
    body: impl http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    guard: impl Send + 'static,
) -> Body {
    guarded_unboxed(body, guard).boxed_unsync()
}

pub fn guarded_unboxed(
    body: impl http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    guard: impl Send + 'static,
) -> impl http_body::Body<Data = Bytes, Error = BoxError> + Send + 'static {
    body.map_err(move |error| {
        let _held = &guard;
        error.into()
    })
}
