//! The memory limit that all copies share, or all reads of views.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::config::{Limits, LiveLimits};

pub struct Memory {
    pub limits: LiveLimits,
    megabytes: fn(&Limits) -> usize,
    used: AtomicUsize,
}

/// One copy's share, which is given back when this is dropped.
pub struct Reservation {
    memory: Arc<Memory>,
    bytes: usize,
}

/// A copy has outgrown the memory that was left for it.
pub struct DoesNotFit {
    pub room: usize,
}

impl Memory {
    pub fn new(limits: LiveLimits, megabytes: fn(&Limits) -> usize) -> Self {
        Self { limits, megabytes, used: AtomicUsize::new(0) }
    }

    pub fn room(&self) -> usize {
        self.limit().saturating_sub(self.used.load(Relaxed))
    }

    /// The bytes by which the copies exceed the limit, as they can after a reload.
    pub fn excess(&self) -> usize {
        self.used.load(Relaxed).saturating_sub(self.limit())
    }

    pub fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation { memory: self.clone(), bytes: 0 }
    }

    fn limit(&self) -> usize {
        (self.megabytes)(&self.limits.load()) << 20
    }
}

impl Reservation {
    pub fn resize(&mut self, bytes: usize) -> Result<(), DoesNotFit> {
        let (limit, own) = (self.memory.limit(), self.bytes);
        let resized = |used: usize| Some(used - own + bytes).filter(|used| *used <= limit || bytes <= own);
        let outcome = self.memory.used.fetch_update(Relaxed, Relaxed, resized);
        outcome.map_err(|used| DoesNotFit { room: limit.saturating_sub(used - own) })?;
        self.bytes = bytes;
        Ok(())
    }

    pub fn grow_to(&mut self, bytes: usize) -> Result<(), DoesNotFit> {
        self.resize(bytes.max(self.bytes))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.memory.used.fetch_sub(self.bytes, Relaxed);
    }
}
