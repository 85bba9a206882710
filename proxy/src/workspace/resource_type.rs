//! One resource, as a workspace's discovery describes it.

use std::sync::Arc;

use serde_json::Value;

use super::Workspace;
use crate::{
    api::{Status, group_version_path, query::escape},
    upstream::Error,
};

#[derive(Clone, Debug)]
pub struct ResourceType {
    pub namespaced: bool,
    /// The preferred version comes first. Never empty.
    pub versions: Vec<Version>,
}

#[derive(Clone, Debug)]
pub struct Version {
    pub name: String,
    /// The `APIResource` entries of the resource and of its status.
    pub resource: Value,
    pub status: Option<Value>,
}

impl ResourceType {
    /// Looks the resource up in unaggregated discovery, which both kcp and plain clusters serve.
    pub async fn discover(workspace: &Workspace, group: &str, resource: &str) -> Result<Option<Self>, Error> {
        Self::from_documents(group, resource, |path| Self::read_document(workspace, path)).await
    }

    /// A document that does not exist is null.
    pub(super) async fn read_document(workspace: &Workspace, path: String) -> Result<Arc<Value>, Error> {
        match workspace.backend.own.get_json(&workspace.url(&path)).await {
            Err(error) if error.code() == Some(404) => Ok(Arc::default()),
            read => read.map(Arc::new),
        }
    }

    pub(super) async fn from_documents<F: Future<Output = Result<Arc<Value>, Error>>>(
        group: &str,
        resource: &str,
        read: impl Fn(String) -> F,
    ) -> Result<Option<Self>, Error> {
        let mut names = vec!["v1".to_owned()];
        if !group.is_empty() {
            let document = read(format!("/apis/{}", escape(group))).await?;
            let listed = document["versions"].as_array().into_iter().flatten();
            names = listed.filter_map(|version| Some(version["version"].as_str()?.to_owned())).collect();
            names.sort_by_key(|name| document["preferredVersion"]["version"] != *name);
        }

        let mut versions = Vec::new();
        for name in names {
            let document = read(group_version_path(group, &name)).await?;
            let entry = |wanted: &str| {
                document["resources"].as_array()?.iter().find(|entry| entry["name"] == wanted).cloned()
            };
            if let Some(found) = entry(resource) {
                versions.push(Version {
                    name,
                    resource: found,
                    status: entry(&format!("{resource}/status")),
                });
            }
        }
        // Anything but `false` counts as namespaced, so that a missing value does not turn off the filter.
        let namespaced = versions.iter().any(|version| version.resource["namespaced"] != false);
        Ok((!versions.is_empty()).then_some(Self { namespaced, versions }))
    }

    /// Like `discover`, but turns an error into a 503 for the caller.
    pub async fn discover_for_caller(
        workspace: &Workspace,
        group: &str,
        resource: &str,
    ) -> Result<Option<Self>, Status> {
        Self::discover(workspace, group, resource).await.map_err(|error| Self::unavailable(workspace, &error))
    }

    pub fn unavailable(workspace: &Workspace, error: &Error) -> Status {
        Status::unavailable(format!("vwproxy cannot read discovery in workspace {workspace}: {error}"))
    }

    /// Keeps only the version `name`. `None` if that is not served.
    pub fn only(mut self, name: &str) -> Option<Self> {
        self.versions.retain(|version| version.name == name);
        (!self.versions.is_empty()).then_some(self)
    }

    pub fn version(&self, name: &str) -> Option<&Version> {
        self.versions.iter().find(|version| version.name == name)
    }
}

impl Version {
    /// `patch` does not count, since kcp 0.29 lists it for its read-only replicas.
    pub fn is_writable(&self) -> bool {
        let mut verbs = self.resource["verbs"].as_array().into_iter().flatten();
        verbs.any(|verb| matches!(verb.as_str(), Some("create" | "update" | "delete")))
    }

    /// Whether `name`, in lower case, is the resource's singular, its kind or one of its short names.
    pub fn is_called(&self, name: &str) -> bool {
        let mut short_names = self.resource["shortNames"].as_array().into_iter().flatten();
        self.resource["singularName"] == name
            || self.kind().eq_ignore_ascii_case(name)
            || short_names.any(|it| it == name)
    }

    pub fn kind(&self) -> &str {
        self.resource["kind"].as_str().unwrap_or_default()
    }
}
