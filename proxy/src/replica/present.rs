//! Turns the source's objects into the consumer's. No I/O.

use std::borrow::Cow;

use super::{
    Cursor,
    merge::{NamespaceScope, View},
    sent_objects::{Entry, ObjectSetDigest},
};
use crate::{
    api::CLUSTER_ANNOTATION,
    metrics::METRICS,
    rewrite::{Edit, Fields, Item, ListMeta, ListPart, ListWriter, Malformed},
};

const REPLICA_ANNOTATION: &str = "vwproxy/replica";

/// What a client's resourceVersions are.
#[derive(Clone, Copy, PartialEq)]
pub enum Versions {
    /// Cursors in the source's history and the consumer's.
    Merged,
    /// Cursors that sum up what the client holds, for a source with no history.
    Digested,
    /// The source's own, where the proxy only guesses that the type is virtual.
    Untouched,
}

impl Versions {
    /// Sets `version` to that of an object that is read alone or in a list. `cursor` is the view's for its namespace.
    pub fn write(self, item: &Item<'_>, cursor: Cursor, version: &mut String) -> Result<(), Malformed> {
        version.clear();
        match self {
            Self::Untouched => version.push_str(&item.resource_version()?.unwrap_or_default()),
            _ => Cursor { source: item.revision()?, ..cursor }.write(version),
        }
        Ok(())
    }
}

#[derive(Clone)]
pub struct Presenter {
    /// The consumer's logical cluster name.
    pub cluster: String,
    /// Unset for an object that is read in place.
    pub replica: Option<String>,
    pub keep_bookkeeping: bool,
    /// Rows are always fetched with their metadata, since the namespace is in it.
    pub omit_row_objects: bool,
}

impl Presenter {
    pub fn write(
        &self,
        item: &Item<'_>,
        version: &str,
        extra: Edit<'_>,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        let annotations =
            [(CLUSTER_ANNOTATION, Some(&*self.cluster)), (REPLICA_ANNOTATION, self.replica.as_deref())];
        let edit = Edit {
            resource_version: Some(version),
            annotations: &annotations[..if self.replica.is_some() { 2 } else { 1 }],
            drop_bookkeeping: !self.keep_bookkeeping,
            omit_row_object: self.omit_row_objects,
            ..extra
        };
        item.write(&edit, out)
    }
}

pub fn namespace_of<'a>(item: &Item<'a>, scope: &NamespaceScope) -> Result<Option<Cow<'a, str>>, Malformed> {
    let namespace = item.namespace()?;
    check_scope(namespace.as_deref(), scope).map(|()| namespace)
}

/// An object of the wrong scope means that the type has just been replaced; hiding it would make
/// a short list look whole.
pub fn check_scope(namespace: Option<&str>, scope: &NamespaceScope) -> Result<(), Malformed> {
    let fits =
        *scope == NamespaceScope::Unknown || namespace.is_none() == (*scope == NamespaceScope::Cluster);
    if fits { Ok(()) } else { Err(Malformed::Field("namespace")) }
}

/// Filters one list or Table, part by part.
pub struct ListFilter {
    presenter: Presenter,
    view: View,
    versions: Versions,
    /// Set for a source with no history.
    digest_of_set: Option<ObjectSetDigest>,
    /// The last object's namespace, and its cursor if it is shown. Lists come sorted by namespace.
    last: Option<(Option<String>, Option<Cursor>)>,
    version: String,
    /// The revision that an Exact list has to come back with.
    exact: Option<u64>,
    writer: ListWriter,
    has_metadata: bool,
    has_items: bool,
    hidden: u64,
}

impl ListFilter {
    pub fn new(presenter: Presenter, view: View, versions: Versions, exact: Option<u64>) -> Self {
        let (digest_of_set, writer) = (
            (versions == Versions::Digested).then(|| ObjectSetDigest::new(view.config_digest)),
            ListWriter::default(),
        );
        Self {
            presenter,
            view,
            versions,
            digest_of_set,
            last: None,
            version: String::new(),
            exact,
            writer,
            has_metadata: false,
            has_items: false,
            hidden: 0,
        }
    }

    pub fn push(&mut self, parts: Vec<ListPart>) -> Result<Vec<u8>, Malformed> {
        self.writer.reserve(&parts);
        for part in &parts {
            match part {
                ListPart::Field(key, raw) => self.field(key, raw)?,
                ListPart::Open(key) => {
                    self.writer.open(key);
                    self.has_items = true;
                }
                ListPart::Item { raw, is_row, outline } => match &Item::parse_listed(raw, *is_row, outline) {
                    Ok(Some(item)) => self.item(item)?,
                    Ok(None) => return Err(Malformed::Field("object")),
                    Err(malformed) => return Err(malformed.clone()),
                },
                ListPart::Close => self.writer.close(),
            }
        }
        METRICS.hidden.inc_by(std::mem::take(&mut self.hidden));
        Ok(self.writer.take())
    }

