//! What is known of one provider, and of each of its Shares. No I/O.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use tokio::{
    sync::{Notify, OnceCell, watch},
    time::{Instant, timeout},
};

use super::{
    context::{Checks, Settings},
    endpoint::Endpoint,
    object::ShareObject,
    rule,
    status::{Refusal, Verdict},
};
use crate::{
    api::{Status, qualified_resource},
    config::ShareId,
    replica::Replica,
    sync::lock,
};

const CONCURRENT_CHECKS: usize = 4;
/// How often a Share in use is checked. It leaves time to end its watches within 60 s of a withdrawn grant.
pub const IN_USE_INTERVAL: Duration = Duration::from_secs(45);
/// A Share is in use for this long after a request. An open watch counts as a request every few seconds.
const IN_USE_PERIOD: Duration = Duration::from_secs(60);
/// A request has a verdict of this age renewed.
const MAX_VERDICT_AGE: Duration = Duration::from_secs(55);
/// How long a request waits for a Share's first verdict, and for a renewed one.
const FIRST_VERDICT_WAIT: Duration = Duration::from_secs(10);
const RENEWAL_WAIT: Duration = Duration::from_secs(2);

pub struct Provider {
    /// The name of its logical cluster.
    pub cluster: String,
    pub endpoint: Arc<Endpoint>,
    /// From the oldest to the newest.
    pub shares: ArcSwap<Vec<Arc<Share>>>,
    /// The `creationTimestamp` of its LogicalCluster, once a check has read that.
    pub created: OnceCell<String>,
    pub checks: Checks,
}

/// One generation of one Share.
pub struct Share {
    pub id: ShareId,
    /// These four are as in `object`, and never change.
    pub group: String,
    pub resource: String,
    pub export: String,
    pub created: String,
    /// Its latest state, in which only the metadata and the status can differ.
    pub object: ArcSwap<ShareObject>,
    pub replica: Result<Arc<Replica>, Refusal>,
    /// How many of the provider's Shares are older.
    pub position: AtomicUsize,
    /// The size of its objects, and when that was measured.
    pub size: Mutex<Option<(usize, Instant)>>,
    pub checked: watch::Sender<Checked>,
    /// Notified when its next check may have become due.
    pub wake: Notify,
    last_used: Mutex<Option<Instant>>,
}

#[derive(Default)]
pub struct Checked {
    /// The result of the last check that had one.
    pub verdict: Option<Arc<Verdict>>,
    /// When the last check began.
    pub at: Option<Instant>,
    /// Why the last check had no result.
    pub error: Option<String>,
    /// Whether the Share was changed or deleted, so that no further check follows.
    pub is_retired: bool,
}

impl Provider {
    pub fn new(cluster: &str, endpoint: Arc<Endpoint>) -> Self {
        let (shares, created) = Default::default();
        Self {
            cluster: cluster.to_owned(),
            endpoint,
            shares,
            created,
            checks: Checks::new(CONCURRENT_CHECKS),
        }
    }

    /// The provider's Shares up to and including `last`.
    pub fn up_to(&self, last: &Arc<Share>) -> Vec<Arc<Share>> {
        let older = self.shares.load().iter().take(last.position.load(Relaxed)).cloned().collect::<Vec<_>>();
        older.into_iter().filter(|share| share.id != last.id).chain([last.clone()]).collect()
    }

    /// The sum of the sizes that are known, of Shares that fit or not.
    pub fn measured_bytes(&self) -> usize {
        self.shares.load().iter().filter_map(|share| lock(&share.size).map(|(bytes, _)| bytes)).sum()
    }

    /// Whether the older Shares leave room for this one, by the sizes that are known. One that does not fit takes no room.
    pub fn has_room_for(&self, share: &Arc<Share>, mut room: usize) -> bool {
        let fits = self.up_to(share).into_iter().map(|share| {
            let bytes = lock(&share.size).map_or(0, |(bytes, _)| bytes);
            room.checked_sub(bytes).inspect(|left| room = *left).is_some()
        });
        fits.fold(true, |_, last| last)
    }
}

impl Share {
    /// `previous` is the Share's generation before this one.
    pub fn new(
        cluster: &str,
        object: Arc<ShareObject>,
        previous: Option<&Self>,
        settings: &Settings,
    ) -> Self {
        let id = ShareId { cluster: cluster.to_owned(), name: object.name.clone(), uid: object.uid.clone() };
        let mut replica = rule::compile(&id, &object, settings);
        if let (Ok(replica), Some(Ok(previous))) = (&mut replica, previous.map(|it| &it.replica)) {
            replica.observed = previous.observed.clone();
        }
        let (position, size, checked, wake, last_used) = Default::default();
        let [group, resource, export, created] =
            [&object.group, &object.resource, &object.export, &object.created].map(Clone::clone);
        Self {
            id,
            group,
            resource,
            export,
            created,
            object: ArcSwap::new(object),
            replica: replica.map(Arc::new),
            position,
            size,
            checked,
            wake,
            last_used,
        }
    }

    /// The replica, unless the Share is refused for a reason that needs no request.
    pub fn accepted(&self, settings: &Settings) -> Result<&Arc<Replica>, Refusal> {
        let limit = settings.shares_per_provider;
        if self.position.load(Relaxed) >= limit {
            let message = format!(
                "a workspace may have {limit} Shares; delete an older one, or ask vwproxy's operator to raise limits.sharesPerProvider"
            );
            return Err(Refusal::new("OverLimit", message));
        }
        self.replica.as_ref().map_err(Clone::clone)
    }

    pub fn qualified_resource(&self) -> String {
        qualified_resource(&self.group, &self.resource)
    }

    pub fn is_in_use(&self) -> bool {
        lock(&self.last_used).is_some_and(|at| at.elapsed() < IN_USE_PERIOD)
    }

    /// The verdict by which a request is served. `None` if the Share has been changed or deleted meanwhile.
    pub async fn verdict(&self) -> Result<Option<Arc<Verdict>>, Status> {
        let last_used = lock(&self.last_used).replace(Instant::now());
        if last_used.is_none_or(|at| at.elapsed() >= IN_USE_PERIOD) {
            self.wake.notify_one();
        }
        // While the source is down, the last verdict stands, and the copy decides how long it is served.
        let is_settled = |it: &Checked| {
            it.is_retired || it.error.is_some() || it.at.is_some_and(|at| at.elapsed() < MAX_VERDICT_AGE)
        };
        if !is_settled(&self.checked.borrow()) {
            let mut changes = self.checked.subscribe();
            let wait = if changes.borrow().verdict.is_some() { RENEWAL_WAIT } else { FIRST_VERDICT_WAIT };
            drop(Box::pin(timeout(wait, changes.wait_for(is_settled))).await);
        }
        match &*self.checked.borrow() {
            Checked { is_retired: true, .. } => Ok(None),
            Checked { verdict: Some(verdict), .. } => Ok(Some(verdict.clone())),
            Checked { error, .. } => {
                let cause = error.as_deref().unwrap_or("its workspace has not answered yet");
                Err(Status::unavailable(format!(
                    "vwproxy cannot check the Share {:?} of {}: {cause}",
                    self.id.name, self.id.cluster
                )))
            }
        }
    }
}
