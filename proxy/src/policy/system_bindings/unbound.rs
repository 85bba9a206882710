//! The responses for a type that has no APIBinding yet, and so no objects.

use std::time::Duration;

use http::StatusCode;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{ExportedType, Served};
use crate::{
    api::{
        Response, Status,
        accept::Format,
        api_version,
        body::{self, BoxError, Writer},
        json_response,
        payload::read_object,
        request::Verb,
        warn,
    },
    exchange::{Exchange, Next, open},
    rewrite::{EventWriter, TypeMeta},
    upstream::Error,
    workspace::{Bindings, Follower},
};

/// The resourceVersion of the empty list. No server issues it, so a client that sends it has no objects cached.
pub const VERSION: &str = "1";
/// How often a waiting watch is retried upstream, in case a CRD now provides the type or the caller has lost access.
const RECHECK: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(500);

/// Responds to anything but a watch or a create.
pub fn respond(exchange: &Exchange, exported: &ExportedType) -> Result<Response, Status> {
    let resource = exchange.resource()?;
    if let Some(name) = &resource.name {
        return Err(Status::object_not_found(&resource.group, &resource.resource, name));
    }
    if !matches!(resource.verb, Verb::List | Verb::DeleteCollection) {
        return Err(Status::no_such_resource());
    }
    let meta = |version| format!("meta.k8s.io/{version}");
    let mut list = match Format::negotiate(&exchange.head.headers, resource.verb)? {
        Format::Object => {
            json!({"apiVersion": api_version(&resource.group, &resource.version), "kind": exported.list_kind, "items": []})
        }
        Format::Metadata { version } => {
            json!({"apiVersion": meta(version), "kind": "PartialObjectMetadataList", "items": []})
        }
        Format::Table { version } => {
            let name =
                json!({"name": "Name", "type": "string", "format": "name", "description": "", "priority": 0});
            json!({"apiVersion": meta(version), "kind": "Table", "columnDefinitions": [name], "rows": []})
        }
    };
    list["metadata"] = json!({"resourceVersion": VERSION});
    Ok(json_response(body::full(list.to_string() + "\n")))
}

/// Responds to a dry run in place of the server, since a dry run must not create an APIBinding.
pub fn dry_run(exchange: &Exchange) -> Result<Response, Status> {
    let resource = exchange.resource()?;
    let mut object = match &resource.name {
        Some(name)
            if !exchange.media_type().starts_with("application/apply-patch") || resource.verb.is_read() =>
        {
            return Ok(Status::object_not_found(&resource.group, &resource.resource, name).into_response());
        }
        _ => read_object(&exchange.media_type(), &exchange.buffered_body())?,
    };
    if let Some((metadata, namespace)) =
        object.get_mut("metadata").filter(|it| it.is_object()).zip(resource.namespace.as_deref())
    {
        metadata["namespace"] = namespace.into();
    }
    let mut response = json_response(body::full(object.to_string() + "\n"));
    *response.status_mut() = StatusCode::CREATED;
    warn(
        response.headers_mut(),
        "this type is bound at its first real create; until then a dry run is not checked against its schema",
    );
    Ok(response)
}

/// Keeps a watch open without events until the workspace has the type, and then relays the workspace's own watch.
pub fn watch(
    exchange: Box<Exchange>,
    exported: &ExportedType,
    mut bindings: Follower<Bindings>,
    next: Next,
) -> Result<Response, Status> {
    let exchange = exchange.without_upgrade();
    let resource = exchange.resource()?;
    let (query, format) =
        (exchange.info.query.clone(), Format::negotiate(&exchange.head.headers, Verb::Watch)?);
    let mut first = Vec::new();
    if query.flag("sendInitialEvents") == Some(true) {
        let kind = exported.served.versions[0].kind().to_owned();
        let type_meta = TypeMeta { api_version: api_version(&resource.group, &resource.version), kind };
        EventWriter::new(format, type_meta).bookmark(VERSION, true, &mut first);
    } else if query.get("resourceVersion").is_some_and(|version| !matches!(version, "0" | VERSION)) {
        return Ok(Status::expired("this type has lost its APIBinding, and its objects with it; list again")
            .into_watch_response());
    }
    let seconds = query
        .get("timeoutSeconds")
        .and_then(|seconds| seconds.parse::<u32>().ok())
        .filter(|seconds| *seconds > 0);
    let deadline = seconds.map(|seconds| Instant::now() + Duration::from_secs(seconds.into()));
    let (group, name) = (resource.group.clone(), resource.resource.clone());
    Ok(json_response(body::streamed(async move |writer| {
        writer.send(first).await;
        let mut recheck = Instant::now() + RECHECK;
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return Ok(());
            }
            let is_bound = match bindings.current() {
                Ok(current) => current.serving(&group, &name).is_some(),
                Err(error) => {
                    writer.send(Status::from(error).to_event()).await;
                    return Ok(());
                }
            };
            if is_bound || Instant::now() >= recheck {
                recheck = Instant::now() + RECHECK;
                // With no resourceVersion, every object comes as ADDED.
                let asked = query
                    .only(&["labelSelector", "fieldSelector", "allowWatchBookmarks", "includeObject"])
                    .with("watch", true);
                let asked = left
                    .into_iter()
                    .fold(asked, |asked, left| asked.with("timeoutSeconds", left.as_secs().max(1)));
                let watch = exchange
                    .without_body()
                    .at(http::Method::GET, &format!("{}{asked}", exchange.head.uri.path()))?;
                let response = next.run(watch.accepting(format.accept(Verb::Watch))).await;
                // kcp sends 429 until a new type's storage is ready.
                if let Served::Yes(response) =
                    Served::of(response.unwrap_or_else(Status::into_response)).await?
                    && !matches!(response.status().as_u16(), 429 | 502..=504)
                {
                    return relay(response, &writer).await;
                }
            }
            let pause = if is_bound { RETRY } else { recheck.saturating_duration_since(Instant::now()) };
            tokio::select! {
                () = bindings.changed() => {}
                () = sleep(left.map_or(pause, |left| left.min(pause))) => {}
            }
        }
    })))
}

async fn relay(mut response: Response, writer: &Writer) -> Result<(), BoxError> {
    if response.status() != StatusCode::OK {
        let refusal = Error::refusal(response.status(), &open(response).1.collect().await?);
        writer.send(Status::from(refusal).to_event()).await;
        return Ok(());
    }
    while let Some(frame) = response.body_mut().frame().await {
        let data = frame?.into_data().unwrap_or_default();
        writer.send(data).await;
    }
    Ok(())
}
