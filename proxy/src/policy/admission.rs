//! Admission: CEL rules, presets and classes. They run inline, as a webhook, or offline.

mod chain;
mod classes;
mod duplicates;
mod inline;
pub mod offline;
mod presets;
mod request;
mod rules;
pub mod webhook;

use std::sync::Arc;

use chain::AdmissionChain;
use classes::Choices;
use futures_util::future::LocalBoxFuture;
use http::{Method, StatusCode};
use rules::Rule;

use crate::{
    api::{
        Status,
        request::{RequestInfo, Resource, Target, Verb},
    },
    auth::Attributes,
    checker::Checker,
    config::{ClassesSpec, Config, Operation, Preset, ValidationAction},
    exchange::{Exchange, Next, Policy, PolicyRule, Responding, Services},
    fair_semaphore::FairSemaphore,
    workspace::{Destination, Scope, Workspaces},
};

/// Few, so that slow expressions leave cores for everything else. A workspace gets one of them.
const CONCURRENT_EVALUATIONS: usize = 2;

pub struct Admission {
    rules: Vec<Arc<Rule>>,
    presets: Vec<Preset>,
    classes: Vec<ClassesSpec>,
    evaluations: Arc<FairSemaphore>,
}

/// The parts of a write request that select admission rules, presets and classes.
struct Write<'a> {
    to: &'a Destination,
    group: &'a str,
    resource: &'a str,
    subresource: &'a str,
    /// More than one for an update or a patch, which may turn out to create the object.
    operations: &'a [Operation],
}

impl Admission {
    pub fn compile(config: &Config, previous: Option<&Self>) -> Result<Self, String> {
        let new_semaphore = || Arc::new(FairSemaphore::new(CONCURRENT_EVALUATIONS, 1));
        Ok(Self {
            rules: config
                .admission
                .rules
                .iter()
                .map(|it| Rule::compile(it).map(Arc::new))
                .collect::<Result<_, _>>()?,
            presets: config.admission.presets.clone(),
            classes: config.classes.clone(),
            evaluations: previous.map_or_else(new_semaphore, |previous| previous.evaluations.clone()),
        })
    }

    /// The rules and presets that apply to the write in its workspace.
    async fn chain<'a>(
        &'a self,
        workspaces: &'a Workspaces,
        write: &Write<'a>,
    ) -> Result<AdmissionChain<'a>, Status> {
        let mut rules = Vec::new();
        for rule in &self.rules {
            let applies = match &rule.spec.workspaces {
                _ if !write.matches_rule(rule) => false,
                Some(selector) => selector.restricts(write.to, workspaces).await?,
                None => true,
            };
            rules.extend(applies.then(|| rule.clone()));
        }
        let presets = self.presets.iter().copied().filter(|preset| write.matches_preset(*preset)).collect();
        Ok(AdmissionChain { rules, presets, to: write.to, workspaces, evaluations: &self.evaluations })
    }

    /// The classes that the write's object may choose from, or `None` if it is not a claim.
    async fn choices(&self, workspaces: &Workspaces, write: &Write<'_>) -> Result<Option<Choices>, Status> {
        match self.classes.iter().find(|entry| write.matches_classes(entry)) {
            Some(entry) => Choices::of(&self.classes, entry, write.to, workspaces).await,
            None => Ok(None),
        }
    }
}

impl Policy for Admission {
    fn is_restrictive(&self) -> bool {
        true
    }

    fn may_apply(&self, info: &RequestInfo, to: &Destination) -> bool {
        let Some(write) = info.resource().and_then(|resource| Write::of(resource, to)) else {
            return info.target == Target::Classes;
        };
        self.rules.iter().any(|rule| write.matches_rule(rule))
            || self.presets.iter().any(|preset| write.matches_preset(*preset))
            || self.classes.iter().any(|entry| write.matches_classes(entry))
    }

    fn serve<'a>(&'a self, services: &'a Services, exchange: Box<Exchange>, next: Next) -> Responding<'a> {
        Box::pin(async move {
            let (resource, to) = (exchange.info.resource().cloned(), exchange.to.clone());
            if let Some(write) = resource.as_ref().and_then(|resource| Write::of(resource, &to)) {
                let chain = self.chain(&services.workspaces, &write).await?;
                let choices = self.choices(&services.workspaces, &write).await?;
                return inline::admit(services, &chain, choices, exchange, &next).await;
            }
            if !matches!(exchange.head.method, Method::GET | Method::HEAD) {
                let message = "classes are set in vwproxy's config, and can only be read here";
                return Err(Status::new(StatusCode::METHOD_NOT_ALLOWED, message));
            }
            services.authorizer.authorize(&*exchange.review(Attributes::workspace_access())?).await?;
            classes::list(&self.classes, &to, &services.workspaces).await
        })
    }

