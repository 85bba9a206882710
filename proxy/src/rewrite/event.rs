//! Reads and writes watch events, and the one-row Tables that a server sends for single objects.

use serde_json::{json, value::RawValue};

use super::{Fields, Item, Malformed, TypeMeta, write::ObjectWriter};
use crate::api::accept::Format;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EventType {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

impl EventType {
    const ALL: [Self; 5] = [Self::Added, Self::Modified, Self::Deleted, Self::Bookmark, Self::Error];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Added => "ADDED",
            Self::Modified => "MODIFIED",
            Self::Deleted => "DELETED",
            Self::Bookmark => "BOOKMARK",
            Self::Error => "ERROR",
        }
    }
}

pub struct Event<'a> {
    pub kind: EventType,
    pub object: &'a [u8],
}

impl<'a> Event<'a> {
    pub fn parse(raw: &'a [u8]) -> Result<Self, Malformed> {
        let fields = Fields::from_bytes(raw)?;
        let name = fields.text("type")?;
        let kind = EventType::ALL.into_iter().find(|kind| name.as_deref() == Some(kind.as_str()));
        Ok(Self {
            kind: kind.ok_or(Malformed::Field("an event's type"))?,
            object: fields.get("object")?.ok_or(Malformed::Field("an event's object"))?.as_bytes(),
        })
    }
}

/// A Table with exactly one row, from a get or from a watch event.
pub struct Table<'a> {
    fields: Fields<'a>,
    pub columns: Option<&'a [u8]>,
    row: &'a str,
}

impl<'a> Table<'a> {
    pub fn parse(raw: &'a [u8]) -> Result<Self, Malformed> {
        let fields = Fields::from_bytes(raw)?;
        let rows: Vec<&RawValue> = serde_json::from_str(fields.get("rows")?.unwrap_or("[]"))?;
        let [row] = rows[..] else {
            return Err(Malformed::Field("the row of a one-object Table"));
        };
        let columns = fields.get("columnDefinitions")?.map(str::as_bytes);
        Ok(Self { fields, columns, row: row.get() })
    }

    pub fn row(&self) -> &'a [u8] {
        self.row.as_bytes()
    }

    /// Returns the Table's bytes before and after its row.
    pub fn around_row(&self) -> (&'a [u8], &'a [u8]) {
        self.fields.around(self.row)
    }
}

/// Writes objects and events in the format that a client asked for.
pub struct EventWriter {
    format: Format,
    type_meta: TypeMeta,
    columns: Columns,
}

/// The column definitions of a Table watch. The server sends them with its first event only. That event may
/// be filtered out, so they are kept for the first event that the client gets.
enum Columns {
    Unknown,
    Unsent(Vec<u8>),
    Sent,
}

impl EventWriter {
    pub fn new(format: Format, resource_type: TypeMeta) -> Self {
        Self { format, type_meta: resource_type.in_format(format), columns: Columns::Unknown }
    }

    pub fn is_table(&self) -> bool {
        self.format.is_table()
    }

    pub fn type_meta(&self) -> &TypeMeta {
        &self.type_meta
    }

    /// Keeps the first column definitions that the server sends, for the next Table that is written.
    pub fn learn_columns(&mut self, columns: &[u8]) {
        if matches!(self.columns, Columns::Unknown) && columns != b"null" {
            self.columns = Columns::Unsent(columns.to_vec());
        }
    }

    /// Takes the kind from `item`, if discovery did not provide one.
    pub fn learn_kind(&mut self, item: &Item<'_>) -> Result<(), Malformed> {
        if self.type_meta.kind.is_empty() {
            self.type_meta.kind = item.kind()?.unwrap_or_default().into_owned();
        }
        Ok(())
    }

    /// Returns the row of `raw` if the format is Table, and otherwise `raw` itself. `raw` is the body of a
    /// get or the object of an event.
    pub fn unwrap_table<'a>(&mut self, raw: &'a [u8]) -> Result<&'a [u8], Malformed> {
        if !self.is_table() {
            return Ok(raw);
        }
        let table = Table::parse(raw)?;
        table.columns.inspect(|columns| self.learn_columns(columns));
        Ok(table.row())
    }

    /// Opens a one-row Table if the format is Table. The row and `end_table` have to follow.
    pub fn begin_table(&mut self, resource_version: &str, out: &mut Vec<u8>) {
        if !self.is_table() {
            return;
        }
        let mut table = ObjectWriter::new(out);
        table.text("kind", "Table");
        table.text("apiVersion", &self.type_meta.api_version);
        table.raw("metadata", &json!({"resourceVersion": resource_version}).to_string());
        if let Columns::Unsent(columns) = &self.columns {
            table.key("columnDefinitions").extend(columns.iter().filter(|byte| **byte != b'\n'));
            self.columns = Columns::Sent;
        } else {
            table.raw("columnDefinitions", "null");
        }
        table.key("rows").push(b'[');
    }

    pub fn end_table(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(if self.is_table() { b"]}" } else { b"" });
    }

    /// Opens an event. Its object or row, on one line, and `end_event` have to follow.
    pub fn begin_event(&mut self, kind: EventType, resource_version: &str, out: &mut Vec<u8>) {
        [r#"{"type":""#, kind.as_str(), r#"","object":"#].iter().for_each(|text| out.extend(text.as_bytes()));
        self.begin_table(resource_version, out);
    }

    pub fn end_event(&self, out: &mut Vec<u8>) {
        self.end_table(out);
        out.extend_from_slice(b"}\n");
    }

    pub fn event(&mut self, kind: EventType, item: &[u8], resource_version: &str, out: &mut Vec<u8>) {
        self.begin_event(kind, resource_version, out);
        // Some clients split events at newlines, so an event must be one line. JSON has raw newlines only as
        // whitespace, which is safe to remove.
        item.split(|byte| *byte == b'\n').for_each(|line| out.extend_from_slice(line));
        self.end_event(out);
    }

    pub fn bookmark(&mut self, resource_version: &str, ends_initial_events: bool, out: &mut Vec<u8>) {
        let TypeMeta { api_version, kind } = &self.type_meta;
        let mut item = json!({"kind": kind, "apiVersion": api_version, "metadata": {"resourceVersion": resource_version}});
        if ends_initial_events {
            item["metadata"]["annotations"] = json!({"k8s.io/initial-events-end": "true"});
        }
        if self.is_table() {
            item = json!({"cells": [], "object": item});
        }
        self.event(EventType::Bookmark, item.to_string().as_bytes(), resource_version, out);
    }
}
