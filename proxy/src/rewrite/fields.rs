//! Parses one level of a JSON object, and leaves its values as raw text.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::{
    Malformed,
    scan::{Outline, Scanner},
};

pub struct Fields<'a> {
    pub raw: &'a str,
    members: SmallVec<[Span; 12]>,
    /// The offset and the decoded text of each key that contains an escape.
    unescaped: Vec<(u32, String)>,
}

/// The offsets of one member: the start and end of its key, with the quotes, then those of its value.
#[derive(Clone, Copy)]
struct Span([u32; 4]);

pub struct Member<'k, 'a> {
    pub key: &'k str,
    /// The member's original text, from the start of its key to the end of its value.
    pub raw: &'a str,
}

/// The outline of a value that was already scanned, and the address of the value's first byte, which the
/// outline's offsets count from.
pub type KnownOutline<'a> = Option<(&'a Outline, usize)>;

impl<'a> Fields<'a> {
    pub fn from_bytes(raw: &'a [u8]) -> Result<Self, Malformed> {
        Self::parse(utf8(raw)?)
    }

    pub fn parse(raw: &'a str) -> Result<Self, Malformed> {
        Self::parse_with_outline(raw, None)
    }

    /// Parses the object's own members, and skips nested values that `outline` covers without scanning them
    /// again. Inside nested values, only strings and brackets are checked.
    #[inline]
    pub fn parse_with_outline(raw: &'a str, outline: KnownOutline<'_>) -> Result<Self, Malformed> {
        let mut fields = Self { raw: raw.trim_ascii(), members: SmallVec::new(), unescaped: Vec::new() };
        fields.read(outline).map(|()| fields)
    }

    fn read(&mut self, outline: KnownOutline<'_>) -> Result<(), Malformed> {
        let bytes = self.raw.as_bytes();
        u32::try_from(bytes.len()).map_err(|_| Malformed::TooLarge)?;
        let mut at = expect_punctuation(bytes, 0, b'{')?;
        while !self.members.is_empty() || bytes.get(at) != Some(&b'}') {
            let (key_end, has_escape) = string_end(bytes, at)?;
            if has_escape {
                self.unescaped.push((at as u32, serde_json::from_str(&self.raw[at..key_end])?));
            }
            let value = expect_punctuation(bytes, skip_whitespace(bytes, key_end), b':')?;
            let end = value_end(bytes, value, outline)?;
            self.members.push(Span([at, key_end, value, end].map(|offset| offset as u32)));
            at = skip_whitespace(bytes, end);
            match expect_punctuation(bytes, at, b',') {
                Ok(next) => at = next,
                Err(Unexpected(_)) => break,
            }
        }
        if bytes[at..] == *b"}" { Ok(()) } else { Err(Unexpected(at).into()) }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &'a str)> {
        self.members.iter().map(|span| (self.key(*span), self.value(*span)))
    }

    pub fn members(&self) -> impl Iterator<Item = Member<'_, 'a>> {
        self.members.iter().map(|&span| Member {
            key: self.key(span),
            raw: &self.raw[span.0[0] as usize..span.0[3] as usize],
        })
    }

    #[inline]
    fn key(&self, Span([start, end, ..]): Span) -> &str {
        match self.unescaped.binary_search_by_key(&start, |(at, _)| *at) {
            Ok(index) => &self.unescaped[index].1,
            Err(_) => &self.raw[start as usize + 1..end as usize - 1],
        }
    }

