//! Tries each policy's selector, and the rights that system bindings take.

use std::{collections::BTreeSet, sync::Arc};

use super::{Check, READ, apis::Places, on};
use crate::{
    auth::Attributes,
    catalog::{Selected, Subject},
    config::{Config, ExportReference, WorkspaceSelector, is_literal},
    system_bindings::{ExportedType, Exports},
    workspace::LookupError,
};

impl Check<'_> {
    pub(super) async fn policies(&mut self, config: &Config, existing: &[String]) {
        let mut exported = Vec::new();
        for (index, binding) in config.system_bindings.iter().enumerate() {
            let key = format!("systemBindings[{index}]");
            let paths = self.reach(config, Some(&binding.workspaces), &key, existing).await;
            exported.extend(self.system_binding(&binding.export, &key, &paths).await);
        }
        let exported = &exported;
        for (index, policy) in config.api_policies.iter().enumerate() {
            let key = format!("apiPolicies[{index}]");
            let paths = &self.reach(config, Some(&policy.workspaces), &key, existing).await;
            let field = if policy.hide.is_some() { "hide" } else { "only" };
            for (index, apis) in policy.hide.iter().chain(&policy.only).flatten().enumerate() {
                for resource in apis.resources.clone().unwrap_or(vec!["*".into()]) {
                    self.api(
                        &Places { config, paths, exported },
                        &format!("{key}.{field}[{index}]"),
                        &apis.group,
                        &resource,
                    )
                    .await;
                }
            }
        }
        for (index, rule) in config.admission.rules.iter().enumerate() {
            let key = format!("admission.rules[{index}]");
            let paths = &self.reach(config, rule.workspaces.as_ref(), &key, existing).await;
            for resource in rule.matches.resources.iter().filter_map(|name| name.split('/').next()) {
                self.api(
                    &Places { config, paths, exported },
                    &format!("{key}.match"),
                    &rule.matches.group,
                    resource,
                )
                .await;
            }
        }
        for (index, entry) in config.classes.iter().enumerate() {
            let key = format!("classes[{index}]");
            let paths = &self.reach(config, Some(&entry.workspaces), &key, existing).await;
            let places = Places { config, paths, exported };
            self.api(&places, &format!("{key}.claim"), &entry.claim.group, &entry.claim.resource).await;
            self.class_field(&places, &key, entry).await;
        }
    }

    /// Says in how many workspaces a policy applies, and gives their paths.
    async fn reach(
        &mut self,
        config: &Config,
        selector: Option<&WorkspaceSelector>,
        key: &str,
        existing: &[String],
    ) -> Vec<String> {
        let (before, selector_key) = (self.problems, format!("{key}.workspaces"));
        let Some(selector) = selector else {
            self.ok(format!("{key} applies in every workspace"));
            return existing.to_vec();
        };
        let selected = self.selected(config, selector, &selector_key, existing).await;
        match selected.len() {
            _ if self.problems > before => {}
            0 => self.warn(&selector_key, "no workspace was found that matches"),
            1 => self.ok(format!("{key} applies in 1 workspace")),
            count => self.ok(format!("{key} applies in {count} workspaces")),
        }
        selected
    }

    async fn selected(
        &mut self,
        config: &Config,
        selector: &WorkspaceSelector,
        key: &str,
        existing: &[String],
    ) -> Vec<String> {
        let named = selector.paths.iter().flatten().filter(|path| is_literal(path));
        let paths: BTreeSet<&String> = named.chain(existing).filter(|path| selector.has_path(path)).collect();
        let mut selected = Vec::new();
        for path in paths {
            if let Err(error @ LookupError::NotFound(_)) = self.catalog.workspaces.resolve(path).await {
                self.warn(key, error);
                continue;
            }
            match (Subject { catalog: self.catalog, config, workspace: path, entry: None })
                .selected_by(selector)
                .await
            {
                Ok(Selected::Yes) => selected.push(path.clone()),
                Ok(Selected::No) => {}
                Ok(Selected::Refuted) => self.warn(
                    key,
                    format!("the path of {path} is refuted, so it gets every restriction and no grant"),
                ),
                Err(status) => self.problem(key, status),
            }
        }
        selected
    }

    async fn system_binding(
        &mut self,
        export: &ExportReference,
        key: &str,
        selected: &[String],
    ) -> Vec<Arc<ExportedType>> {
        let export_key = format!("{key}.export");
        let Some(home) = self.open(&export.workspace, &export_key).await else { return Vec::new() };
        // The export comes first: the fix for a misspelt one is not to grant it.
        if !self.has_export(&home, &export.name, &export_key).await {
            return Vec::new();
        }
        let bind = Attributes { name: export.name.clone(), ..on("apis.kcp.io", "apiexports") };
        let may_read = self.needs(&home, &export_key, bind, &["get", "bind"]).await
            & self.needs(&home, &export_key, on("apis.kcp.io", "apiresourceschemas"), &READ[..1]).await;
        let types = Exports::new(self.catalog.workspaces.clone()).read(export).await;
        match &types {
            Ok(types) if types.is_empty() => self.warn(&export_key, "the APIExport has no types"),
            Err(why) if may_read => self.problem(&export_key, why),
            _ => {}
        }
        for path in selected {
            if let Some(workspace) = self.open(path, key).await.filter(|workspace| workspace.backend.is_kcp())
            {
                self.needs(&workspace, key, on("apis.kcp.io", "apibindings"), &["create", "list", "watch"])
                    .await;
            }
        }
        types.unwrap_or_default()
    }
}
