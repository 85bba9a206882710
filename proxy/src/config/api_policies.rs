//! `apiPolicies`: which APIs the selected workspaces see.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{field::Field, selector::WorkspaceSelector};

/// Hides APIs from the selected workspaces. Set either hide or only.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ApiPolicy {
    pub workspaces: WorkspaceSelector,
    /// The APIs to hide.
    pub hide: Option<Vec<Apis>>,
    /// The APIs to show. All others are hidden.
    pub only: Option<Vec<Apis>>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Apis {
    /// The API group; "" for core types.
    pub group: String,
    /// Plural, lower-case resource names; each includes its subresources. Omitted, or ["*"]: the whole group.
    pub resources: Option<Vec<String>>,
}

impl ApiPolicy {
    pub fn hides(&self, group: &str, resource: &str) -> bool {
        let is_listed = self
            .listed(group)
            .any(|apis| apis.is_whole() || apis.resources.iter().flatten().any(|name| name == resource));
        is_listed != self.only.is_some()
    }

    pub fn hides_some_of(&self, group: &str) -> bool {
        match self.only {
            Some(_) => !self.listed(group).any(Apis::is_whole),
            None => self.listed(group).next().is_some(),
        }
    }

    pub fn hides_all_of(&self, group: &str) -> bool {
        match self.only {
            Some(_) => self.listed(group).next().is_none(),
            None => self.listed(group).any(Apis::is_whole),
        }
    }

    fn listed(&self, group: &str) -> impl Iterator<Item = &Apis> {
        self.only.iter().chain(&self.hide).flatten().filter(move |apis| apis.group == group)
    }
}

impl Apis {
    fn is_whole(&self) -> bool {
        self.resources.as_ref().is_none_or(|names| names.iter().any(|name| name == "*"))
    }
}

pub fn validate(policies: &[ApiPolicy], at: &Field) {
    for (ApiPolicy { workspaces, hide, only }, at) in at.items(policies) {
        workspaces.validate(&at.get("workspaces"));
        let is_ambiguous = hide.is_some() == only.is_some() && at.were_read(&["hide", "only"]);
        at.error_if(is_ambiguous, "needs either hide or only, and not both");
        for (list, at) in [(hide, at.get("hide")), (only, at.get("only"))] {
            at.error_if(list.as_ref().is_some_and(Vec::is_empty), "is empty; name an API");
            for (Apis { group, resources }, at) in at.items(list.iter().flatten()) {
                at.get("group").api_group(group);
                let (is_empty, at) = (resources.as_ref().is_some_and(Vec::is_empty), at.get("resources"));
                at.error_if(is_empty, "is empty; remove the key for the whole group");
                for (name, at) in at.items(resources.iter().flatten()).filter(|(name, _)| *name != "*") {
                    at.resource_name(name);
                }
            }
        }
    }
}