    #[inline]
    fn value(&self, Span([.., start, end]): Span) -> &'a str {
        &self.raw[start as usize..end as usize]
    }

    /// Returns the raw JSON value of `key`. A null counts as absent. A repeated key is an error, since JSON
    /// parsers disagree on which value wins.
    #[inline]
    pub fn get(&self, key: &'static str) -> Result<Option<&'a str>, Malformed> {
        let mut found = None;
        for &span in &self.members {
            let may_match = (span.0[1] - span.0[0]) as usize == key.len() + 2 || !self.unescaped.is_empty();
            if may_match && self.key(span) == key && found.replace(span).is_some() {
                return Err(Malformed::Field(key));
            }
        }
        Ok(found.map(|span| self.value(span)).filter(|value| *value != "null"))
    }

    pub fn object(&self, key: &'static str) -> Result<Option<Self>, Malformed> {
        self.get(key)?.map(Self::parse).transpose()
    }

    /// Returns the decoded string at `key`. An empty string counts as absent, as it does in Go.
    #[inline]
    pub fn text(&self, key: &'static str) -> Result<Option<Cow<'a, str>>, Malformed> {
        let Some(raw) = self.get(key)? else { return Ok(None) };
        let text = match string_end(raw.as_bytes(), 0) {
            Ok((end, false)) => Cow::Borrowed(&raw[1..end - 1]),
            _ => Cow::Owned(serde_json::from_str(raw).map_err(|_| Malformed::Field(key))?),
        };
        Ok(Some(text).filter(|text| !text.is_empty()))
    }

    /// Returns the object's bytes before and after `value`, which must be a slice of this object.
    pub fn around(&self, value: &str) -> (&'a [u8], &'a [u8]) {
        let start = value.as_ptr() as usize - self.raw.as_ptr() as usize;
        (&self.raw.as_bytes()[..start], &self.raw.as_bytes()[start + value.len()..])
    }
}

pub fn utf8(raw: &[u8]) -> Result<&str, Malformed> {
    simdutf8::basic::from_utf8(raw).map_err(|_| Malformed::Syntax("not UTF-8".into()))
}

/// A syntax error at this offset. It does not quote the data, which the caller may not be allowed to see.
struct Unexpected(usize);

impl From<Unexpected> for Malformed {
    #[cold]
    fn from(Unexpected(at): Unexpected) -> Self {
        Self::Syntax(format!("unexpected content at byte {at} of an object"))
    }
}

#[inline(always)]
fn skip_whitespace(bytes: &[u8], mut at: usize) -> usize {
    while matches!(bytes.get(at), Some(b' ' | b'\t' | b'\r' | b'\n')) {
        at += 1;
    }
    at
}

/// Expects `punctuation` at `at`, and returns the offset of the next token.
#[inline(always)]
fn expect_punctuation(bytes: &[u8], at: usize, punctuation: u8) -> Result<usize, Unexpected> {
    if bytes.get(at) == Some(&punctuation) { Ok(skip_whitespace(bytes, at + 1)) } else { Err(Unexpected(at)) }
}

#[inline(always)]
fn value_end(bytes: &[u8], start: usize, outline: KnownOutline<'_>) -> Result<usize, Malformed> {
    let rest = &bytes[start..];
    let length = match rest.first() {
        Some(b'"') => return Ok(string_end(bytes, start)?.0),
        Some(b'{' | b'[') => {
            match outline.and_then(|(outline, base)| outline.length_at(rest.as_ptr() as usize - base)) {
                Some(length) => Some(length),
                None => Scanner::default().feed(rest)?,
            }
        }
        Some(b'-' | b'0'..=b'9') => {
            rest.iter().position(|byte| !matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E'))
        }
        _ => ["true", "false", "null"]
            .iter()
            .find(|word| rest.starts_with(word.as_bytes()))
            .map(|word| word.len()),
    };
    Ok(start + length.filter(|length| *length <= rest.len()).ok_or(Unexpected(start))?)
}

/// Returns the end of the string that begins at `start`, and whether it contains an escape.
#[inline(always)]
fn string_end(bytes: &[u8], start: usize) -> Result<(usize, bool), Unexpected> {
    if bytes.get(start) != Some(&b'"') {
        return Err(Unexpected(start));
    }
    let (mut at, mut has_escape) = (start + 1, false);
    loop {
        at += bytes.get(at..).and_then(quote_or_backslash).ok_or(Unexpected(start))?;
        if bytes[at] == b'"' {
            return Ok((at + 1, has_escape));
        }
        (at, has_escape) = (at + 2, true);
    }
}

/// Finds the first quote or backslash. Most strings are too short for a call to `memchr` to pay off, so the
/// first 48 bytes are searched eight at a time.
#[inline(always)]
fn quote_or_backslash(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let mut at = 0;
    for word in bytes.as_chunks::<8>().0.iter().take(6) {
        // XOR turns the bytes that equal `wanted` into zero. Subtracting 1 from every byte then sets the top
        // bit of the first zero byte.
        let find = |wanted: u8| {
            let difference = u64::from_le_bytes(*word) ^ (ONES * u64::from(wanted));
            difference.wrapping_sub(ONES) & !difference & ONES << 7
        };
        let found = find(b'"') | find(b'\\');
        if found != 0 {
            return Some(at + found.trailing_zeros() as usize / 8);
        }
        at += 8;
    }
    memchr::memchr2(b'"', b'\\', &bytes[at..]).map(|offset| at + offset)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};
    use serde_json::{Map, Value};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(3_000))]

        #[test]
        fn one_level_is_read_as_serde_reads_it(
            members in proptest::collection::vec((r#"[a"\\é]{0,3}"#, r#"[a"\\é,]{0,70}"#, 0..4), 0..15),
            pretty: bool,
            damage in proptest::option::of((any::<prop::sample::Index>(), select(&["", ",", ":", "\"", "}", "{", " x"][..]))),
        ) {
            let value = |(key, text, kind): (String, String, i32)| {
                (key, [Value::from(text), true.into(), Value::Null, Value::from([(); 0].to_vec())][kind as usize].clone())
            };
            let object = Value::from(members.into_iter().map(value).collect::<Map<_, _>>());
            let mut text = if pretty { format!("{object:#}") } else { object.to_string() };
            if let Some((at, with)) = damage {
                let at = text.floor_char_boundary(at.index(text.len()));
                text.replace_range(at..text.ceil_char_boundary(at + 1), with);
            }
            // `Fields` may accept a value that serde rejects. The proxy copies such a value unchanged.
            let read = Fields::parse(&text).ok().and_then(|fields| {
                fields.iter().map(|(key, raw)| Some((key.to_owned(), serde_json::from_str(raw).ok()?))).collect()
            });
            let expected = serde_json::from_str::<Map<_, _>>(&text).ok();
            prop_assert!(read == expected || expected.is_none() && pretty && read.is_some_and(|read: Map<_, _>| read.keys().any(|key| key.contains('\n'))), "{}", text);
        }
    }
}
