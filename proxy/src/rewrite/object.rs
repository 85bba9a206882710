//! Reads and edits one object's metadata, whether the object stands alone or in a Table row.

mod template;

use std::borrow::Cow;

use serde_json::Value;
pub use template::{Form, Gaps, Template};

use super::{
    Malformed,
    bookkeeping::{ARGO_CD_OPTIONS, INSTANCE_LABEL, is_dropped_annotation, is_tracking_label},
    fields::{Fields, KnownOutline, utf8},
    scan::Outline,
    write::ObjectWriter,
};
use crate::api::accept::Format;

#[derive(Clone, Debug)]
pub struct TypeMeta {
    pub api_version: String,
    pub kind: String,
}

impl TypeMeta {
    /// The type of this resource's objects in a response of `format`.
    pub fn in_format(self, format: Format) -> Self {
        match format {
            Format::Object => self,
            Format::Metadata { version } | Format::Table { version } => {
                Self { api_version: format!("meta.k8s.io/{version}"), kind: "PartialObjectMetadata".into() }
            }
        }
    }
}

/// The changes to make to an object as it is written.
#[derive(Clone, Copy, Default)]
pub struct Edit<'a> {
    pub resource_version: Option<&'a str>,
    /// The annotations to set. A value of `None` removes the annotation.
    pub annotations: &'a [(&'a str, Option<&'a str>)],
    /// Remove `ownerReferences`, and the labels and annotations of deployment tools.
    pub drop_bookkeeping: bool,
    /// Drop the object's own fields, except for its type, name, namespace and UID.
    pub tombstone: bool,
    /// The `kind` and `apiVersion` to add if the object has none. Items in lists of built-in types have none,
    /// but objects in events need them.
    pub type_meta: Option<&'a TypeMeta>,
    /// The `namespace` and the `uid` that replace the object's own.
    pub moved_to: Option<[&'a str; 2]>,
    /// Write a row as `includeObject=None` would.
    pub omit_row_object: bool,
}

/// One object, or one Table row with its object, parsed down to the members of `metadata`.
pub struct Item<'a> {
    row: Option<Fields<'a>>,
    object: Fields<'a>,
    metadata: Fields<'a>,
}

impl<'a> Item<'a> {
    pub fn parse(raw: &'a [u8], is_row: bool) -> Result<Self, Malformed> {
        Self::parse_optional(raw, is_row)?.ok_or(Malformed::Field("object"))
    }

    /// Like `parse`, but returns `None` for a row that has no object.
    pub fn parse_optional(raw: &'a [u8], is_row: bool) -> Result<Option<Self>, Malformed> {
        Self::parse_with_outline(raw, is_row, None)
    }

    /// Like `parse_optional`, but reuses the outline from splitting the list, so nested values are not
    /// scanned again.
    pub fn parse_listed(raw: &'a [u8], is_row: bool, outline: &Outline) -> Result<Option<Self>, Malformed> {
        Self::parse_with_outline(raw, is_row, Some((outline, raw.as_ptr() as usize)))
    }

    fn parse_with_outline(
        raw: &'a [u8],
        is_row: bool,
        outline: KnownOutline<'_>,
    ) -> Result<Option<Self>, Malformed> {
        let outer = Fields::parse_with_outline(utf8(raw)?, outline)?;
        let (row, object) = match is_row {
            false => (None, outer),
            true => match outer.get("object")? {
                Some(object) => (Some(outer), Fields::parse_with_outline(object, outline)?),
                None => return Ok(None),
            },
        };
        let metadata = Fields::parse_with_outline(
            object.get("metadata")?.ok_or(Malformed::Field("metadata"))?,
            outline,
        )?;
        Ok(Some(Self { row, object, metadata }))
    }

    pub fn size(&self) -> usize {
        self.row.as_ref().unwrap_or(&self.object).raw.len()
    }

