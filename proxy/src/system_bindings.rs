//! Gives a workspace an export's APIs with no APIBinding, and makes one at the first create.
//!
//! The workspace is always asked first. Only its 404 for an unknown type, which comes after
//! authentication and authorization, starts anything here, so a bound workspace pays next to nothing.

mod bind;
mod exports;
mod openapi;
mod unbound;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
pub use exports::{ExportedType, Exports};
use futures_util::future::join_all;
use http::{Method, StatusCode};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::{
    api::{
        Body, Response, Status, body,
        request::{Document, Resource, Verb},
    },
    auth::Attributes,
    cache::Cache,
    call::{Head, Next, read_body},
    catalog::{ResourceType, Selected, Subject},
    config::ExportReference,
    discovery::{self, Fetched, Offer, Verbs},
    upstream::Chunks,
};

/// How long a type may stay unknown once its binding has it.
const SERVING_PATIENCE: Duration = Duration::from_secs(10);
const MAX_BINDING: u64 = 1_000;

pub struct SystemBindings {
    exports: Arc<Exports>,
    /// By workspace and index, so that an instance's concurrent first writes wait together.
    binding: Cache<(String, usize), Result<(), Status>>,
}

impl SystemBindings {
    pub fn new(exports: Exports) -> Self {
        Self { exports: Arc::new(exports), binding: Cache::new(MAX_BINDING) }
    }

    /// `admitted` puts admission in front of a way onward.
    pub async fn serve(
        &self,
        subject: &Subject<'_>,
        candidates: &[usize],
        (head, content): (Head, Body),
        resource: &Resource,
        next: Next,
        admitted: impl Fn(Next) -> Next,
    ) -> Result<Response, Status> {
        let next = admitted(next);
        let is_apply =
            resource.verb == Verb::Patch && head.media_type().starts_with("application/apply-patch");
        let creates = resource.verb == Verb::Create || is_apply;
        let resumes =
            resource.verb == Verb::Watch && head.info.query.get("resourceVersion") == Some(unbound::VERSION);
        let is_offered = (creates || resumes) && !self.offers(subject, candidates, resource).await.is_empty();
        let (mut first, mut sent) = (head.with_body(content), Bytes::new());
        if creates && is_offered {
            sent = read_body(first.request.into_body()).await?;
            first = head.with(sent.clone());
        } else if is_offered {
            // The client holds nothing, so it needs the initial events.
            first = head.with_parameter("resourceVersion", "")?.with("");
        }
        let unknown = match if_unknown(next(first).await?).await? {
            Ok(unknown) if head.method != Method::HEAD && (is_offered || !creates) => unknown,
            Ok(answer) | Err(answer) => return Ok(answer),
        };

        let mut granted = None;
        for (index, offered) in self.offers(subject, candidates, resource).await {
            if granted.is_none()
                && subject.selected_by(&subject.config.system_bindings[index].workspaces).await?
                    == Selected::Yes
            {
                granted = Some((index, offered));
            }
        }
        let Some((index, offered)) = granted else { return Ok(unknown) };
        let workspaces = &subject.catalog.workspaces;
        let workspace = workspaces.resolve(subject.workspace).await?;
        workspaces.trackers.make_room_for(&workspace);
        let mut bindings = workspaces.trackers.follow_bindings(&workspace).await?;
        let is_bound = bindings.current()?.serving(&resource.group, &resource.resource).is_some();
        match resource.verb {
            Verb::Watch => return unbound::watch(head, resource, &offered, bindings, next),
            _ if creates && is_bound => return once_served(&head, sent, &next).await,
            _ if creates => {}
            // An empty list would look whole.
            Verb::List if is_bound => return once_served(&head, sent, &next).await,
            _ if is_bound => return Ok(unknown),
            _ => return unbound::answer(&head, resource, &offered),
        }

        // An apply has been authorized as a patch only.
        let create = Attributes { verb: "create", ..Attributes::of(resource, &head.info.query) };
        if let Some(review) = head.review(&workspace.name, create).filter(|_| is_apply) {
            subject.catalog.reviews.authorize(&review).await?;
        }
        if head.is_dry_run() {
            return admitted(Arc::new(|call| Box::pin(unbound::pretend(call))))(head.with(sent)).await;
        }
        let bind = || async {
            let export = &subject.config.system_bindings[index].export;
            let outcome = match ResourceType::discover(&workspace, &resource.group, &resource.resource).await
            {
                Ok(None) => bind::bind(&workspace, export).await,
                Ok(Some(own)) if own.version(&resource.version).is_some() => Ok(()),
                Ok(Some(_)) => Err(Status::no_such_resource()),
                Err(error) => Err(Status::unavailable(format!(
                    "vwproxy cannot read discovery in workspace {workspace}: {error}"
                ))),
            };
            (outcome, Duration::ZERO)
        };
        self.binding.get_or_load((workspace.name.clone(), index), bind).await?;
        once_served(&head, sent, &next).await
    }

