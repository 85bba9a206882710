//! One config and all that is built from it. A request uses the generation in which it began.

use std::sync::Arc;

use super::{RuleSet, cors::Cors};
use crate::{
    auth::Authenticator,
    config::Config,
    exchange::Services,
    replica::Replicas,
    share::{Role, Shares},
    workspace::Backends,
};

pub struct Generation {
    /// 1 at the start, and one more for each change to the config.
    pub number: u64,
    pub config: Config,
    pub authenticator: Authenticator,
    pub(super) cors: Option<Cors>,
    /// The servers as configured, before any routing to shards.
    pub backends: Backends,
    pub rules: RuleSet,
    pub services: Arc<Services>,
    pub replicas: Arc<Replicas>,
}

impl Generation {
    /// Keeps the caches and watches of `previous`, unless a server was added, removed or moved.
    pub fn new(
        config: Config,
        backends: Backends,
        authenticator: Authenticator,
        previous: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let mut rules = RuleSet::compile(&config, previous.map(|previous| &previous.rules))?;
        let cors = Cors::new(&config.listen.cors_origins)?;
        let number = previous.map_or(1, |previous| previous.number + u64::from(previous.config != config));
        let has_same_servers = |previous: &&Self| {
            previous.backends.is_same_as(&backends)
                && previous.config.routes_to_shards() == config.routes_to_shards()
        };
        let (services, replicas) = match previous.filter(has_same_servers) {
            Some(previous) => (previous.services.clone(), previous.replicas.clone()),
            None => {
                let services = Services::new(&config, backends.clone());
                (services.clone(), Replicas::new(services, previous.map(|previous| &*previous.replicas)))
            }
        };
        services.limits.store(Arc::new(config.limits));
        replicas.copies.retain(&rules.replicas);
        let kept = previous
            .filter(has_same_servers)
            .and_then(|it| it.rules.shares.clone())
            .filter(|it| it.is_for(&config));
        rules.shares = kept.or_else(|| Shares::start(&config, &services, &replicas, Role::Server));
        Ok(Self { number, config, authenticator, cors, backends, rules, services, replicas })
    }
}
