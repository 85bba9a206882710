//! Closes the connection or HTTP/2 stream of a client that stops reading a response.
//!
//! hyper does not poll a body whose client has stopped reading, so the body cannot notice that
//! itself. Instead it reports each frame to the task that runs the connection or stream, which has the timer.

mod budget;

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

pub use budget::Budget;
use bytes::Bytes;
use futures_util::future::{BoxFuture, OptionFuture};
use http_body::SizeHint;
use http_body_util::BodyExt;
use tokio::time::{sleep, timeout};

use crate::{
    api::{
        Body,
        body::{Backlog, BoxError, Polled},
    },
    sync::lock,
};

/// A watch counts against the budget once a frame has been unread for this long.
const STALLED_AFTER: Duration = Duration::from_secs(1);

tokio::task_local! {
    static UNREAD: Arc<Unread>;
}

#[derive(Default)]
struct Unread {
    /// The sequence number of the frame that the client has yet to read, or 0 if there is none.
    frame: AtomicU64,
    watch: Mutex<Option<BudgetShare>>,
}

/// What a watch would take from the budget.
#[derive(Clone)]
pub struct BudgetShare {
    pub budget: Arc<Budget>,
    /// The budget's size in bytes.
    pub limit: usize,
    pub caller: u64,
    pub backlog: Backlog,
    /// The bytes that the connection may hold besides.
    pub buffered: usize,
}

/// Runs an HTTP/1 connection or an HTTP/2 stream until a frame of a tracked body has been unread for `limit`,
/// or until the budget has no room for it.
pub async fn with_timeout(limit: Duration, serving: impl Future<Output = ()>) {
    let unread = Arc::<Unread>::default();
    let mut serving = pin!(UNREAD.scope(unread.clone(), serving));
    let mut waiting: Option<(u64, BoxFuture<'static, ()>)> = None;
    poll_fn(|cx| {
        if serving.as_mut().poll(cx).is_ready() {
            return Poll::Ready(());
        }
        let frame = unread.frame.load(Relaxed);
        waiting.take_if(|(awaited, _)| *awaited != frame);
        if frame == 0 {
            return Poll::Pending;
        }
        ready!(
            waiting
                .get_or_insert_with(|| (frame, Box::pin(unread.clone().cut_off(limit))))
                .1
                .as_mut()
                .poll(cx)
        );
        tracing::debug!("cut off a client that left a response unread");
        Poll::Ready(())
    })
    .await;
}

impl Unread {
    async fn cut_off(self: Arc<Self>, limit: Duration) {
        sleep(STALLED_AFTER).await;
        let held = lock(&self.watch)
            .clone()
            .map(|it| it.budget.hold(it.caller, it.backlog.get() + it.buffered, it.limit));
        let over_budget = async {
            if OptionFuture::from(held).await.is_none() {
                std::future::pending().await
            }
        };
        drop(timeout(limit.saturating_sub(STALLED_AFTER), over_budget).await);
    }
}

/// `watch` is set if the body is that of a watch.
pub fn track(body: Body, watch: Option<BudgetShare>) -> Body {
    match UNREAD.try_with(Arc::clone) {
        Ok(unread) => {
            unread.frame.store(1, Relaxed);
            *lock(&unread.watch) = watch;
            TrackedBody { body, unread, frames: 1 }.boxed_unsync()
        }
        Err(_) => body,
    }
}

struct TrackedBody {
    body: Body,
    unread: Arc<Unread>,
    frames: u64,
}

impl http_body::Body for TrackedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        self.frames += 1;
        self.unread.frame.store(if polled.is_ready() { self.frames } else { 0 }, Relaxed);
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
        self.unread.frame.store(0, Relaxed);
    }
}
