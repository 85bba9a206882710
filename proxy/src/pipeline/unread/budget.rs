//! Bounds the memory of all watches together whose clients are not reading.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use tokio::sync::oneshot;

use crate::{metrics::METRICS, sync::lock};

#[derive(Default)]
pub struct Budget(Mutex<Stalled>);

#[derive(Default)]
struct Stalled {
    callers: HashMap<u64, Caller>,
    bytes: usize,
    entries: u64,
}

#[derive(Default)]
struct Caller {
    /// Each watch's bytes, by the order in which they stalled. Dropping the sender closes the watch.
    watches: BTreeMap<u64, (usize, oneshot::Sender<()>)>,
    bytes: usize,
}

/// Counts against the budget until it is dropped.
struct Entry {
    budget: Arc<Budget>,
    caller: u64,
    number: u64,
}

impl Budget {
    /// Counts a stalled watch, and returns if it has to be closed. Beyond `limit`, the caller who holds the
    /// most loses the watch that has been stalled the longest. So a client that reads now and then goes last.
    pub async fn hold(self: Arc<Self>, caller: u64, bytes: usize, limit: usize) {
        let (sender, closed) = oneshot::channel();
        let number = lock(&self.0).add(caller, bytes, sender, limit);
        let _entry = Entry { budget: self, caller, number };
        drop(closed.await);
        METRICS.unread_cut.inc();
    }
}

impl Stalled {
    fn add(&mut self, caller: u64, bytes: usize, sender: oneshot::Sender<()>, limit: usize) -> u64 {
        (self.entries, self.bytes) = (self.entries + 1, self.bytes + bytes);
        METRICS.unread_bytes.inc_by(bytes as i64);
        let own = self.callers.entry(caller).or_default();
        own.watches.insert(self.entries, (bytes, sender));
        own.bytes += bytes;
        while self.bytes > limit
            && let Some((&caller, largest)) = self.callers.iter().max_by_key(|(_, caller)| caller.bytes)
            && let Some((&oldest, _)) = largest.watches.first_key_value()
        {
            self.remove(caller, oldest);
        }
        self.entries
    }

    fn remove(&mut self, caller: u64, number: u64) {
        let Some(own) = self.callers.get_mut(&caller) else { return };
        let Some((bytes, _)) = own.watches.remove(&number) else { return };
        (own.bytes, self.bytes) = (own.bytes - bytes, self.bytes - bytes);
        METRICS.unread_bytes.dec_by(bytes as i64);
        if own.watches.is_empty() {
            self.callers.remove(&caller);
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        lock(&self.budget.0).remove(self.caller, self.number);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn the_largest_holder_loses_its_oldest_watches() {
        let budget = Arc::new(Budget::default());
        let mut watches = [(1, 10), (2, 30), (2, 30), (2, 30), (2, 30)]
            .map(|(caller, bytes)| Box::pin(budget.clone().hold(caller, bytes, 100).fuse()));
        watches.iter_mut().for_each(|watch| assert_eq!(watch.now_or_never(), None));
        assert_eq!(
            watches.each_mut().map(|it| it.now_or_never().is_some()),
            [false, true, false, false, false]
        );
        drop(watches);
        let stalled = lock(&budget.0);
        assert_eq!((stalled.bytes, stalled.callers.len()), (0, 0));
    }
}
