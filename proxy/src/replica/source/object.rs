//! An object of a source, parsed and edited once for all the consumers that read it. No I/O.

use crate::{
    api::CLUSTER_ANNOTATION,
    rewrite::{Edit, Fields, Item, Malformed, Template, TypeMeta},
};

pub const REPLICA_ANNOTATION: &str = "vwproxy/replica";

pub struct SourceObject {
    pub revision: u64,
    /// The namespace, if there is one, and then the name.
    key: Box<str>,
    name_start: usize,
    /// The object, or its Table row.
    pub template: Template,
}

pub struct Labels<'a>(Option<Fields<'a>>);

/// The edits that are the same for every consumer.
#[derive(Clone)]
pub struct CommonEdits {
    /// The type of an object that does not state its own.
    pub type_meta: TypeMeta,
    pub keep_bookkeeping: bool,
    /// False for a virtual resource, which is read in the consumer's own workspace.
    pub is_rerouted: bool,
}

impl CommonEdits {
    pub fn template(&self, item: &Item<'_>) -> Result<Template, Malformed> {
        let annotations = [(REPLICA_ANNOTATION, None), (CLUSTER_ANNOTATION, Some(""))];
        let edit = Edit {
            annotations: &annotations[usize::from(!self.is_rerouted)..],
            drop_bookkeeping: !self.keep_bookkeeping,
            type_meta: Some(&self.type_meta),
            ..Edit::default()
        };
        Template::new(item, edit)
    }

    pub fn object(&self, item: &Item<'_>) -> Result<SourceObject, Malformed> {
        let namespace = item.namespace()?.unwrap_or_default();
        Ok(SourceObject {
            revision: item.revision()?,
            key: [&*namespace, &item.name()?].concat().into(),
            name_start: namespace.len(),
            template: self.template(item)?,
        })
    }
}

impl SourceObject {
    pub fn namespace(&self) -> Option<&str> {
        (self.name_start > 0).then(|| &self.key[..self.name_start])
    }

    pub fn name(&self) -> &str {
        &self.key[self.name_start..]
    }

    pub fn labels(&self) -> Result<Labels<'_>, Malformed> {
        self.template.labels().map(Labels)
    }

    pub fn with_template(&self, template: Template) -> Self {
        Self { revision: self.revision, key: self.key.clone(), name_start: self.name_start, template }
    }

    /// The memory that the object takes. The allocator rounds a size up by an eighth on average.
    pub fn memory(&self) -> usize {
        const BOOKKEEPING: usize = 64;
        (self.template.len() + self.key.len()) * 9 / 8 + size_of::<Self>() + BOOKKEEPING
    }
}

impl<'a> Labels<'a> {
    pub fn get(&self, key: &str) -> Option<&'a str> {
        // A label's value has no character that JSON escapes.
        Some(self.0.as_ref()?.iter().find(|(own, _)| *own == key)?.1.trim_matches('"'))
    }
}
