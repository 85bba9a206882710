//! Mistakes in API sets, system bindings, admission and classes.

use super::{all_read, api_group, kcp_object, object_name, resource_name, selector};
use crate::{
    api::names::{is_built_in, is_dns_label, is_label_value},
    config::{AdmissionRule, ApiPolicy, ClassesSpec, Config, Report, WorkspaceSelector, pattern},
    expression::Expression,
};

/// Those that hold an object and honour a dry run. On any other, a dry run might be for real.
const SUBRESOURCES: [&str; 6] = ["status", "scale", "approval", "ephemeralcontainers", "finalize", "resize"];

pub fn validate(config: &Config, report: &mut Report) {
    for (index, policy) in config.api_policies.iter().enumerate() {
        api_policy(config, policy, &format!("apiPolicies[{index}]"), report);
    }
    for (index, binding) in config.system_bindings.iter().enumerate() {
        let key = format!("systemBindings[{index}]");
        selector(config, &binding.workspaces, &format!("{key}.workspaces"), report);
        let export = &binding.export;
        kcp_object(config, &export.workspace, ("name", &export.name), &format!("{key}.export"), report);
    }
    let rules = &config.admission.rules;
    for (index, it) in rules.iter().enumerate() {
        let key = format!("admission.rules[{index}]");
        rule(config, it, &key, report);
        if let Some(earlier) = rules[..index].iter().position(|other| other.name == it.name) {
            report.error(&format!("{key}.name"), format!("admission.rules[{earlier}] has the same name"));
        }
    }
    for index in 0..config.classes.len() {
        classes(config, index, report);
    }
}

fn api_policy(config: &Config, policy: &ApiPolicy, key: &str, report: &mut Report) {
    selector(config, &policy.workspaces, &format!("{key}.workspaces"), report);
    if policy.hide.is_some() == policy.only.is_some() && all_read(key, &["hide", "only"], report) {
        report.error(key, "needs either hide or only, and not both");
    }
    for (field, list) in [("hide", &policy.hide), ("only", &policy.only)] {
        if list.as_ref().is_some_and(Vec::is_empty) {
            report.error(&format!("{key}.{field}"), "is empty; name an API");
        }
        for (index, apis) in list.iter().flatten().enumerate() {
            let key = format!("{key}.{field}[{index}]");
            api_group(&apis.group, &format!("{key}.group"), report);
            if apis.resources.as_ref().is_some_and(Vec::is_empty) {
                report.error(&format!("{key}.resources"), "is empty; remove the key for the whole group");
            }
            for (index, name) in apis.resources.iter().flatten().enumerate().filter(|(_, name)| *name != "*")
            {
                resource_name(name, &format!("{key}.resources[{index}]"), report);
            }
        }
    }
}

