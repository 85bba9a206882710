//! Turns a kubeconfig's bytes into kube-client's types, as leniently as kubectl. No I/O.

use anyhow::{Result, anyhow};
use base64::{Engine, engine::general_purpose::STANDARD};
use kube_client::config::Kubeconfig;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

/// The error gives a place and no cause, since the parser's message can quote a credential.
pub fn parse(bytes: &[u8]) -> Result<Kubeconfig> {
    let text = encoding_rs::UTF_8.decode(bytes).0;
    // The typed parse comes first, since only it keeps the spelling of an unquoted token such as `012e3`.
    let documents = documents::<Kubeconfig>(&text).or_else(|error| {
        loose_documents(&text).ok_or_else(|| match error.location() {
            Some(at) => anyhow!("see line {}, column {}", at.line(), at.column()),
            None => anyhow!("it is not YAML"),
        })
    })?;
    // kubectl reads the first document alone. Later ones add only what that one lacks.
    let merged = documents.into_iter().reduce(|first, next| first.clone().merge(next).unwrap_or(first));
    Ok(merged.unwrap_or_default())
}

fn documents<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Box<serde_saphyr::Error>> {
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        with_snippet: false,
        // Otherwise the parser limits how many comment lines may follow each other.
        emit_comments: false,
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(Box::new)
}

/// Reads what Go takes and kube-client's types do not: repeated keys, and empty or missing values.
fn loose_documents(text: &str) -> Option<Vec<Kubeconfig>> {
    let mut documents = documents::<Value>(text).ok()?.into_iter().map(|mut document| {
        remove_unset(&mut document);
        add_required(&mut document);
        serde_json::from_value(document).ok()
    });
    Some([documents.next()??].into_iter().chain(documents.flatten()).collect())
}

/// Returns a cluster or a user without its empty strings, which Go does not tell from missing keys.
pub fn without_unset<T: Serialize + DeserializeOwned>(entry: &T) -> Result<T> {
    let mut value = serde_json::to_value(entry)?;
    remove_unset(&mut value);
    add_required(&mut value);
    serde_json::from_value(value).map_err(|_| anyhow!("its auth-provider has no name"))
}

fn remove_unset(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null() && *member != "");
            // An extension goes to a credential plugin as it is.
            members.iter_mut().filter(|(key, _)| *key != "extension").for_each(|(_, it)| remove_unset(it));
        }
        Value::Array(items) => items.iter_mut().for_each(remove_unset),
        _ => {}
    }
}

/// Gives the keys that kube-client requires the values that Go gives them when they are missing.
fn add_required(value: &mut Value) {
    for (key, member) in value.as_object_mut().into_iter().flatten() {
        let required: &[&str] = match key.as_str() {
            "clusters" | "users" | "contexts" | "extensions" => &["name"],
            "env" => &["name", "value"],
            "context" => &["cluster"],
            "extension" => continue,
            _ => &[],
        };
        let entries = match member {
            Value::Array(items) => &mut items[..],
            other => std::slice::from_mut(other),
        };
        for entry in entries {
            add_required(entry);
            let Some(entry) = entry.as_object_mut() else { continue };
            required.iter().for_each(|key| _ = entry.entry(*key).or_insert("".into()));
            if key == "extensions" {
                entry.entry("extension").or_insert(Value::Null);
            }
        }
    }
}

/// Decodes the value of a `…-data` key. Go ignores the line breaks that `base64` writes by default.
pub fn decode(key: &str, data: &str) -> Result<Vec<u8>> {
    STANDARD.decode(data.replace(['\r', '\n'], "")).map_err(|_| anyhow!("{key} is not base64"))
}
