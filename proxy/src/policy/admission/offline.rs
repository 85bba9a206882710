//! Admission of an object from a file, for `vwproxy admit`. No I/O.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{
    Admission, Write, presets,
    request::{AdmissionRequest, RuleFailure},
    rules,
};
use crate::{
    api::request::Resource,
    config::{Operation, ValidationAction},
    workspace::{Destination, Scope},
};

/// A write, with what the user has said about its circumstances.
pub struct OfflineWrite<'a> {
    pub operation: Operation,
    pub resource: &'a Resource,
    pub to: &'a Destination,
    pub object: Value,
    pub old: Value,
    /// CEL's `request.userInfo`, or null if it is not known.
    pub user: Value,
    /// The fields of CEL's `workspace` that are known.
    pub workspace: &'a Value,
}

pub struct Verdict {
    pub rule: String,
    pub outcome: Outcome,
    pub messages: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Allowed,
    Warned,
    Denied,
    Skipped,
}

impl Admission {
    /// One verdict for each preset and each rule. Fails if a rule reads something that is not known.
    pub fn admit_offline(&self, offline: OfflineWrite<'_>) -> Result<Vec<Verdict>> {
        let OfflineWrite { operation, resource, to, object, old, user, workspace } = offline;
        let subresource = resource.subresource.as_deref().unwrap_or_default();
        let write = Write {
            to,
            group: &resource.group,
            resource: &resource.resource,
            subresource,
            operations: &[operation],
        };
        let has_user = !user.is_null();
        let request = AdmissionRequest::new(operation, resource, object, old, user);
        let skipped = |rule: &str, why: &str| Verdict {
            rule: rule.into(),
            outcome: Outcome::Skipped,
            messages: vec![why.into()],
        };
        let evaluated = |rule: &str, failures: Vec<RuleFailure>, note: Option<String>| {
            let denies = failures.iter().any(|failure| failure.action == ValidationAction::Deny);
            let outcome = match (denies, failures.is_empty()) {
                (true, _) => Outcome::Denied,
                (false, false) => Outcome::Warned,
                (false, true) => Outcome::Allowed,
            };
            Verdict {
                rule: rule.into(),
                outcome,
                messages: failures.iter().map(ToString::to_string).chain(note).collect(),
            }
        };

        let mut verdicts = Vec::new();
        for &preset in &self.presets {
            verdicts.push(match presets::evaluate_offline(preset, &request) {
                _ if !write.matches_preset(preset) => {
                    skipped(preset.name(), "it does not match this resource or operation")
                }
                Some(failures) => evaluated(preset.name(), failures, None),
                None => skipped(preset.name(), "it needs a server's discovery"),
            });
        }
        for rule in &self.rules {
            let (name, selector) = (&rule.spec.name, rule.spec.workspaces.as_ref());
            let types = selector.and_then(|selector| selector.types.as_ref());
            let has_other_type =
                types.zip(workspace["type"].as_str()).is_some_and(|(all, it)| !all.iter().any(|t| t == it));
            if has_other_type || selector.is_some_and(|selector| !selector.may_match(to)) {
                verdicts.push(skipped(name, "it does not select this workspace"));
                continue;
            }
            if !write.matches_rule(rule) {
                verdicts.push(skipped(name, "it does not match this resource or operation"));
                continue;
            }
            ensure!(
                has_user || !rule.reads("request", Some("userInfo")),
                "the rule {name} reads request.userInfo; give --as"
            );
            for (field, flag) in
                [("path", "--workspace"), ("type", "--workspace-type"), ("name", "--workspace-name")]
            {
                let is_known = workspace.get(field).is_some() || !rule.reads("workspace", Some(field));
                ensure!(is_known, "the rule {name} reads workspace.{field}; give {flag}");
            }
            // What cannot be checked offline is assumed to be true, so that a denial is not missed.
            let mut assumed =
                selector.map(|it| it.open_conditions(matches!(to.scope, Scope::Path(_)))).unwrap_or_default();
            assumed.retain(|condition| workspace.get("type").is_none() || !condition.starts_with("its type"));
            let note =
                (!assumed.is_empty()).then(|| format!("assuming that {}", assumed.join(", and that ")));
            verdicts.push(evaluated(name, rules::evaluate(vec![rule.clone()], &request, workspace), note));
        }
        Ok(verdicts)
    }
}
