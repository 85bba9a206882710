//! Bytes, as editors save them, to a tree that knows its lines and columns.

use std::fmt;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Location, Spanned};

use super::report::{Place, Report};

pub type Node = Spanned<Content>;

pub enum Content {
    Scalar(Value),
    List(Vec<Node>),
    Map(Vec<(Spanned<String>, Node)>),
}

pub fn place(location: Location) -> Place {
    Place { line: location.line().max(1), column: location.column().max(1) }
}

/// JSON is YAML too. `None` once the reason is in the report.
pub fn parse(bytes: &[u8], report: &mut Report) -> Option<Node> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        // Reported with the other mistakes instead of ending the parse.
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
    };
    let text = decode(bytes);
    let (place, message) = match serde_saphyr::from_multiple_with_options::<Node>(&text, options) {
        Ok(mut documents) => match documents.get(1) {
            Some(second) => (place(second.referenced), "a second YAML document; keep one per file".into()),
            None if documents.is_empty() => {
                (Place::START, "the file is empty; it needs upstream or clusters".into())
            }
            None => return documents.pop(),
        },
        Err(error) => {
            let full = error.to_string();
            let cause = full.rsplit_once(" at line ").map_or(full.as_str(), |(cause, _)| cause);
            // Text pasted from a web page, and invisible in an editor.
            let pasted = text.lines().position(|line| line.contains('\u{a0}'));
            let hint =
                pasted.map(|index| format!("; line {} has a no-break space", index + 1)).unwrap_or_default();
            (error.location().map_or(Place::START, place), format!("not valid YAML: {cause}{hint}"))
        }
    };
    report.error_at(place, "", message);
    report.mark_unread("");
    None
}

/// Bytes of another encoding become U+FFFD, which is harmless in a comment and valid in no name.
fn decode(bytes: &[u8]) -> String {
    let unmarked: &Encoding = match bytes {
        [0, _, ..] => UTF_16BE,
        [_, 0, ..] => UTF_16LE,
        _ => UTF_8,
    };
    unmarked.decode(bytes).0.into_owned()
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ContentVisitor)
    }
}

struct ContentVisitor;

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Content, E> {
            Ok(Content::Scalar(value.into()))
        }
    )*};
}

impl<'de> Visitor<'de> for ContentVisitor {
    type Value = Content;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a number, a list or a map")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Content, E> {
        Ok(Content::Scalar(Value::Null))
    }

    fn visit_none<E>(self) -> Result<Content, E> {
        Ok(Content::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Content, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Content::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Content, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Content::Map)
    }
}
