//! Adds types to a workspace's discovery and OpenAPI documents, for replicas and for system bindings.

mod documents;
mod fetched;
mod kept_fields;
mod openapi;
mod openapi_v2;

use std::sync::Arc;

pub use documents::merge;
pub use fetched::Fetched;
pub use kept_fields::with_kept_fields;
pub use openapi::{extract as extract_openapi, merge as merge_openapi, references};
pub use openapi_v2::{OpenApiV2Cache, merge as merge_openapi_v2};
use serde_json::Value;

use crate::workspace::ResourceType;

/// A type to add to a document.
pub struct AddedType<'a> {
    pub group: &'a str,
    pub resource: &'a str,
    pub served: Arc<ResourceType>,
    /// False during an outage, when `served` is the last known description.
    pub is_available: bool,
    /// Whether it replaces a type of the same name that the workspace lists itself.
    pub replaces: bool,
    pub verbs: Verbs,
}

#[derive(Clone, Copy)]
pub enum Verbs {
    Read,
    All,
}

/// The object at `key` in an object, made empty if it is anything else.
fn object_at<'a>(parent: &'a mut Value, key: &str) -> &'a mut serde_json::Map<String, Value> {
    slot(parent, key, Value::is_object, serde_json::json!({}))
        .as_object_mut()
        .expect("slot makes it an object")
}

fn array_at<'a>(parent: &'a mut Value, key: &str) -> &'a mut Vec<Value> {
    slot(parent, key, Value::is_array, serde_json::json!([])).as_array_mut().expect("slot makes it an array")
}

fn slot<'a>(parent: &'a mut Value, key: &str, fits: fn(&Value) -> bool, empty: Value) -> &'a mut Value {
    if !parent.is_object() {
        *parent = serde_json::json!({});
    }
    if !fits(&parent[key]) {
        parent[key] = empty;
    }
    &mut parent[key]
}
