//! Puts each APIBinding's verified workspace path on it.

mod paths;
mod watch;

use std::sync::Arc;

use http::StatusCode;
use paths::Paths;
use tokio_util::sync::CancellationToken;

use crate::{
    api::{
        PATH_ANNOTATION, Response, Status,
        accept::Format,
        api_version,
        body::{self, BoxError, Writer},
        request::{Resource, Verb},
    },
    call::{Call, forget_representation},
    rewrite::{
        Edit, EventWriter, Fields, Item, ListPart, ListSplitter, ListWriter, Malformed, Table, TypeMeta,
    },
    upstream::{Chunks, Error, Reader},
    workspace::Workspaces,
};

/// `workspace` is unset where the URL names no single one.
pub async fn serve(
    workspaces: Arc<Workspaces>,
    shutdown: CancellationToken,
    mut call: Call,
    workspace: Option<String>,
    resource: Resource,
) -> Result<Response, Status> {
    if call.is_upgrade() {
        return Err(Status::bad_request(
            "vwproxy cannot stamp APIBindings on an upgraded connection; use a plain request",
        ));
    }
    let format = Format::negotiate(call.request.headers(), resource.verb)?;
    let bookmarks = call.info.query.flag("allowWatchBookmarks") == Some(true);
    call.expect_json(format.accept(resource.verb));

    // Paths are looked up only for what the caller's own credentials have read.
    let response = call.forward().await?;
    if !matches!(response.status(), StatusCode::OK | StatusCode::CREATED | StatusCode::ACCEPTED) {
        return Ok(response);
    }
    let (mut head, content) = response.into_parts();
    let chunks = Chunks::new(&head.headers, content);
    forget_representation(&mut head.headers);
    let paths = Paths::new(workspaces, workspace);
    let content = match resource.verb {
        Verb::List | Verb::DeleteCollection => {
            body::streamed(|writer| list(Reader::new(chunks), paths, writer))
        }
        Verb::Watch => {
            let type_meta = TypeMeta {
                api_version: api_version(&resource.group, &resource.version),
                kind: "APIBinding".into(),
            };
            let stamper = watch::Stamper::new(paths, EventWriter::new(format, type_meta), bookmarks);
            body::streamed(async move |writer| {
                shutdown.run_until_cancelled(stamper.run(Reader::new(chunks), writer)).await.unwrap_or(Ok(()))
            })
        }
        _ => body::full(single(&chunks.collect().await?, paths).await.map_err(Error::from)?),
    };
    Ok(Response::from_parts(head, content))
}

async fn single(raw: &[u8], mut paths: Paths) -> Result<Vec<u8>, Malformed> {
    let table = match Fields::from_bytes(raw)?.text("kind")?.as_deref() {
        Some("Status") => return Ok(raw.to_vec()),
        Some("Table") => Some(Table::parse(raw)?),
        _ => None,
    };
    let Some(item) = Item::parse_optional(table.as_ref().map_or(raw, Table::row), table.is_some())? else {
        return Ok(raw.to_vec());
    };
    paths.look_up([&item]).await?;
    let (before, after) = table.as_ref().map_or((&[][..], &[][..]), Table::around_row);
    let mut out = before.to_vec();
    write_stamped(&item, paths.of(&item)?, &mut out)?;
    Ok([&out, after, b"\n"].concat())
}

async fn list(mut reader: Reader<ListSplitter>, mut paths: Paths, writer: Writer) -> Result<(), BoxError> {
    let mut list = ListWriter::default();
    while let Some(parts) = reader.next().await? {
        // The whole chunk is parsed first, so that its lookups run side by side.
        let mut items = Vec::with_capacity(parts.len());
        for part in &parts {
            items.push(match part {
                ListPart::Item { raw, is_row } => Item::parse_optional(raw, *is_row)?,
                _ => None,
            });
        }
        paths.look_up(items.iter().flatten()).await?;
        for (part, item) in parts.iter().zip(&items) {
            match (part, item) {
                (_, Some(item)) => write_stamped(item, paths.of(item)?, list.entry())?,
                (ListPart::Item { raw, .. }, None) => list.entry().extend_from_slice(raw),
                (ListPart::Field(key, raw), None) => list.field(key, raw),
                (ListPart::Open(key), None) => list.open(key),
                (ListPart::Close, None) => list.close(),
            }
        }
        writer.send(list.take()).await?;
    }
    Ok(writer.send(list.finish()).await?)
}

/// With no verified path the annotation goes, whatever was stored.
fn write_stamped(item: &Item<'_>, path: Option<&str>, out: &mut Vec<u8>) -> Result<(), Malformed> {
    item.write(&Edit { annotations: &[(PATH_ANNOTATION, path)], ..Edit::default() }, out)
}
