//! All that follows from one config. A request stays with the generation in which it began.

use std::{sync::Arc, time::Duration};

use crate::{
    admission::Admission,
    auth::Door,
    catalog::Catalog,
    config::Config,
    discovery::Discovery,
    replica::Replicas,
    system_bindings::{Exports, SystemBindings},
    workspace::{Backends, Workspaces},
};

pub struct Generation {
    /// 1 at the start, and one more for each change to the config.
    pub number: u64,
    pub config: Config,
    pub door: Door,
    /// As configured, before any routing to shards.
    pub backends: Backends,
    pub workspaces: Arc<Workspaces>,
    pub replicas: Arc<Replicas>,
    pub discovery: Arc<Discovery>,
    pub system_bindings: Arc<SystemBindings>,
    pub admission: Admission,
}

impl Generation {
    /// Takes over from `previous` whatever still applies, with its caches and watches.
    pub fn new(
        config: Config,
        backends: Backends,
        door: Door,
        previous: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let number = previous.map_or(1, |previous| previous.number + u64::from(previous.config != config));
        let previous = previous.filter(|previous| {
            previous.backends.are(&backends)
                && previous.config.limits.tracking() == config.limits.tracking()
                && previous.config.routes_to_shards() == config.routes_to_shards()
        });
        let workspaces = match previous {
            Some(previous) => previous.workspaces.clone(),
            None => Arc::new(Workspaces::new(backends.clone(), &config)),
        };
        let has_the_same_replicas = |previous: &&Self| {
            previous.config.replicas == config.replicas && previous.config.limits == config.limits
        };
        let (replicas, discovery) = match previous.filter(has_the_same_replicas) {
            Some(previous) => (previous.replicas.clone(), previous.discovery.clone()),
            None => {
                let catalog = Arc::new(Catalog::new(&config, workspaces.clone())?);
                let spread = Duration::from_secs(config.limits.relist_spread_seconds);
                let replicas = Replicas::new(catalog.clone(), spread);
                (Arc::new(replicas), Arc::new(Discovery::new(catalog)))
            }
        };
        let system_bindings =
            match previous.filter(|previous| previous.config.system_bindings == config.system_bindings) {
                Some(previous) => previous.system_bindings.clone(),
                None => Arc::new(SystemBindings::new(Exports::new(workspaces.clone()))),
            };
        let admission = Admission::new(&config)?;
        Ok(Self {
            number,
            config,
            door,
            backends,
            workspaces,
            replicas,
            discovery,
            system_bindings,
            admission,
        })
    }
}
