//! Writes a list from a copy, one part at a time. No I/O.

use super::{Lease, Selection};
use crate::{
    api::{
        Body,
        accept::Format,
        body::{self, Pieces},
    },
    replica::{
        Cursor,
        merge::NamespaceView,
        page::{Page, Starts, key, list_metadata},
    },
    rewrite::{Form, Gaps, ListWriter, Malformed},
};

const PART_BYTES: usize = 64 << 10;

struct Parts {
    /// What comes before the first item. `None` once it is written.
    start: Option<Vec<u8>>,
    /// `None` once the list is closed.
    objects: Option<Selection>,
    /// How many more objects fit the page.
    room: usize,
    view: NamespaceView,
    form: Form,
    annotations: Vec<u8>,
    /// The previous object's namespace, and the cursor of that namespace's objects.
    last: Option<(Option<String>, Cursor)>,
}

impl Lease {
    /// `form` is that of a single object, and `annotations` are the consumer's.
    pub fn list(
        &self,
        mut objects: Selection,
        view: NamespaceView,
        page: Option<Page>,
        format: Format,
        form: Form,
        annotations: Vec<u8>,
    ) -> Result<Body, Malformed> {
        let Page { limit, after, .. } = page.unwrap_or(Page::WHOLE);
        after.inspect(|after| objects.skip_up_to(after));
        let mut writer = ListWriter::default();
        match format {
            Format::Metadata { version } => {
                writer.field("kind", br#""PartialObjectMetadataList""#);
                writer.field("apiVersion", format!(r#""meta.k8s.io/{version}""#).as_bytes());
            }
            _ => self.fields().iter().for_each(|(key, value)| writer.field(key, value)),
        }
        writer.open(if format.is_table() { "rows" } else { "items" });
        let form = if format == Format::Object { Form::ListItem } else { form };
        let mut parts = Parts {
            start: Some(writer.take()),
            objects: Some(objects),
            room: limit,
            view,
            form,
            annotations,
            last: None,
        };
        let first = parts.next().transpose()?.unwrap_or_default();
        Ok(match parts.objects {
            None => body::full(first.into_vec()),
            Some(_) => body::on_demand(std::iter::once(Ok(first)).chain(parts)),
        })
    }
}

impl Parts {
    /// `last` is the last object's key, if another page follows.
    fn close(&self, mut out: Pieces, revision: u64, last: Option<&str>) -> Pieces {
        out.push(br#"],"metadata":"#);
        out.push(&list_metadata(self.view.cursor(revision), last, &Starts::NONE));
        out.push(b"}\n");
        out
    }
}

impl Iterator for Parts {
    type Item = Result<Pieces, Malformed>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut objects = self.objects.take()?;
        let (mut out, mut version) = (Pieces::from(self.start.take().unwrap_or_default()), String::new());
        out.buffer.reserve(PART_BYTES + (8 << 10));
        while out.len() < PART_BYTES {
            let object = match objects.next() {
                Some(Ok(object)) => object,
                Some(Err(malformed)) => return Some(Err(malformed)),
                None => return Some(Ok(self.close(out, objects.revision, None))),
            };
            out.push(if self.last.is_some() { b"," } else { b"" });
            let namespace = object.namespace();
            self.last.take_if(|(last, _)| last.as_deref() != namespace);
            let (_, cursor) = self
                .last
                .get_or_insert_with(|| (namespace.map(str::to_owned), self.view.object_cursor(0, namespace)));
            version.clear();
            Cursor { source: object.revision, ..*cursor }.write(&mut version);
            let gaps = Gaps { resource_version: &version, annotations: &self.annotations };
            object.template.write(self.form, gaps, &mut out);
            self.room -= 1;
            if self.room == 0 {
                let last = objects.next().map(|_| key(namespace, object.name()));
                return Some(Ok(self.close(out, objects.revision, last.as_deref())));
            }
        }
        self.objects = Some(objects);
        Some(Ok(out))
    }
}