    fn explain(&self, request: Option<(&RequestInfo, &Destination)>) -> Vec<PolicyRule<'_>> {
        let write = request.and_then(|(info, to)| Write::of(info.resource()?, to));
        let is_shown =
            |matches: &dyn Fn(&Write<'_>) -> bool| write.as_ref().map_or(request.is_none(), matches);
        let lists = |entry: &ClassesSpec| {
            request.is_some_and(|(info, to)| info.target == Target::Classes && entry.workspaces.may_match(to))
        };
        let mut described = Vec::new();
        let mut add = |key, name, workspaces, effect| {
            described.push(PolicyRule { key, name, workspaces, effect, refusal: None });
        };
        for (index, entry) in self.classes.iter().enumerate() {
            if is_shown(&|write| write.matches_classes(entry)) || lists(entry) {
                let names = entry.choices.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
                let default =
                    entry.default.as_ref().map(|name| format!("; default: {name}")).unwrap_or_default();
                let effect = format!("{} is filled in; choices: {names}{default}", entry.fields.class_ref);
                add(format!("classes[{index}]"), classes::rule_name(entry), Some(&entry.workspaces), effect);
            }
        }
        for preset in self.presets.iter().filter(|preset| is_shown(&|write| write.matches_preset(**preset))) {
            let effect = format!("{} checks a dry run, and may refuse with 422", preset.name());
            add("admission.presets".into(), preset.name().into(), None, effect);
        }
        for (index, rule) in
            self.rules.iter().enumerate().filter(|(_, it)| is_shown(&|write| write.matches_rule(it)))
        {
            let spec = &rule.spec;
            let outcome = if spec.action == ValidationAction::Deny { "refuse with 422" } else { "warn" };
            let effect = format!("{} checks the write, and may {outcome}", spec.name);
            add(format!("admission.rules[{index}]"), spec.name.clone(), spec.workspaces.as_ref(), effect);
        }
        described
    }

    fn check<'a>(&'a self, checker: &'a mut Checker) -> LocalBoxFuture<'a, ()> {
        Box::pin(async move {
            for (index, rule) in self.rules.iter().enumerate() {
                let (key, matches) = (format!("admission.rules[{index}]"), &rule.spec.matches);
                let paths = checker.selected(rule.spec.workspaces.as_ref(), &key).await;
                for resource in matches.resources.iter().filter_map(|name| name.split('/').next()) {
                    checker.expect_api(&paths, &format!("{key}.match"), &matches.group, resource).await;
                }
                // A subresource such as `scale` has a schema of its own, and `*` has none.
                let resources: Vec<&str> =
                    matches.resources.iter().map(|it| it.trim_end_matches("/status")).collect();
                if resources.iter().all(|resource| !resource.contains(['/', '*'])) {
                    let fields = rule.fields().into_iter().map(|it| (key.clone(), it.split('.').collect()));
                    checker.expect_fields(&paths, &matches.group, &resources, fields).await;
                }
            }
            for (index, ClassesSpec { claim, workspaces, fields, .. }) in self.classes.iter().enumerate() {
                let (key, group, resource) = (format!("classes[{index}]"), &claim.group, &claim.resource);
                let paths = checker.selected(Some(workspaces), &key).await;
                checker.expect_api(&paths, &format!("{key}.claim"), group, resource).await;
                let class_ref = (format!("{key}.fields.classRef"), fields.class_ref.split('.').collect());
                checker.expect_fields(&paths, group, &[resource], [class_ref]).await;
            }
        })
    }
}

impl<'a> Write<'a> {
    /// `None` for a read.
    fn of(resource: &'a Resource, to: &'a Destination) -> Option<Self> {
        let operations: &[Operation] = match resource.verb {
            Verb::Create => &[Operation::Create],
            Verb::Update | Verb::Patch => &[Operation::Create, Operation::Update],
            Verb::Delete | Verb::DeleteCollection => &[Operation::Delete],
            _ => return None,
        };
        let subresource = resource.subresource.as_deref().unwrap_or_default();
        Some(Self { to, group: &resource.group, resource: &resource.resource, subresource, operations })
    }

    fn matches_rule(&self, Rule { spec, .. }: &Rule) -> bool {
        spec.matches.covers(self.group, self.resource, self.subresource)
            && spec.matches.operations.iter().any(|operation| self.operations.contains(operation))
            && spec.workspaces.as_ref().map_or(!self.is_system(), |selector| selector.may_match(self.to))
    }

    fn matches_preset(&self, preset: Preset) -> bool {
        let (group, resources) = preset.resources();
        self.stores_object() && group == self.group && resources.contains(&self.resource) && !self.is_system()
    }

    fn matches_classes(&self, ClassesSpec { claim, workspaces, .. }: &ClassesSpec) -> bool {
        self.stores_object()
            && claim.group == self.group
            && claim.resource == self.resource
            && workspaces.may_match(self.to)
    }

    fn stores_object(&self) -> bool {
        self.subresource.is_empty() && !self.operations.contains(&Operation::Delete)
    }

    fn is_system(&self) -> bool {
        matches!(self.to.scope, Scope::System(_))
    }
}
