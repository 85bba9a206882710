//! One level of a JSON object, with its values left as raw text.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::Malformed;

pub struct Fields<'a> {
    pub raw: &'a str,
    members: Vec<(Text<'a>, &'a RawValue)>,
}

impl<'a> Fields<'a> {
    pub fn from_bytes(raw: &'a [u8]) -> Result<Self, Malformed> {
        Self::parse(str::from_utf8(raw).map_err(|_| Malformed::Syntax("not UTF-8".into()))?)
    }

    pub fn parse(raw: &'a str) -> Result<Self, Malformed> {
        let Members(members) = serde_json::from_str(raw)?;
        Ok(Self { raw: raw.trim_ascii(), members })
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &'a str)> {
        self.members.iter().map(|(key, value)| (key.0.as_ref(), value.get()))
    }

    /// A null counts as absent. A repeated key is refused, since readers disagree on which wins.
    pub fn get(&self, key: &'static str) -> Result<Option<&'a str>, Malformed> {
        let mut values = self.iter().filter(|(name, _)| *name == key).map(|(_, value)| value);
        match (values.next(), values.next()) {
            (value, None) => Ok(value.filter(|value| *value != "null")),
            _ => Err(Malformed::Field(key)),
        }
    }

    pub fn object(&self, key: &'static str) -> Result<Option<Self>, Malformed> {
        self.get(key)?.map(Self::parse).transpose()
    }

    /// An empty string counts as absent, as it does in Go.
    pub fn text(&self, key: &'static str) -> Result<Option<Cow<'a, str>>, Malformed> {
        let text = self.get(key)?.map(serde_json::from_str::<Text>).transpose();
        Ok(text.map_err(|_| Malformed::Field(key))?.map(|text| text.0).filter(|text| !text.is_empty()))
    }

    /// The text before and after `value`, which must be a slice of this object.
    pub fn around(&self, value: &str) -> (&'a [u8], &'a [u8]) {
        let start = value.as_ptr() as usize - self.raw.as_ptr() as usize;
        (&self.raw.as_bytes()[..start], &self.raw.as_bytes()[start + value.len()..])
    }
}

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

    /// Starts a field; the caller appends its value.
    pub fn key(&mut self, key: &str) -> &mut Vec<u8> {
        if !std::mem::take(&mut self.empty) {
            self.out.push(b',');
        }
        write_text(self.out, key);
        self.out.push(b':');
        self.out
    }

    pub fn raw(&mut self, key: &str, value: &str) {
        self.key(key).extend_from_slice(value.as_bytes());
    }

    pub fn text(&mut self, key: &str, value: &str) {
        write_text(self.key(key), value);
    }

    pub fn end(self) {
        self.out.push(b'}');
    }
}

pub fn write_text(out: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(out, text).expect("a string always fits a Vec");
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

struct Members<'a>(Vec<(Text<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::with_capacity(12)))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
