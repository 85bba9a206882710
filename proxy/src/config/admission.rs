//! `admission`: the rules and presets that writes must pass.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    field::{Field, is_identifier},
    selector::WorkspaceSelector,
};
use crate::expression::Expression;

/// The subresources that hold an object and honour `dryRun`. On any other, a dry run might take effect.
const SUBRESOURCES: [&str; 6] = ["status", "scale", "approval", "ephemeralcontainers", "finalize", "resize"];
const DOES_NOTHING: &str = "is empty, so the rule would do nothing";

/// Admission control for creates, updates and deletes.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AdmissionSpec {
    /// Built-in rules, which apply in every workspace.
    #[schemars(transform = super::without_default)]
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

/// Also serve the rules as an admission webhook, with the serving certificate. `vwproxy webhook` prints its configuration.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    /// IP address and port. Callers are not authenticated, so let only API servers reach it.
    pub address: String,
}

/// A rule whose CEL expressions can read object, oldObject, request, workspace and variables.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AdmissionRule {
    /// The rule's name in each denial and warning.
    pub name: String,
    #[serde(rename = "match")]
    pub matches: ResourceMatch,
    pub workspaces: Option<WorkspaceSelector>,
    /// The rule applies only if all of these expressions are true.
    #[serde(default)]
    pub match_conditions: Vec<NamedExpression>,
    /// Named expressions, which later variables and validations read as variables.<name>.
    #[serde(default)]
    pub variables: Vec<NamedExpression>,
    pub validations: Vec<Validation>,
    /// What happens when a validation is false or an expression fails: deny (default) or warn.
    #[serde(default)]
    pub action: ValidationAction,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResourceMatch {
    /// The API group; "" for core types, "*" for all.
    pub group: String,
    /// Plural, lower-case resource names or "*", each with an optional subresource, as in widgets/status.
    pub resources: Vec<String>,
    /// The operations that the rule applies to. Default: CREATE and UPDATE.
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
    /// A CEL expression that must be true.
    pub expression: String,
    pub message: Option<String>,
    /// A CEL expression that returns the message. If it fails, message is used.
    pub message_expression: Option<String>,
    /// The field that a denial names, such as spec.cores. Default: the first field that the expression reads.
    pub field_path: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ValidationAction {
    #[default]
    Deny,
    Warn,
}

impl ResourceMatch {
    pub fn covers(&self, group: &str, resource: &str, subresource: &str) -> bool {
        // "*" leaves out token and access reviews: they store nothing, and the proxy depends on them.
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

    /// The group and the resources whose creates and updates the preset checks.
    pub fn resources(self) -> (&'static str, &'static [&'static str]) {
        match self {
            Self::KubeBind => ("kube-bind.io", &["apiserviceexportrequests"]),
            Self::CachedResources => ("cache.kcp.io", &["cachedresources", "clustercachedresources"]),
        }
    }
}

pub fn validate(rules: &[AdmissionRule], at: &Field) {
    at.unique_names(rules.iter().map(|rule| &rule.name));
    for (rule, at) in at.items(rules) {
        at.get("name").object_name(&rule.name);
        if let Some(workspaces) = &rule.workspaces {
            workspaces.validate(&at.get("workspaces"));
        }
        validate_match(&rule.matches, &at.get("match"));
        at.get("validations").error_if(rule.validations.is_empty(), DOES_NOTHING);
        validate_expressions(rule, &at);
    }
}

fn validate_match(ResourceMatch { group, resources, operations }: &ResourceMatch, at: &Field) {
    if group != "*" {
        at.get("group").api_group(group);
    }
    at.get("resources").error_if(resources.is_empty(), DOES_NOTHING);
    at.get("operations").error_if(operations.is_empty(), DOES_NOTHING);
    for (listed, at) in at.get("resources").items(resources) {
        let (name, subresource) = listed.split_once('/').unwrap_or((listed, SUBRESOURCES[0]));
        if name != "*" {
            at.resource_name(name);
        }
        if !SUBRESOURCES.contains(&subresource) {
            at.error(format!("of subresources, only these can be matched: {}", SUBRESOURCES.join(", ")));
        }
    }
}

fn validate_expressions(rule: &AdmissionRule, at: &Field) {
    let compile = |at: Field, source: &str, variables: &[&str]| {
        if let Err(error) = Expression::compile(source, variables) {
            // Editors show a no-break space as a space, and so does the CEL parser's message.
            at.error(error.replace('\u{a0}', "<no-break space>"));
        }
    };
    for (condition, at) in at.get("matchConditions").items(&rule.match_conditions) {
        compile(at.get("expression"), &condition.expression, &[]);
    }
    let mut variables = Vec::new();
    for (NamedExpression { name, expression }, at) in at.get("variables").items(&rule.variables) {
        compile(at.get("expression"), expression, &variables);
        if !is_identifier(name) || variables.contains(&name.as_str()) {
            at.get("name").error(format!("{name:?} is not a new name of letters, digits and _"));
        }
        variables.push(name);
    }
    for (validation, at) in at.get("validations").items(&rule.validations) {
        compile(at.get("expression"), &validation.expression, &variables);
        if let Some(source) = &validation.message_expression {
            compile(at.get("messageExpression"), source, &variables);
        }
    }
}
