//! Rewrites kcp's own objects: sets `kcp.io/path` on APIBindings, and points endpoint URLs at the proxy.

pub mod endpoints;
mod paths;
mod shard_url;
mod watch;

use std::sync::Arc;

use paths::Paths;

use crate::{
    api::{
        PATH_ANNOTATION, Response, Status, api_version,
        body::{self, BoxError, Writer},
        request::Verb,
    },
    exchange::{Exchange, Reply, Rewritable},
    metrics::METRICS,
    rewrite::{
        Edit, EventWriter, Fields, Item, ListPart, ListSplitter, ListWriter, Malformed, Table, TypeMeta,
    },
    upstream::{Error, Reader},
    workspace::{Tracked, Workspaces},
};

/// Serves a request for APIBindings. Paths are looked up only for objects that the caller could read.
pub async fn serve(workspaces: &Arc<Workspaces>, exchange: Box<Exchange>) -> Result<Response, Status> {
    let (resource, workspace) = (exchange.resource()?.clone(), exchange.to.workspace().map(str::to_owned));
    let bookmarks = exchange.info.query.flag("allowWatchBookmarks") == Some(true);
    let Rewritable { head, chunks, format } = match exchange.forward_for_rewriting(resource.verb).await? {
        Reply::Success(rewritable) => rewritable,
        Reply::Other(response) => return Ok(response),
    };
    if let Some(workspace) = workspace.as_ref().filter(|_| !resource.verb.is_read()) {
        workspaces.note_write(workspace, Tracked::Bindings).await;
    }
    let paths = Paths::new(workspaces.clone(), workspace);
    let body = match resource.verb {
        Verb::List | Verb::DeleteCollection => {
            body::streamed(|writer| list(Reader::new(chunks), paths, writer))
        }
        Verb::Watch => {
            let type_meta = TypeMeta {
                api_version: api_version(&resource.group, &resource.version),
                kind: "APIBinding".into(),
            };
            let stamper = watch::Stamper::new(paths, EventWriter::new(format, type_meta), bookmarks);
            body::streamed(|writer| stamper.run(Reader::new(chunks), writer))
        }
        _ => body::full(single(&chunks.collect().await?, paths).await.map_err(Error::from)?),
    };
    Ok(Response::from_parts(head, body))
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
        // Parse the whole chunk first, so that its path lookups run concurrently.
        let items = parse_items(&parts)?;
        paths.look_up(items.iter().flatten()).await?;
        writer.send(write_parts(&mut list, &parts, &items, |item| paths.of(item))?).await;
    }
    writer.send(list.finish()).await;
    Ok(())
}

/// Parses the list's items. The result has one entry for each part, which is `None` if the part has no object.
pub fn parse_items(parts: &[ListPart]) -> Result<Vec<Option<Item<'_>>>, Malformed> {
    let mut items = Vec::with_capacity(parts.len());
    for part in parts {
        items.push(match part {
            ListPart::Item { raw, is_row, outline } => Item::parse_listed(raw, *is_row, outline)?,
            _ => None,
        });
    }
    Ok(items)
}

pub fn write_parts<'p>(
    list: &mut ListWriter,
    parts: &[ListPart],
    items: &[Option<Item<'_>>],
    path_of: impl Fn(&Item<'_>) -> Result<Option<&'p str>, Malformed>,
) -> Result<Vec<u8>, Malformed> {
    list.reserve(parts);
    for (part, item) in parts.iter().zip(items) {
        match item {
            Some(item) => write_stamped(item, path_of(item)?, list.entry())?,
            None => list.copy(part),
        }
    }
    Ok(list.take())
}

/// Writes the object with `kcp.io/path` set. Without a verified path, removes the annotation, even a stored one.
fn write_stamped(item: &Item<'_>, path: Option<&str>, out: &mut Vec<u8>) -> Result<(), Malformed> {
    METRICS.stamped.of(if path.is_some() { "verified" } else { "unknown" }).inc();
    item.write(&Edit { annotations: &[(PATH_ANNOTATION, path)], ..Edit::default() }, out)
}
