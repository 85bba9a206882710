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
    /// The larger limit that this one is a part of.
    whole: Option<Arc<Self>>,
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
        Self { limits, megabytes, used: AtomicUsize::new(0), whole: None }
    }

    /// A part of this memory for one provider's Shares. Objects take more room than their JSON, and Tables come on top.
    pub fn for_provider(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self {
            whole: Some(self.clone()),
            ..Self::new(self.limits.clone(), |it| 2 * it.share_megabytes)
        })
    }

    pub fn room(&self) -> usize {
        let own = self.limit().saturating_sub(self.used.load(Relaxed));
        self.whole.as_ref().map_or(own, |whole| own.min(whole.room()))
    }

    /// The bytes by which the copies exceed the limit, as they can after a reload.
    pub fn excess(&self) -> usize {
        let own = self.used.load(Relaxed).saturating_sub(self.limit());
        self.whole.as_ref().map_or(own, |whole| own.max(whole.excess()))
    }

    pub fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation { memory: self.clone(), bytes: 0 }
    }

    /// Changes one reservation from `own` to `bytes`. Shrinking never fails.
    fn resize(&self, own: usize, bytes: usize) -> Result<(), DoesNotFit> {
        let limit = self.limit();
        let resized = |used: usize| Some(used - own + bytes).filter(|used| *used <= limit || bytes <= own);
        let outcome = self.used.fetch_update(Relaxed, Relaxed, resized);
        outcome.map_err(|used| DoesNotFit { room: limit.saturating_sub(used - own) })?;
        let outcome = self.whole.as_ref().map_or(Ok(()), |whole| whole.resize(own, bytes));
        outcome.inspect_err(|_| _ = self.used.fetch_sub(bytes - own, Relaxed))
    }

    fn limit(&self) -> usize {
        (self.megabytes)(&self.limits.load()) << 20
    }
}

impl Reservation {
    pub fn resize(&mut self, bytes: usize) -> Result<(), DoesNotFit> {
        self.memory.resize(self.bytes, bytes)?;
        self.bytes = bytes;
        Ok(())
    }

    pub fn grow_to(&mut self, bytes: usize) -> Result<(), DoesNotFit> {
        self.resize(bytes.max(self.bytes))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        _ = self.resize(0);
    }
}
