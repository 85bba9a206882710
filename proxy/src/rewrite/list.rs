//! Reads a list's metadata, and writes a list from its parts.

use super::{Fields, ListPart, Malformed, parse_revision, write::write_text};

pub struct ListMeta {
    pub revision: u64,
    /// Whether the list has a continue token.
    pub has_more: bool,
}

impl ListMeta {
    pub fn parse(raw: &[u8]) -> Result<Self, Malformed> {
        let fields = Fields::from_bytes(raw)?;
        Ok(Self {
            revision: parse_revision(fields.text("resourceVersion")?.as_deref())?,
            has_more: fields.text("continue")?.is_some(),
        })
    }

    /// Returns the revision of a list that was requested without `limit`. Fails if the list had no metadata,
    /// or was only a first page.
    pub fn complete_revision(meta: Option<Self>) -> Result<u64, Malformed> {
        match meta {
            Some(Self { revision, has_more: false }) => Ok(revision),
            Some(_) => Err(Malformed::Truncated),
            None => Err(Malformed::Field("a list's metadata")),
        }
    }
}

/// Writes a list. It adds the commas and brackets itself, so the JSON stays valid when items are left out.
pub struct ListWriter {
    out: Vec<u8>,
    /// Whether the innermost open object or array has no entry yet.
    empty: bool,
}

impl Default for ListWriter {
    fn default() -> Self {
        Self { out: b"{".to_vec(), empty: true }
    }
}

impl ListWriter {
    pub fn field(&mut self, key: &str, value: &[u8]) {
        let out = self.entry();
        write_text(out, key);
        out.push(b':');
        out.extend_from_slice(value);
    }

    pub fn copy(&mut self, part: &ListPart) {
        match part {
            ListPart::Field(key, raw) => self.field(key, raw),
            ListPart::Open(key) => self.open(key),
            ListPart::Item { raw, .. } => self.entry().extend_from_slice(raw),
            ListPart::Close => self.close(),
        }
    }

    /// Reserves space for the items in `parts`, and for what editing adds to them.
    pub fn reserve(&mut self, parts: &[ListPart]) {
        let size = |part: &ListPart| if let ListPart::Item { raw, .. } = part { raw.len() + 128 } else { 0 };
        self.out.reserve(parts.iter().map(size).sum());
    }

    pub fn open(&mut self, key: &str) {
        self.field(key, b"[");
        self.empty = true;
    }

    /// Writes a comma if one is needed, and returns the buffer for the caller to append an entry to.
    pub fn entry(&mut self) -> &mut Vec<u8> {
        if !std::mem::take(&mut self.empty) {
            self.out.push(b',');
        }
        &mut self.out
    }

    pub fn close(&mut self) {
        self.out.push(b']');
        self.empty = false;
    }

    /// Returns the bytes written since the last call.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.out)
    }

    /// Writes the closing brace. Call this only after upstream's body has ended without an error, since the
    /// client then takes the list to be complete.
    pub fn finish(mut self) -> Vec<u8> {
        self.out.extend_from_slice(b"}\n");
        self.out
    }
}
