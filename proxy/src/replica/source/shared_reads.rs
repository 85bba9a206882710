//! Lets identical gets and lists of a source share one request.
//!
//! A read waits while an identical request is in flight. The next request then starts after all those who
//! waited have arrived, so its response is as fresh as one of their own would be.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use dashmap::DashMap;
use tokio::{
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::{
    api::accept::Format,
    upstream::{Chunks, Error},
};

/// After this long, a read makes a request of its own.
const MAX_WAIT: Duration = Duration::from_secs(1);
/// A larger response streams to one reader, and the others make their own requests.
const MAX_RESPONSE_BYTES: usize = 4 << 20;
const MAX_TOTAL_BYTES: usize = 32 << 20;

pub struct SharedReads {
    /// By URL and format, while any read of them is in progress.
    queues: DashMap<Arc<(String, Format)>, Arc<Queue>>,
    memory: Arc<Semaphore>,
}

#[derive(Default)]
struct Queue {
    arrivals: AtomicU64,
    /// Locked while a request is in flight.
    last: Mutex<LastResponse>,
}

#[derive(Default)]
struct LastResponse {
    /// How many reads had arrived when its request started.
    arrivals: u64,
    /// `None` if it cannot be shared.
    outcome: Option<Result<Bytes, Error>>,
}

/// One read's membership of a queue. The last member removes the queue.
struct Member<'a> {
    reads: &'a SharedReads,
    key: Arc<(String, Format)>,
    queue: Option<Arc<Queue>>,
}

/// A response's bytes, which count against `MAX_TOTAL_BYTES` until their last reader is done.
struct Counted {
    bytes: Bytes,
    _permit: OwnedSemaphorePermit,
}

impl SharedReads {
    pub fn new() -> Self {
        Self { queues: DashMap::new(), memory: Arc::new(Semaphore::new(MAX_TOTAL_BYTES)) }
    }

    /// Awaits `request`, unless another read's response will do.
    pub async fn read<F: Future<Output = Result<Chunks, Error>>>(
        &self,
        url: String,
        format: Format,
        request: impl FnOnce() -> F,
    ) -> Result<Chunks, Error> {
        let key = Arc::new((url, format));
        let queue = self.queues.entry(key.clone()).or_default().clone();
        let mut member = Member { reads: self, key, queue: None };
        let queue = member.queue.insert(queue);
        let arrival = queue.arrivals.fetch_add(1, SeqCst) + 1;
        let last = match queue.last.try_lock() {
            Ok(last) => Some(last),
            Err(_) => Box::pin(timeout(MAX_WAIT, queue.last.lock())).await.ok(),
        };
        if let Some(outcome) =
            last.as_ref().filter(|it| it.arrivals >= arrival).and_then(|it| it.outcome.clone())
        {
            return outcome.map(Chunks::from);
        }
        let (last, arrivals) = (last.filter(|last| last.arrivals < arrival), queue.arrivals.load(SeqCst));
        let response = request().await;
        let Some(mut last) = last.filter(|_| arrivals > arrival) else { return response };
        let (own, outcome) = Box::pin(self.share(response)).await;
        *last = LastResponse { arrivals, outcome };
        own
    }

    /// Returns the response for the read that made the request, and the one for the others.
    async fn share(
        &self,
        response: Result<Chunks, Error>,
    ) -> (Result<Chunks, Error>, Option<Result<Bytes, Error>>) {
        let buffered = async {
            let mut chunks = response?;
            let whole = chunks.buffer_up_to(MAX_RESPONSE_BYTES).await?;
            Ok::<_, Error>((chunks, whole))
        };
        match buffered.await {
            Ok((chunks, whole)) => match whole.and_then(|bytes| self.count(bytes)) {
                Some(bytes) => (Ok(bytes.clone().into()), Some(Ok(bytes))),
                None => (Ok(chunks), None),
            },
            // The limit on lists that gives a 429 is that of one consumer.
            Err(error) => (Err(error.clone()), (error.code() != Some(429)).then_some(Err(error))),
        }
    }

    fn count(&self, bytes: Bytes) -> Option<Bytes> {
        let permit = self.memory.clone().try_acquire_many_owned(bytes.len() as u32).ok()?;
        Some(Bytes::from_owner(Counted { bytes, _permit: permit }))
    }
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        self.queue = None;
        self.reads.queues.remove_if(&self.key, |_, queue| Arc::strong_count(queue) == 1);
    }
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use futures_util::future::join_all;
    use proptest::prelude::*;
    use tokio::time::{Instant, sleep};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(48))]

        /// Each read has a time at which it arrives, and may give up before it has a response.
        #[test]
        fn a_response_is_never_older_than_its_read(
            reads in prop::collection::vec((0..300_u64, prop::option::weighted(0.2, 0..100_u64)), 1..40),
            is_large: bool,
        ) {
            let (shared, starts) = (SharedReads::new(), RefCell::new(Vec::new()));
            let size = if is_large { MAX_RESPONSE_BYTES + 1 } else { 1 };
            static BODIES: std::sync::LazyLock<Bytes> =
                std::sync::LazyLock::new(|| (0..MAX_RESPONSE_BYTES + 256).map(|at| at as u8).collect());
            // A response's first byte is the number of its request.
            let request = || async {
                let number = starts.borrow().len();
                starts.borrow_mut().push(Instant::now());
                sleep(Duration::from_millis(50)).await;
                Ok(Chunks::from(BODIES.slice(number..number + size)))
            };
            let read = async |&(arrival, patience): &(u64, Option<u64>)| {
                sleep(Duration::from_millis(arrival)).await;
                let (arrived, reading) = (Instant::now(), shared.read("url".into(), Format::Object, request));
                if let Ok(chunks) = timeout(Duration::from_millis(patience.unwrap_or(9_999)), reading).await {
                    let body = chunks.unwrap().collect().await.unwrap();
                    assert!(body.len() == size && starts.borrow()[usize::from(body[0])] >= arrived);
                }
            };
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
            runtime.unwrap().block_on(join_all(reads.iter().map(read)));
            let cancelled = reads.iter().filter(|(_, patience)| patience.is_some()).count();
            prop_assert!(is_large || starts.borrow().len() <= 7 + cancelled, "{:?}", starts);
            prop_assert!(shared.queues.is_empty() && shared.memory.available_permits() == MAX_TOTAL_BYTES);
        }
    }
}
