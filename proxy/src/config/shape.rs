//! Checks a parsed file against the JSON Schema.
//!
//! serde stops at the first error. This walk reports each one and substitutes a placeholder,
//! so that the rest of the file still deserializes and is validated.

use std::collections::HashMap;

use serde_json::{Map, Value};
use serde_saphyr::Spanned;

use super::{
    report::Report,
    yaml::{Content, Node, place},
};

pub fn conform(document: &Node, schema: &Value, report: &mut Report) -> Value {
    walk(document, schema, "", report).unwrap_or_else(|| placeholder(schema))
}

fn walk(node: &Node, schema: &Value, key: &str, report: &mut Report) -> Option<Value> {
    let here = place(node);
    report.locate(key, here);
    let error = match (type_of(schema), &node.value) {
        ("object", Content::Map(entries)) => return Some(walk_map(entries, schema, key, report)),
        ("array", Content::List(items)) => {
            let schema = &schema["items"];
            let items = items.iter().enumerate().map(|(index, item)| {
                walk(item, schema, &format!("{key}[{index}]"), report).unwrap_or_else(|| placeholder(schema))
            });
            return Some(items.collect());
        }
        (expected, Content::Scalar(value)) => match scalar_error(value, expected, schema) {
            Some(error) => error,
            None => return Some(value.clone()),
        },
        (expected, Content::List(_)) => format!("expected {}, found a list", describe(expected)),
        (expected, Content::Map(_)) => format!("expected {}, found a map", describe(expected)),
    };
    report.error_at(here, key, error);
    report.mark_unread(key);
    None
}

fn walk_map(entries: &[(Spanned<String>, Node)], schema: &Value, key: &str, report: &mut Report) -> Value {
    let child = |name: &str| if key.is_empty() { name.to_owned() } else { format!("{key}.{name}") };
    // A map with user-defined keys has one schema for all its values.
    let (properties, any_key) = (&schema["properties"], &schema["additionalProperties"]);
    let valid: Vec<&str> =
        properties.as_object().into_iter().flat_map(Map::keys).map(String::as_str).collect();

    let (mut map, mut lines, mut misspelt) = (Map::new(), HashMap::new(), Vec::new());
    for (name, value) in entries {
        let (here, name) = (place(name), name.value.as_str());
        if !valid.contains(&name) && !any_key.is_object() {
            let (hint, meant) = suggest(name, &valid, "keys");
            report.error_at(here, key, format!("unknown key {name:?}; {hint}"));
            misspelt.extend(meant);
        } else if let Some(first) = lines.get(name) {
            report.error_at(here, &child(name), format!("already set on line {first}"));
        } else {
            lines.insert(name, here.line);
            // A null counts as an absent key, except where omitting the key would select, share or accept more.
            let absent = matches!(value.value, Content::Scalar(Value::Null))
                && !matches!(
                    name,
                    "labelSelector"
                        | "namespaces"
                        | "fromNamespace"
                        | "consumerLabel"
                        | "keep"
                        | "paths"
                        | "types"
                        | "boundTo"
                        | "resources"
                        | "authentication"
                        | "tokenFile"
                        | "serviceAccounts"
                        | "oidc"
                        | "configFile"
                        | "keyFiles"
                        | "allowedNames"
                        | "passOnGroups"
                        | "requiredClaims"
                )
                && !any_key.is_object();
            if !absent
                && let Some(value) =
                    walk(value, properties.get(name).unwrap_or(any_key), &child(name), report)
            {
                map.insert(name.to_owned(), value);
            }
        }
    }
    // A misspelt key is not also reported as missing.
    for name in misspelt.into_iter().filter(|name| !lines.contains_key(name)) {
        report.mark_unread(&child(name));
    }
    for name in required(schema) {
        if !map.contains_key(name) {
            if report.was_read(&child(name)) {
                report.error(key, format!("the key {name:?} is missing or has no value"));
                report.mark_unread(&child(name));
            }
            map.insert(name.to_owned(), placeholder(&properties[name]));
        }
    }
    Value::Object(map)
}

fn scalar_error(value: &Value, expected: &str, schema: &Value) -> Option<String> {
    match (expected, value) {
        ("boolean", Value::Bool(_)) => None,
        ("string", Value::String(text)) => {
            let choices: Vec<&str> = schema["enum"].as_array()?.iter().filter_map(Value::as_str).collect();
            let hint = || format!("unknown value {text:?}; {}", suggest(text, &choices, "values").0);
            (!choices.contains(&text.as_str())).then(hint)
        }
        ("string", Value::Number(_) | Value::Bool(_)) => {
            Some(format!("expected text; put {value} in quotes"))
        }
        ("integer", Value::Number(number)) => {
            let (min, max) = (schema["minimum"].as_u64()?, schema["maximum"].as_u64()?);
            let fits = number.as_u64().is_some_and(|number| (min..=max).contains(&number));
            (!fits).then(|| format!("expected a whole number from {min} to {max}, found {number}"))
        }
        (_, Value::Null) => Some(format!("expected {}, found nothing", describe(expected))),
        _ => Some(format!("expected {}, found {value}", describe(expected))),
    }
}

/// Returns a hint, and the most similar choice if `written` is likely a typo of it.
fn suggest<'a>(written: &str, choices: &[&'a str], noun: &str) -> (String, Option<&'a str>) {
    let likeness = |choice: &str| strsim::jaro_winkler(&written.to_lowercase(), &choice.to_lowercase());
    let nearest = choices.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match nearest.filter(|nearest| likeness(nearest) > 0.8) {
        Some(nearest) => (format!("did you mean {nearest:?}?"), Some(nearest)),
        None => (format!("valid {noun}: {}", choices.join(", ")), None),
    }
}

fn placeholder(schema: &Value) -> Value {
    match type_of(schema) {
        "object" => required(schema).map(|name| (name, placeholder(&schema["properties"][name]))).collect(),
        "array" => Value::Array(Vec::new()),
        _ => schema["enum"].get(0).cloned().unwrap_or("".into()),
    }
}

fn required(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// An optional key's type is `[<type>, "null"]`.
fn type_of(schema: &Value) -> &str {
    schema["type"].as_str().or(schema["type"][0].as_str()).unwrap_or_default()
}

fn describe(json_type: &str) -> &'static str {
    match json_type {
        "object" => "a map of keys",
        "array" => "a list, such as [a, b]",
        "boolean" => "true or false",
        "integer" => "a whole number",
        _ => "text",
    }
}
