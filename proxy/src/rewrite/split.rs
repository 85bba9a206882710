//! Cuts list and watch bodies into whole values, holding one value at a time.

use bytes::{Buf, Bytes};

use super::{
    MAX_OBJECT_BYTES, Malformed,
    scan::{Outline, Scanner},
};

pub trait Split: Default {
    type Part;

    /// Appends every part that `chunk` completes. One that lies within it is a slice of it.
    fn push(&mut self, chunk: Bytes, parts: &mut Vec<Self::Part>) -> Result<(), Malformed>;

    /// Whether the body may end here.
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
        if self.0.begun.is_empty() { Ok(()) } else { Err(Malformed::Cut) }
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
        if self.expect == Expect::End { Ok(()) } else { Err(Malformed::Cut) }
    }
}

impl ListSplitter {
    /// Consumes the token that starts with `first`. `None` while it is incomplete.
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
                // Unlike `IgnoredAny`, this checks UTF-8 too.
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
    begun: Vec<u8>,
    scanner: Scanner,
}

impl Buffer {
    /// The first byte of the next token, if there is something new to read.
    fn peek(&mut self) -> Option<u8> {
        if self.begun.is_empty() {
            self.bytes.advance(self.bytes.iter().take_while(|byte| byte.is_ascii_whitespace()).count());
        }
        let Some(next) = self.bytes.first() else {
            // Even empty, it would keep the connection's buffer alive.
            self.bytes = Bytes::new();
            return None;
        };
        Some(*self.begun.first().unwrap_or(next))
    }

    fn value(&mut self) -> Result<Option<Bytes>, Malformed> {
        let end = self.scanner.feed(&self.bytes)?;
        let taken = self.bytes.split_to(end.unwrap_or(self.bytes.len()));
        if self.begun.len() + taken.len() > MAX_OBJECT_BYTES {
            return Err(Malformed::TooLarge);
        }
        if end.is_some() && self.begun.is_empty() {
            return Ok(Some(taken));
        }
        self.begun.extend_from_slice(&taken);
        Ok(end.map(|_| std::mem::take(&mut self.begun).into()))
    }
}

fn unexpected(wanted: &str) -> Malformed {
    Malformed::Syntax(format!("expected {wanted}"))
}
