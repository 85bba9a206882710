//! The objects from which a watch builds ADDED and DELETED events: those of a copy, or a list from the source.

use std::sync::Arc;

use crate::{
    replica::{copy::Selection, present::namespace_of, read::Read, source::SourceObject},
    rewrite::{Item, ListMeta, ListPart, ListSplitter},
    upstream::{Error, Reader},
};

/// The objects that are taken from a copy at once.
const STEP: usize = 16;

pub enum Listed {
    Copy(Selection),
    Source(Box<Reader<ListSplitter>>, Option<ListMeta>),
}

impl From<Reader<ListSplitter>> for Listed {
    fn from(list: Reader<ListSplitter>) -> Self {
        Self::Source(Box::new(list), None)
    }
}

impl Listed {
    /// Returns the next objects, or `None` at the end. Those whose namespace is not `wanted` may be left out.
    pub async fn next(
        &mut self,
        read: &mut Read,
        wanted: impl Fn(Option<&str>) -> bool,
    ) -> Result<Option<Vec<Arc<SourceObject>>>, Error> {
        let (list, meta) = match self {
            Self::Source(list, meta) => (list, meta),
            Self::Copy(selection) => {
                read.learn_columns_from_copy();
                let objects = selection.take(STEP).collect::<Result<Vec<_>, _>>()?;
                return Ok((!objects.is_empty()).then_some(objects));
            }
        };
        let Some(parts) = list.next().await? else { return Ok(None) };
        let (edits, mut objects) = (read.edits(read.options.format), Vec::new());
        for part in parts {
            match part {
                ListPart::Field(key, raw) => read.learn_list_field(&key, &raw, meta)?,
                ListPart::Item { raw, .. } => {
                    let item = Item::parse(&raw, read.events.is_table())?;
                    if wanted(namespace_of(&item, &read.view.scope)?.as_deref()) {
                        objects.push(Arc::new(edits.object(&item)?));
                    }
                }
                _ => {}
            }
        }
        Ok(Some(objects))
    }

    /// The revision of a list that has been read to its end.
    pub fn revision(self) -> Result<u64, Error> {
        match self {
            Self::Copy(selection) => Ok(selection.revision),
            Self::Source(_, meta) => Ok(ListMeta::complete_revision(meta)?),
        }
    }
}
