//! Splits the bodies of lists and watches into complete JSON values. Buffers at most one value at a time.

use bytes::{Buf, Bytes};

use super::{
    MAX_OBJECT_BYTES, Malformed,
    scan::{Outline, Scanner},
};

pub trait Split: Default {
    type Part;

    /// Appends to `parts` every part that `chunk` completes. A part that lies entirely within `chunk` is not
    /// copied.
    fn push(&mut self, chunk: Bytes, parts: &mut Vec<Self::Part>) -> Result<(), Malformed>;

    /// Call at the end of the body. Fails if the body is truncated.
    fn finish(&self) -> Result<(), Malformed>;
}

/// Yields each event of a watch.
#[derive(Default)]
pub struct WatchSplitter(Buffer);

impl Split for WatchSplitter {
    type Part = Bytes;

    fn push(&mut self, chunk: Bytes, parts: &mut Vec<Bytes>) -> Result<(), Malformed> {
        self.0.bytes = chunk;
        while let Some(first) = self.0.peek() {
            if first != b'{' {
                return Err(unexpected("an event"));
            }
            let Some(event) = self.0.value()? else { break };
            parts.push(event);
        }
        Ok(())
    }

    fn finish(&self) -> Result<(), Malformed> {
        if self.0.partial.is_empty() { Ok(()) } else { Err(Malformed::Truncated) }
    }
}

#[derive(Debug)]
pub enum ListPart {
    /// A top-level field other than `items` and `rows`.
    Field(String, Bytes),
    /// The start of `items` or `rows`. A null there counts as an empty array.
    Open(String),
    Item {
        raw: Bytes,
        is_row: bool,
        outline: Outline,
    },
    /// The end of `items` or `rows`.
    Close,
}

/// Yields the fields and items of a list or Table, in whatever order they come.
#[derive(Default)]
pub struct ListSplitter {
    buffer: Buffer,
    expect: Expect,
    key: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Expect {
    #[default]
    Start,
    FirstKey,
    Key,
    Colon,
    Value,
    AfterValue,
    FirstItem,
    Item,
    AfterItem,
    End,
}

impl Split for ListSplitter {
    type Part = ListPart;

    fn push(&mut self, chunk: Bytes, parts: &mut Vec<ListPart>) -> Result<(), Malformed> {
        self.buffer.bytes = chunk;
        while let Some(first) = self.buffer.peek() {
            match self.step(first, parts)? {
                Some(next) => self.expect = next,
                None => break,
            }
        }
        Ok(())
    }

    fn finish(&self) -> Result<(), Malformed> {
        if self.expect == Expect::End { Ok(()) } else { Err(Malformed::Truncated) }
    }
}

impl ListSplitter {
    /// Consumes the token that starts with `first`, and returns what must come next. Returns `None` if the
    /// token continues in the next chunk.
    fn step(&mut self, first: u8, parts: &mut Vec<ListPart>) -> Result<Option<Expect>, Malformed> {
        let holds_items = matches!(self.key.as_str(), "items" | "rows");
        let after_punctuation = match (self.expect, first) {
            (Expect::Start, b'{') => Expect::FirstKey,
            (Expect::FirstKey | Expect::AfterValue, b'}') => Expect::End,
            (Expect::Colon, b':') => Expect::Value,
            (Expect::AfterValue, b',') => Expect::Key,
            (Expect::AfterItem, b',') => Expect::Item,
            (Expect::Value, b'[') if holds_items => {
                parts.push(ListPart::Open(self.key.clone()));
                Expect::FirstItem
            }
            (Expect::FirstItem | Expect::AfterItem, b']') => {
                parts.push(ListPart::Close);
                Expect::AfterValue
            }
            (Expect::FirstKey | Expect::Key, b'"')
            | (Expect::FirstItem | Expect::Item, b'{')
            | (Expect::Value, _) => {
                let value = self.buffer.value()?;
                return value.map(|value| self.take(value, holds_items, parts)).transpose();
            }
            _ => return Err(unexpected("the next part of a list")),
        };
        self.buffer.bytes.advance(1);
        Ok(Some(after_punctuation))
    }

    fn take(
        &mut self,
        value: Bytes,
        holds_items: bool,
        parts: &mut Vec<ListPart>,
    ) -> Result<Expect, Malformed> {
        match self.expect {
            Expect::FirstKey | Expect::Key => {
                self.key = serde_json::from_slice(&value)?;
                return Ok(Expect::Colon);
            }
            Expect::FirstItem | Expect::Item => {
                parts.push(ListPart::Item {
                    raw: value,
                    is_row: self.key == "rows",
                    outline: self.buffer.scanner.outline,
                });
                return Ok(Expect::AfterItem);
            }
            _ if !holds_items => {
                // Validates the value. `RawValue` also checks UTF-8, which `IgnoredAny` does not.
                serde_json::from_slice::<&serde_json::value::RawValue>(&value)?;
                parts.push(ListPart::Field(self.key.clone(), value));
            }
            _ if value == "null" => parts.extend([ListPart::Open(self.key.clone()), ListPart::Close]),
            _ => return Err(unexpected("an array of items")),
        }
        Ok(Expect::AfterValue)
    }
}

#[derive(Default)]
struct Buffer {
    /// The rest of the latest chunk.
    bytes: Bytes,
    /// The start of a value that earlier chunks have not completed.
    partial: Vec<u8>,
    scanner: Scanner,
}

impl Buffer {
    /// Returns the first byte of the current token, or `None` once the chunk is used up.
    fn peek(&mut self) -> Option<u8> {
        if self.partial.is_empty() {
            self.bytes.advance(self.bytes.iter().take_while(|byte| byte.is_ascii_whitespace()).count());
        }
        let Some(next) = self.bytes.first() else {
            // An empty slice of the chunk would still keep the connection's buffer allocated.
            self.bytes = Bytes::new();
            return None;
        };
        Some(*self.partial.first().unwrap_or(next))
    }

    fn value(&mut self) -> Result<Option<Bytes>, Malformed> {
        let end = self.scanner.feed(&self.bytes)?;
        let taken = self.bytes.split_to(end.unwrap_or(self.bytes.len()));
        if self.partial.len() + taken.len() > MAX_OBJECT_BYTES {
            return Err(Malformed::TooLarge);
        }
        if end.is_some() && self.partial.is_empty() {
            return Ok(Some(taken));
        }
        self.partial.extend_from_slice(&taken);
        Ok(end.map(|_| std::mem::take(&mut self.partial).into()))
    }
}

fn unexpected(wanted: &str) -> Malformed {
    Malformed::Syntax(format!("expected {wanted}"))
}
