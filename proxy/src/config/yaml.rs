//! Parses YAML or JSON into a tree that has the line and column of each value.

use std::{collections::HashMap, fmt};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use serde::de::{Deserialize, DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::{
    DuplicateKeyPolicy, Error, Location, Spanned,
    granit_parser::{self, Event, Parser},
};

use super::report::{Place, Report};

/// The most keys and values in a file with its aliases expanded. With `MAX_TEXT_MIB`, it stops alias bombs.
const MAX_NODES: usize = 1_000_000;
const MAX_TEXT_MIB: usize = 64;

pub type Node = Spanned<Content>;

pub enum Content {
    Scalar(Value),
    List(Vec<Node>),
    Map(Vec<(Spanned<String>, Node)>),
}

pub fn place<T>(node: &Spanned<T>) -> Place {
    let (used, defined) = (place_of(node.referenced), place_of(node.defined));
    Place {
        anchored_at: Some((defined.line, defined.column)).filter(|at| *at != (used.line, used.column)),
        ..used
    }
}

fn place_of(location: Location) -> Place {
    Place { line: location.line().max(1), column: location.column().max(1), anchored_at: None }
}

/// Returns the file's one document, or reports why there is none.
pub fn parse(bytes: &[u8], report: &mut Report) -> Option<Node> {
    let text = decode(bytes);
    let document = check_size(&text).and_then(|()| parse_text(&text));
    document
        .map_err(|(place, message)| {
            report.error_at(place, "", message);
            report.mark_unread("");
        })
        .ok()
}

/// Reads a file in another program's format, whose errors need no keys.
pub fn deserialize<T: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<T> {
    let options = serde_saphyr::options! { with_snippet: false, emit_comments: false };
    Ok(serde_saphyr::from_str_with_options(&decode(bytes), options)?)
}

/// Adds up the size that the file would have with its aliases expanded, without expanding them.
fn check_size(text: &str) -> Result<(), (Place, String)> {
    let parser = Parser::new_from_str_with_options(text, granit_parser::options! { emit_comments: false });
    let (mut nodes, mut bytes) = (0_usize, 0_usize);
    // The size of each anchor's value, and the totals at the start of each open list or map.
    let (mut anchors, mut open) = (HashMap::<usize, (usize, usize)>::new(), Vec::new());
    // Syntax errors are left to `parse_text`.
    for (event, span) in parser.map_while(Result::ok) {
        let (more_nodes, more_bytes) = match event {
            Event::Alias(anchor) => anchors.get(&anchor).copied().unwrap_or_default(),
            Event::Scalar(value, _, anchor, _) => {
                anchors.insert(anchor, (1, value.len()));
                (1, value.len())
            }
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                open.push((anchor, nodes, bytes));
                (1, 0)
            }
            Event::SequenceEnd | Event::MappingEnd => {
                anchors.extend(open.pop().map(|start| (start.0, (nodes - start.1, bytes - start.2))));
                continue;
            }
            _ => continue,
        };
        (nodes, bytes) = (nodes + more_nodes, bytes + more_bytes);
        let limit = match (nodes > MAX_NODES, bytes > MAX_TEXT_MIB << 20) {
            (true, _) => format!("{MAX_NODES} keys and values"),
            (_, true) => format!("{MAX_TEXT_MIB} MiB of text"),
            _ => continue,
        };
        let place =
            Place { line: span.start.line() as u64, column: span.start.col() as u64 + 1, anchored_at: None };
        return Err((place, format!("with its aliases expanded, the file has more than {limit}")));
    }
    Ok(())
}

fn parse_text(text: &str) -> Result<Node, (Place, String)> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        // Otherwise the parser limits how many comment lines may follow each other.
        emit_comments: false,
        // Duplicates are reported with the other errors, instead of ending the parse.
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        // Only the expanded size is limited, not how anchors and aliases add up to it.
        budget: serde_saphyr::budget! {
            max_nodes: MAX_NODES,
            max_recorded_anchor_events: 2 * MAX_NODES,
            max_events: usize::MAX,
            max_aliases: usize::MAX,
            max_anchors: usize::MAX,
            max_merge_keys: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: usize::MAX },
    };
    let mut documents = serde_saphyr::from_multiple_with_options::<Node>(text, options)
        .map_err(|error| (error.location().map_or(Place::START, place_of), explain(&error, text)))?;
    if let Some(second) = documents.get(1) {
        return Err((place(second), "a second YAML document; keep one per file".into()));
    }
    documents.pop().ok_or_else(|| (Place::START, "the file is empty".into()))
}

fn explain(error: &Error, text: &str) -> String {
    let full = error.to_string();
    let cause = full.rsplit_once(" at line ").map_or(full.as_str(), |(cause, _)| cause);
    let hint = text.lines().zip(1..).find_map(|(line, number)| {
        Some(format!("; line {number} has {}", likely_cause(line.trim_start_matches([' ', '\t']))?))
    });
    format!("not valid YAML: {cause}{}", hint.unwrap_or_default())
}

/// Recognizes what pasted text often brings along, and the parser's message does not name.
fn likely_cause(line: &str) -> Option<&'static str> {
    match line {
        _ if line.contains('\u{a0}') => Some("a no-break space"),
        _ if line.starts_with("```") => Some("a Markdown code fence"),
        _ if line.starts_with("//") || line.starts_with("/*") => Some("a comment that does not start with #"),
        _ => None,
    }
}

/// Decodes UTF-8 or UTF-16, told apart as the YAML specification says. Invalid bytes become U+FFFD,
/// which is harmless in a comment and invalid in any name.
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