fn rule(config: &Config, rule: &AdmissionRule, key: &str, report: &mut Report) {
    object_name(&rule.name, &format!("{key}.name"), report);
    if let Some(workspaces) = &rule.workspaces {
        selector(config, workspaces, &format!("{key}.workspaces"), report);
    }
    if rule.matches.group != "*" {
        api_group(&rule.matches.group, &format!("{key}.match.group"), report);
    }
    for (index, listed) in rule.matches.resources.iter().enumerate() {
        let key = format!("{key}.match.resources[{index}]");
        let (name, subresource) = listed.split_once('/').unwrap_or((listed, SUBRESOURCES[0]));
        if name != "*" {
            resource_name(name, &key, report);
        }
        if !SUBRESOURCES.contains(&subresource) {
            report.error(
                &key,
                format!("of subresources, only these can be matched: {}", SUBRESOURCES.join(", ")),
            );
        }
    }
    for (field, is_empty) in [
        ("match.resources", rule.matches.resources.is_empty()),
        ("match.operations", rule.matches.operations.is_empty()),
        ("validations", rule.validations.is_empty()),
    ] {
        if is_empty {
            report.error(&format!("{key}.{field}"), "is empty, so the rule would do nothing");
        }
    }

    let names: Vec<&str> = rule.variables.iter().map(|variable| variable.name.as_str()).collect();
    let mut compile = |field: String, source: &str, variables: &[&str]| {
        if let Err(error) = Expression::compile(source, variables) {
            report.error(&format!("{key}.{field}"), error);
        }
    };
    for (index, condition) in rule.match_conditions.iter().enumerate() {
        compile(format!("matchConditions[{index}].expression"), &condition.expression, &[]);
    }
    for (index, variable) in rule.variables.iter().enumerate() {
        compile(format!("variables[{index}].expression"), &variable.expression, &names[..index]);
    }
    for (index, validation) in rule.validations.iter().enumerate() {
        compile(format!("validations[{index}].expression"), &validation.expression, &names);
        if let Some(source) = &validation.message_expression {
            compile(format!("validations[{index}].messageExpression"), source, &names);
        }
    }
    for (index, name) in names.iter().enumerate() {
        if !is_identifier(name) || names[..index].contains(name) {
            let message = format!("{name:?} is not a new name of letters, digits and _");
            report.error(&format!("{key}.variables[{index}].name"), message);
        }
    }
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn classes(config: &Config, index: usize, report: &mut Report) {
    let (entry, key) = (&config.classes[index], format!("classes[{index}]"));
    api_group(&entry.claim.group, &format!("{key}.claim.group"), report);
    if is_built_in(&entry.claim.group) {
        report
            .error(&format!("{key}.claim.group"), "a claim is a custom resource, and this group is built in");
    }
    resource_name(&entry.claim.resource, &format!("{key}.claim.resource"), report);
    selector(config, &entry.workspaces, &format!("{key}.workspaces"), report);
    let (class_ref, policy_ref) = (&entry.fields.class_ref, &entry.fields.policy_ref);
    for (field, path) in [("classRef", class_ref), ("policyRef", policy_ref)] {
        if !path.split('.').all(is_identifier)
            || matches!(path.split('.').next(), Some("metadata" | "status"))
        {
            report.error(
                &format!("{key}.fields.{field}"),
                format!("{path:?} is not a field such as spec.{field}"),
            );
        }
    }
    if class_ref == policy_ref {
        report.error(&format!("{key}.fields"), "classRef and policyRef are the same field");
    }

    let siblings = || config.classes.iter().filter(|other| other.claim == entry.claim);
    let is_choice = |name: &String| siblings().any(|other| other.choices.contains_key(name));
    let is_typed = siblings().flat_map(|other| other.choices.values()).any(|choice| choice.kind.is_some());
    let choices_were_read =
        (0..config.classes.len()).all(|index| report.was_read(&format!("classes[{index}].choices")));
    match &entry.default {
        _ if !choices_were_read => {}
        Some(name) if !is_choice(name) => {
            report.error(&format!("{key}.default"), format!("{name:?} is not among the choices"))
        }
        None if entry.choices.is_empty()
            && !report.has_unread_below(&format!("{key}.choices"))
            && report.was_read(&format!("{key}.default")) =>
        {
            report.error(&key, "needs choices or a default")
        }
        _ => {}
    }
    for (name, choice) in &entry.choices {
        let key = format!("{key}.choices.{name}");
        if name.is_empty() || !is_label_value(name) {
            report.error(&key, format!("{name:?} is not a name of at most 63 letters, digits, -, _ and ."));
        }
        if choice.name.is_empty() {
            report.error(&format!("{key}.name"), "is empty");
        }
        if choice.namespace.as_deref().is_some_and(|name| !is_dns_label(name)) {
            report.error(&format!("{key}.namespace"), "is not a namespace name");
        }
        if is_typed && choice.kind.as_ref().is_none_or(String::is_empty) {
            report.error(&format!("{key}.kind"), "is missing, and other choices for this claim have one");
        } else if !is_typed && choice.name != *name && is_choice(&choice.name) {
            let message =
                format!("{:?} is also a choice, and with no kind the two cannot be told apart", choice.name);
            report.error(&format!("{key}.name"), message);
        }
    }
    for (earlier, other) in
        config.classes[..index].iter().enumerate().filter(|(_, other)| other.claim == entry.claim)
    {
        if other.fields != entry.fields {
            report.error(
                &format!("{key}.fields"),
                format!("classes[{earlier}] has other fields for the same claim"),
            );
        }
        ambiguity(entry, &key, other, &format!("classes[{earlier}]"), report);
    }
}

fn ambiguity(entry: &ClassesSpec, key: &str, other: &ClassesSpec, other_key: &str, report: &mut Report) {
    let fields = ["workspaces.paths", "workspaces.types", "workspaces.boundTo", "workspaces.except"];
    let were_read = all_read(key, &fields, report) && all_read(other_key, &fields, report);
    let Some(path) = evident_overlap(&entry.workspaces, &other.workspaces).filter(|_| were_read) else {
        return;
    };
    let cure = "separate the two with except";
    for (name, choice) in &entry.choices {
        if other.choices.get(name).is_some_and(|theirs| theirs != choice) {
            let message = format!("{other_key} gives it another meaning in {path}; {cure}");
            report.error(&format!("{key}.choices.{name}"), message);
        }
    }
    if let (Some(own), Some(theirs)) = (&entry.default, &other.default)
        && own != theirs
    {
        report.error(
            &format!("{key}.default"),
            format!("{other_key} has the default {theirs:?} in {path}; {cure}"),
        );
    }
}

/// A workspace that both select. Which type or bindings a path has, only a server can say.
fn evident_overlap(a: &WorkspaceSelector, b: &WorkspaceSelector) -> Option<String> {
    let share_a_type = match (&a.types, &b.types) {
        (Some(a), Some(b)) => a.iter().any(|name| b.contains(name)),
        (a, b) => a == b,
    };
    let exceptions: Vec<&str> = a.except.iter().chain(&b.except).map(String::as_str).collect();
    (share_a_type && a.bound_to == b.bound_to)
        .then(|| pattern::common_path_of(a.paths.as_deref(), b.paths.as_deref(), &exceptions))?
}
