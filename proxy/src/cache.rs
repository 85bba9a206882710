//! Bounded caches for what the proxy has read from upstream.

use std::{hash::Hash, time::Duration};

use quick_cache::Equivalent;
use tokio::time::Instant;

/// For a value that leaves the cache only when its place is needed.
pub const FOREVER: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Each value has its own time to live, and concurrent misses of one key share one load.
pub struct Cache<K, V>(quick_cache::sync::Cache<K, (V, Instant)>);

impl<K: Hash + Eq + Clone, V: Clone> Cache<K, V> {
    pub fn new(capacity: u64) -> Self {
        // quick_cache keeps a few places free, so a very small cache needs more than its capacity.
        Self(quick_cache::sync::Cache::new(capacity as usize + 4))
    }

    pub fn get<Q: Hash + Equivalent<K> + ?Sized>(&self, key: &Q) -> Option<V> {
        self.0.get(key).filter(is_fresh).map(|(value, _)| value)
    }

    /// `load` returns the value and its time to live. Its future is large, so it is boxed, and only on a miss.
    pub fn get_or_load<F: Future<Output = (V, Duration)>>(
        &self,
        key: K,
        load: impl FnOnce() -> F,
    ) -> impl Future<Output = V> {
        self.get_or_reload(key, |_| true, load)
    }

    /// Like `get_or_load`, but also replaces a cached value that is not `usable`.
    pub async fn get_or_reload<F: Future<Output = (V, Duration)>>(
        &self,
        key: K,
        usable: impl Fn(&V) -> bool,
        load: impl FnOnce() -> F,
    ) -> V {
        if let Some(value) = self.get(&key).filter(&usable) {
            return value;
        }
        self.0.remove_if(&key, |entry| !is_fresh(entry) || !usable(&entry.0));
        match Box::pin(self.0.get_value_or_guard_async(&key)).await {
            Ok((value, _)) => value,
            Err(guard) => {
                let (value, ttl) = Box::pin(load()).await;
                // Fails if the key was removed meanwhile, and the waiting callers still get the value.
                drop(guard.insert((value.clone(), Instant::now() + ttl)));
                value
            }
        }
    }

    pub fn insert(&self, key: K, value: V, ttl: Duration) {
        self.0.insert(key, (value, Instant::now() + ttl));
    }

    pub fn remove<Q: Hash + Equivalent<K> + ?Sized>(&self, key: &Q) {
        self.0.remove(key);
    }

    /// Frees what has expired, which otherwise stays until its place is needed.
    pub fn sweep(&self) {
        self.0.retain(|_, entry| is_fresh(entry));
    }

    pub fn entries(&self) -> Vec<(K, V)> {
        self.0.iter().filter(|(_, entry)| is_fresh(entry)).map(|(key, (value, _))| (key, value)).collect()
    }
}

fn is_fresh<V>((_, expiry): &(V, Instant)) -> bool {
    Instant::now() < *expiry
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::future::join_all;
    use tokio::time::{sleep, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn loads_are_shared_and_values_expire() {
        let (cache, loads, second) = (Cache::new(1), Cell::new(0), Duration::from_secs(1));
        let get = |ttl| {
            let loads = &loads;
            cache.get_or_load("key", move || async move {
                sleep(second).await;
                (loads.replace(loads.get() + 1), ttl)
            })
        };
        assert_eq!(join_all([get(Duration::ZERO), get(Duration::ZERO)]).await, [0, 0]);
        // When the loading caller is dropped, a waiting caller takes over.
        let (dropped, value) = tokio::join!(biased; timeout(second / 2, get(second)), get(second));
        assert_eq!((dropped.ok(), value, get(second).await), (None, 1, 1));
        sleep(second).await;
        assert_eq!((cache.entries(), get(second).await), (vec![], 2));
    }
}
