//! A body that a task writes. A channel would cost every idle watch 2 KB, and could not say whether the
//! client is waiting for more.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http_body::Frame;
use http_body_util::BodyExt;
use tokio_util::task::AbortOnDropHandle;

use super::{Body, BoxError, Pieces, Polled};
use crate::{log::warn_once, sync::lock};

/// What the task has written and the client has not taken.
#[derive(Default)]
struct Slot {
    pieces: Pieces,
    /// Set while the client has taken everything, and waits for more.
    reader: Option<Waker>,
    writer: Option<Waker>,
}

pub struct Writer(Arc<Mutex<Slot>>);

struct Streamed {
    slot: Arc<Mutex<Slot>>,
    /// Gives whether the body is complete. `None` once that has been read.
    task: Option<AbortOnDropHandle<bool>>,
}

/// Runs `write` in a task, which is cancelled when the client disconnects.
///
/// Only `Ok` ends the body cleanly. An error or a panic aborts the response, so a
/// truncated body never looks complete.
pub fn streamed<F, E>(write: impl FnOnce(Writer) -> F) -> Body
where
    F: Future<Output = Result<(), E>> + Send + 'static,
    E: std::fmt::Display + Send,
{
    let slot = Arc::<Mutex<Slot>>::default();
    let log = |error: E| warn_once(&format!("response aborted: {error}"));
    let task = tokio::spawn(write(Writer(slot.clone())).map(move |outcome| outcome.map_err(log).is_ok()));
    Streamed { slot, task: Some(AbortOnDropHandle::new(task)) }.boxed_unsync()
}

impl Writer {
    /// Waits until the client wants more. Output that is built only then is never held for a client that
    /// does not read.
    pub fn ready(&self) -> impl Future<Output = ()> {
        self.when(|slot| slot.reader.is_some())
    }

    /// Sends all of `pieces`, or none if cancelled.
    pub async fn send(&self, pieces: impl Into<Pieces>) {
        let pieces = pieces.into();
        if pieces.is_empty() {
            return;
        }
        self.when(|slot| slot.pieces.is_empty()).await;
        let mut slot = lock(&self.0);
        slot.pieces = pieces;
        slot.reader.take().into_iter().for_each(Waker::wake);
    }

    fn when(&self, is_met: impl Fn(&Slot) -> bool) -> impl Future<Output = ()> {
        poll_fn(move |cx| {
            let mut slot = lock(&self.0);
            if is_met(&slot) {
                return Poll::Ready(());
            }
            slot.writer = Some(cx.waker().clone());
            Poll::Pending
        })
    }
}

impl http_body::Body for Streamed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let Self { slot, task } = &mut *self;
        let Some(running) = task else { return Poll::Ready(None) };
        let mut slot = lock(slot);
        let frame = slot.pieces.next_frame();
        if slot.pieces.is_empty() {
            slot.writer.take().into_iter().for_each(Waker::wake);
        }
        if let Some(frame) = frame {
            return Poll::Ready(Some(Ok(Frame::data(frame))));
        }
        slot.reader = Some(cx.waker().clone());
        // The slot stays locked, so a task that ends just now has written nothing more.
        let outcome = std::task::ready!(Pin::new(running).poll(cx));
        *task = None;
        Poll::Ready((!matches!(outcome, Ok(true))).then(|| Err("the response was aborted".into())))
    }
}
