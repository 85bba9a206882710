//! System bindings: gives a workspace an export's APIs without an APIBinding, and creates one at the first create.
//!
//! The request is always forwarded first. Only a 404 for an unknown type starts anything here. The
//! server has authorized the caller by then, and a workspace that is bound pays next to nothing.

mod bind;
mod exports;
mod openapi;
mod unbound;

use std::{sync::Arc, time::Duration};

use exports::{ExportedType, Exports};
use futures_util::future::{LocalBoxFuture, join_all};
use http::{Method, StatusCode};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::{
    api::{
        Response, Status, body,
        names::is_built_in,
        request::{Document, RequestInfo, Target, Verb},
    },
    auth::Attributes,
    cache::Cache,
    checker::{Checker, KnownType},
    config::{ExportReference, SystemBinding},
    discovery::{self, AddedType, Fetched, Verbs},
    exchange::{Exchange, Next, Policy, PolicyRule, Reply, Responding, Services, open},
    workspace::{Destination, ResourceType, Tracked, Workspace},
};

/// How long kcp may take to serve a type once its APIBinding lists it.
const SERVING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BINDING_AT_ONCE: u64 = 1_000;

pub struct SystemBindings {
    rules: Vec<SystemBinding>,
    exports: Arc<Exports>,
    /// By workspace name, export path and export name, so that concurrent first writes wait for one attempt.
    attempts: Cache<[String; 3], Result<(), Status>>,
}

/// A response, told apart by whether it is the 404 for a type that the workspace lacks.
enum Served {
    Yes(Response),
    UnknownType(Response),
}

impl Policy for SystemBindings {
    fn is_restrictive(&self) -> bool {
        false
    }

    fn may_apply(&self, info: &RequestInfo, to: &Destination) -> bool {
        self.rules.iter().any(|rule| may_bind(rule, info, to))
    }

    fn serve<'a>(&'a self, services: &'a Services, exchange: Box<Exchange>, next: Next) -> Responding<'a> {
        Box::pin(async move {
            match &exchange.info.target {
                Target::Discovery(document) => {
                    self.serve_document(services, &exchange, document, &next).await
                }
                _ => self.serve_resource(services, exchange, next).await,
            }
        })
    }

    fn explain(&self, request: Option<(&RequestInfo, &Destination)>) -> Vec<PolicyRule<'_>> {
        let rules = self
            .rules
            .iter()
            .enumerate()
            .filter(|(_, it)| request.is_none_or(|(info, to)| may_bind(it, info, to)));
        rules
            .map(|(index, SystemBinding { workspaces, export })| {
                let (key, name) = (format!("systemBindings[{index}]"), export.name.clone());
                let export = format!("the APIExport {name} in {}", export.workspace);
                let effect = match request.and_then(|(info, _)| info.resource()) {
                    Some(_) => format!("a type of {export} that the workspace lacks reads as empty, and the first create binds it"),
                    None => format!("gains the types of {export}"),
                };
                PolicyRule { key, name, workspaces: Some(workspaces), effect, refusal: None }
            })
            .collect()
    }

    fn check<'a>(&'a self, checker: &'a mut Checker) -> LocalBoxFuture<'a, ()> {
        Box::pin(async move {
            for (index, rule) in self.rules.iter().enumerate() {
                self.check_rule(checker, rule, &format!("systemBindings[{index}]")).await;
            }
        })
    }
}

impl SystemBindings {
    pub fn new(rules: Vec<SystemBinding>, previous: Option<&Self>) -> Self {
        let exports = previous.map(|previous| previous.exports.clone()).unwrap_or_default();
        Self { rules, exports, attempts: Cache::new(MAX_BINDING_AT_ONCE) }
    }

