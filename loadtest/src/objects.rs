//! The objects that the fake kcp serves: custom resources of 1.4 KB, with the fields and key order that kcp
//! writes.

use bytes::Bytes;
use serde_json::{Value, json};

/// Every consumer has the `shown-` namespaces and none has the `hidden` ones. Searching a body for these
/// marks counts the objects of each sort.
pub const SHOWN_MARK: &str = "\"namespace\":\"shown-";
pub const HIDDEN_MARK: &str = "\"namespace\":\"hidden";
// `Expect::Shown` keeps the same number of bytes between frames for both marks.
const _: () = assert!(SHOWN_MARK.len() == HIDDEN_MARK.len());
/// The revision of every list of the fake kcp.
pub const FIRST_REVISION: u64 = 1_000_000;
/// The number of shown namespaces, and also of hidden ones.
const NAMESPACES: usize = 10;
/// The most distinct objects in a list. A longer list repeats them.
const DISTINCT: usize = 10_000;

/// The objects in each namespace of a `catalog`.
pub const PER_NAMESPACE: usize = 100;

pub fn shown_namespaces() -> Vec<String> {
    namespaces(NAMESPACES)
}

pub fn namespaces(count: usize) -> Vec<String> {
    (0..count).map(|index| format!("shown-{index}")).collect()
}

pub fn uid(random: &mut fastrand::Rng) -> String {
    let [a, b, c, d, e] = [32, 16, 16, 16, 48].map(|bits| random.u64(..1 << bits));
    format!("{a:08x}-{b:04x}-{c:04x}-{d:04x}-{e:012x}")
}

/// Returns one object. Its strings and arrays vary in length with `index`, so that the CPU's branch predictor
/// cannot learn the layout and make parsing look faster than it is.
pub fn widget(namespace: &str, index: usize) -> Value {
    let mut random = fastrand::Rng::with_seed(index as u64);
    let mut word = |most: usize| (0..random.usize(3..most)).map(|_| random.lowercase()).collect::<String>();
    let zones: Vec<Value> =
        (0..word(7).len() - 2).map(|at| json!({"name": word(16), "weight": at})).collect();
    let (name, family, description) =
        (word(24), word(10), format!("The \"{}\" size: {}", word(12), word(200)));
    let time = "2026-01-02T03:04:05Z";
    json!({
        "apiVersion": "example.io/v1",
        "kind": "Widget",
        "metadata": {
            "annotations": {"example.io/owner": word(20), "kcp.io/cluster": "provider"},
            "creationTimestamp": time,
            "generation": 1 + index % 12,
            "labels": {"app.kubernetes.io/name": family, "shared": "true"},
            "managedFields": [{
                "apiVersion": "example.io/v1", "fieldsType": "FieldsV1",
                "fieldsV1": {
                    "f:metadata": {
                        "f:annotations": {".": {}, "f:example.io/owner": {}},
                        "f:labels": {".": {}, "f:app.kubernetes.io/name": {}, "f:shared": {}},
                    },
                    "f:spec": {".": {}, "f:cores": {}, "f:description": {}, "f:family": {}, "f:memory": {}, "f:zones": {}},
                },
                "manager": "catalog-controller", "operation": "Update", "time": time,
            }, {
                "apiVersion": "example.io/v1", "fieldsType": "FieldsV1",
                "fieldsV1": {"f:status": {".": {}, "f:conditions": {}}},
                "manager": "catalog-controller", "operation": "Update", "subresource": "status", "time": time,
            }],
            "name": format!("{name}-{index}"),
            "namespace": namespace,
            "resourceVersion": (1_000 + index).to_string(),
            "uid": uid(&mut random),
        },
        "spec": {"cores": 1 + index % 64, "description": description, "family": family, "memory": "16Gi", "zones": zones},
        "status": {"conditions": [{"lastTransitionTime": time, "reason": "Available", "status": "True", "type": "Ready"}]},
    })
}

/// Returns the chunks of a list of `count` objects, half of them in hidden namespaces. `count` must be a
/// multiple of 20, and also of `DISTINCT` if it is larger than that.
pub fn list(count: usize, revision: u64) -> Vec<Bytes> {
    let distinct = count.min(DISTINCT);
    let item = |index: usize| {
        let run = index * 2 * NAMESPACES / distinct;
        format!(",{}", widget(&format!("{}-{}", ["shown", "hidden"][run % 2], run / 2), index))
    };
    let items = Bytes::from((0..distinct).map(item).collect::<String>());
    enclose((0..count / distinct.max(1)).map(|round| items.slice(usize::from(round == 0)..)), revision)
}

/// Returns the chunks of a list of `count` distinct objects. Only the first namespace is shown.
pub fn catalog(count: usize) -> Vec<Bytes> {
    let item = |index: usize| match index / PER_NAMESPACE {
        0 => format!(",{}", widget("shown-0", index)),
        namespace => format!(",{}", widget(&format!("hidden-{namespace}"), index)),
    };
    enclose([Bytes::from((0..count).map(item).collect::<String>()).slice(1..)], FIRST_REVISION)
}

/// Returns the chunks of a list of these objects of one namespace, sorted by name as a server sorts them.
pub fn sorted(objects: impl IntoIterator<Item = Value>) -> Vec<Bytes> {
    let mut objects: Vec<Value> = objects.into_iter().collect();
    objects.sort_by_cached_key(|object| object["metadata"]["name"].as_str().map(str::to_owned));
    enclose([objects.iter().map(Value::to_string).collect::<Vec<_>>().join(",").into()], FIRST_REVISION)
}

fn enclose(items: impl IntoIterator<Item = Bytes>, revision: u64) -> Vec<Bytes> {
    let start = Bytes::from(r#"{"apiVersion":"example.io/v1","items":["#);
    let end =
        format!(r#"],"kind":"WidgetList","metadata":{{"continue":"","resourceVersion":"{revision}"}}}}"#);
    [start].into_iter().chain(items).chain([(end + "\n").into()]).collect()
}
