//! API sets: hides the APIs that `apiPolicies` keeps from a workspace.

mod documents;
mod openapi;

use std::collections::HashSet;

use futures_util::future::{BoxFuture, LocalBoxFuture, join_all};
use http::{Method, StatusCode};
use serde_json::Value;

use crate::{
    api::{
        Response, Status, group_version_path,
        query::{escape, unescape},
        request::{Document, RequestInfo, Resource, Target},
    },
    checker::Checker,
    config::{ApiPolicy, ValidationAction},
    digest,
    discovery::{Fetched, OpenApiV2Cache},
    exchange::{Exchange, Next, Policy, PolicyRule, Refusal, Reply, Responding, Services, open},
    rewrite::Malformed,
    upstream::Error,
    workspace::Destination,
};

pub struct ApiSets {
    rules: Vec<ApiPolicy>,
    openapi_v2: OpenApiV2Cache,
}

/// The rules that apply in one workspace, each with its index. An API is hidden if any of them hides it.
struct ApiSet<'a>(Vec<(usize, &'a ApiPolicy)>);

impl Policy for ApiSets {
    fn is_restrictive(&self) -> bool {
        true
    }

    fn may_apply(&self, info: &RequestInfo, to: &Destination) -> bool {
        self.rules.iter().any(|rule| may_hide(rule, info, to))
    }

    fn serve<'a>(&'a self, services: &'a Services, exchange: Box<Exchange>, next: Next) -> Responding<'a> {
        Box::pin(async move {
            let set = self.select(services, &exchange.info, &exchange.to).await?;
            match (&exchange.info.target, set.0.first()) {
                (Target::Discovery(Document::OpenApiV2), Some(_)) => {
                    let edits = digest::of(set.0.iter().map(|(index, _)| index.to_be_bytes()));
                    self.openapi_v2
                        .serve(&exchange, |it| next.run(it), edits, |it| openapi::prune(it, &set))
                        .await
                }
                (Target::Discovery(document), Some(_)) => {
                    set.serve_document(&exchange, document, &next).await
                }
                (Target::Resource(it @ Resource { resource, name, .. }), Some((index, _))) => {
                    // A server sends 404 for a resource that it lacks only once the caller is authorized for it.
                    exchange.authorize(services, exchange.attributes()?).await?;
                    let (rule, to, action) = (&key(*index), &exchange.to, ValidationAction::Deny);
                    let (namespace, name) = (it.authorized_namespace(), name.as_deref());
                    Refusal { policy: "apiPolicies", rule, action, to, resource, namespace, name }.record();
                    Err(Status::no_such_resource())
                }
                _ => next.run(exchange).await,
            }
        })
    }

    fn ends_watch<'a>(
        &'a self,
        services: &'a Services,
        info: &'a RequestInfo,
        to: &'a Destination,
    ) -> BoxFuture<'a, bool> {
        Box::pin(async move { !self.select(services, info, to).await.is_ok_and(|set| set.0.is_empty()) })
    }

    fn explain(&self, request: Option<(&RequestInfo, &Destination)>) -> Vec<PolicyRule<'_>> {
        let rules = self
            .rules
            .iter()
            .enumerate()
            .filter(|(_, it)| request.is_none_or(|(info, to)| may_hide(it, info, to)));
        let (effect, refusal) = match request.map(|(info, _)| info.resource()) {
            Some(Some(_)) => ("hidden, so 404 from vwproxy", Some(Status::no_such_resource())),
            Some(None) => ("hidden APIs are left out", None),
            None => ("hides APIs", None),
        };
        rules
            .map(|(index, rule)| PolicyRule {
                key: key(index),
                name: key(index),
                workspaces: Some(&rule.workspaces),
                effect: effect.into(),
                refusal: refusal.clone(),
            })
            .collect()
    }

    fn check<'a>(&'a self, checker: &'a mut Checker) -> LocalBoxFuture<'a, ()> {
        Box::pin(async move {
            for (index, rule) in self.rules.iter().enumerate() {
                let (key, field) = (key(index), if rule.hide.is_some() { "hide" } else { "only" });
                let paths = checker.selected(Some(&rule.workspaces), &key).await;
                for (index, apis) in rule.hide.iter().chain(&rule.only).flatten().enumerate() {
                    for resource in apis.resources.clone().unwrap_or(vec!["*".into()]) {
                        checker
                            .expect_api(&paths, &format!("{key}.{field}[{index}]"), &apis.group, &resource)
                            .await;
                    }
                }
            }
        })
    }
}

