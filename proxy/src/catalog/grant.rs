//! Which replicas a workspace has: by its path, its type, its bindings and its own types.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{
    Bond, Catalog, DISCOVERY_LIFETIME, FAILURE_LIFETIME, Freshness, Replica, ResourceType, SIGHTING_LIFETIME,
};
use crate::{
    api::{Status, names::is_built_in},
    auth::Review,
    config::BoundTo,
    upstream::Error,
    workspace::{Export, LookupError, Workspace},
};

/// A silent provider must not hold up the workspaces that have nothing from it.
const EXPORT_PATIENCE: Duration = Duration::from_secs(5);

/// The replicas that one workspace has, out of a request's candidates.
pub struct Granted {
    pub consumer: Arc<Workspace>,
    pub replicas: Vec<Grant>,
    /// For each replica that is left out because it could not be ruled in.
    pub unchecked: Vec<Status>,
    /// For each replica that only lacks a binding.
    pub awaited: Vec<(Arc<Replica>, Bond)>,
}

pub struct Grant {
    pub replica: Arc<Replica>,
    /// Set with `boundTo`.
    pub bond: Option<Bond>,
}

pub enum Standing {
    Granted(Option<Bond>),
    /// The consumer serves the type itself, and keeps it.
    Conflict,
    Unbound(Bond),
    NoConsumer,
}

/// What one request's questions about several replicas share.
struct Inquiry<'a> {
    /// No tracker starts for a caller who fails it.
    review: Option<&'a Review>,
    freshness: Freshness,
    has_listed_bindings: bool,
}

impl Catalog {
    /// `None` if the review's workspace does not exist. Afterwards the review names it by its cluster name.
    pub async fn replicas_of(
        &self,
        review: &mut Review,
        candidates: &[usize],
        freshness: Freshness,
    ) -> Result<Option<Granted>, Status> {
        let consumer = match self.workspaces.resolve(&review.workspace).await {
            Err(LookupError::NotFound(_)) => return Ok(None),
            found => found?,
        };
        review.workspace.clone_from(&consumer.name);
        let mut granted =
            Granted { consumer, replicas: Vec::new(), unchecked: Vec::new(), awaited: Vec::new() };
        let mut inquiry = Inquiry { review: Some(review), freshness, has_listed_bindings: false };
        for replica in candidates.iter().map(|&index| &self.replicas[index]) {
            match self.inquire(replica, &granted.consumer, &mut inquiry).await {
                Ok(Standing::Granted(bond)) => {
                    granted.replicas.push(Grant { replica: replica.clone(), bond })
                }
                Ok(Standing::Unbound(bond)) => granted.awaited.push((replica.clone(), bond)),
                Ok(Standing::Conflict | Standing::NoConsumer) => {}
                Err(status) => granted.unchecked.push(status),
            }
        }
        Ok(Some(granted))
    }

    /// Whether the workspace has the replica, for the proxy's own purposes.
    pub async fn standing(&self, replica: &Replica, consumer: &Arc<Workspace>) -> Result<Standing, Status> {
        let mut inquiry = Inquiry { review: None, freshness: Freshness::Cached, has_listed_bindings: false };
        self.inquire(replica, consumer, &mut inquiry).await
    }

