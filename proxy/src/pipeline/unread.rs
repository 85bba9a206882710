//! Closes the connection or HTTP/2 stream of a client that stops reading a response.
//!
//! hyper does not poll a body whose client has stopped reading, so the body cannot notice that
//! itself. Instead it reports each frame to the task that runs the connection or stream, which has the timer.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::SizeHint;
use http_body_util::BodyExt;
use tokio::time::{Sleep, sleep};

use crate::api::{
    Body,
    body::{BoxError, Polled},
};

tokio::task_local! {
    /// The sequence number of the frame that the client has yet to read, or 0 if there is none.
    static UNREAD: Arc<AtomicU64>;
}

/// Runs an HTTP/1 connection or an HTTP/2 stream until a frame of a tracked body has been unread for `limit`.
pub async fn with_timeout(limit: Duration, serving: impl Future<Output = ()>) {
    let unread = Arc::new(AtomicU64::new(0));
    let mut serving = pin!(UNREAD.scope(unread.clone(), serving));
    let mut waiting: Option<(u64, Pin<Box<Sleep>>)> = None;
    poll_fn(|cx| {
        if serving.as_mut().poll(cx).is_ready() {
            return Poll::Ready(());
        }
        let frame = unread.load(Relaxed);
        waiting.take_if(|(awaited, _)| *awaited != frame);
        if frame == 0 {
            return Poll::Pending;
        }
        ready!(waiting.get_or_insert_with(|| (frame, Box::pin(sleep(limit)))).1.as_mut().poll(cx));
        tracing::debug!("cut off a client that left a response unread for {limit:?}");
        Poll::Ready(())
    })
    .await;
}

pub fn track(body: Body) -> Body {
    match UNREAD.try_with(Arc::clone) {
        Ok(unread) => {
            unread.store(1, Relaxed);
            TrackedBody { body, unread, frames: 1 }.boxed_unsync()
        }
        Err(_) => body,
    }
}

struct TrackedBody {
    body: Body,
    unread: Arc<AtomicU64>,
    frames: u64,
}

impl http_body::Body for TrackedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        self.frames += 1;
        self.unread.store(if polled.is_ready() { self.frames } else { 0 }, Relaxed);
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for TrackedBody {
    fn drop(&mut self) {
        self.unread.store(0, Relaxed);
    }
}
