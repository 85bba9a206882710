//! Builds the JSON that `/status` serves and `vwproxy status` prints, from what is known without asking upstream.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::probes::Servers;
use crate::{exchange::PolicyRule, metrics::METRICS, pipeline::Generation};

pub async fn document(
    Generation { number, rules, services, replicas, .. }: &Generation,
    Servers { upstreams, shards }: Servers,
    reload_errors: Vec<String>,
) -> Value {
    let workspaces = &services.workspaces;
    let described = join_all(rules.replicas.all.iter().map(|replica| replicas.describe(replica))).await;
    let unverified = workspaces.unverified().into_iter();
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "config": {"generation": number, "errors": reload_errors},
        "upstreams": upstreams,
        "shards": shards,
        "replicas": described,
        "shares": rules.shares.as_ref().map(|shares| shares.describe()),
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
