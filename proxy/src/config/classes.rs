//! `classes`: portable class names for claims.

use std::collections::{BTreeMap, HashSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    conflicts::{self, Entry, attribute},
    field::{Field, is_identifier},
    pattern::PatternSet,
    selector::WorkspaceSelector,
};
use crate::api::names::{is_built_in, is_dns_label, is_label_value};

/// Maps portable class names to classes, for one type of claim in the selected workspaces.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClassesSpec {
    pub claim: Claim,
    pub workspaces: WorkspaceSelector,
    /// The choice for a new claim that names no class. If omitted, such a claim is denied.
    pub default: Option<String>,
    /// Maps each portable name to the class reference that is written into the claim.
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

/// A reference to a class. For a compositionRef, set only name.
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

/// The fields of a claim that hold its references.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ClaimFields {
    /// The field of the class reference, which the proxy reads and sets.
    pub class_ref: String,
    /// The field of the policy reference, which the proxy only reads.
    pub policy_ref: String,
}

impl Default for ClaimFields {
    fn default() -> Self {
        Self { class_ref: "spec.classRef".into(), policy_ref: "spec.policyRef".into() }
    }
}

pub fn validate(classes: &[ClassesSpec], at: &Field) {
    let choices_were_read = at.items(classes).all(|(_, at)| at.were_read(&["choices"]));
    let mut by_claim = BTreeMap::<_, Vec<_>>::new();
    for (entry, at) in at.items(classes) {
        entry.validate(&at);
        by_claim.entry((&entry.claim.group, &entry.claim.resource)).or_default().push((entry, at));
    }
    for entries in by_claim.values() {
        validate_choices(entries, choices_were_read);
        validate_conflicts(entries);
    }
}

impl ClassesSpec {
    fn validate(&self, at: &Field) {
        let (Claim { group, resource }, ClaimFields { class_ref, policy_ref }) = (&self.claim, &self.fields);
        at.get("claim.group").api_group(group);
        if is_built_in(group) {
            at.get("claim.group").error("a claim is a custom resource, and this group is built in");
        }
        at.get("claim.resource").resource_name(resource);
        self.workspaces.validate(&at.get("workspaces"));
        for (key, path) in [("classRef", class_ref), ("policyRef", policy_ref)] {
            let is_reserved = matches!(path.split('.').next(), Some("metadata" | "status"));
            if is_reserved || !path.split('.').all(is_identifier) {
                at.get("fields").get(key).error(format!("{path:?} is not a field such as spec.{key}"));
            }
        }
        at.get("fields").error_if(class_ref == policy_ref, "classRef and policyRef are the same field");
    }
}

/// Checks the entries of one claim type, which share their choices' names and their fields.
fn validate_choices(entries: &[(&ClassesSpec, Field)], choices_were_read: bool) {
    let choices = || entries.iter().flat_map(|(entry, _)| &entry.choices);
    let names: HashSet<&String> = choices().map(|(name, _)| name).collect();
    let has_kinds = choices().any(|(_, choice)| choice.kind.is_some());
    let (first, Field { key: first_key, .. }) = &entries[0];
    for (entry, at) in entries {
        if entry.fields != first.fields {
            at.get("fields").conflict(format!("{first_key} has other fields for the same claim"));
        }
        match &entry.default {
            _ if !choices_were_read => {}
            Some(name) if names.contains(name) => {}
            Some(name) => at.get("default").error(format!("{name:?} is not among the choices")),
            None => at.error_if(
                entry.choices.is_empty() && !at.get("choices").has_unread() && at.were_read(&["default"]),
                "needs choices or a default",
            ),
        }
        for (name, ClassReference { kind, name: class, namespace, .. }) in &entry.choices {
            let at = at.get("choices").get(name);
            let message = format_args!("{name:?} is not a name of at most 63 letters, digits, -, _ and .");
            at.error_if(name.is_empty() || !is_label_value(name), message);
            at.get("name").error_if(class.is_empty(), "is empty");
            let is_invalid = namespace.as_deref().is_some_and(|name| !is_dns_label(name));
            at.get("namespace").error_if(is_invalid, "is not a namespace name");
            let lacks_kind = has_kinds && kind.as_ref().is_none_or(String::is_empty);
            at.get("kind").error_if(lacks_kind, "is missing, and other choices for this claim have one");
            let message =
                format_args!("{class:?} is also a choice, and with no kind the two cannot be told apart");
            at.get("name").error_if(!has_kinds && class != name && names.contains(class), message);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Setting<'a> {
    Default(&'a String),
    Choice(&'a String, &'a ClassReference),
}

/// Reports entries of one claim type that give one workspace two defaults, or two classes for one name.
/// Only a server knows a workspace's type and bindings, so the entries must share a type and an export.
fn validate_conflicts(entries: &[(&ClassesSpec, Field)]) {
    let exceptions: Vec<_> = entries.iter().map(|(it, _)| PatternSet::new(&it.workspaces.except)).collect();
    let (mut settings, mut fields) = (Vec::new(), Vec::new());
    for ((entry, at), except) in entries.iter().zip(&exceptions) {
        let WorkspaceSelector { paths, types, bound_to, .. } = &entry.workspaces;
        let choices = entry.choices.iter().map(|(name, class)| (name.as_str(), Setting::Choice(name, class)));
        let all = choices.chain(entry.default.iter().map(|name| ("", Setting::Default(name))));
        for (name, effect) in all.filter(|_| WorkspaceSelector::was_read(&at.get("workspaces"))) {
            let attributes = vec![
                Some([name].into()),
                Some([bound_to.as_ref().map_or("", |it| &it.workspace)].into()),
                Some([bound_to.as_ref().map_or("", |it| &it.export)].into()),
                Some(types.as_ref().map_or([""].into(), attribute)),
            ];
            settings.push(Entry { attributes, paths: paths.as_deref(), except, effect });
            fields.push(at);
        }
    }
    for ((earlier, later), path) in conflicts::find(&settings) {
        let (key, conflict) = match settings[earlier].effect {
            Setting::Default(name) => ("default".to_owned(), format!("has the default {name:?}")),
            Setting::Choice(name, _) => (format!("choices.{name}"), "gives it another meaning".to_owned()),
        };
        let other = &fields[earlier].key;
        fields[later]
            .get(&key)
            .conflict(format!("{other} {conflict} in {path}; separate the two with except"));
    }
}