    fn item(&mut self, item: &Item<'_>) -> Result<(), Malformed> {
        let namespace = namespace_of(item, &self.view.scope)?;
        let namespace = namespace.as_deref();
        self.last.take_if(|(last, _)| last.as_deref() != namespace);
        let (_, cursor) = self.last.get_or_insert_with(|| {
            (
                namespace.map(str::to_owned),
                self.view.shows(namespace).then(|| self.view.object_cursor(0, namespace)),
            )
        });
        let Some(cursor) = *cursor else {
            self.hidden += 1;
            return Ok(());
        };
        if let Some(digest_of_set) = &mut self.digest_of_set {
            digest_of_set.add(Entry::of(item)?);
        }
        self.versions.write(item, cursor, &mut self.version)?;
        self.presenter.write(item, &self.version, Edit::default(), self.writer.entry())
    }

    /// Counts, tokens and unknown fields could all tell of hidden objects.
    fn field(&mut self, key: &str, raw: &[u8]) -> Result<(), Malformed> {
        match key {
            "kind" | "apiVersion" | "columnDefinitions" => self.writer.field(key, raw),
            "metadata" => {
                self.has_metadata = true;
                let version = match self.versions {
                    Versions::Untouched => {
                        let fields = Fields::from_bytes(raw)?;
                        if fields.text("continue")?.is_some() {
                            return Err(Malformed::Cut);
                        }
                        fields.text("resourceVersion")?.unwrap_or_default().into_owned()
                    }
                    // Written last, when the tally is complete.
                    Versions::Digested => return ListMeta::whole(Some(ListMeta::parse(raw)?)).map(drop),
                    Versions::Merged => match ListMeta::whole(Some(ListMeta::parse(raw)?))? {
                        revision if self.exact.is_none_or(|exact| exact == revision) => {
                            self.view.cursor(revision).to_string()
                        }
                        _ => return Err(Malformed::Field("the resourceVersion of an Exact list")),
                    },
                };
                self.write_metadata(&version);
            }
            _ => {}
        }
        Ok(())
    }

    fn write_metadata(&mut self, version: &str) {
        self.writer.field("metadata", serde_json::json!({"resourceVersion": version}).to_string().as_bytes());
    }

    pub fn finish(mut self) -> Result<Vec<u8>, Malformed> {
        if !self.has_metadata {
            return Err(Malformed::Field("a list's metadata"));
        }
        if let Some(digest_of_set) = self.digest_of_set.take() {
            self.write_metadata(&digest_of_set.cursor().to_string());
        }
        if self.has_items { Ok(self.writer.finish()) } else { Err(Malformed::Field("items")) }
    }
}

/// A whole list as a consumer gets it whose only namespace is `shown`.
#[cfg(any(test, feature = "fuzz"))]
pub fn filter_list<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<u8>, Malformed> {
    let (chunks, mut out) = (chunks.into_iter().map(bytes::Bytes::copy_from_slice), Vec::new());
    filter_list_for(chunks, &["shown".into()], |piece| out.extend(piece)).map(|()| out)
}

#[cfg(any(test, feature = "fuzz", feature = "bench"))]
pub fn filter_list_for(
    chunks: impl Iterator<Item = bytes::Bytes>,
    namespaces: &[String],
    mut sink: impl FnMut(Vec<u8>),
) -> Result<(), Malformed> {
    use crate::rewrite::{ListSplitter, Split};

    let presenter = Presenter {
        cluster: "me".into(),
        replica: Some("widgets".into()),
        keep_bookkeeping: false,
        omit_row_objects: false,
    };
    let mut view =
        View { config_digest: 1, scope: NamespaceScope::AllNamespaces, namespaces: Default::default() };
    namespaces.iter().for_each(|name| view.namespaces.insert(name));
    let (mut splitter, mut filter) =
        (ListSplitter::default(), ListFilter::new(presenter, view, Versions::Merged, None));
    for chunk in chunks {
        let mut parts = Vec::new();
        splitter.push(chunk, &mut parts)?;
        sink(filter.push(parts)?);
    }
    splitter.finish()?;
    filter.finish().map(sink)
}

#[cfg(test)]
mod tests;
