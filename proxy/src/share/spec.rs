//! The `spec` of a Share. Doc comments on fields become the descriptions that `kubectl explain` prints.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::names::{is_label_key, is_label_value};

const DNS_LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
const DNS_NAME: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";
const GROUP: &str = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)?$";
const LABEL_KEY: &str = r"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$";
const LABEL_VALUE: &str = "^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$";
const PATH_PATTERN: &str = r"^(root|user|\*\*?)(:([a-z0-9]([-a-z0-9]*[a-z0-9])?|\*\*?))*$";
const TYPE_NAME: &str = "^(root|user)(:[a-z0-9]([-a-z0-9]*[a-z0-9])?)+$";

/// Which objects of this workspace are shared, and with whom.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ShareSpec {
    /// The API group of the objects, or "" for ConfigMaps and Secrets. It cannot be changed.
    #[schemars(length(max = 253), regex(pattern = GROUP))]
    pub group: String,
    /// The plural, lower-case name of the resource, such as plans. It cannot be changed.
    #[schemars(length(max = 63), regex(pattern = DNS_LABEL))]
    pub resource: String,
    /// The name of an APIExport in this workspace. Only workspaces that are bound to it get the objects. It cannot be changed.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    pub export: String,
    /// Set this to true to share all objects of the type. Otherwise, set selector.
    pub all: Option<bool>,
    /// Only the objects with these labels are shared.
    pub selector: Option<LabelSelector>,
    /// Narrows the bound workspaces that get the objects. A workspace must match every field that is set.
    pub consumers: Option<Consumers>,
    /// The objects show only in these namespaces of a consumer.
    #[schemars(length(min = 1, max = 64), inner(length(max = 63), regex(pattern = DNS_LABEL)))]
    pub namespaces: Option<Vec<String>>,
    /// The objects of this namespace show in each namespace of a consumer, and no other objects do.
    #[schemars(length(max = 63), regex(pattern = DNS_LABEL))]
    pub from_namespace: Option<String>,
    /// A label key. An object shows only in the consumer whose logical cluster name is that label's value.
    #[schemars(length(max = 317), regex(pattern = LABEL_KEY))]
    pub consumer_label: Option<String>,
    /// The only fields that consumers get, each as a list of keys, such as [spec, cores] or [data, ca.crt].
    #[schemars(length(min = 1, max = 64))]
    pub keep: Option<Vec<FieldPath>>,
}

#[derive(Deserialize, JsonSchema)]
pub struct FieldPath(
    #[schemars(length(min = 1, max = 32), inner(length(min = 1, max = 317)))] pub Vec<String>,
);

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Consumers {
    /// Workspace paths, in which * is one segment and ** is one or more.
    #[schemars(length(min = 1, max = 128), inner(length(max = 512), regex(pattern = PATH_PATTERN)))]
    pub paths: Option<Vec<String>>,
    /// Workspace types, such as root:universal.
    #[schemars(length(min = 1, max = 32), inner(length(max = 512), regex(pattern = TYPE_NAME)))]
    pub types: Option<Vec<String>>,
    /// Workspace paths that never get the objects, with * and ** as in paths. Use it to evict a bound workspace.
    #[schemars(length(max = 128), inner(length(max = 512), regex(pattern = PATH_PATTERN)))]
    pub except: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct LabelSelector {
    /// Labels that an object must have, with exactly these values.
    #[schemars(extend("maxProperties" = 32))]
    match_labels: Option<BTreeMap<String, LabelValue>>,
    /// Requirements that an object's labels must all meet.
    #[schemars(length(max = 32))]
    match_expressions: Option<Vec<Requirement>>,
}

#[derive(Deserialize, JsonSchema)]
struct LabelValue(#[schemars(length(max = 63), regex(pattern = LABEL_VALUE))] String);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Requirement {
    /// The label's key.
    #[schemars(length(max = 317), regex(pattern = LABEL_KEY))]
    key: String,
    /// In, NotIn, Exists or DoesNotExist.
    operator: Operator,
    /// The values for In and NotIn.
    #[schemars(length(max = 64))]
    values: Option<Vec<LabelValue>>,
}

#[derive(Deserialize, JsonSchema)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl LabelSelector {
    /// The selector as a query has it. Keys and values are checked first, so that none can add a term.
    pub fn to_text(&self) -> Result<String, String> {
        let labels = self.match_labels.iter().flatten();
        let labels = labels.map(|(key, value)| term(key, &Operator::In, std::slice::from_ref(value)));
        let expressions = self.match_expressions.iter().flatten();
        let expressions =
            expressions.map(|it| term(&it.key, &it.operator, it.values.as_deref().unwrap_or_default()));
        let terms: Vec<String> = labels.chain(expressions).collect::<Result<_, _>>()?;
        match terms.is_empty() {
            true => Err("is empty; to share all objects, set all: true in its place".into()),
            false => Ok(terms.join(",")),
        }
    }
}

fn term(key: &str, operator: &Operator, values: &[LabelValue]) -> Result<String, String> {
    let values: Vec<&str> = values.iter().map(|value| value.0.as_str()).collect();
    if !is_label_key(key) {
        return Err(format!("{key:.320?} is not a label key"));
    }
    if let Some(value) = values.iter().find(|value| !is_label_value(value)) {
        return Err(format!("{value:.64?} is not a label value"));
    }
    match (operator, &values[..]) {
        (Operator::In, [value]) => Ok(format!("{key}={value}")),
        (Operator::In, [_, ..]) => Ok(format!("{key} in ({})", values.join(","))),
        (Operator::NotIn, [_, ..]) => Ok(format!("{key} notin ({})", values.join(","))),
        (Operator::Exists, []) => Ok(key.to_owned()),
        (Operator::DoesNotExist, []) => Ok(format!("!{key}")),
        _ => Err(format!("for {key}, In and NotIn need values, and Exists and DoesNotExist take none")),
    }
}
