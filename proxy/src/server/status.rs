//! Builds the JSON that `/status` serves and `vwproxy status` prints.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::{
    exchange::PolicyRule,
    metrics::METRICS,
    pipeline::Generation,
    workspace::{Backend, Workspaces},
};

pub async fn document(
    Generation { number, rules, services, replicas, .. }: &Generation,
    reload_errors: Vec<String>,
) -> Value {
    let workspaces = &services.workspaces;
    let (upstreams, shards, described) = tokio::join!(
        join_all(workspaces.backends.iter().map(|backend| upstream(backend))),
        shards(workspaces),
        join_all(rules.replicas.all.iter().map(|replica| replicas.describe(replica))),
    );
    let unverified = workspaces.unverified().into_iter();
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "config": {"generation": number, "errors": reload_errors},
        "upstreams": upstreams,
        "shards": shards,
        "replicas": described,
        "policies": rules.policies.iter().flat_map(|policy| policy.explain(None)).map(policy).collect::<Value>(),
        "virtualResources": replicas.describe_virtual_resources(),
        "trackedWorkspaces": workspaces.trackers.describe(),
        "unverifiedWorkspaces": unverified.map(|(name, reason)| json!({"name": name, "reason": reason})).collect::<Value>(),
        "openWatches": METRICS.open_watches(),
        "tasks": tokio::runtime::Handle::current().metrics().num_alive_tasks(),
    })
}

fn policy(PolicyRule { key, name, workspaces, effect, .. }: PolicyRule<'_>) -> Value {
    let kind = key.split('[').next().unwrap_or_default();
    let [denied, warned] = ["deny", "warn"].map(|action| METRICS.refusals(kind, &name, action));
    let workspaces = workspaces.map_or("all".into(), |selector| selector.summary());
    json!({"key": key, "name": name, "workspaces": workspaces, "effect": effect, "denied": denied, "warned": warned})
}

fn server(name: &str, url: &str, error: Option<impl ToString>) -> Value {
    let message = error.map(|error| error.to_string());
    json!({"name": name, "server": url, "reachable": message.is_none(), "message": message})
}

async fn upstream(backend: &Backend) -> Value {
    server(backend.name(), backend.own.server(), backend.probe().await.err())
}

/// Probes each shard, if `upstream.shards` is set.
async fn shards(workspaces: &Workspaces) -> Vec<Value> {
    let Some((shards, admin)) = workspaces.shards.as_ref().zip(workspaces.backends.shard_admin.as_ref())
    else {
        return Vec::new();
    };
    match shards.all().await {
        Ok(all) => {
            join_all(all.iter().map(async |it| server(&it.name, &it.base_url, it.index.probe().await.err())))
                .await
        }
        Err(error) => vec![server("root", admin.own.server(), Some(format!("cannot list Shards: {error}")))],
    }
}
