//! A semaphore of which no single workspace can take all permits.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::sync::lock;

pub struct FairSemaphore {
    total: Arc<Semaphore>,
    per_workspace: usize,
    workspaces: Mutex<HashMap<String, Weak<Semaphore>>>,
}

/// Gives its permits back when dropped.
pub struct FairPermit([OwnedSemaphorePermit; 2]);

impl FairSemaphore {
    pub fn new(total: usize, per_workspace: usize) -> Self {
        Self { total: Arc::new(Semaphore::new(total)), per_workspace, workspaces: Mutex::default() }
    }

    /// Waits for one permit. A workspace first waits for its own share, so its backlog never
    /// stands in the shared queue ahead of other workspaces.
    pub async fn acquire(&self, workspace: &str) -> FairPermit {
        let permits = [self.share(workspace).acquire_owned().await, self.total.clone().acquire_owned().await];
        FairPermit(permits.map(|permit| permit.expect("the semaphores are never closed")))
    }

    pub fn try_acquire_many(&self, workspace: &str, count: u32) -> Option<FairPermit> {
        let take = |semaphore: Arc<Semaphore>| semaphore.try_acquire_many_owned(count).ok();
        Some(FairPermit([take(self.share(workspace))?, take(self.total.clone())?]))
    }

    fn share(&self, workspace: &str) -> Arc<Semaphore> {
        let mut workspaces = lock(&self.workspaces);
        if let Some(share) = workspaces.get(workspace).and_then(Weak::upgrade) {
            return share;
        }
        // Idle workspaces are removed only when the map is full, which takes constant time on average.
        if workspaces.len() == workspaces.capacity() {
            workspaces.retain(|_, share| share.strong_count() > 0);
            let active = workspaces.len();
            workspaces.reserve(active);
        }
        let share = Arc::new(Semaphore::new(self.per_workspace));
        workspaces.insert(workspace.to_owned(), Arc::downgrade(&share));
        share
    }
}

impl FairPermit {
    pub fn release(&mut self, count: usize) {
        self.0.iter_mut().for_each(|permit| drop(permit.split(count)));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_backlog_delays_other_workspaces_by_one_turn_at_most() {
        let (semaphore, start) = (FairSemaphore::new(2, 1), Instant::now());
        let seconds_waited = async |workspace| {
            let (_permit, waited) = (semaphore.acquire(workspace).await, start.elapsed());
            sleep(Duration::from_secs(2)).await;
            waited.as_secs()
        };
        let waits = join_all(["a", "a", "a", "b", "b", "b", "c"].map(seconds_waited)).await;
        assert_eq!((waits[0], waits[3], waits[6]), (0, 0, 2));
    }

    #[test]
    fn shares_and_the_total_are_bounded_and_idle_workspaces_are_forgotten() {
        let semaphore = FairSemaphore::new(10, 6);
        let mut held = semaphore.try_acquire_many("a", 6).unwrap();
        assert!(semaphore.try_acquire_many("a", 1).is_none() && semaphore.try_acquire_many("b", 5).is_none());
        held.release(1);
        assert!(semaphore.try_acquire_many("b", 5).is_some());
        (0..1_000).for_each(|index| drop(semaphore.try_acquire_many(&index.to_string(), 1)));
        assert!(lock(&semaphore.workspaces).len() < 10 && semaphore.try_acquire_many("a", 2).is_none());
    }
}
