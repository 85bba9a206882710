//! Writes a read's objects and events from their templates. No I/O.

use super::Read;
use crate::{
    api::{accept::Format, api_version, body::Pieces},
    replica::{
        Cursor,
        options::IncludeObject,
        present::Versions,
        source::{CommonEdits, SourceObject},
    },
    rewrite::{Edit, EventType, Form, Gaps, Item, ListMeta, Malformed, Template, TypeMeta},
};

impl Read {
    /// The edits for objects that the source sends in `format`.
    pub fn edits(&self, format: Format) -> CommonEdits {
        let version = self.rerouted.as_ref().and_then(|it| it.source.served.version(&self.resource.version));
        let type_meta = version.map_or_else(
            || self.events.type_meta().clone(),
            |version| {
                let api_version = api_version(&self.resource.group, &version.name);
                TypeMeta { api_version, kind: version.kind().to_owned() }.in_format(format)
            },
        );
        CommonEdits {
            type_meta,
            keep_bookkeeping: self.presenter.keep_bookkeeping,
            is_rerouted: self.rerouted.is_some(),
        }
    }

    pub(super) fn form(&self) -> Form {
        match self.options.format {
            Format::Metadata { version } => Form::Metadata(version),
            _ if self.options.include_object == IncludeObject::None => Form::RowAlone,
            _ => Form::Whole,
        }
    }

    pub(super) fn write_template(
        &mut self,
        template: &Template,
        form: Form,
        version: &str,
        out: &mut Pieces,
    ) {
        if self.annotations.is_empty() {
            self.annotations = self.presenter.annotations();
        }
        template.write(form, Gaps { resource_version: version, annotations: &self.annotations }, out);
    }

    /// The resourceVersion of an event that takes the watch to `cursor`.
    pub fn event_version(&self, object: &SourceObject, cursor: Cursor) -> String {
        if self.versions == Versions::Writable {
            return object.revision.to_string();
        }
        let mut version = String::with_capacity(64);
        cursor.write(&mut version);
        version
    }

    pub fn write_event(&mut self, kind: EventType, template: &Template, version: &str, out: &mut Pieces) {
        out.buffer.reserve(template.len().min(8 << 10) + 256);
        self.events.begin_event(kind, version, &mut out.buffer);
        self.write_template(template, self.form(), version, out);
        self.events.end_event(&mut out.buffer);
    }

    /// Writes an event for an object that the client may no longer see, so with its type, name and UID only.
    pub fn write_tombstone(
        &mut self,
        kind: EventType,
        template: &Template,
        version: &str,
        out: &mut Pieces,
    ) -> Result<(), Malformed> {
        let (mut whole, mut tombstone) = (Pieces::default(), Vec::new());
        let form = if self.events.is_table() { Form::Whole } else { self.form() };
        self.write_template(template, form, version, &mut whole);
        let edit = Edit { tombstone: true, type_meta: Some(self.events.type_meta()), ..Edit::default() };
        self.presenter.write(
            &Item::parse(&whole.into_vec(), self.events.is_table())?,
            version,
            edit,
            &mut tombstone,
        )?;
        self.events.event(kind, &tombstone, version, &mut out.buffer);
        Ok(())
    }

    pub fn learn_list_field(
        &mut self,
        key: &str,
        raw: &[u8],
        meta: &mut Option<ListMeta>,
    ) -> Result<(), Malformed> {
        match key {
            "metadata" => *meta = Some(ListMeta::parse(raw)?),
            "columnDefinitions" => self.events.learn_columns(raw),
            _ => {}
        }
        Ok(())
    }

    pub fn learn_columns_from_copy(&mut self) {
        let fields = self.copy().filter(|_| self.events.is_table()).map(|copy| copy.fields());
        if let Some((_, columns)) = fields.iter().flatten().find(|(key, _)| key == "columnDefinitions") {
            self.events.learn_columns(columns);
        }
    }
}
