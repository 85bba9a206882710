//! The policies that may apply to a request, as far as the config alone tells.

use super::no_workspace;
use crate::{
    api::{
        Status,
        names::{is_built_in, is_workspace},
        request::{Document, RequestInfo, Resource, Target, Verb},
    },
    config::{Config, Operation, Preset, WorkspaceSelector},
};

/// Indexes into the config's lists.
#[derive(Debug, Default, PartialEq)]
pub struct Policies {
    /// Under `/services/`, the one that is addressed.
    pub workspace: String,
    pub api_sets: Vec<usize>,
    pub system_bindings: Vec<usize>,
    pub judges: Judges,
}

#[derive(Debug, Default, PartialEq)]
pub struct Judges {
    pub rules: Vec<usize>,
    pub presets: Vec<Preset>,
    pub classes: Vec<usize>,
}

/// A write, as far as it decides which judges it has.
pub struct Write<'a> {
    pub workspace: Option<&'a str>,
    pub group: &'a str,
    pub resource: &'a str,
    pub subresource: &'a str,
    /// Those that it may turn out to be.
    pub operations: &'a [Operation],
}

pub fn policies(
    config: &Config,
    info: &RequestInfo,
    workspace: Option<&str>,
) -> Result<Option<Box<Policies>>, Status> {
    let addressed = info.service.as_ref().map_or(workspace, |service| service.cluster.as_deref());
    let is_open = |selector: &WorkspaceSelector| could_select(config, selector, addressed);
    let api_sets = |hides: &dyn Fn(&crate::config::ApiPolicy) -> bool| {
        indexes(&config.api_policies, |policy| hides(policy) && is_open(&policy.workspaces))
    };
    let system_bindings = |group: Option<&str>| {
        indexes(&config.system_bindings, |binding| {
            let is_plain = || config.clusters.iter().any(|cluster| Some(&*cluster.path) == addressed);
            info.service.is_none()
                && !group.is_some_and(is_built_in)
                && is_open(&binding.workspaces)
                && !is_plain()
        })
    };
    let mut found = Policies::default();
    match &info.target {
        Target::Classes => {
            found.judges.classes = indexes(&config.classes, |entry| is_open(&entry.workspaces))
        }
        Target::Discovery(document) => {
            found.api_sets =
                api_sets(&|policy| document.group().is_none_or(|group| policy.hides_some_of(group)));
            if !matches!(document, Document::OpenApiV2 | Document::OpenApiGroup { .. }) {
                found.system_bindings = system_bindings(document.group());
            }
        }
        Target::Resource(resource) => {
            let Resource { group, resource: name, ambiguous, .. } = resource;
            found.api_sets =
                api_sets(&|policy| policy.hides(group, name) || *ambiguous && policy.hides_some_of(group));
            if resource.subresource.is_none() && !ambiguous {
                found.system_bindings = system_bindings(Some(group));
            }
            let subresource = resource.subresource.as_deref().unwrap_or_default();
            let operations = operations(resource.verb);
            found.judges = judges(
                config,
                &Write { workspace: addressed, group, resource: name, subresource, operations },
            );
        }
        Target::Other => {}
    }
    let restricts = !found.api_sets.is_empty() || !found.judges.is_empty();
    if !restricts && found.system_bindings.is_empty() && info.target != Target::Classes {
        return Ok(None);
    }
    match (addressed.filter(|workspace| is_workspace(workspace)), &info.target) {
        (Some(workspace), _) => Ok(Some(Box::new(Policies { workspace: workspace.to_owned(), ..found }))),
        (None, Target::Classes) => Err(no_workspace()),
        // A read across workspaces is no one workspace's, and takes rights that no tenant has.
        (None, Target::Resource(resource))
            if restricts && !(addressed == Some("*") && resource.verb.is_read()) =>
        {
            Err(no_workspace())
        }
        (None, _) => Ok(None),
    }
}

pub fn judges(
    config: &Config,
    &Write { workspace, group, resource, subresource, operations }: &Write<'_>,
) -> Judges {
    if operations.is_empty() || workspace.is_some_and(|workspace| workspace.starts_with("system:")) {
        return Judges::default();
    }
    let is_open = |selector: &WorkspaceSelector| could_select(config, selector, workspace);
    let has_object = subresource.is_empty() && !operations.contains(&Operation::Delete);
    let is_judged = |preset: &Preset| {
        let (own_group, resources) = preset.resources();
        has_object && own_group == group && resources.contains(&resource)
    };
    Judges {
        rules: indexes(&config.admission.rules, |rule| {
            rule.matches.covers(group, resource, subresource)
                && rule.matches.operations.iter().any(|operation| operations.contains(operation))
                && rule.workspaces.as_ref().is_none_or(is_open)
        }),
        presets: config.admission.presets.iter().copied().filter(is_judged).collect(),
        classes: indexes(&config.classes, |entry| {
            has_object
                && entry.claim.group == group
                && entry.claim.resource == resource
                && is_open(&entry.workspaces)
        }),
    }
}

impl Judges {
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty() && self.presets.is_empty() && self.classes.is_empty()
    }
}

fn operations(verb: Verb) -> &'static [Operation] {
    match verb {
        Verb::Create => &[Operation::Create],
        Verb::Update | Verb::Patch => &[Operation::Create, Operation::Update],
        Verb::Delete | Verb::DeleteCollection => &[Operation::Delete],
        _ => &[],
    }
}

fn could_select(config: &Config, selector: &WorkspaceSelector, workspace: Option<&str>) -> bool {
    workspace.is_none_or(|workspace| {
        !workspace.starts_with("system:") && (!config.is_path(workspace) || selector.has_path(workspace))
    })
}

fn indexes<T>(all: &[T], applies: impl Fn(&T) -> bool) -> Vec<usize> {
    (0..all.len()).filter(|&index| applies(&all[index])).collect()
}
