//! Filters the source's objects, and rewrites their metadata for the consumer. No I/O.

use std::borrow::Cow;

use super::{
    Cursor,
    merge::{NamespaceScope, NamespaceView},
    sent_objects::{ObjectSetDigest, ObjectVersion},
    source::REPLICA_ANNOTATION,
};
use crate::{
    api::CLUSTER_ANNOTATION,
    metrics::METRICS,
    rewrite::{Edit, Fields, Item, ListMeta, ListPart, ListWriter, Malformed, Template},
};

/// The top-level fields of a list that are passed on. Counts, continue tokens and unknown fields could reveal
/// hidden objects.
pub const LIST_FIELDS: [&str; 3] = ["kind", "apiVersion", "columnDefinitions"];

/// The kind of resourceVersion that the client gets.
#[derive(Clone, Copy, PartialEq)]
pub enum Versions {
    /// Cursors that combine the source's revision with that of the consumer's namespaces.
    Merged,
    /// Like `Merged` for lists and bookmarks. Objects keep the source's resourceVersions, since clients send
    /// them back in updates.
    Writable,
    /// Cursors that are a digest of the client's objects, for a source that keeps no history.
    Digested,
    /// The source's own resourceVersions, for a type that the proxy only guesses to be virtual, and for a
    /// writable one that keeps no history.
    Untouched,
}

impl Versions {
    pub fn is_merged(self) -> bool {
        matches!(self, Self::Merged | Self::Writable)
    }

    /// Sets `version` to the resourceVersion of an object from a get or a list. `cursor` is the view's
    /// `object_cursor` for the object's namespace.
    pub fn write(self, item: &Item<'_>, cursor: Cursor, version: &mut String) -> Result<(), Malformed> {
        version.clear();
        match self {
            Self::Untouched | Self::Writable => {
                version.push_str(&item.resource_version()?.unwrap_or_default())
            }
            _ => Cursor { source: item.revision()?, ..cursor }.write(version),
        }
        Ok(())
    }
}

/// Writes objects with the annotations and the resourceVersion that the consumer sees.
#[derive(Clone)]
pub struct Presenter {
    /// The consumer's logical cluster name.
    pub cluster: String,
    /// The replica's name. `None` for a virtual resource, which is read from the consumer's own workspace.
    pub replica: Option<String>,
    pub keep_bookkeeping: bool,
    /// Whether the client asked for `includeObject=None`. The proxy always fetches rows with their metadata,
    /// since it needs the namespace, and removes it afterwards.
    pub omit_row_objects: bool,
}

impl Presenter {
    /// The annotations for the gap in a template.
    pub fn annotations(&self) -> Vec<u8> {
        let replica = self.replica.as_deref().map(|name| (REPLICA_ANNOTATION, name));
        Template::annotations([(CLUSTER_ANNOTATION, &*self.cluster)].into_iter().chain(replica))
    }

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

/// Fails if an object has a namespace although its type is cluster-scoped, or the reverse. That means that
/// the type has just been replaced. Hiding such objects would make an incomplete list look complete.
pub fn check_scope(namespace: Option<&str>, scope: &NamespaceScope) -> Result<(), Malformed> {
    let fits =
        *scope == NamespaceScope::Unknown || namespace.is_none() == (*scope == NamespaceScope::Cluster);
    if fits { Ok(()) } else { Err(Malformed::Field("namespace")) }
}

/// Filters one list or Table, part by part.
pub struct ListFilter {
    presenter: Presenter,
    view: NamespaceView,
    versions: Versions,
    /// The digest of the objects written so far. Only for a source that keeps no history.
    set_digest: Option<ObjectSetDigest>,
    /// The previous object's namespace, and its cursor if that namespace is visible. Lists are sorted by
    /// namespace, so this saves most lookups.
    last: Option<(Option<String>, Option<Cursor>)>,
    version: String,
    /// The revision that the list must have, if it was requested with `resourceVersionMatch=Exact`.
    exact: Option<u64>,
    writer: ListWriter,
    has_metadata: bool,
    has_items: bool,
    hidden: u64,
}

impl ListFilter {
    pub fn new(presenter: Presenter, view: NamespaceView, versions: Versions, exact: Option<u64>) -> Self {
        let (set_digest, writer) = (
            (versions == Versions::Digested).then(|| ObjectSetDigest::new(view.config_digest)),
            ListWriter::default(),
        );
        Self {
            presenter,
            view,
            versions,
            set_digest,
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
        if let Some(set_digest) = &mut self.set_digest {
            set_digest.add(ObjectVersion::of(item)?);
        }
        self.versions.write(item, cursor, &mut self.version)?;
        self.presenter.write(item, &self.version, Edit::default(), self.writer.entry())
    }

    fn field(&mut self, key: &str, raw: &[u8]) -> Result<(), Malformed> {
        match key {
            _ if LIST_FIELDS.contains(&key) => self.writer.field(key, raw),
            "metadata" => {
                self.has_metadata = true;
                let version = match self.versions {
                    Versions::Untouched => {
                        let fields = Fields::from_bytes(raw)?;
                        if fields.text("continue")?.is_some() {
                            return Err(Malformed::Truncated);
                        }
                        fields.text("resourceVersion")?.unwrap_or_default().into_owned()
                    }
                    // `finish` writes the metadata, once the digest covers all objects.
                    Versions::Digested => {
                        return ListMeta::complete_revision(Some(ListMeta::parse(raw)?)).map(drop);
                    }
                    Versions::Merged | Versions::Writable => {
                        match ListMeta::complete_revision(Some(ListMeta::parse(raw)?))? {
                            revision if self.exact.is_none_or(|exact| exact == revision) => {
                                self.view.cursor(revision).to_string()
                            }
                            _ => return Err(Malformed::Field("the resourceVersion of an Exact list")),
                        }
                    }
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
        if let Some(set_digest) = self.set_digest.take() {
            self.write_metadata(&set_digest.cursor().to_string());
        }
        if self.has_items { Ok(self.writer.finish()) } else { Err(Malformed::Field("items")) }
    }
}

/// Filters a complete list for a consumer whose only namespace is `shown`.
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
    let mut view = NamespaceView {
        config_digest: 1,
        scope: NamespaceScope::AllNamespaces,
        namespaces: Default::default(),
    };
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
