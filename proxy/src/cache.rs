//! Bounded caches for answers from upstream.

use std::{
    hash::Hash,
    time::{Duration, Instant},
};

use moka::policy::EvictionPolicy;

/// Each value chooses how long it lives, and concurrent misses share one load.
pub struct Cache<K, V>(moka::future::Cache<K, (V, Duration)>);

impl<K, V> Cache<K, V>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    pub fn new(capacity: u64) -> Self {
        let builder = moka::future::Cache::builder().max_capacity(capacity);
        Self(builder.eviction_policy(EvictionPolicy::lru()).expire_after(OwnLifetime).build())
    }

    pub async fn get(&self, key: &K) -> Option<V> {
        Some(self.0.get(key).await?.0)
    }

    pub async fn get_or_load(&self, key: K, load: impl Future<Output = (V, Duration)>) -> V {
        // Loads are large futures, and every open request would carry them inline.
        self.0.get_with(key, Box::pin(load)).await.0
    }

    pub async fn insert(&self, key: K, value: V, lifetime: Duration) {
        self.0.insert(key, (value, lifetime)).await;
    }

    pub async fn remove(&self, key: &K) {
        self.0.invalidate(key).await;
    }

    pub fn entries(&self) -> Vec<(K, V)>
    where
        K: Clone,
    {
        self.0.iter().map(|(key, (value, _))| (K::clone(&key), value)).collect()
    }
}

struct OwnLifetime;

impl<K, V> moka::Expiry<K, (V, Duration)> for OwnLifetime {
    fn expire_after_create(&self, _: &K, value: &(V, Duration), _: Instant) -> Option<Duration> {
        Some(value.1)
    }

    fn expire_after_update(
        &self,
        _: &K,
        value: &(V, Duration),
        _: Instant,
        _: Option<Duration>,
    ) -> Option<Duration> {
        Some(value.1)
    }
}