    async fn inquire(
        &self,
        replica: &Replica,
        consumer: &Arc<Workspace>,
        inquiry: &mut Inquiry<'_>,
    ) -> Result<Standing, Status> {
        let config = &replica.config;
        if !consumer.path.as_ref().is_ok_and(|path| config.has_consumer(path)) {
            return Ok(Standing::NoConsumer);
        }
        if let Some(types) = &config.consumers.types
            && self.workspaces.type_of(consumer).await?.is_none_or(|found| !types.contains(&found))
        {
            return Ok(Standing::NoConsumer);
        }
        let mut bond = None;
        if let Some(bound_to) = &config.consumers.bound_to {
            if !consumer.backend.is_kcp() {
                return Ok(Standing::NoConsumer);
            }
            if let Some(review) = inquiry.review {
                self.reviews.authorize(review).await?;
            }
            let trackers = &self.workspaces.trackers;
            trackers.make_room_for(consumer);
            let mut bindings = Box::pin(trackers.follow_bindings(consumer)).await?;
            let export = self.export(bound_to).await;
            let mut current = bindings.current()?;
            // The binding may be newer than its event. Requests for the workspace's own types do not pay to find out.
            let is_own =
                is_built_in(&config.group) || bindings.is_unbound(&current, &config.group, &config.resource);
            let is_bound = export.as_ref().is_ok_and(|export| current.to(export).is_some());
            if !is_own && !is_bound && !inquiry.has_listed_bindings {
                (current, inquiry.has_listed_bindings) = (Box::pin(bindings.refresh()).await?, true);
            }
            let export = match export {
                Ok(export) => export,
                // A provider that is down or gone takes nothing from those who never bound it.
                Err(error)
                    if matches!(error, LookupError::NotFound(_)) || !current.any_to(&bound_to.export) =>
                {
                    return Ok(Standing::NoConsumer);
                }
                Err(error) => return Err(error.into()),
            };
            let mut to_export = Bond::to_export(bindings, export);
            match to_export.binding()? {
                None => return Ok(Standing::Unbound(to_export)),
                Some(binding) if binding.resource(&config.group, &config.resource).is_some() => {
                    self.conflicts.remove(&(replica.index, consumer.to_string()));
                    return Ok(Standing::Granted(Some(to_export)));
                }
                Some(_) => bond = Some(to_export),
            }
        }
        let yields = config.yields() && self.serves_itself(replica, consumer, inquiry.freshness).await?;
        Ok(if yields { Standing::Conflict } else { Standing::Granted(bond) })
    }

    /// While its workspace cannot be looked up, the export is where it last was.
    pub(super) async fn export(
        &self,
        BoundTo { workspace, export }: &BoundTo,
    ) -> Result<Export, LookupError> {
        let load = || async {
            let last = self.workspaces.once_verified(workspace);
            let found = match (timeout(EXPORT_PATIENCE, self.workspaces.resolve(workspace)).await, last) {
                (Ok(found @ (Ok(_) | Err(LookupError::NotFound(_)))), _) | (Ok(found), None) => found,
                (_, Some(last)) => return (Ok(last.name.clone()), DISCOVERY_LIFETIME),
                (Err(late), None) => {
                    Err(LookupError::Failed(workspace.clone(), Error::Broken(late.to_string())))
                }
            };
            (found.map(|found| found.name.clone()), FAILURE_LIFETIME)
        };
        let cluster = self.export_homes.get_or_load(workspace.clone(), load).await?;
        Ok(Export { cluster, name: export.clone() })
    }

    async fn serves_itself(
        &self,
        replica: &Replica,
        consumer: &Workspace,
        freshness: Freshness,
    ) -> Result<bool, Status> {
        let key = (replica.index, consumer.name.clone());
        // A stale "yes" leaves the request with the consumer, which takes nothing away.
        if freshness == Freshness::Now && self.own_types.get(&key) != Some(Ok(true)) {
            self.own_types.remove(&key);
        }
        let load = || async {
            let conflict = (replica.index, consumer.to_string());
            match ResourceType::discover(consumer, &replica.config.group, &replica.config.resource).await {
                Ok(own) => {
                    match own {
                        Some(_) => self.conflicts.insert(conflict, (), SIGHTING_LIFETIME),
                        None => self.conflicts.remove(&conflict),
                    }
                    (Ok(own.is_some()), DISCOVERY_LIFETIME)
                }
                Err(error) => {
                    let message = format!("vwproxy cannot read discovery in workspace {consumer}: {error}");
                    (Err(Status::unavailable(message)), FAILURE_LIFETIME)
                }
            }
        };
        self.own_types.get_or_load(key, load).await
    }

    /// The consumers lately seen to serve the replica's type themselves.
    pub fn conflicts(&self, replica: &Replica) -> Vec<String> {
        let all = self.conflicts.entries().into_iter();
        all.filter(|((index, _), ())| *index == replica.index).map(|((_, path), ())| path).collect()
    }
}

impl Granted {
    /// Whether the request is the workspace's own to answer.
    pub fn is_empty(&self) -> bool {
        self.replicas.is_empty() && self.unchecked.is_empty()
    }
}
