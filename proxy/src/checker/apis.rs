//! Looks for the APIs and fields that a policy names, since a misspelt one silently turns the policy off.

use serde_json::Value;

use super::Checker;
use crate::{
    api::{group_version_path, qualified_resource, query::escape, schema::has_field},
    workspace::{ResourceType, Workspace},
};

impl Checker {
    /// Warns unless one of these workspaces has the resource. `*` stands for any resource of the group.
    pub async fn expect_api(&mut self, paths: &[String], key: &str, group: &str, resource: &str) {
        let is_added = self
            .added_types
            .iter()
            .any(|it| it.group == group && (resource == "*" || it.resource == resource));
        if is_added || paths.is_empty() || group == "*" || group.is_empty() && resource == "*" {
            return;
        }
        for path in paths {
            let Ok(workspace) = self.workspaces.resolve(path).await else { continue };
            let is_served = match resource {
                "*" => get(&workspace, &format!("/apis/{}", escape(group))).await.is_some(),
                _ => matches!(ResourceType::discover(&workspace, group, resource).await, Ok(Some(_))),
            };
            if is_served {
                return;
            }
        }
        let name =
            if resource == "*" { format!("the group {group}") } else { qualified_resource(group, resource) };
        self.warn(
            key,
            format!("no workspace that it applies to serves {name} now; check the spelling, and the plural"),
        );
    }

    /// The schema of the resource, from the config or from the first of these workspaces that serves it.
    async fn schema(&self, paths: &[String], group: &str, resource: &str) -> Option<Schema> {
        let added = self.added_types.iter().filter(|it| it.group == group && it.resource == resource);
        if let Some(root) = added.filter_map(|it| it.schema.clone()).next() {
            return Some(Schema { document: Value::Null, root });
        }
        for path in paths {
            if let Ok(workspace) = self.workspaces.resolve(path).await
                && let Some(schema) = Schema::served_in(&workspace, group, resource).await
            {
                return Some(schema);
            }
        }
        None
    }

    /// Warns about each field that none of these resources has, if all their schemas can be found. A field comes
    /// with its key in the config.
    pub async fn expect_fields<'a>(
        &mut self,
        paths: &[String],
        group: &str,
        resources: &[&str],
        fields: impl IntoIterator<Item = (String, Vec<&'a str>)>,
    ) {
        let mut schemas = Vec::new();
        for resource in resources {
            schemas.push(self.schema(paths, group, resource).await);
        }
        let names: Vec<_> = resources.iter().map(|resource| qualified_resource(group, resource)).collect();
        for (key, field) in fields.into_iter().filter(|_| !resources.is_empty()) {
            if schemas.iter().all(|schema| schema.as_ref().is_some_and(|schema| !schema.has_field(&field))) {
                self.warn(
                    &key,
                    format!("the schema of {} has no {}", names.join(" and of "), field.join(".")),
                );
            }
        }
    }
}

struct Schema {
    /// The OpenAPI document that `root` may refer to.
    document: Value,
    root: Value,
}

impl Schema {
    async fn served_in(workspace: &Workspace, group: &str, resource: &str) -> Option<Self> {
        let served = ResourceType::discover(workspace, group, resource).await.ok()??;
        let version = &served.versions[0];
        let document =
            get(workspace, &format!("/openapi/v3{}", group_version_path(group, &version.name))).await?;
        let is_it = |kind: &Value| kind["group"] == group && kind["kind"] == version.kind();
        let mut schemas = document["components"]["schemas"].as_object()?.values();
        let root = schemas.find(|schema| is_it(&schema["x-kubernetes-group-version-kind"][0]))?.clone();
        Some(Self { document, root })
    }

    fn has_field(&self, path: &[&str]) -> bool {
        // An APIResourceSchema need not describe the fields that every object has.
        let is_implied = self.document.is_null() && matches!(path, ["apiVersion" | "kind" | "metadata", ..]);
        is_implied || has_field(&self.document, &self.root, path)
    }
}

async fn get(workspace: &Workspace, path: &str) -> Option<Value> {
    workspace.backend.own.get_json(&workspace.url(path)).await.ok()
}
