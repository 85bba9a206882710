//! Follows a workspace's bindings, from which its Shares are found.

use std::sync::Arc;

use super::{Shares, claim::asks_in, reach::Consumer, rule::is_merged};
use crate::{
    api::{Status, request::Resource},
    exchange::Exchange,
    replica::Candidates,
    workspace::{Bindings, Follower, LookupError, TrackerError, Workspace},
};

/// A workspace whose bindings are being watched.
pub struct Followed {
    pub workspace: Arc<Workspace>,
    pub bindings: Follower<Bindings>,
    /// The config's replicas that may come before any Share.
    pub configured: Candidates,
}

impl Shares {
    /// The replicas that take this request.
    pub(super) async fn replicas_in(
        &self,
        followed: &mut Followed,
        resource: &Resource,
    ) -> Result<Candidates, Status> {
        let Followed { workspace, bindings, configured } = followed;
        let consumer = Consumer { workspace, bindings: &bindings.current()?, configured };
        if is_merged(&resource.group) && !asks_in(consumer.bindings, resource.namespace.as_deref()) {
            return Ok(Candidates::new());
        }
        let mut replicas = self.select(consumer, &resource.group, &resource.resource).await?.replicas;
        replicas.retain(|replica| replica.spec.claims(resource.namespace.as_deref()));
        Ok(replicas)
    }

    /// Starts to watch the workspace's bindings, but only for a caller who may enter it.
    pub(super) async fn follow(
        &self,
        exchange: &Exchange,
        configured: Candidates,
    ) -> Result<Option<Followed>, Status> {
        let (services, name) = (&self.context.services, exchange.workspace()?);
        if services.workspaces.followed_bindings(name).is_none() {
            match Box::pin(exchange.authenticate(services)).await {
                Err(refusal) if matches!(refusal.code.as_u16(), 401 | 403 | 404) => return Ok(None),
                outcome => outcome?,
            }
        }
        match services.workspaces.resolve(name).await {
            // A workspace that keeps the proxy out still has its own APIs.
            Err(LookupError::NotFound(_) | LookupError::Forbidden(_)) => Ok(None),
            found => self.follow_workspace(found?, configured).await,
        }
    }

    pub(super) async fn follow_workspace(
        &self,
        workspace: Arc<Workspace>,
        configured: Candidates,
    ) -> Result<Option<Followed>, Status> {
        if workspace.path.is_err() || !workspace.backend.is_kcp() {
            return Ok(None);
        }
        let trackers = &self.context.services.workspaces.trackers;
        trackers.make_room_for(&workspace);
        match trackers.follow_bindings(&workspace).await {
            Err(TrackerError::Gone(_)) => Ok(None),
            bindings => Ok(Some(Followed { workspace, bindings: bindings?, configured })),
        }
    }
}
