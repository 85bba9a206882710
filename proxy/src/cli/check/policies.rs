//! Tries each policy's selector, and the rights that system bindings take.

use std::collections::BTreeSet;

use super::{Check, READ, on};
use crate::{
    auth::Attributes,
    catalog::{Selected, Subject},
    config::{Config, Consumers, ExportReference, is_literal},
    system_bindings::Exports,
    workspace::LookupError,
};

impl Check<'_> {
    pub(super) async fn policies(&mut self, config: &Config, existing: &[String]) {
        for (key, selector) in config.selectors() {
            let before = self.problems;
            let selected = self.selected(config, selector, &format!("{key}.workspaces"), existing).await;
            let binding =
                config.system_bindings.iter().find(|binding| std::ptr::eq(&binding.workspaces, selector));
            if let Some(binding) = binding {
                self.system_binding(&binding.export, &key, &selected).await;
            }
            match selected.len() {
                _ if self.problems > before => {}
                0 => self.warn(&format!("{key}.workspaces"), "no workspace was found that matches"),
                1 => self.ok(format!("{key} applies in 1 workspace")),
                count => self.ok(format!("{key} applies in {count} workspaces")),
            }
        }
    }

    async fn selected(
        &mut self,
        config: &Config,
        selector: &Consumers,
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

    async fn system_binding(&mut self, export: &ExportReference, key: &str, selected: &[String]) {
        let export_key = format!("{key}.export");
        let Some(home) = self.open(&export.workspace, &export_key).await else { return };
        let bind = Attributes { name: export.name.clone(), ..on("apis.kcp.io", "apiexports") };
        let may_read = self.needs(&home, &export_key, bind, &["get", "bind"]).await
            & self.needs(&home, &export_key, on("apis.kcp.io", "apiresourceschemas"), &READ[..1]).await;
        match Exports::new(self.catalog.workspaces.clone()).read(export).await {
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
    }
}
