//! Follows the export's endpoint slice, and the Shares at each of its endpoints. Each endpoint covers one shard.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::OptionFuture;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    GROUP, SLICE,
    context::Context,
    endpoint::{Endpoint, Gap, LOST_AFTER},
    index::{Coverage, Index},
    object::ShareObjects,
};
use crate::{
    api::{CLUSTER_ANNOTATION, accept::Format, names::is_workspace},
    log::warn_once,
    rewrite::{Malformed, pruned},
    upstream::reflector::{ClusterView, Contents, Reflector, Resync, State},
    workspace::{Bindings, Shards},
};

const SLICES: &str = "/apis/apis.kcp.io/v1alpha1/apiexportendpointslices";
const MAX_ENDPOINTS: usize = 1_000;
const TICK: Duration = Duration::from_secs(2);
/// Changes are applied this far apart at least, so that a Share that is edited all the time costs few checks.
const BATCH_PERIOD: Duration = Duration::from_millis(250);
const RELIST_TIMEOUT: Duration = Duration::from_secs(30);

/// The URLs in the slice of `config/shares/`, and in the one that kcp 0.32 names after the export. 0.26 makes none, and
/// 0.32 is slow to fill any other.
#[derive(Clone, Default)]
struct Slices([Option<Arc<[String]>>; 2]);

pub async fn follow(context: Arc<Context>, index: Arc<Index>) {
    let (workspaces, workspace) = (&context.services.workspaces, &context.settings.workspace);
    let Some((kcp, shards)) = workspaces.backends.kcp.as_ref().zip(workspaces.shards.as_ref()) else {
        return;
    };
    let slice = ClusterView::<Slices>::alone(kcp.own.clone(), kcp.url(workspace, SLICES), resync(&context));
    let (mut changes, mut followed) = (slice.changes(), HashMap::<String, (Arc<Endpoint>, _)>::new());
    loop {
        changes.mark_unchanged();
        let State { contents, failure, .. } = slice.state();
        let mut gap = match (&contents, &failure) {
            (Some(slices), _) if slices.len() > 0 => None,
            (_, Some((_, error))) => {
                Some(Gap::NeverListed(format!("cannot watch endpoint slices in {workspace}: {error}")))
            }
            (Some(_), _) => Some(Gap::NeverListed(format!(
                "{workspace} has no APIExportEndpointSlice {SLICE:?}; apply config/shares/ there"
            ))),
            (None, None) => Some(Gap::Starting),
        };
        failure.inspect(|_| slice.request_retry());
        let slices = contents.unwrap_or_default();
        for url in slices.urls() {
            if followed.contains_key(url) {
                continue;
            }
            match Endpoint::at(url, shards, &kcp.own).await.map(Arc::new) {
                Ok(endpoint) => {
                    let task =
                        tokio::spawn(follow_endpoint(context.clone(), index.clone(), endpoint.clone()));
                    followed.insert(url.clone(), (endpoint, AbortOnDropHandle::new(task)));
                }
                Err(cause) => gap = Some(Gap::NeverListed(cause)),
            }
        }
        let mut unneeded = Vec::new();
        for (url, (endpoint, _)) in &followed {
            if !slices.urls().any(|listed| listed == url) && !is_still_needed(endpoint, shards, &index).await
            {
                unneeded.push(url.clone());
            }
        }
        let gone: Vec<_> = unneeded.iter().filter_map(|url| followed.remove(url)).collect();
        warn_of(gap.as_ref());
        let endpoints = followed.values().map(|(endpoint, _)| endpoint.clone()).collect();
        index.coverage.send_replace(Coverage { endpoints, gap });
        for (endpoint, task) in gone {
            stop(task).await;
            index.remove_endpoint(&endpoint);
        }
        drop(timeout(TICK, changes.changed()).await);
    }
}

/// Whether to go on following an endpoint that no slice lists. A slice that is made again starts empty, and a shard that
/// is down cannot add its URL. Neither means that Shares were deleted.
async fn is_still_needed(endpoint: &Arc<Endpoint>, shards: &Arc<Shards>, index: &Index) -> bool {
    if endpoint.is_down.load(Relaxed) {
        // The shard may also have been removed, or have moved to another URL.
        let shard = shards.find(|shard| shard.path_of(&endpoint.url).is_some()).await;
        if matches!(shard, Ok(Some(_))) {
            return true;
        }
    }
    endpoint.gap().is_none() && index.has_shares_at(endpoint)
}

