//! Writes JSON objects and strings.

/// Writes a JSON object field by field.
pub struct ObjectWriter<'o> {
    out: &'o mut Vec<u8>,
    empty: bool,
}

impl<'o> ObjectWriter<'o> {
    pub fn new(out: &'o mut Vec<u8>) -> Self {
        out.push(b'{');
        Self { out, empty: true }
    }

    /// Writes `key`, and returns the buffer for the caller to append the value to.
    #[inline]
    pub fn key(&mut self, key: &str) -> &mut Vec<u8> {
        self.member("");
        write_text(self.out, key);
        self.out.push(b':');
        self.out
    }

    /// Writes a member that is already JSON, such as `"a":1`.
    #[inline]
    pub fn member(&mut self, raw: &str) {
        if !std::mem::take(&mut self.empty) {
            self.out.push(b',');
        }
        self.out.extend_from_slice(raw.as_bytes());
    }

    pub fn raw(&mut self, key: &str, value: &str) {
        self.key(key).extend_from_slice(value.as_bytes());
    }

    #[inline]
    pub fn text(&mut self, key: &str, value: &str) {
        write_text(self.key(key), value);
    }

    pub fn end(self) {
        self.out.push(b'}');
    }
}

#[inline]
pub fn write_text(out: &mut Vec<u8>, text: &str) {
    // `fold` is used in place of `any`, since the compiler vectorizes a loop that has no early exit.
    if text.bytes().fold(false, |found, byte| found | (byte < b' ') | (byte == b'"') | (byte == b'\\')) {
        return serde_json::to_writer(out, text).expect("a string always fits a Vec");
    }
    out.push(b'"');
    out.extend_from_slice(text.as_bytes());
    out.push(b'"');
}
