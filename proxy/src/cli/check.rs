//! The online half of `vwproxy check`.

mod gateway;
mod objects;
mod replica;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Result, ensure};
use serde_json::Value;

use super::print;
use crate::{
    app::inputs::Inputs,
    auth::Attributes,
    checker::{Checker, KnownType, READ, missing_rule},
    config::{Loaded, Mode, WorkspaceSelector, is_literal},
    exchange::Services,
    pipeline::RuleSet,
    replica::Replicas,
    share::{Role, Shares},
    workspace::{Backend, Shards},
};

pub async fn run(
    Inputs { loaded: Loaded { config, report }, backends, pair, authenticator, .. }: Inputs,
) -> Result<()> {
    let (services, rules) = (Services::new(&config, backends), RuleSet::compile(&config, None)?);
    let (workspaces, replicas) = (&services.workspaces, Replicas::new(services.clone(), None));
    let mut checker = Checker::new(workspaces.clone(), report);

    for (index, backend) in workspaces.backends.plain.iter().enumerate() {
        checker.backend(backend, &format!("clusters[{index}]"), config.mode).await;
    }
    if let Some(kcp) = &workspaces.backends.kcp {
        checker.backend(kcp, "upstream.kubeconfig", config.mode).await;
    }
    if let (Mode::Sidecar, Err(why)) = (config.mode, workspaces.backends.sidecar_workspace(&config)) {
        checker.warn("mode", why);
    }
    if pair.as_ref().is_some_and(|pair| !pair.has_alternative_names()) {
        checker.warn("listen.tls", "the certificate has no subjectAltName, so kubectl will refuse it");
    }
    // If a server fails, everything behind it would fail for the same reason.
    if checker.problems == 0 {
        if let Some(shards) = &workspaces.shards {
            checker.kcp(shards, !config.replicas.is_empty() || config.shares.is_some()).await;
            checker.gateway(&config, pair.as_ref(), shards).await;
            checker.authentication(&config, &authenticator).await;
            checker.mappings(&config).await;
        }
        let names_all = |it: &WorkspaceSelector| {
            it.paths.as_ref().is_some_and(|paths| paths.iter().chain(&it.except).all(|it| is_literal(it)))
        };
        if config.shares.is_some() || !config.selectors().all(|selector| selector.is_some_and(names_all)) {
            checker.find_workspaces().await;
        }
        let mut by_consumer = BTreeMap::<_, Vec<_>>::new();
        for (index, replica) in rules.replicas.all.iter().enumerate() {
            for path in checker.replica(&replicas, replica, &format!("replicas[{index}]")).await {
                by_consumer.entry((path, replica.resource())).or_default().push((index, &replica.spec));
            }
            let (group, resource) = (replica.spec.group.clone(), replica.spec.resource.clone());
            checker.added_types.push(KnownType { group, resource, schema: None });
        }
        by_consumer.iter().for_each(|((path, resource), specs)| checker.claims(path, resource, specs));
        if let Some(shares) = Shares::start(&config, &services, &replicas, Role::Command) {
            shares.check(&mut checker).await;
        }
        // Policies that add types come first, since the others may name those types.
        let mut policies = rules.policies.to_vec();
        policies.sort_by_key(|policy| policy.is_restrictive());
        for policy in policies {
            policy.check(&mut checker).await;
        }
    }
    print(&checker.lines.concat())?;
    let problems = checker.problems;
    ensure!(problems == 0, "{problems} problem{} found", if problems == 1 { "" } else { "s" });
    Ok(())
}

impl Checker {
    async fn backend(&mut self, backend: &Backend, key: &str, mode: Mode) {
        let server = backend.own.server();
        match backend.probe().await {
            Ok(()) => self.ok(format!("{} answers at {server}", backend.name())),
            Err(error) if error.code() == Some(401) => {
                return self.problem(key, format!("{server} does not accept these credentials"));
            }
            Err(error) => return self.problem(key, error),
        }
        if mode == Mode::Sidecar
            && let Err(error) = backend.callers.get_json::<Value>(&backend.url("root", "/api")).await
            && error.code() == Some(401)
        {
            self.problem("sidecar.kubeconfig", format!("{server} does not accept these credentials"));
        }
    }

    /// Checks the rights of the features that need no config. A missing one is only a warning.
    async fn kcp(&mut self, shards: &Arc<Shards>, has_replicas: bool) {
        let key = "upstream.kubeconfig";
        let Some(root) = self.workspace("root", key).await else { return };
        let has_admin = self.workspaces.backends.shard_admin.is_some();
        let mut wanted = vec![(
            Attributes::on("apis.kcp.io", "apiexports"),
            &READ[..1],
            "virtual resources can only be guessed",
        )];
        if !has_admin && has_replicas {
            let loss = "it reads the discovery of each workspace in use every 5 s; apply the present config/rbac.yaml";
            wanted.push((
                Attributes::on("apiextensions.k8s.io", "customresourcedefinitions"),
                &READ[1..],
                loss,
            ));
        }
        if !has_admin {
            wanted.extend([
                (
                    Attributes::on("apis.kcp.io", "apibindings"),
                    &READ[1..],
                    "virtual resources can only be guessed",
                ),
                (Attributes::on("", "namespaces"), &READ[1..], "namespaced virtual resources get 503"),
                (
                    Attributes::on("core.kcp.io", "shards"),
                    &READ[1..2],
                    "endpoint URLs on other hosts lead around the proxy",
                ),
            ]);
        }
        for (what, verbs, loss) in wanted {
            if let Some(missing) = missing_rule(&root, what, verbs).await {
                self.warn(key, format!("{missing}, so {loss}"));
            }
        }
        if !has_admin {
            let how = match shards.upstream_is_indexed().await {
                true => "one watch for all workspaces",
                false => "one watch for each workspace in use",
            };
            return self.ok(format!("upstream's namespaces are followed with {how}"));
        }
        let key = "upstream.shards.kubeconfig";
        let all = match shards.all().await {
            Ok(all) if all.is_empty() => {
                return self.problem(key, "its server has no Shards; name the root shard");
            }
            Ok(all) => all,
            Err(error) => return self.problem(key, format!("cannot list Shards in root: {error}")),
        };
        for shard in all.iter() {
            match shard.index.probe().await {
                Ok(()) => self.ok(format!("shard {} answers at {}", shard.name, shard.base_url)),
                Err(error) if matches!(error.code(), Some(401 | 403)) => {
                    self.problem(
                        key,
                        format!("shard {} does not take this user for one in system:masters", shard.name),
                    );
                }
                Err(error) => self.problem(key, format!("shard {}: {error}", shard.name)),
            }
        }
    }
}
