//! The policies that a request may meet, in words.

use super::Lines;
use crate::{
    api::request::Target,
    config::{Loaded, ValidationAction, WorkspaceSelector},
    route::Policies,
};

pub fn explain(Loaded { config, report }: &Loaded, target: &Target, policies: &Policies, lines: &mut Lines) {
    let mut add = |key: String, selector: Option<&WorkspaceSelector>, effect: &str| {
        let conditions =
            selector.map(|it| conditions(it, config.is_path(&policies.workspace))).unwrap_or_default();
        let when =
            if conditions.is_empty() { String::new() } else { format!("if {}: ", conditions.join(", and ")) };
        lines.push(("Policy", report.describe(&key, format!("{when}{effect}"))));
    };
    let is_document = matches!(target, Target::Discovery(_));
    for &index in &policies.api_sets {
        let effect = if is_document { "hidden APIs are left out" } else { "hidden, so 404 from vwproxy" };
        add(format!("apiPolicies[{index}]"), Some(&config.api_policies[index].workspaces), effect);
    }
    for &index in &policies.system_bindings {
        let binding = &config.system_bindings[index];
        let export = format!("the APIExport {} in {}", binding.export.name, binding.export.workspace);
        let effect = match is_document {
            true => format!("gains the types of {export}"),
            false => format!(
                "a type of {export} that the workspace lacks reads as empty, and the first create binds it"
            ),
        };
        add(format!("systemBindings[{index}]"), Some(&binding.workspaces), &effect);
    }
    for &index in &policies.judges.classes {
        let entry = &config.classes[index];
        let names = entry.choices.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        let default = entry.default.as_ref().map(|name| format!("; default: {name}")).unwrap_or_default();
        add(
            format!("classes[{index}]"),
            Some(&entry.workspaces),
            &format!("{} is filled in; choices: {names}{default}", entry.fields.class_ref),
        );
    }
    for preset in &policies.judges.presets {
        add(
            "admission.presets".into(),
            None,
            &format!("{} checks a dry run, and may refuse with 422", preset.name()),
        );
    }
    for &index in &policies.judges.rules {
        let rule = &config.admission.rules[index];
        let outcome = if rule.action == ValidationAction::Deny { "refuse with 422" } else { "warn" };
        add(
            format!("admission.rules[{index}]"),
            rule.workspaces.as_ref(),
            &format!("{} checks the write, and may {outcome}", rule.name),
        );
    }
}

/// What only the servers can settle of a selector.
pub fn conditions(selector: &WorkspaceSelector, is_path: bool) -> Vec<String> {
    let all = [
        (!is_path && (selector.paths.is_some() || !selector.except.is_empty()))
            .then(|| "the workspace's verified path is selected".into()),
        selector.types.as_ref().map(|types| format!("its type is {}", types.join(" or "))),
        selector
            .bound_to
            .as_ref()
            .map(|to| format!("it is bound to the APIExport {} in {}", to.export, to.workspace)),
    ];
    all.into_iter().flatten().collect()
}
