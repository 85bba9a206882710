//! The document behind `/status` and `vwproxy status`.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{App, Generation};
use crate::{
    catalog::{Catalog, History, Replica, SourceError},
    metrics::METRICS,
    sync::lock,
    workspace::Backend,
};

pub async fn document(app: &App) -> Value {
    let generation = &*app.current();
    let catalog = &generation.replicas.catalog;
    let (upstreams, shards, replicas) = tokio::join!(
        join_all(generation.workspaces.backends.iter().map(|backend| upstream(backend))),
        shards(generation),
        join_all(catalog.replicas.iter().map(|each| replica(catalog, each))),
    );
    let unverified = generation.workspaces.unverified().into_iter();
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "config": {"generation": generation.number, "errors": *lock(&app.reload_errors)},
        "upstreams": upstreams,
        "shards": shards,
        "replicas": replicas,
        "virtualResources": virtual_resources(generation),
        "trackedWorkspaces": generation.workspaces.trackers.describe(),
        "unverifiedWorkspaces": unverified.map(|(name, reason)| json!({"name": name, "reason": reason})).collect::<Value>(),
        "openWatches": METRICS.open_watches(),
        "tasks": tokio::runtime::Handle::current().metrics().num_alive_tasks(),
    })
}

fn server(name: &str, url: &str, error: Option<impl ToString>) -> Value {
    let message = error.map(|error| error.to_string());
    json!({"name": name, "server": url, "reachable": message.is_none(), "message": message})
}

async fn upstream(backend: &Backend) -> Value {
    server(backend.name(), backend.own.server(), backend.probe().await.err())
}

/// The shards of `upstream.shards`.
async fn shards(generation: &Generation) -> Vec<Value> {
    let Some((shards, admin)) =
        generation.workspaces.shards.as_ref().zip(generation.workspaces.backends.shard_admin.as_ref())
    else {
        return Vec::new();
    };
    match shards.all().await {
        Ok(all) => {
            join_all(
                all.iter()
                    .map(async |shard| server(&shard.name, &shard.base_url, shard.index.probe().await.err())),
            )
            .await
        }
        Err(error) => vec![server("root", admin.own.server(), Some(format!("cannot list Shards: {error}")))],
    }
}

async fn replica(catalog: &Catalog, replica: &Replica) -> Value {
    let error = catalog.try_source(replica).await.err();
    // Each condition can be judged only if those before it hold.
    let failed_at = error.as_ref().map(|error| match error {
        SourceError::Unavailable(_) => 0,
        SourceError::TypeNotFound(_) => 1,
        SourceError::NotClusterScoped(_) | SourceError::NotNamespaced(_) => 2,
    });
    let condition = |name: &str, status: &str| match error.as_ref().filter(|_| status == "False") {
        Some(error) => {
            json!({"type": name, "status": status, "reason": error.reason(), "message": error.to_string()})
        }
        None => json!({"type": name, "status": status}),
    };
    let mut conditions = vec![condition("Ready", if error.is_none() { "True" } else { "False" })];
    for (step, name) in ["SourceReachable", "TypeFound", "Valid"].into_iter().enumerate() {
        conditions.push(match failed_at {
            Some(failed) if step == failed => condition(name, "False"),
            Some(failed) if step > failed => condition(name, "Unknown"),
            _ => condition(name, "True"),
        });
    }
    conditions.extend(degraded(&replica.history));
    json!({
        "name": replica.config.name,
        "resource": replica.resource(),
        "source": replica.config.source.to_string(),
        "conditions": conditions,
        "conflicts": catalog.conflicts(replica),
    })
}

fn virtual_resources(generation: &Generation) -> Vec<Value> {
    let mut sightings = generation.replicas.virtuals.sightings();
    sightings.sort_by(|((_, a), _), ((_, b), _)| a.cmp(b));
    let describe = sightings.into_iter().map(|((export, resource), sighting)| {
        let mut conditions = vec![match sighting.doubt {
            None => json!({"type": "Confirmed", "status": "True"}),
            Some(doubt) => {
                json!({"type": "Confirmed", "status": "False", "reason": "Guessed", "message": doubt})
            }
        }];
        conditions.extend(degraded(&sighting.history));
        let export = export.map(|export| format!("{}:{}", export.cluster, export.name));
        json!({"resource": resource, "export": export, "conditions": conditions})
    });
    describe.collect()
}

fn degraded(history: &History) -> Option<Value> {
    let message = "the source cannot list at a past revision, so a namespace change ends watches with 410";
    history
        .is_degraded()
        .then(|| json!({"type": "Degraded", "status": "True", "reason": "ExactListsUnsupported", "message": message}))
}
