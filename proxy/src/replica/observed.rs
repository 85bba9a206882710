//! What probes and reads have shown of one replica, for `/status` and the metrics.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use tokio::sync::Notify;

use crate::sync::lock;

#[derive(Clone, Debug, thiserror::Error)]
pub enum SourceError {
    #[error("its source is unavailable: {0}")]
    Unavailable(String),
    #[error("its source does not serve {0}; check group and resource, or install the type there")]
    TypeNotFound(String),
    #[error("{0} is namespaced, and the replica says namespaced: reject")]
    NotClusterScoped(String),
    #[error("{0} is cluster-scoped, and the replica has namespaces or fromNamespace")]
    NotNamespaced(String),
}

#[derive(Default)]
pub struct Observed {
    /// The reads that a copy has answered.
    pub hits: AtomicU64,
    /// The reads that went to the source.
    pub misses: AtomicU64,
    /// The last probe's result. `None` until there is one.
    probed: Mutex<Option<Result<(), SourceError>>>,
    is_ready: AtomicBool,
    /// Whether a read has contradicted the last probe.
    is_doubted: AtomicBool,
    /// Notified when a copy is dropped or fails to load, and when a watch is refused.
    pub source_lost: Notify,
}

impl Observed {
    pub fn probed(&self) -> Option<Result<(), SourceError>> {
        lock(&self.probed).clone()
    }

    pub fn set_probed(&self, outcome: Result<(), SourceError>) {
        self.is_ready.store(outcome.is_ok(), Relaxed);
        self.is_doubted.store(false, Relaxed);
        *lock(&self.probed) = Some(outcome);
    }

    /// Records whether a read of the source has worked. Returns whether that calls for a new probe.
    pub fn note_read(&self, has_worked: bool) -> bool {
        has_worked != self.is_ready.load(Relaxed) && !self.is_doubted.swap(true, Relaxed)
    }

    pub fn is_doubted(&self) -> bool {
        self.is_doubted.load(Relaxed)
    }

    pub fn is_known_to_be_ready(&self) -> bool {
        self.is_ready.load(Relaxed) && !self.is_doubted()
    }
}
