//! Writes an object of a view as its replica shows it: trimmed, in its namespace, and in the caller's format. No I/O.

use std::{borrow::Cow, sync::Arc};

use super::projection::{Projection, Shown};
use crate::{
    api::{CLUSTER_ANNOTATION, accept::Format, body::Pieces, qualified_resource},
    digest,
    replica::{
        Replica,
        options::{IncludeObject, Options},
        read::Read,
        source::REPLICA_ANNOTATION,
    },
    rewrite::{Columns, Edit, Form, Gaps, Item, Malformed, Template, TypeMeta},
};

pub struct Renderer {
    /// Each replica of the projection, with the annotations that its objects get.
    replicas: Vec<(Arc<Replica>, Vec<u8>)>,
    /// Whether the source's objects come with their bookkeeping.
    has_bookkeeping: bool,
    type_meta: TypeMeta,
    /// The form of an object, also inside a row. `None` for a row without its object.
    form: Option<Form>,
    /// Set for a Table.
    pub columns: Option<Columns>,
}

/// Where an object shows, and with which resourceVersion.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub namespace: Option<&'a str>,
    pub version: &'a str,
}

impl Renderer {
    /// `whole` is the form of a whole object. For a Table, `columns` are the source's, and the consumer's own if it has some.
    pub fn new(
        source: &Read,
        projection: &Projection,
        options: &Options,
        whole: Form,
        columns: [Option<&[u8]>; 2],
    ) -> Result<Self, Malformed> {
        let annotated = |replica: &Arc<Replica>| {
            let pairs =
                [(CLUSTER_ANNOTATION, &*projection.cluster), (REPLICA_ANNOTATION, &*replica.spec.name)];
            (replica.clone(), Template::annotations(pairs))
        };
        let table = || {
            let (resource, keep) = (&source.resource, Replica::kept_by_any(&projection.replicas));
            let resource = qualified_resource(&resource.group, &resource.resource);
            Columns::new(
                &resource,
                columns[0].ok_or(Malformed::Field("columnDefinitions"))?,
                columns[1],
                keep.as_ref(),
            )
        };
        Ok(Self {
            replicas: projection.replicas.iter().map(annotated).collect(),
            has_bookkeeping: source.presenter.keep_bookkeeping,
            type_meta: source.edits(Format::Object).type_meta,
            form: match (options.format, options.include_object) {
                (Format::Object, _) => Some(whole),
                (Format::Table { .. }, IncludeObject::Object) => Some(Form::Whole),
                (Format::Table { .. }, IncludeObject::None) => None,
                (Format::Table { version } | Format::Metadata { version }, _) => {
                    Some(Form::Metadata(version))
                }
            },
            columns: options.format.is_table().then(table).transpose()?,
        })
    }

    pub fn write(&self, shown: &Shown, at: Place<'_>, out: &mut Pieces) -> Result<(), Malformed> {
        let ((replica, annotations), stored) = (&self.replicas[shown.replica], &shown.object.template);
        let spec = &replica.spec;
        let is_as_stored = spec.keep.is_none()
            && spec.from_namespace.is_none()
            && spec.keep_bookkeeping == self.has_bookkeeping;
        if let (true, None, Some(form)) = (is_as_stored, &self.columns, self.form) {
            stored.write(form, Gaps { resource_version: at.version, annotations }, out);
            return Ok(());
        }
        let object = self.edit(shown, at, false)?;
        let cells = self.columns.as_ref().map(|columns| match spec.keep {
            Some(_) => columns.cells_of_object(object.as_bytes()),
            None => columns.cells_of_row(stored),
        });
        self.write_edited(&object, cells.transpose()?, shown, at, out);
        Ok(())
    }

    /// Writes an object that the client may no longer see, so with its type, name and UID only.
    pub fn write_tombstone(&self, shown: &Shown, at: Place<'_>, out: &mut Pieces) -> Result<(), Malformed> {
        let cells = self.columns.as_ref().map(|columns| columns.cells_of_name(shown.object.name()));
        self.write_edited(&self.edit(shown, at, true)?, cells, shown, at, out);
        Ok(())
    }

    fn edit(&self, shown: &Shown, at: Place<'_>, tombstone: bool) -> Result<Template, Malformed> {
        let (replica, stored) = (&self.replicas[shown.replica].0, shown.object.template.object());
        let object = match &replica.keep {
            Some(keep) => Cow::Owned(keep.trim(stored)?),
            None => Cow::Borrowed(stored),
        };
        let item = Item::parse(&object, false)?;
        let moved_to = match at.namespace.filter(|_| replica.spec.from_namespace.is_some()) {
            Some(namespace) => Some((namespace, uid_in(namespace, &item.uid()?.unwrap_or_default()))),
            None => None,
        };
        let edit = Edit {
            annotations: &[(REPLICA_ANNOTATION, None), (CLUSTER_ANNOTATION, Some(""))],
            drop_bookkeeping: !replica.spec.keep_bookkeeping,
            type_meta: Some(&self.type_meta),
            moved_to: moved_to.as_ref().map(|(namespace, uid)| [*namespace, uid]),
            tombstone,
            ..Edit::default()
        };
        Template::new(&item, edit)
    }

    fn write_edited(
        &self,
        object: &Template,
        cells: Option<String>,
        shown: &Shown,
        at: Place<'_>,
        out: &mut Pieces,
    ) {
        cells.iter().for_each(|cells| out.push(format!(r#"{{"cells":{cells},"object":"#).as_bytes()));
        let gaps = Gaps { resource_version: at.version, annotations: &self.replicas[shown.replica].1 };
        match self.form {
            Some(form) => object.write(form, gaps, out),
            None => out.push(b"null"),
        }
        out.push(if cells.is_some() { b"}" } else { b"" });
    }
}

/// The UID of an object in one of the namespaces that `fromNamespace` shows it in. It is a UUID of version 8, which
/// stands for one that is made from other data. Clients keep UIDs, so this must give the same in every release.
fn uid_in(namespace: &str, uid: &str) -> String {
    let mut bytes = digest::of([uid, namespace]);
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x80, bytes[8] & 0x3f | 0x80);
    let hex = |part: &[u8]| part.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|range| hex(&bytes[range])).join("-")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_uid_depends_on_the_object_and_the_namespace_alone() {
        assert_eq!(super::uid_in("default", "1"), "154ab629-6ceb-83c7-916f-034587ca3e33");
    }
}