async fn follow_endpoint(context: Arc<Context>, index: Arc<Index>, endpoint: Arc<Endpoint>) {
    let (client, all) = (endpoint.client.clone(), endpoint.collection("*"));
    let reflector = Reflector::<ShareObjects>::start(client, all, Some(CLUSTER_ANNOTATION), resync(&context));
    let (signal, mut relists) = (Arc::new(Notify::new()), HashMap::<_, AbortOnDropHandle<_>>::new());
    let mut bindings = None;
    loop {
        // Read before the changes, so that the endpoint counts as listed only once the index has its Shares.
        let State { contents, failure, .. } = reflector.state("");
        relists.retain(|_, task| !task.is_finished());
        for cluster in reflector.take_changed(&signal).into_iter().filter(|cluster| is_workspace(cluster)) {
            let objects = reflector.state(&cluster).contents.unwrap_or_default();
            index.update(&endpoint, &cluster, objects.oldest_first());
            if objects.needs_list(context.settings.shares_per_provider) && !relists.contains_key(&cluster) {
                let view = ClusterView::of(reflector.clone(), &cluster, endpoint.collection(&cluster));
                let listing = tokio::spawn(async move { timeout(RELIST_TIMEOUT, view.catch_up()).await });
                relists.insert(cluster, AbortOnDropHandle::new(listing));
            }
            // A shard's first list can have thousands of providers.
            tokio::task::yield_now().await;
        }
        // kcp 0.26 lists every shard in the slice, and those without a binding respond with 404. So may one that is starting.
        bindings = match failure.as_ref().is_some_and(|(_, error)| error.code() == Some(404)) {
            true => bindings.or_else(|| {
                Some(ClusterView::alone(endpoint.client.clone(), endpoint.bindings(), resync(&context)))
            }),
            false => None,
        };
        let mut rebound = bindings.as_ref().map(ClusterView::changes);
        rebound.iter_mut().for_each(|changes| changes.mark_unchanged());
        let gap = match (contents, &failure, bindings.as_ref().map(ClusterView::<Bindings>::state)) {
            (.., Some(State { contents: Some(bound), failure: None, .. }))
                if bound.all_bound().next().is_none() =>
            {
                index.remove_endpoint(&endpoint);
                None
            }
            (None, None, _) => Some(Gap::Starting),
            (.., Some(State { contents: None, failure: None, .. })) => endpoint.gap(),
            (listed, Some((since, error)), _) => {
                reflector.request_retry();
                let cause = format!("{}: {error}", endpoint.url);
                if listed.is_none() {
                    Some(Gap::NeverListed(cause))
                } else {
                    (since.elapsed() > LOST_AFTER).then_some(Gap::Lost(cause))
                }
            }
            (Some(_), None, _) => None,
        };
        let is_down = failure.is_some_and(|(_, error)| error.code().is_none_or(|code| code >= 500));
        endpoint.is_down.store(is_down, Relaxed);
        if gap != endpoint.gap() {
            warn_of(gap.as_ref());
            endpoint.gap.store(gap.map(Arc::new));
            index.coverage.send_modify(|_| {});
        }
        // Nothing signals that the first list has failed, and requests are waiting for it.
        let is_starting = endpoint.gap() == Some(Gap::Starting);
        sleep(if is_starting { Duration::ZERO } else { BATCH_PERIOD }).await;
        tokio::select! {
            () = signal.notified() => {}
            Some(_) = OptionFuture::from(rebound.as_mut().map(|it| it.changed())) => {}
            () = sleep(if is_starting { BATCH_PERIOD } else { TICK }) => {}
        }
    }
}

/// Returns once the task can make no further change.
async fn stop(task: AbortOnDropHandle<()>) {
    task.abort();
    drop(task.await);
}

fn warn_of(gap: Option<&Gap>) {
    gap.filter(|gap| **gap != Gap::Starting).inspect(|gap| warn_once(&gap.to_string()));
}

fn resync(context: &Context) -> Resync {
    let limits = context.services.limits.clone();
    Arc::new(move || Duration::from_secs(limits.load().resync_seconds))
}

impl Slices {
    fn urls(&self) -> impl Iterator<Item = &String> {
        self.0.iter().flatten().flat_map(|urls| urls.iter())
    }

    fn slot(&mut self, name: &str) -> Option<&mut Option<Arc<[String]>>> {
        self.0.get_mut([SLICE, GROUP].into_iter().position(|known| known == name)?)
    }
}

impl Contents for Slices {
    const FORMAT: Format = Format::Object;

    fn put(&mut self, name: &str, object: &[u8]) -> Result<(), Malformed> {
        if let Some(slot) = self.slot(name) {
            let object = pruned(object)?;
            let endpoints =
                object["status"]["endpoints"].as_array().into_iter().flatten().take(MAX_ENDPOINTS);
            *slot = Some(endpoints.filter_map(|it| Some(it["url"].as_str()?.to_owned())).collect());
        }
        Ok(())
    }

    fn remove(&mut self, name: &str) {
        self.slot(name).and_then(Option::take);
    }

    fn len(&self) -> usize {
        self.0.iter().flatten().count()
    }
}
