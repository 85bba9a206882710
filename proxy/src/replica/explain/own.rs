//! What the consumer's own objects change about the verdict of `vwproxy why`.

use super::Failure;
use crate::{
    api::{collection_path, query::escape, request::Resource},
    replica::consumers::Matches,
};

const HOW_TO_CHECK: &str = "to look for one, give --kubeconfig an identity that may read it";

pub struct OwnObject {
    /// `None` for a list, or if the proxy may not read the workspace's own objects.
    exists: Option<bool>,
    is_named: bool,
    is_merged: bool,
    /// The replica that takes the place of own objects, if any does.
    hidden_by: Option<String>,
}

impl OwnObject {
    pub async fn find(matches: &Matches, resource: &Resource) -> Self {
        let mut specs = matches.replicas.iter().map(|it| &it.replica.spec);
        let hidden_by = specs.find(|spec| !spec.merge && !spec.yields()).map(|spec| spec.name.clone());
        let (Resource { group, version, namespace, name, .. }, consumer) = (resource, &matches.consumer);
        let (is_merged, mut exists) = (matches.is_merged(), None);
        if let Some(name) = name.as_ref().filter(|_| is_merged || hidden_by.is_some()) {
            let collection = collection_path(group, version, namespace.as_deref(), &resource.resource);
            let url = consumer.url(&format!("{collection}/{}", escape(name)));
            exists = match consumer.backend.own.get_object(&url).await {
                Ok(_) => Some(true),
                Err(error) => (error.code() == Some(404)).then_some(false),
            };
        }
        Self { exists, is_named: name.is_some(), is_merged, hidden_by }
    }

    /// Whether a get returns the workspace's own object, whatever the source has.
    pub fn wins(&self) -> bool {
        self.is_merged && self.exists == Some(true)
    }

    /// Amends the verdict on the replicas.
    pub fn amend(&self, verdict: Result<String, Failure>) -> Result<String, Failure> {
        let caveat = match (&self.hidden_by, self.exists) {
            (Some(replica), Some(true)) if verdict.is_err() => {
                let cause =
                    format!("the workspace has such an object itself, and the replica {replica} hides it");
                return Err(Failure::new("conflict", cause, "set merge: true on the replica, to show both"));
            }
            (Some(replica), None) => {
                format!("The replica {replica} hides the workspace's own objects; merge: true shows both.")
            }
            (None, None) if self.is_merged && self.is_named => {
                format!("This is about replicas only. An own object of that name would show; {HOW_TO_CHECK}.")
            }
            (None, None) if self.is_merged => {
                "This is about replicas only. The workspace's own objects show too.".into()
            }
            _ => return verdict,
        };
        let amended = |text: String| format!("{text}\n{caveat}");
        verdict.map(amended).map_err(|failure| Failure { fix: amended(failure.fix), ..failure })
    }
}