    pub fn kind(&self) -> Result<Option<Cow<'a, str>>, Malformed> {
        self.object.text("kind")
    }

    pub fn name(&self) -> Result<Cow<'a, str>, Malformed> {
        self.metadata.text("name")?.ok_or(Malformed::Field("name"))
    }

    pub fn namespace(&self) -> Result<Option<Cow<'a, str>>, Malformed> {
        self.metadata.text("namespace")
    }

    pub fn uid(&self) -> Result<Option<Cow<'a, str>>, Malformed> {
        self.metadata.text("uid")
    }

    pub fn resource_version(&self) -> Result<Option<Cow<'a, str>>, Malformed> {
        self.metadata.text("resourceVersion")
    }

    pub fn revision(&self) -> Result<u64, Malformed> {
        parse_revision(self.resource_version()?.as_deref())
    }

    pub fn annotation(&self, key: &'static str) -> Result<Option<Cow<'a, str>>, Malformed> {
        self.metadata.object("annotations")?.map_or(Ok(None), |annotations| annotations.text(key))
    }

    pub fn labels(&self) -> Result<Value, Malformed> {
        Ok(serde_json::from_str(self.metadata.get("labels")?.unwrap_or("null"))?)
    }

    pub fn write(&self, edit: &Edit<'_>, out: &mut Vec<u8>) -> Result<(), Malformed> {
        let Some(row) = &self.row else {
            return self.write_object(edit, out);
        };
        let (before, after) = match edit.tombstone {
            true => (self.tombstone_row_start(row)?.into_bytes().into(), &b"}"[..]),
            false => {
                let (before, after) = row.around(self.object.raw);
                (Cow::Borrowed(before), after)
            }
        };
        out.extend_from_slice(&before);
        match edit.omit_row_object {
            true => out.extend_from_slice(b"null"),
            false => self.write_object(edit, out)?,
        }
        out.extend_from_slice(after);
        Ok(())
    }

    /// Returns a tombstone's row up to its object. Cells reveal the object's fields, so all but the name
    /// become null.
    fn tombstone_row_start(&self, row: &Fields<'_>) -> Result<String, Malformed> {
        let name = self.name()?;
        let cells: Vec<Value> = serde_json::from_str(row.get("cells")?.unwrap_or("[]"))?;
        let kept = cells.iter().position(|cell| cell.as_str() == Some(&name));
        let cells: Value = (0..cells.len()).map(|index| (Some(index) == kept).then_some(&*name)).collect();
        Ok(format!("{{\"cells\":{cells},\"object\":"))
    }

    fn write_object(&self, edit: &Edit<'_>, out: &mut Vec<u8>) -> Result<(), Malformed> {
        let (before, after) = self.object.around(self.metadata.raw);
        let mut object = ObjectWriter::new(out);
        let mut added = false;
        let defaults =
            edit.type_meta.iter().flat_map(|meta| [("kind", &meta.kind), ("apiVersion", &meta.api_version)]);
        for (key, default) in defaults {
            match self.object.text(key)? {
                Some(_) if !edit.tombstone => continue,
                own => object.text(key, own.as_deref().unwrap_or(default)),
            }
            added = true;
        }
        if edit.tombstone {
            self.write_metadata(edit, object.key("metadata"))?;
            object.end();
            return Ok(());
        }
        if added {
            out.push(b',');
        }
        // The opening brace is already written.
        out.extend_from_slice(&before[1..]);
        self.write_metadata(edit, out)?;
        out.extend_from_slice(after);
        Ok(())
    }

    fn write_metadata(&self, edit: &Edit<'_>, out: &mut Vec<u8>) -> Result<(), Malformed> {
        let mut metadata = ObjectWriter::new(out);
        let mut has_instance_label = false;
        for member in self.metadata.members() {
            let keep = match member.key {
                "name" => true,
                "namespace" | "uid" => edit.moved_to.is_none(),
                "annotations" => false,
                "resourceVersion" => edit.resource_version.is_none(),
                "ownerReferences" if edit.drop_bookkeeping => false,
                // Every label of a deployment tool has a prefix, so labels without a slash need no parsing.
                "labels" if edit.drop_bookkeeping && !edit.tombstone && member.raw.contains('/') => {
                    has_instance_label = self.write_ordinary_labels(&mut metadata)?;
                    false
                }
                _ => !edit.tombstone,
            };
            if keep {
                metadata.member(member.raw);
            }
        }
        if let Some([namespace, uid]) = edit.moved_to {
            metadata.text("namespace", namespace);
            metadata.text("uid", uid);
        }
        if let Some(resource_version) = edit.resource_version {
            metadata.text("resourceVersion", resource_version);
        }

        let stored = self.metadata.object("annotations")?.filter(|_| !edit.tombstone);
        let is_dropped = |key: &str| {
            edit.annotations.iter().any(|(edited, _)| *edited == key)
                || edit.drop_bookkeeping && is_dropped_annotation(key, has_instance_label)
        };
        let mut kept =
            stored.iter().flat_map(Fields::members).filter(|member| !is_dropped(member.key)).peekable();
        let edited = edit.annotations.iter().filter_map(|(key, value)| Some((*key, (*value)?)));
        let mut set = ARGO_CD_OPTIONS.into_iter().filter(|_| has_instance_label).chain(edited).peekable();
        if kept.peek().is_some() || set.peek().is_some() {
            let mut annotations = ObjectWriter::new(metadata.key("annotations"));
            kept.for_each(|member| annotations.member(member.raw));
            set.for_each(|(key, value)| annotations.text(key, value));
            annotations.end();
        }
        metadata.end();
        Ok(())
    }

    /// Leaves out the tracking labels. Returns whether `INSTANCE_LABEL` is among the others.
    fn write_ordinary_labels(&self, metadata: &mut ObjectWriter<'_>) -> Result<bool, Malformed> {
        let stored = self.metadata.object("labels")?;
        let mut kept =
            stored.iter().flat_map(Fields::members).filter(|it| !is_tracking_label(it.key)).peekable();
        let mut has_instance_label = false;
        if kept.peek().is_some() {
            let mut labels = ObjectWriter::new(metadata.key("labels"));
            for member in kept {
                has_instance_label |= member.key == INSTANCE_LABEL;
                labels.member(member.raw);
            }
            labels.end();
        }
        Ok(has_instance_label)
    }
}

/// Parses a resourceVersion as an etcd revision. A cursor can only be made from a number.
pub fn parse_revision(resource_version: Option<&str>) -> Result<u64, Malformed> {
    resource_version.and_then(|text| text.parse().ok()).ok_or(Malformed::Field("a numeric resourceVersion"))
}
