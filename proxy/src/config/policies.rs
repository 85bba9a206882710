//! The keys of API sets, system bindings, admission and classes.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::WorkspaceSelector;

/// Which APIs a kind of workspace sees. Exactly one of hide and only.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ApiPolicy {
    pub workspaces: WorkspaceSelector,
    /// These APIs are hidden.
    pub hide: Option<Vec<Apis>>,
    /// All other APIs are hidden.
    pub only: Option<Vec<Apis>>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Apis {
    /// The API group; "" for core types.
    pub group: String,
    /// Plural, lower-case names, each with its subresources. Omitted, or ["*"]: the whole group.
    pub resources: Option<Vec<String>>,
}

/// An APIExport whose APIs a kind of workspace has, with no APIBinding until the first create.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SystemBinding {
    pub workspaces: WorkspaceSelector,
    pub export: ExportReference,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExportReference {
    /// The path of the export's workspace.
    pub workspace: String,
    pub name: String,
}

/// Which objects may be written.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AdmissionSpec {
    /// Built-in rules, for every workspace.
    #[schemars(transform = super::file::without_default)]
    pub presets: Vec<Preset>,
    pub rules: Vec<AdmissionRule>,
    pub webhook: Option<Webhook>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Preset {
    KubeBind,
    CachedResources,
}

/// Also answer AdmissionReviews, over TLS with the serving pair. `vwproxy webhook` prints their configuration.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    /// IP address and port. Callers are not authenticated, so let only API servers reach it.
    pub address: String,
}

/// CEL over object, oldObject, request, workspace and variables.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AdmissionRule {
    /// Shown with each refusal and warning.
    pub name: String,
    #[serde(rename = "match")]
    pub matches: ResourceMatch,
    pub workspaces: Option<WorkspaceSelector>,
    /// The rule applies only if all are true.
    #[serde(default)]
    pub match_conditions: Vec<NamedExpression>,
    /// Each is variables.<name> in the later ones and in validations.
    #[serde(default)]
    pub variables: Vec<NamedExpression>,
    pub validations: Vec<Validation>,
    /// What a false validation does: deny (default) or warn.
    #[serde(default)]
    pub action: ValidationAction,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResourceMatch {
    /// The API group; "" for core types, "*" for all.
    pub group: String,
    /// Plural, lower-case names or "*", perhaps with a subresource, as in widgets/status.
    pub resources: Vec<String>,
    /// Default: CREATE and UPDATE.
    #[serde(default = "writes")]
    pub operations: Vec<Operation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Operation {
    Create,
    Update,
    Delete,
}

fn writes() -> Vec<Operation> {
    vec![Operation::Create, Operation::Update]
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NamedExpression {
    pub name: String,
    pub expression: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Validation {
    /// Has to be true.
    pub expression: String,
    pub message: Option<String>,
    /// Gives the message. If it fails, message stands in.
    pub message_expression: Option<String>,
    /// The field that a refusal names, such as spec.cores. Default: the first that the expression reads.
    pub field_path: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ValidationAction {
    #[default]
    Deny,
    Warn,
}

/// What portable class names mean for one type of claim in a kind of workspace.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClassesSpec {
    pub claim: Claim,
    pub workspaces: WorkspaceSelector,
    /// The choice for a new claim that names none. Omitted: such a claim is refused.
    pub default: Option<String>,
    /// From a portable name to the reference that is filled in.
    #[serde(default)]
    pub choices: BTreeMap<String, ClassReference>,
    #[serde(default)]
    pub fields: ClaimFields,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Claim {
    pub group: String,
    /// The plural, lower-case resource name.
    pub resource: String,
}

/// With only a name, it fits a compositionRef.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ClassReference {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

/// Where a claim has its references.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ClaimFields {
    /// Read, and filled in.
    pub class_ref: String,
    /// Only read.
    pub policy_ref: String,
}

impl Default for ClaimFields {
    fn default() -> Self {
        Self { class_ref: "spec.classRef".into(), policy_ref: "spec.policyRef".into() }
    }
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

impl ResourceMatch {
    pub fn covers(&self, group: &str, resource: &str, subresource: &str) -> bool {
        // Reviews store nothing, and the proxy needs them itself.
        let is_review = matches!(group, "authentication.k8s.io" | "authorization.k8s.io");
        let names = |listed: &String| {
            let (name, below) = listed.split_once('/').unwrap_or((listed, ""));
            (name == "*" || name == resource) && below == subresource
        };
        (self.group == group || self.group == "*" && !is_review) && self.resources.iter().any(names)
    }
}

impl Preset {
    pub fn name(self) -> &'static str {
        match self {
            Self::KubeBind => "kube-bind",
            Self::CachedResources => "cached-resources",
        }
    }

    /// The group and the resources whose creates and updates it judges.
    pub fn resources(self) -> (&'static str, &'static [&'static str]) {
        match self {
            Self::KubeBind => ("kube-bind.io", &["apiserviceexportrequests"]),
            Self::CachedResources => ("cache.kcp.io", &["cachedresources", "clustercachedresources"]),
        }
    }
}
