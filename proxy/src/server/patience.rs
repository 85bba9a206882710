//! Lets go of clients that ask for nothing, or leave an answer unread.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::SizeHint;
use http_body_util::BodyExt;
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use crate::{
    api::{
        Body,
        body::{BoxError, Polled},
    },
    sync::lock,
};

tokio::task_local! {
    /// The number of the frame that waits for the client, or 0 if none does.
    static UNREAD: Arc<AtomicU64>;
}

/// Runs an HTTP/1 connection or an HTTP/2 stream until a frame of a `watched` body is unread for
/// `limit`. hyper does not poll a body whose client has stopped reading, so the body cannot tell.
pub async fn until_unread(limit: Duration, serving: impl Future<Output = ()>) {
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
        tracing::debug!("cut off a client that left an answer unread for {limit:?}");
        Poll::Ready(())
    })
    .await;
}

pub fn watched(body: Body) -> Body {
    match UNREAD.try_with(Arc::clone) {
        Ok(unread) => {
            unread.store(1, Relaxed);
            Watched { body, unread, frames: 1 }.boxed_unsync()
        }
        Err(_) => body,
    }
}

struct Watched {
    body: Body,
    unread: Arc<AtomicU64>,
    frames: u64,
}

impl http_body::Body for Watched {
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

impl Drop for Watched {
    fn drop(&mut self) {
        self.unread.store(0, Relaxed);
    }
}

/// A connection's open requests, and when the last one ended.
#[derive(Default)]
pub struct Activity(Mutex<(usize, Option<Instant>)>);

pub struct Busy(Arc<Activity>);

impl Activity {
    pub fn begin(self: &Arc<Self>) -> Busy {
        lock(&self.0).0 += 1;
        Busy(self.clone())
    }

    /// Returns once no request has been open for `limit`, or none has come within `first`.
    pub async fn idle(&self, first: Duration, limit: Duration) {
        let start = Instant::now();
        loop {
            let deadline = match *lock(&self.0) {
                (0, None) => start + first,
                (0, Some(since)) => since + limit,
                _ => Instant::now() + limit,
            };
            if deadline <= Instant::now() {
                return;
            }
            sleep_until(deadline).await;
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut activity = lock(&self.0.0);
        *activity = (activity.0 - 1, Some(Instant::now()));
    }
}
