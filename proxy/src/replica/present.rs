//! Turns the source's objects into the consumer's. No I/O.

use super::{
    Cursor,
    merge::{Scope, View},
};
use crate::{
    api::CLUSTER_ANNOTATION,
    rewrite::{Edit, Item, ListMeta, ListPart, ListWriter, Malformed},
};

const REPLICA_ANNOTATION: &str = "vwproxy/replica";

#[derive(Clone)]
pub struct Presenter {
    /// The consumer's logical cluster name.
    pub cluster: String,
    pub replica: String,
    pub keep_bookkeeping: bool,
    /// Rows are always fetched with their metadata, since the namespace is in it.
    pub omit_row_objects: bool,
}

impl Presenter {
    pub fn write(
        &self,
        item: &Item<'_>,
        cursor: Cursor,
        extra: Edit<'_>,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        let edit = Edit {
            resource_version: Some(&cursor.to_string()),
            annotations: &[
                (CLUSTER_ANNOTATION, Some(&self.cluster)),
                (REPLICA_ANNOTATION, Some(&self.replica)),
            ],
            drop_bookkeeping: !self.keep_bookkeeping,
            omit_row_object: self.omit_row_objects,
            ..extra
        };
        item.write(&edit, out)
    }
}

/// An object's namespace. An object of the wrong scope means that the type has just been
/// replaced; hiding it would make a short list look whole.
pub fn namespace_of<'a>(
    item: &Item<'a>,
    scope: &Scope,
) -> Result<Option<std::borrow::Cow<'a, str>>, Malformed> {
    let namespace = item.namespace()?;
    if namespace.is_none() == (*scope == Scope::Cluster) {
        Ok(namespace)
    } else {
        Err(Malformed::Field("namespace"))
    }
}

/// Filters one list or Table, part by part.
pub struct ListFilter {
    presenter: Presenter,
    view: View,
    /// The revision that an Exact list has to come back with.
    exact: Option<u64>,
    writer: ListWriter,
    meta: Option<ListMeta>,
    has_items: bool,
}

impl ListFilter {
    pub fn new(presenter: Presenter, view: View, exact: Option<u64>) -> Self {
        Self { presenter, view, exact, writer: ListWriter::default(), meta: None, has_items: false }
    }

    pub fn push(&mut self, parts: Vec<ListPart>) -> Result<Vec<u8>, Malformed> {
        for part in parts {
            match part {
                ListPart::Field(key, raw) => self.field(&key, &raw)?,
                ListPart::Open(key) => {
                    self.writer.open(&key);
                    self.has_items = true;
                }
                ListPart::Item { raw, is_row } => {
                    let item = Item::parse(&raw, is_row)?;
                    let namespace = namespace_of(&item, &self.view.scope)?;
                    if self.view.shows(namespace.as_deref()) {
                        let cursor = self.view.object_cursor(item.revision()?, namespace.as_deref());
                        self.presenter.write(&item, cursor, Edit::default(), self.writer.entry())?;
                    }
                }
                ListPart::Close => self.writer.close(),
            }
        }
        Ok(self.writer.take())
    }

    /// Counts, tokens and unknown fields could all tell of hidden objects.
    fn field(&mut self, key: &str, raw: &[u8]) -> Result<(), Malformed> {
        match key {
            "kind" | "apiVersion" | "columnDefinitions" => self.writer.field(key, raw),
            "metadata" => {
                let revision = self.meta.insert(ListMeta::parse(raw)?).revision;
                self.writer.field(
                    key,
                    format!(r#"{{"resourceVersion":"{}"}}"#, self.view.cursor(revision)).as_bytes(),
                );
            }
            _ => {}
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<u8>, Malformed> {
        let revision = ListMeta::whole(self.meta)?;
        if self.exact.is_some_and(|exact| exact != revision) {
            return Err(Malformed::Field("the resourceVersion of an Exact list"));
        }
        if self.has_items { Ok(self.writer.finish()) } else { Err(Malformed::Field("items")) }
    }
}

#[cfg(test)]
mod tests;