impl ApiSets {
    pub fn new(rules: Vec<ApiPolicy>) -> Self {
        Self { rules, openapi_v2: OpenApiV2Cache::default() }
    }

    async fn select(
        &self,
        services: &Services,
        info: &RequestInfo,
        to: &Destination,
    ) -> Result<ApiSet<'_>, Status> {
        let mut rules = Vec::new();
        for (index, rule) in self.rules.iter().enumerate() {
            if may_hide(rule, info, to) && rule.workspaces.restricts(to, &services.workspaces).await? {
                rules.push((index, rule));
            }
        }
        Ok(ApiSet(rules))
    }
}

fn key(index: usize) -> String {
    format!("apiPolicies[{index}]")
}

fn may_hide(rule: &ApiPolicy, info: &RequestInfo, to: &Destination) -> bool {
    let hides = match &info.target {
        Target::Discovery(document) => document.group().is_none_or(|group| rule.hides_some_of(group)),
        Target::Resource(it) => {
            rule.hides(&it.group, &it.resource) || it.ambiguous && rule.hides_some_of(&it.group)
        }
        Target::Classes | Target::Other => false,
    };
    hides && rule.workspaces.may_match(to)
}

impl ApiSet<'_> {
    fn hides(&self, group: &str, resource: &str) -> bool {
        self.0.iter().any(|(_, rule)| rule.hides(group, resource))
    }

    fn hides_some_of(&self, group: &str) -> bool {
        self.0.iter().any(|(_, rule)| rule.hides_some_of(group))
    }

    fn hides_all_of(&self, group: &str) -> bool {
        self.0.iter().any(|(_, rule)| rule.hides_all_of(group))
    }

    async fn serve_document(
        &self,
        exchange: &Exchange,
        document: &Document,
        next: &Next,
    ) -> Result<Response, Status> {
        let mut fetched = match Fetched::with(exchange.without_body(), document, |it| next.run(it)).await? {
            Reply::Success(fetched) => fetched,
            Reply::Other(response) => return Ok(response),
        };
        if !fetched.document.is_null() {
            let listed = documents::group_versions(&fetched.document, document);
            let emptied = self.emptied(exchange, document, listed, next).await;
            if !documents::prune(&mut fetched.document, document, self, &emptied) {
                return Err(Status::no_such_resource());
            }
        }
        Ok(fetched.into_response(&[]))
    }

    /// The listed group versions that have no visible resource. Clients would take an empty one for an outage.
    async fn emptied(
        &self,
        exchange: &Exchange,
        document: &Document,
        listed: Vec<(String, String)>,
        next: &Next,
    ) -> HashSet<(String, String)> {
        let is_emptied = async |group: &str, version: &str| {
            let target = base_path(exchange, document)? + &group_version_path(group, version);
            let resources = get_json(exchange.without_body().at(Method::GET, &target).ok()?, next).await;
            let Ok(Reply::Success(mut resources)) = resources else { return None };
            Some(!documents::prune_resources(&mut resources, group, self))
        };
        let emptied = listed.into_iter().map(|(group, version)| async {
            let is_gone = self.hides_all_of(&group)
                || self.hides_some_of(&group) && is_emptied(&group, &version).await == Some(true);
            is_gone.then_some((group, version))
        });
        join_all(emptied.collect::<Vec<_>>()).await.into_iter().flatten().collect()
    }
}

async fn get_json(exchange: Box<Exchange>, next: &Next) -> Result<Reply<Value>, Status> {
    let response = next.run(exchange.accepting_json()).await?;
    if response.status() != StatusCode::OK {
        return Ok(Reply::Other(response));
    }
    let text = open(response).1.collect().await?;
    Ok(Reply::Success(serde_json::from_slice(&text).map_err(|error| Error::from(Malformed::from(error)))?))
}

/// The raw path before the document's own segments, such as `/clusters/root`.
fn base_path(exchange: &Exchange, document: &Document) -> Option<String> {
    let own_segments = match document {
        Document::Core | Document::Groups => 1,
        Document::Group { .. } | Document::OpenApiIndex => 2,
        Document::OpenApi { group, .. } => 4 + usize::from(!group.is_empty()),
        _ => return None,
    };
    let path = unescape(exchange.head.uri.path())?;
    let segments: Vec<&str> = path.split('/').filter(|segment| !segment.is_empty()).collect();
    let base = &segments[..segments.len().checked_sub(own_segments)?];
    Some(base.iter().map(|segment| format!("/{}", escape(segment))).collect())
}
