//! Puts each APIBinding's verified workspace path on it.

mod paths;
mod watch;

use std::sync::Arc;

use paths::Paths;

use crate::{
    api::{
        PATH_ANNOTATION, Response, Status, api_version,
        body::{self, BoxError, Writer},
        request::{Resource, Verb},
    },
    call::{Call, Rewritable},
    metrics::METRICS,
    rewrite::{
        Edit, EventWriter, Fields, Item, ListPart, ListSplitter, ListWriter, Malformed, Table, TypeMeta,
    },
    upstream::{Error, Reader},
    workspace::Workspaces,
};

/// `workspace` is unset where the URL names no single one.
pub async fn serve(
    workspaces: Arc<Workspaces>,
    call: Box<Call>,
    workspace: Option<String>,
    resource: Resource,
) -> Result<Response, Status> {
    let bookmarks = call.info.query.flag("allowWatchBookmarks") == Some(true);
    // Paths are looked up only for what the caller's own credentials have read.
    let Rewritable { head, chunks, format } =
        match call.forward_for_rewriting(resource.verb, "APIBindings").await? {
            Ok(answer) => answer,
            Err(refusal) => return Ok(refusal),
        };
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
            body::streamed(|writer| stamper.run(Reader::new(chunks), writer))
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
        let items = parse_items(&parts)?;
        paths.look_up(items.iter().flatten()).await?;
        writer.send(write_parts(&mut list, &parts, &items, |item| paths.of(item))?).await?;
    }
    Ok(writer.send(list.finish()).await?)
}

/// The object of each part that has one.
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

/// With no verified path the annotation goes, whatever was stored.
fn write_stamped(item: &Item<'_>, path: Option<&str>, out: &mut Vec<u8>) -> Result<(), Malformed> {
    METRICS.stamped.of(if path.is_some() { "verified" } else { "unknown" }).inc();
    item.write(&Edit { annotations: &[(PATH_ANNOTATION, path)], ..Edit::default() }, out)
}
