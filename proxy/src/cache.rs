//! Bounded caches for answers from upstream.

use std::{hash::Hash, time::Duration};

use quick_cache::Equivalent;
use tokio::time::Instant;

/// Each value chooses how long it lives, and concurrent misses share one load.
pub struct Cache<K, V>(quick_cache::sync::Cache<K, (V, Instant)>);

impl<K: Hash + Eq + Clone, V: Clone> Cache<K, V> {
    pub fn new(capacity: u64) -> Self {
        // A full cache keeps a little room free, which one of a few entries must not miss.
        Self(quick_cache::sync::Cache::new(capacity as usize + 4))
    }

    pub fn get<Q: Hash + Equivalent<K> + ?Sized>(&self, key: &Q) -> Option<V> {
        self.0.get(key).filter(is_fresh).map(|(value, _)| value)
    }

    /// A load is a large future, so it is made only on a miss, and on the heap.
    pub async fn get_or_load<F: Future<Output = (V, Duration)>>(
        &self,
        key: K,
        load: impl FnOnce() -> F,
    ) -> V {
        if let Some(value) = self.get(&key) {
            return value;
        }
        self.0.remove_if(&key, |entry| !is_fresh(entry));
        match Box::pin(self.0.get_value_or_guard_async(&key)).await {
            Ok((value, _)) => value,
            Err(guard) => {
                let (value, lifetime) = Box::pin(load()).await;
                // Fails if the key was removed meanwhile, and those who wait get the value all the same.
                drop(guard.insert((value.clone(), Instant::now() + lifetime)));
                value
            }
        }
    }

    pub fn insert(&self, key: K, value: V, lifetime: Duration) {
        self.0.insert(key, (value, Instant::now() + lifetime));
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
        let get = |lifetime| {
            let loads = &loads;
            cache.get_or_load("key", move || async move {
                sleep(second).await;
                (loads.replace(loads.get() + 1), lifetime)
            })
        };
        assert_eq!(join_all([get(Duration::ZERO), get(Duration::ZERO)]).await, [0, 0]);
        // A loader that is dropped hands over to one who waits.
        let (dropped, value) = tokio::join!(biased; timeout(second / 2, get(second)), get(second));
        assert_eq!((dropped.ok(), value, get(second).await), (None, 1, 1));
        sleep(second).await;
        assert_eq!((cache.entries(), get(second).await), (vec![], 2));
    }
}