    async fn serve_resource(
        &self,
        services: &Services,
        mut exchange: Box<Exchange>,
        next: Next,
    ) -> Result<Response, Status> {
        let resource = &exchange.resource()?.clone();
        let is_apply =
            resource.verb == Verb::Patch && exchange.media_type().starts_with("application/apply-patch");
        let creates = resource.verb == Verb::Create || is_apply;
        let resumes = resource.verb == Verb::Watch
            && exchange.info.query.get("resourceVersion") == Some(unbound::VERSION);
        let is_exported = (creates || resumes) && !self.exporting(services, &exchange).await.is_empty();
        let again = match creates && is_exported {
            true => exchange.buffer_body(services).await.map(|body| exchange.with_body(body))?,
            false => exchange.without_body(),
        };
        if resumes && is_exported {
            // The client holds the empty list, so it needs the initial events.
            exchange = exchange.with_parameter("resourceVersion", "")?;
        }
        let unknown = match Served::of(next.run(exchange).await?).await? {
            Served::UnknownType(it) if again.head.method != Method::HEAD && (is_exported || !creates) => it,
            Served::UnknownType(response) | Served::Yes(response) => return Ok(response),
        };

        let (workspaces, mut granted) = (&services.workspaces, None);
        for (rule, exported) in self.exporting(services, &again).await {
            if granted.is_none() && rule.workspaces.evaluate_at(&again.to, workspaces).await?.grants() {
                granted = Some((&rule.export, exported));
            }
        }
        let Some((export, exported)) = granted else { return Ok(unknown) };
        let workspace = workspaces.resolve(again.workspace()?).await?;
        workspaces.trackers.make_room_for(&workspace);
        let mut bindings = workspaces.trackers.follow_bindings(&workspace).await?;
        let is_bound = bindings.current()?.serving(&resource.group, &resource.resource).is_some();
        match resource.verb {
            Verb::Watch => return unbound::watch(again, &exported, bindings, next),
            // A list must wait too, since an empty one would be wrong.
            verb if is_bound && (creates || verb == Verb::List) => {
                return send_once_served(&again, &next).await;
            }
            _ if is_bound => return Ok(unknown),
            _ if !creates => return unbound::respond(&again, &exported),
            _ => {}
        }

        // The server has authorized an apply as a patch only.
        if is_apply {
            again.authorize(services, Attributes { verb: "create", ..again.attributes()? }).await?;
        }
        if again.is_dry_run() {
            return next
                .ending_in(|exchange| Box::pin(async move { unbound::dry_run(&exchange) }))
                .run(again)
                .await;
        }
        self.bind(&workspace, export, &again).await?;
        workspaces.note_write(&workspace.name, Tracked::Bindings).await;
        send_once_served(&again, &next).await
    }

    /// Creates the APIBinding, unless the workspace has got the type from elsewhere meanwhile.
    async fn bind(
        &self,
        workspace: &Workspace,
        export: &ExportReference,
        exchange: &Exchange,
    ) -> Result<(), Status> {
        let resource = exchange.resource()?;
        let attempt = || async {
            let outcome =
                match ResourceType::discover_for_caller(workspace, &resource.group, &resource.resource).await
                {
                    Ok(None) => bind::bind(workspace, export).await,
                    Ok(Some(own)) => {
                        own.version(&resource.version).map(drop).ok_or_else(Status::no_such_resource)
                    }
                    Err(status) => Err(status),
                };
            (outcome, Duration::ZERO)
        };
        self.attempts
            .get_or_load([&workspace.name, &export.workspace, &export.name].map(String::clone), attempt)
            .await
    }

    async fn serve_document(
        &self,
        services: &Services,
        exchange: &Exchange,
        document: &Document,
        next: &Next,
    ) -> Result<Response, Status> {
        // A failure becomes a warning, so that the workspace's own APIs keep working.
        let (workspaces, mut exports, mut outages) = (&services.workspaces, Vec::new(), Vec::new());
        for rule in
            self.rules.iter().filter(|rule| rule.workspaces.may_match(&exchange.to)).collect::<Vec<_>>()
        {
            let selecting = async {
                let workspace = workspaces.resolve(exchange.workspace()?).await?;
                rule.workspaces.evaluate(&workspace, workspaces, || exchange.authenticate(services)).await
            };
            match selecting.await {
                Ok(result) => {
                    exports.extend(result.grants().then(|| self.exports.types(workspaces, &rule.export)))
                }
                Err(status) => outages.push(status),
            }
        }
        let types = join_all(exports)
            .await
            .into_iter()
            .filter_map(|it| it.map_err(|status| outages.push(status)).ok());
        let types: Vec<_> =
            types.flatten().filter(|it| document.group().is_none_or(|group| group == it.group)).collect();
        if types.is_empty() && outages.is_empty() {
            return next.run(exchange.without_body()).await;
        }
        let mut fetched = match Fetched::with(exchange.without_body(), document, |it| next.run(it)).await? {
            Reply::Success(fetched) => fetched,
            Reply::Other(response) => return Ok(response),
        };
        for it in &types {
            let (group, resource, served) = (&*it.group, &*it.resource, it.served.clone());
            let added =
                AddedType { group, resource, served, is_available: true, replaces: false, verbs: Verbs::All };
            if let Document::OpenApi { version, .. } = document
                && let Some(extract) = openapi::describe(it, version)
            {
                discovery::merge_openapi(&mut fetched.document, &extract, &added, version);
            }
            discovery::merge(&mut fetched.document, document, &added);
        }
        Ok(fetched.into_response(&outages))
    }

