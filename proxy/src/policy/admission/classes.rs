//! Resolves portable class names to class references in one workspace.

mod claim;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::request::{AdmissionRequest, RuleFailure};
use crate::{
    api::{Response, Status, body, json_response, qualified_resource, status::Cause},
    config::{ClassReference, ClassesSpec, ValidationAction},
    workspace::{Destination, Workspaces},
};

/// The classes of one claim type in one workspace. A name that maps to several references, or several
/// defaults, is an error only for the claims that depend on it.
pub struct Choices {
    rule_name: String,
    class_ref: Vec<String>,
    policy_ref: Vec<String>,
    /// Whether a full reference has a kind.
    is_typed: bool,
    meanings: BTreeMap<String, Vec<ClassReference>>,
    defaults: BTreeSet<String>,
}

/// The name under which refusals of a type of claim are logged and counted.
pub fn rule_name(entry: &ClassesSpec) -> String {
    qualified_resource(&entry.claim.group, &entry.claim.resource)
}

/// Serves `/vwproxy/classes`.
pub async fn list(
    all: &[ClassesSpec],
    to: &Destination,
    workspaces: &Workspaces,
) -> Result<Response, Status> {
    let (mut seen, mut claims) = (BTreeSet::new(), Vec::new());
    for entry in all {
        if entry.workspaces.may_match(to) && seen.insert(rule_name(entry)) {
            claims.extend(
                Choices::of(all, entry, to, workspaces).await?.map(|choices| choices.describe(entry)),
            );
        }
    }
    Ok(json_response(body::full(format!("{:#}\n", json!({"claims": claims})))))
}

impl Choices {
    /// Combines the entries that are for the same type of claim as `like`. `None` if none applies in the workspace.
    pub async fn of(
        all: &[ClassesSpec],
        like: &ClassesSpec,
        to: &Destination,
        workspaces: &Workspaces,
    ) -> Result<Option<Self>, Status> {
        let (mut granted, mut applies) = (Vec::new(), false);
        for entry in all {
            if entry.claim == like.claim {
                let result = entry.workspaces.evaluate_at(to, workspaces).await?;
                granted.extend(result.grants().then_some(entry));
                applies |= result.restricts();
            }
        }
        Ok(applies.then(|| Self::new(like, all, &granted)))
    }

    /// Records that the claim is refused, and returns the error.
    pub fn deny(&self, request: &AdmissionRequest, cause: Cause, to: &Destination) -> Status {
        let failure =
            RuleFailure { rule: ("classes", self.rule_name.clone()), action: ValidationAction::Deny, cause };
        request.decide(&[failure], to).denial.expect("a failure with the action deny gives a denial")
    }

    fn new(like: &ClassesSpec, all: &[ClassesSpec], entries: &[&ClassesSpec]) -> Self {
        let mut meanings = BTreeMap::<String, Vec<ClassReference>>::new();
        for (name, choice) in entries.iter().flat_map(|entry| &entry.choices) {
            let known = meanings.entry(name.clone()).or_default();
            if !known.contains(choice) {
                known.push(choice.clone());
            }
        }
        let segments = |path: &str| path.split('.').map(str::to_owned).collect();
        let mut siblings =
            all.iter().filter(|other| other.claim == like.claim).flat_map(|other| other.choices.values());
        Self {
            rule_name: rule_name(like),
            class_ref: segments(&like.fields.class_ref),
            policy_ref: segments(&like.fields.policy_ref),
            is_typed: siblings.any(|choice| choice.kind.is_some()),
            meanings,
            defaults: entries.iter().filter_map(|entry| entry.default.clone()).collect(),
        }
    }

    fn meaning(&self, name: &str) -> Result<&ClassReference, String> {
        match self.meanings.get(name).map(Vec::as_slice) {
            Some([meaning]) => Ok(meaning),
            Some(_) => Err(format!(
                "vwproxy's classes give {name:?} several meanings in this workspace; its operator has to separate them"
            )),
            None => Err(format!("there is no class {:?}; {}", format!("{name:.253}"), self.list_names())),
        }
    }

    fn default(&self) -> Result<&str, String> {
        match Vec::from_iter(&self.defaults)[..] {
            [name] => Ok(name),
            [] => Err(format!("name a class, since this workspace has no default; {}", self.list_names())),
            _ => Err(format!(
                "vwproxy's classes have several defaults in this workspace, so name a class; {}",
                self.list_names()
            )),
        }
    }

    fn list_names(&self) -> String {
        match self.meanings.keys().map(String::as_str).collect::<Vec<_>>().join(", ") {
            names if names.is_empty() => "this workspace has no choices".into(),
            names => format!("the choices in this workspace are: {names}"),
        }
    }

    fn describe(&self, entry: &ClassesSpec) -> Value {
        let meanings = || self.meanings.keys().map(|name| (name, self.meaning(name)));
        let choices: BTreeMap<_, _> =
            meanings().filter_map(|(name, meaning)| Some((name, meaning.ok()?))).collect();
        let mut described = json!({"group": entry.claim.group, "resource": entry.claim.resource, "default": self.default().ok(), "choices": choices});
        let errors = meanings()
            .filter_map(|(_, meaning)| meaning.err())
            .chain(self.default().err().filter(|_| self.defaults.len() > 1));
        let errors: Vec<String> = errors.collect();
        if !errors.is_empty() {
            described["errors"] = errors.into();
        }
        described
    }
}
