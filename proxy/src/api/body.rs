//! Request and response bodies, whole or streamed from a task.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::Frame;
use http_body_util::{BodyExt, Empty, Full, StreamBody, combinators::UnsyncBoxBody};
use tokio::sync::mpsc::{self, error::SendTimeoutError};
use tokio_util::sync::CancellationToken;

use crate::log::warn_once;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;

/// How long a client may leave a rewritten response unread.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

tokio::task_local! {
    /// Drops the HTTP/1 connection or the HTTP/2 stream that is being served. hyper does not
    /// poll a body whose client has stopped reading, so the body cannot abort it by itself.
    static HANG_UP: CancellationToken;
}

/// Runs a connection or a stream so that a body written for it can cut it off.
pub async fn until_stalled(serving: impl Future<Output = ()>) {
    let hang_up = CancellationToken::new();
    HANG_UP.scope(hang_up.clone(), hang_up.run_until_cancelled(serving)).await;
}

pub fn empty() -> Body {
    Empty::new().map_err(|never| match never {}).boxed_unsync()
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// A body written by its own task, which is dropped when the client leaves.
///
/// Only `Ok` ends the body cleanly. An error or a panic aborts the response, so a
/// short answer never looks whole.
pub fn streamed<F, E>(write: impl FnOnce(Writer) -> F) -> Body
where
    F: Future<Output = Result<(), E>> + Send + 'static,
    E: std::fmt::Display + Send,
{
    let (sender, receiver) = mpsc::channel(1);
    let work = write(Writer { sender: sender.clone(), hang_up: HANG_UP.try_with(Clone::clone).ok() });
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
    hang_up: Option<CancellationToken>,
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
        match self.sender.send_timeout(Piece::Data(bytes), STALL_TIMEOUT).await {
            Err(SendTimeoutError::Timeout(_)) => {
                self.hang_up.as_ref().inspect(|hang_up| hang_up.cancel());
                Err(Stalled)
            }
            sent => sent.map_err(|_| Stalled),
        }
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

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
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

/// `body` until `trigger`. Then `last_line` ends it if it stands between two lines; else it is aborted.
pub fn ended_by(
    body: Body,
    trigger: impl Future<Output = ()> + Send + 'static,
    last_line: Option<String>,
) -> Body {
    let start = Some((body, Box::pin(trigger), last_line, true));
    let frames = futures_util::stream::unfold(start, async |state| {
        let (mut body, mut trigger, last_line, between_lines) = state?;
        let frame = tokio::select! {
            biased;
            () = &mut trigger => {
                let last = last_line.filter(|_| between_lines).map(|line| Frame::data(line.into()));
                return Some((last.ok_or_else(|| "the response was aborted".into()), None));
            }
            frame = body.frame() => frame?,
        };
        let last_byte = frame.as_ref().ok().and_then(|frame| frame.data_ref()?.last().copied());
        Some((frame, Some((body, trigger, last_line, last_byte.map_or(between_lines, |byte| byte == b'\n')))))
    });
    StreamBody::new(frames).boxed_unsync()
}

/// Keeps `guard` alive for as long as `body` is.
pub fn guarded<B, G>(body: B, guard: G) -> Body
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    G: Send + 'static,
{
    body.map_err(move |error| {
        let _held = &guard;
        error.into()
    })
    .boxed_unsync()
}