    /// The rules that may select the workspace and whose export has the requested type, each with that type.
    async fn exporting(
        &self,
        services: &Services,
        exchange: &Exchange,
    ) -> Vec<(&SystemBinding, Arc<ExportedType>)> {
        let rules: Vec<_> =
            self.rules.iter().filter(|rule| rule.workspaces.may_match(&exchange.to)).collect();
        let reading: Vec<_> =
            rules.iter().map(|rule| self.exports.types(&services.workspaces, &rule.export)).collect();
        let types = join_all(reading).await;
        let is_requested =
            |it: &Arc<ExportedType>| exchange.info.resource().is_some_and(|resource| it.serves(resource));
        rules
            .into_iter()
            .zip(types)
            .filter_map(|(rule, types)| Some((rule, types.ok()?.into_iter().find(is_requested)?)))
            .collect()
    }

    async fn check_rule(
        &self,
        checker: &mut Checker,
        SystemBinding { workspaces, export }: &SystemBinding,
        key: &str,
    ) {
        let (selected, at) = (checker.selected(Some(workspaces), key).await, &format!("{key}.export"));
        let Some(provider) = checker.workspace(&export.workspace, at).await else { return };
        // A misspelt export is reported as such, and not as a missing right.
        if !checker.has_export(&provider, &export.name, at).await {
            return;
        }
        let on = |resource| Attributes::on("apis.kcp.io", resource);
        let this_export = Attributes { name: export.name.clone(), ..on("apiexports") };
        let may_read = checker.needs(&provider, at, this_export, &["get", "bind"]).await
            & checker.needs(&provider, at, on("apiresourceschemas"), &["get"]).await;
        match self.exports.read(&checker.workspaces, export).await {
            Ok(types) if types.is_empty() => checker.warn(at, "the APIExport has no types"),
            Ok(types) => checker.added_types.extend(types.iter().map(|it| KnownType {
                group: it.group.clone(),
                resource: it.resource.clone(),
                schema: it.schemas.first().cloned(),
            })),
            Err(why) if may_read => checker.problem(at, why),
            Err(_) => {}
        }
        for path in selected {
            if let Some(workspace) = checker.workspace(&path, key).await.filter(|it| it.backend.is_kcp()) {
                checker.needs(&workspace, key, on("apibindings"), &["create", "list", "watch"]).await;
            }
        }
    }
}

fn may_bind(rule: &SystemBinding, info: &RequestInfo, to: &Destination) -> bool {
    let may_be_exported = match &info.target {
        Target::Resource(it) => it.subresource.is_none() && !it.ambiguous && !is_built_in(&it.group),
        Target::Discovery(Document::OpenApiV2 | Document::OpenApiGroup { .. })
        | Target::Classes
        | Target::Other => false,
        Target::Discovery(document) => !document.group().is_some_and(is_built_in),
    };
    may_be_exported && to.is_kcp && to.consumer().is_some() && rule.workspaces.may_match(to)
}

impl Served {
    async fn of(response: Response) -> Result<Self, Status> {
        if response.status() != StatusCode::NOT_FOUND {
            return Ok(Self::Yes(response));
        }
        let (head, chunks) = open(response);
        let text = chunks.collect().await?;
        let names_an_object =
            serde_json::from_slice::<Value>(&text).is_ok_and(|it| it["details"]["name"].is_string());
        let response = Response::from_parts(head, body::full(text));
        Ok(if names_an_object { Self::Yes(response) } else { Self::UnknownType(response) })
    }
}

/// Repeats the request until kcp serves its type. That is safe, since a 404 has changed nothing.
async fn send_once_served(exchange: &Exchange, next: &Next) -> Result<Response, Status> {
    let deadline = Instant::now() + SERVING_TIMEOUT;
    while Instant::now() < deadline {
        match Served::of(next.run(exchange.with_body(exchange.buffered_body())).await?).await? {
            Served::Yes(response) => return Ok(response),
            Served::UnknownType(_) => sleep(Duration::from_millis(200)).await,
        }
    }
    Err(Status::unavailable("this type's APIBinding exists, and kcp does not serve this version of it yet"))
}
