//! Probes the servers and the replicas' sources in the background, for `/readyz`, `/status` and the metrics.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::{join_all, select_all};
use serde::Serialize;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    log::warn_once,
    pipeline::{Generation, Pipeline},
    replica::IDLE_PERIOD,
    upstream::Backoff,
    workspace::{Backend, Workspaces},
};

/// How long `/status` waits for the first probes after a start or a reload.
const FIRST_PROBE_TIMEOUT: Duration = Duration::from_secs(25);
/// The bounds on the time until what has failed is probed again.
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// The longest pause while the proxy waits for upstream's first response.
const MAX_STARTUP_BACKOFF: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Probes {
    /// The last results, and the number of the generation that they are for.
    last: watch::Sender<(u64, Servers)>,
}

#[derive(Clone, Default)]
pub struct Servers {
    pub upstreams: Vec<Server>,
    pub shards: Vec<Server>,
}

#[derive(Clone, Serialize)]
pub struct Server {
    name: String,
    server: String,
    reachable: bool,
    message: Option<String>,
}

impl Probes {
    /// The results for this generation or a later one, once there are any.
    pub(super) async fn servers(&self, generation: &Generation) -> Servers {
        let mut last = self.last.subscribe();
        // A read has just contradicted the results, and new probes are on their way.
        if generation.rules.replicas.all.iter().any(|replica| replica.observed.is_doubted()) {
            drop(timeout(3 * MIN_PAUSE, last.changed()).await);
        }
        drop(timeout(FIRST_PROBE_TIMEOUT, last.wait_for(|(probed, _)| *probed >= generation.number)).await);
        last.borrow().1.clone()
    }

    pub async fn run(self: Arc<Self>, pipeline: Arc<Pipeline>) {
        let mut generations = pipeline.generation.subscribe();
        loop {
            let generation = generations.borrow_and_update().clone();
            let probing = async {
                tokio::join!(
                    await_upstream(&pipeline, &generation),
                    self.keep_probing(&generation),
                    drop_idle_copies(&generation)
                )
            };
            tokio::select! {
                _ = probing => {}
                _ = generations.changed() => {}
            }
        }
    }

    /// Probes everything once in `limits.probeSeconds`, and sooner what has failed or what a read has contradicted.
    async fn keep_probing(&self, generation: &Generation) {
        let Generation { config, services, rules, replicas, .. } = generation;
        let (mut backoff, mut all_due) = (Backoff::up_to(MAX_BACKOFF), Instant::now());
        loop {
            let only_doubted = Instant::now() < all_due;
            if !only_doubted {
                all_due = Instant::now() + Duration::from_secs(config.limits.probe_seconds);
            }
            let (servers, are_ready) = tokio::join!(
                probe_servers(&services.workspaces),
                replicas.probe(&rules.replicas, only_doubted)
            );
            let is_healthy =
                are_ready && servers.upstreams.iter().chain(&servers.shards).all(|it| it.reachable);
            self.last.send_replace((generation.number, servers));
            is_healthy.then(|| backoff.reset());
            sleep(MIN_PAUSE).await;
            tokio::select! {
                () = sleep_until(all_due) => {}
                () = sleep(backoff.next()), if !is_healthy => {}
                () = replicas.sources.doubted.notified() => {}
            }
        }
    }
}

async fn await_upstream(pipeline: &Pipeline, Generation { services, replicas, .. }: &Generation) {
    if pipeline.has_reached_upstream.load(Relaxed) {
        return;
    }
    let backends = &services.workspaces.backends;
    let needed = backends.iter().filter(|backend| backend.is_kcp() || backends.kcp.is_none());
    let (had_to_wait, ..) = select_all(needed.map(|backend| Box::pin(await_response(backend)))).await;
    pipeline.has_reached_upstream.store(true, Relaxed);
    had_to_wait.then(|| replicas.sources.doubted.notify_one());
}

async fn drop_idle_copies(generation: &Generation) {
    loop {
        sleep(IDLE_PERIOD).await;
        // A request from before a reload can have started a copy that the reload has dropped.
        generation.replicas.copies.retain(&generation.rules.replicas);
        generation.replicas.copies.drop_idle();
    }
}

/// Returns whether the first attempt failed.
async fn await_response(backend: &Backend) -> bool {
    let (mut backoff, mut has_failed) = (Backoff::up_to(MAX_STARTUP_BACKOFF), false);
    while let Err(error) = backend.probe().await {
        if !std::mem::replace(&mut has_failed, true) {
            tracing::warn!("waiting for {}: {error}", backend.name());
        }
        sleep(backoff.after(&error)).await;
    }
    if has_failed {
        tracing::info!("{} answers", backend.name());
    }
    has_failed
}

async fn probe_servers(workspaces: &Workspaces) -> Servers {
    let upstreams = join_all(workspaces.backends.iter().map(|backend| probe_upstream(backend)));
    let (upstreams, shards) = tokio::join!(upstreams, probe_shards(workspaces));
    Servers { upstreams, shards }
}

async fn probe_upstream(backend: &Backend) -> Server {
    Server::new(backend.name(), backend.own.server(), backend.probe().await.err())
}

/// Probes each shard, if `upstream.shards` is set.
async fn probe_shards(workspaces: &Workspaces) -> Vec<Server> {
    let Some((shards, admin)) = workspaces.shards.as_ref().zip(workspaces.backends.shard_admin.as_ref())
    else {
        return Vec::new();
    };
    match shards.all().await {
        Ok(all) => {
            join_all(
                all.iter().map(async |it| Server::new(&it.name, &it.base_url, it.index.probe().await.err())),
            )
            .await
        }
        Err(error) => {
            warn_once(&format!("upstream.shards cannot list Shards: {error}"));
            vec![Server::new("root", admin.own.server(), Some(format!("cannot list Shards: {error}")))]
        }
    }
}

impl Server {
    fn new(name: &str, url: &str, error: Option<impl ToString>) -> Self {
        let message = error.map(|error| error.to_string());
        Self { name: name.to_owned(), server: url.to_owned(), reachable: message.is_none(), message }
    }
}
