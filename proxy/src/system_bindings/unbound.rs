//! The answers of a type that has no APIBinding yet, and so no objects.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{ExportedType, if_unknown};
use crate::{
    api::{
        Response, Status,
        accept::Format,
        api_version,
        body::{self, BoxError, Writer},
        json_response,
        payload::read_object,
        request::{Resource, Verb},
        warn,
    },
    call::{Call, Head, Next, read_body},
    rewrite::{EventWriter, TypeMeta},
    upstream::{Chunks, Error},
    workspace::{Bindings, Follower},
};

/// Of the empty list. No server gives it out, so a client that returns it holds no object.
pub const VERSION: &str = "1";
/// The workspace is asked this often even so: it may get the type from a CRD, or the caller lose its rights.
const RECHECK: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(500);

/// For anything but a watch or a create.
pub fn answer(head: &Head, resource: &Resource, offered: &ExportedType) -> Result<Response, Status> {
    if let Some(name) = &resource.name {
        return Err(Status::object_not_found(&resource.group, &resource.resource, name));
    }
    if !matches!(resource.verb, Verb::List | Verb::DeleteCollection) {
        return Err(Status::no_such_resource());
    }
    let meta = |version| format!("meta.k8s.io/{version}");
    let mut list = match Format::negotiate(&head.headers, resource.verb)? {
        Format::Object => {
            json!({"apiVersion": api_version(&resource.group, &resource.version), "kind": offered.list_kind, "items": []})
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

/// Stands in for the server in a dry run, which must bind nothing.
pub async fn pretend(call: Box<Call>) -> Result<Response, Status> {
    let (head, content) = Head::of(call, None);
    let resource = head.info.resource().ok_or_else(Status::no_such_resource)?;
    let content = read_body(content).await?;
    let mut object = match &resource.name {
        Some(name)
            if !head.media_type().starts_with("application/apply-patch") || resource.verb.is_read() =>
        {
            return Ok(Status::object_not_found(&resource.group, &resource.resource, name).into_response());
        }
        _ => read_object(&head.media_type(), &content)?,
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

/// Stays open, and becomes the workspace's own watch once that has the type.
pub fn watch(
    head: Head,
    resource: &Resource,
    offered: &ExportedType,
    mut bindings: Follower<Bindings>,
    next: Next,
) -> Result<Response, Status> {
    if head.headers.contains_key(http::header::UPGRADE) {
        return Err(Status::bad_request(
            "a type that is not bound yet cannot be watched over an upgraded connection; use a plain GET",
        ));
    }
    let (query, format) = (head.info.query.clone(), Format::negotiate(&head.headers, Verb::Watch)?);
    let mut first = Vec::new();
    if query.flag("sendInitialEvents") == Some(true) {
        let kind = offered.served.versions[0].kind().to_owned();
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
        writer.send(first).await?;
        let mut recheck = Instant::now() + RECHECK;
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return Ok(());
            }
            let is_bound = match bindings.current() {
                Ok(current) => current.serving(&group, &name).is_some(),
                Err(loss) => return Ok(writer.send(Status::from(loss).to_event()).await?),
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
                let mut call =
                    head.at(http::Method::GET, &format!("{}{asked}", head.uri.path()))?.with(Bytes::new());
                call.expect_json(format.accept(Verb::Watch));
                let answer = if_unknown(next(call).await.unwrap_or_else(Status::into_response)).await?;
                // kcp says 429 until a new type's storage is ready.
                if let Some(answer) =
                    answer.err().filter(|it| !matches!(it.status().as_u16(), 429 | 502..=504))
                {
                    return relay(answer, &writer).await;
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

async fn relay(answer: Response, writer: &Writer) -> Result<(), BoxError> {
    let (head, mut content) = answer.into_parts();
    if head.status != StatusCode::OK {
        let refusal = Error::refusal(head.status, &Chunks::new(&head.headers, content).collect().await?);
        return Ok(writer.send(Status::from(refusal).to_event()).await?);
    }
    while let Some(frame) = content.frame().await {
        let data = frame?.into_data().unwrap_or_default();
        writer.send(data).await?;
    }
    Ok(())
}
