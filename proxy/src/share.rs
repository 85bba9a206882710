//! Shares: replicas that providers publish themselves, as objects in their own workspaces.
//!
//! `follow` finds the objects on every shard, and `rule` compiles each into an ordinary replica. `verify` checks what
//! a Share's own user may read, and `status` reports that. For a request, `reach` picks the Shares that the workspace
//! has consented to, and `serve` hands them to the code that serves any replica.

mod check;
mod claim;
mod consumer;
mod context;
mod describe;
mod endpoint;
mod explain;
mod follow;
mod index;
mod manifests;
mod narrow;
mod object;
mod provider;
mod reach;
mod reconcile;
mod rule;
mod serve;
mod spec;
mod status;
#[cfg(test)]
mod tests;
mod verify;
mod watch;

use std::sync::Arc;

use context::Context;
pub use context::Role;
use index::Index;
pub use manifests::manifests;
use reach::Caches;
pub use rule::may_apply;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    api::request::RequestInfo, config::Config, exchange::Services, replica::Replicas, workspace::Destination,
};

/// The API group of Shares, and the name of their APIExport.
const GROUP: &str = "sharing.vwproxy.io";
const VERSION: &str = "v1alpha1";
/// The APIExportEndpointSlice in `config/shares/`.
const SLICE: &str = "vwproxy";

/// All Shares, for as long as the config's keys for them stay the same.
pub struct Shares {
    context: Arc<Context>,
    index: Arc<Index>,
    caches: Caches,
    _following: AbortOnDropHandle<()>,
}

impl Shares {
    /// `None` if the config has no `shares`.
    pub fn start(
        config: &Config,
        services: &Arc<Services>,
        replicas: &Arc<Replicas>,
        role: Role,
    ) -> Option<Arc<Self>> {
        let context = Arc::new(Context::new(config, services.clone(), replicas.clone(), role)?);
        let index = Arc::new(Index::new(context.clone()));
        let following = tokio::spawn(follow::follow(context.clone(), index.clone()));
        Some(Arc::new(Self {
            context,
            index,
            caches: Caches::default(),
            _following: AbortOnDropHandle::new(following),
        }))
    }

    pub fn may_apply(&self, info: &RequestInfo, to: &Destination) -> bool {
        may_apply(self.context.settings.allows_secrets, info, to)
    }

    /// Whether a reload to `config` can keep these Shares.
    pub fn is_for(&self, config: &Config) -> bool {
        context::Settings::of(config).is_some_and(|settings| settings == self.context.settings)
    }
}