    pub async fn serve_document(
        &self,
        subject: &Subject<'_>,
        candidates: &[usize],
        head: &Head,
        document: &Document,
        next: &Next,
    ) -> Result<Response, Status> {
        let (mut types, mut outages) = (Vec::new(), Vec::new());
        for &index in candidates {
            let binding = &subject.config.system_bindings[index];
            match subject.selected_by(&binding.workspaces).await {
                Ok(Selected::Yes) => types.push(self.exports.types(&binding.export)),
                Ok(_) => {}
                // The workspace's own APIs keep working.
                Err(status) => outages.push(status),
            }
        }
        let types = join_all(types)
            .await
            .into_iter()
            .filter_map(|types| types.map_err(|status| outages.push(status)).ok());
        let is_described = |it: &Arc<ExportedType>| document.group().is_none_or(|group| group == it.group);
        let types: Vec<Arc<ExportedType>> = types.flatten().filter(is_described).collect();
        if types.is_empty() && outages.is_empty() {
            return next(head.with("")).await;
        }
        let mut fetched = match Fetched::by(head.with(""), document, &**next).await? {
            Ok(fetched) => fetched,
            Err(other) => return Ok(other),
        };
        for it in &types {
            let (group, resource, served) = (&*it.group, &*it.resource, it.served.clone());
            let offer =
                Offer { group, resource, served, available: true, replaces: false, verbs: Verbs::All };
            if let Document::OpenApi { version, .. } = document
                && let Some(extract) = openapi::describe(it, version)
            {
                discovery::merge_openapi(&mut fetched.document, &extract, &offer, version);
            }
            discovery::merge(&mut fetched.document, document, &offer);
        }
        Ok(fetched.answer(&outages))
    }

    /// The candidates whose export has what the request names.
    async fn offers(
        &self,
        subject: &Subject<'_>,
        candidates: &[usize],
        resource: &Resource,
    ) -> Vec<(usize, Arc<ExportedType>)> {
        let exports: Vec<&ExportReference> =
            candidates.iter().map(|&index| &subject.config.system_bindings[index].export).collect();
        let all =
            join_all(exports.into_iter().map(|export| self.exports.types(export)).collect::<Vec<_>>()).await;
        let found = candidates.iter().zip(all).filter_map(|(index, types)| {
            Some((*index, types.ok()?.into_iter().find(|it| it.takes(resource))?))
        });
        found.collect()
    }
}

/// `Ok` with an answer that says that the type is unknown, and `Err` with any other.
async fn if_unknown(response: Response) -> Result<Result<Response, Response>, Status> {
    if response.status() != StatusCode::NOT_FOUND {
        return Ok(Err(response));
    }
    let (mut head, content) = response.into_parts();
    let text = Chunks::new(&head.headers, content).collect().await?;
    crate::call::forget_representation(&mut head.headers);
    let names_an_object =
        serde_json::from_slice::<Value>(&text).is_ok_and(|status| status["details"]["name"].is_string());
    let response = Response::from_parts(head, body::full(text));
    Ok(if names_an_object { Err(response) } else { Ok(response) })
}

/// Sends the request until its type is known. A 404 has changed nothing, so that is safe.
async fn once_served(head: &Head, content: Bytes, next: &Next) -> Result<Response, Status> {
    let deadline = Instant::now() + SERVING_PATIENCE;
    loop {
        match if_unknown(next(head.with(content.clone())).await?).await? {
            Err(answer) => return Ok(answer),
            Ok(_) if Instant::now() < deadline => sleep(Duration::from_millis(200)).await,
            Ok(_) => {
                return Err(Status::unavailable(
                    "this type's APIBinding exists, and kcp does not serve this version of it yet",
                ));
            }
        }
    }
}
