//! Request and response bodies, either buffered or streamed from a task.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use http_body_util::{BodyExt, Empty, Full, combinators::UnsyncBoxBody};
use tokio::{
    sync::mpsc,
    time::{Sleep, sleep},
};

use crate::log::warn_once;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;
pub type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

pub fn empty() -> Body {
    Empty::new().map_err(|never| match never {}).boxed_unsync()
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// A body that a spawned task writes. The task is cancelled when the client disconnects.
///
/// Only `Ok` ends the body cleanly. An error or a panic aborts the response, so a
/// truncated body never looks complete.
pub fn streamed<F, E>(write: impl FnOnce(Writer) -> F) -> Body
where
    F: Future<Output = Result<(), E>> + Send + 'static,
    E: std::fmt::Display + Send,
{
    let (sender, receiver) = mpsc::channel(1);
    let work = write(Writer { sender: sender.clone() });
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = sender.closed() => {}
            outcome = work => match outcome {
                Ok(()) => drop(sender.send(Piece::End).await),
                Err(error) => warn_once(&format!("response aborted: {error}")),
            },
        }
    });
    Streamed { receiver, ended: false }.boxed_unsync()
}

pub struct Writer {
    sender: mpsc::Sender<Piece>,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the client stopped reading")]
pub struct Stalled;

impl Writer {
    /// Sends all of `bytes`, or none if cancelled.
    pub async fn send(&self, bytes: impl Into<Bytes>) -> Result<(), Stalled> {
        let bytes = bytes.into();
        if bytes.is_empty() {
            return Ok(());
        }
        self.sender.send(Piece::Data(bytes)).await.map_err(|_| Stalled)
    }
}

enum Piece {
    Data(Bytes),
    End,
}

struct Streamed {
    receiver: mpsc::Receiver<Piece>,
    ended: bool,
}

impl http_body::Body for Streamed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        if self.ended {
            return Poll::Ready(None);
        }
        Poll::Ready(match ready!(self.receiver.poll_recv(cx)) {
            Some(Piece::Data(bytes)) => Some(Ok(Frame::data(bytes))),
            Some(Piece::End) => {
                self.ended = true;
                None
            }
            None => Some(Err("the response was aborted".into())),
        })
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
