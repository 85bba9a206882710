//! An object that is edited once for all its readers, with gaps for the two things that differ between them.

use std::ops::Range;

use bytes::Bytes;

use super::{Edit, Item};
use crate::{
    api::{CLUSTER_ANNOTATION, body::Pieces},
    rewrite::{Fields, Malformed, write::ObjectWriter},
};

/// One object or Table row on one line. The offsets are into `bytes`.
pub struct Template {
    bytes: Bytes,
    /// All of `bytes`, unless they are a row.
    object: Range<u32>,
    /// Where an item of a list continues after its `{`.
    after_type: u32,
    metadata: Range<u32>,
    labels: Range<u32>,
    /// Between the quotes of the empty resourceVersion.
    version: u32,
    /// The last annotation, which `Gaps::annotations` replace.
    annotation: Range<u32>,
}

/// What one reader puts into a template.
#[derive(Clone, Copy)]
pub struct Gaps<'a> {
    /// Text that needs no escapes in JSON.
    pub resource_version: &'a str,
    /// From `Template::annotations`.
    pub annotations: &'a [u8],
}

/// The form in which a template is written.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Whole,
    /// As in a list, where the objects of built-in types have no `kind` and `apiVersion`.
    ListItem,
    /// As a PartialObjectMetadata of this version.
    Metadata(&'static str),
    /// As a row with `includeObject=None`.
    RowAlone,
}

impl Template {
    /// The last of `edit.annotations` that is set stands in for the reader's own.
    pub fn new(item: &Item<'_>, edit: Edit<'_>) -> Result<Self, Malformed> {
        let mut bytes = Vec::with_capacity(item.size() + 128);
        item.write(&Edit { resource_version: Some(""), ..edit }, &mut bytes)?;
        // An event must be one line. JSON has raw newlines only as whitespace.
        if memchr::memchr(b'\n', &bytes).is_some() {
            bytes.retain(|byte| *byte != b'\n');
        }
        // A copy of the exact size, since shrinking would leave the allocation as it is.
        Self::locate(Bytes::copy_from_slice(&bytes), item.row.is_some())
    }

    fn locate(bytes: Bytes, is_row: bool) -> Result<Self, Malformed> {
        let Item { object, metadata, .. } = Item::parse(&bytes, is_row)?;
        let range = |part: &str| {
            let start = (part.as_ptr() as usize - bytes.as_ptr() as usize) as u32;
            start..start + part.len() as u32
        };
        // Only a built-in type starts with `kind`. A custom resource's keys are sorted.
        let first: Vec<_> = object.members().take(3).collect();
        let after_type = match &first[..] {
            [kind, version, next] if (kind.key, version.key) == ("kind", "apiVersion") => {
                range(next.raw).start
            }
            _ => range(object.raw).start + 1,
        };
        let annotations = metadata.object("annotations")?;
        let annotation = annotations.iter().flat_map(Fields::members).last().map(|member| range(member.raw));
        let version = metadata.get("resourceVersion")?.map(range);
        let (version, annotation) = version.zip(annotation).ok_or(Malformed::Field(CLUSTER_ANNOTATION))?;
        let labels = metadata.get("labels")?.map_or(0..0, range);
        let (object, metadata) = (range(object.raw), range(metadata.raw));
        Ok(Self {
            object,
            after_type,
            metadata,
            labels,
            version: version.start + 1,
            annotation,
            bytes: bytes.clone(),
        })
    }

    /// Encodes a reader's annotations, once for all the templates that it writes.
    pub fn annotations<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Vec<u8> {
        let mut out = Vec::with_capacity(96);
        let mut object = ObjectWriter::new(&mut out);
        pairs.into_iter().for_each(|(key, value)| object.text(key, value));
        out.remove(0);
        out
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The object alone, also if the template is a row.
    pub fn object(&self) -> &[u8] {
        &self.bytes[self.object.start as usize..self.object.end as usize]
    }

    pub fn metadata(&self) -> Result<Fields<'_>, Malformed> {
        Fields::from_bytes(&self.bytes[self.metadata.start as usize..self.metadata.end as usize])
    }

    pub fn labels(&self) -> Result<Option<Fields<'_>>, Malformed> {
        let labels = &self.bytes[self.labels.start as usize..self.labels.end as usize];
        (!labels.is_empty()).then(|| Fields::from_bytes(labels)).transpose()
    }

    /// Returns this row with the cells that `edit` makes of its present ones. Both are JSON arrays.
    pub fn with_cells(
        &self,
        edit: impl FnOnce(&str) -> Result<String, Malformed>,
    ) -> Result<Self, Malformed> {
        let row = Fields::from_bytes(&self.bytes)?;
        let cells = row.get("cells")?.ok_or(Malformed::Field("cells"))?;
        let (before, after) = row.around(cells);
        Self::locate([before, edit(cells)?.as_bytes(), after].concat().into(), true)
    }

    #[inline]
    pub fn write(&self, form: Form, gaps: Gaps<'_>, out: &mut Pieces) {
        let end = self.bytes.len() as u32;
        match form {
            Form::Whole => self.fill(0..end, gaps, out),
            Form::ListItem => {
                out.push(b"{");
                self.fill(self.after_type..end, gaps, out);
            }
            Form::Metadata(version) => {
                let start = r#"{"kind":"PartialObjectMetadata","apiVersion":"meta.k8s.io/"#;
                [start, version, r#"","metadata":"#].iter().for_each(|text| out.push(text.as_bytes()));
                self.fill(self.metadata.clone(), gaps, out);
                out.push(b"}");
            }
            Form::RowAlone => {
                self.share(0..self.object.start, out);
                out.push(b"null");
                self.share(self.object.end..end, out);
            }
        }
    }

    /// Writes a range that includes both gaps.
    #[inline]
    fn fill(&self, range: Range<u32>, gaps: Gaps<'_>, out: &mut Pieces) {
        self.share(range.start..self.version, out);
        out.push(gaps.resource_version.as_bytes());
        self.share(self.version..self.annotation.start, out);
        out.push(gaps.annotations);
        self.share(self.annotation.end..range.end, out);
    }

    #[inline]
    fn share(&self, range: Range<u32>, out: &mut Pieces) {
        out.share(&self.bytes, range.start as usize..range.end as usize);
    }
}
