//! Compares the streaming list filter with the same edits on a fully parsed document.

use proptest::{prelude::*, sample::select};
use serde_json::{Map, Value, json};

use super::*;
use crate::{
    api::snapshot::Snapshot,
    rewrite::{MAX_DEPTH, MAX_OBJECT_BYTES, Split, WatchSplitter},
};

fn view() -> NamespaceView {
    let mut namespaces = Snapshot::default();
    namespaces.insert("shown");
    NamespaceView { config_digest: 1, scope: NamespaceScope::AllNamespaces, namespaces }
}

fn chunks<'a>(bytes: &'a [u8], sizes: &[usize]) -> Vec<&'a [u8]> {
    let mut rest = bytes;
    let next = |size: &usize| (!rest.is_empty()).then(|| rest.split_off(..rest.len().min(*size)).unwrap());
    sizes.iter().cycle().map_while(next).collect()
}

fn filter(bytes: &[u8], sizes: &[usize]) -> Result<Vec<u8>, Malformed> {
    filter_list(chunks(bytes, sizes))
}

/// Returns what the filter should produce, computed on a parsed document.
fn reference(mut list: Value) -> Value {
    let (key, pointer) =
        if list.get("rows").is_some() { ("rows", "/object/metadata") } else { ("items", "/metadata") };
    let mut items = list[key].as_array().cloned().unwrap_or_default();
    items.retain(|item| item.pointer(pointer).unwrap()["namespace"] == "shown");
    for item in &mut items {
        let metadata = item.pointer_mut(pointer).unwrap();
        metadata["resourceVersion"] = view().object_cursor(3, Some("shown")).to_string().into();
        metadata["annotations"]["kcp.io/cluster"] = "me".into();
        metadata["annotations"]["vwproxy/replica"] = "widgets".into();
        metadata["annotations"].as_object_mut().unwrap().remove("meta.helm.sh/release-name");
        metadata.as_object_mut().unwrap().remove("ownerReferences");
    }
    list[key] = items.into();
    list["metadata"] = json!({"resourceVersion": view().cursor(9).to_string()});
    list
}

fn shuffled(object: Value) -> impl Strategy<Value = Value> {
    let fields: Vec<(String, Value)> = object.as_object().unwrap().clone().into_iter().collect();
    Just(fields).prop_shuffle().prop_map(|fields| Map::from_iter(fields).into())
}

fn payloads() -> impl Strategy<Value = Value> {
    let decoy = |namespace| json!({"metadata": {"namespace": namespace}, "items": []});
    let leaf = prop_oneof![
        r#"[\\"{}\[\],: a<é\n\u{2028}😀]{0,8}"#.prop_map(Value::from),
        select(vec![json!(null), json!(true), json!(9007199254740993_u64), json!(-1.5e300)]),
        select(vec![decoy("shown"), decoy("hidden"), decoy("shown").to_string().into()]),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            proptest::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            proptest::collection::vec((r#"[a"\\]{0,2}"#, inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

fn objects() -> impl Strategy<Value = Value> {
    let stored = json!({"kcp.io/cluster": "provider", "meta.helm.sh/release-name": "x", "a\"b": "\\"});
    let annotations = select(vec![json!(null), json!({}), stored]);
    let metadata = (select(&["shown", "hidden"][..]), annotations, payloads()).prop_flat_map(
        |(namespace, annotations, extra)| {
            shuffled(json!({
                "name": "n", "namespace": namespace, "resourceVersion": "3", "annotations": annotations,
                "managedFields": extra, "ownerReferences": [{"name": "owner"}],
            }))
        },
    );
    (metadata, payloads(), payloads()).prop_flat_map(|(metadata, data, spec)| {
        shuffled(json!({"data": data, "metadata": metadata, "spec": spec}))
    })
}

fn lists() -> impl Strategy<Value = Value> {
    (proptest::collection::vec(objects(), 0..5), any::<bool>()).prop_flat_map(|(objects, table)| {
        let mut list = json!({"kind": "L", "metadata": {"continue": "", "resourceVersion": "9", "remainingItemCount": 4}});
        match table {
            true => list["rows"] = objects.iter().map(|object| json!({"cells": [object["data"]], "object": object})).collect(),
            false => list["items"] = if objects.is_empty() { Value::Null } else { objects.into() },
        }
        shuffled(list)
    })
}

fn encode(value: &Value, pretty: bool, escaped: bool) -> Vec<u8> {
    let text = if pretty { format!("{value:#}\n") } else { value.to_string() };
    let escapes = [
        ("<", "\\u003c"),
        ("\"metadata\"", "\"\\u006detadata\""),
        ("\"shown\"", "\"sh\\u006fwn\""),
        ("\"items\"", "\"item\\u0073\""),
    ];
    escapes
        .iter()
        .filter(|_| escaped)
        .fold(text, |text, (plain, escape)| text.replace(plain, escape))
        .into_bytes()
}

fn sizes() -> impl Strategy<Value = Vec<usize>> {
    proptest::collection::vec(prop_oneof![1..4_usize, 1..400_usize], 1..8)
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn any_chunking_matches_the_reference(list in lists(), sizes in sizes(), pretty: bool, escaped: bool) {
        let bytes = encode(&list, pretty, escaped);
        let out = filter(&bytes, &sizes).unwrap();
        prop_assert_eq!(&out, &filter(&bytes, &[usize::MAX]).unwrap());
        prop_assert_eq!(serde_json::from_slice::<Value>(&out).unwrap(), reference(list));
    }

    #[test]
    fn a_truncated_list_is_an_error(list in lists(), sizes in sizes(), cut: prop::sample::Index) {
        let bytes = encode(&list, false, false);
        prop_assert_eq!(filter(&bytes[..cut.index(bytes.len())], &sizes), Err(Malformed::Truncated));
    }

    #[test]
    fn a_damaged_list_fails_or_is_still_filtered(list in lists(), at: prop::sample::Index, byte in select(&b"\"\\{}[],:x "[..])) {
        let mut bytes = encode(&list, false, false);
        *at.get_mut(&mut bytes) = byte;
        // Damage inside a nested value is passed on unchecked, and the client's parser rejects it.
        if let Ok(Ok(out)) = filter(&bytes, &[7]).map(|out| serde_json::from_slice::<Value>(&out)) {
            for item in out.get("items").unwrap_or(&out["rows"]).as_array().unwrap() {
                prop_assert_eq!(&item.get("object").unwrap_or(item)["metadata"]["namespace"], "shown");
            }
        }
    }

    #[test]
    fn a_watch_is_split_into_complete_events(events in proptest::collection::vec(objects(), 0..5), sizes in sizes(), pretty: bool) {
        let events: Vec<Vec<u8>> = events.iter().map(|event| encode(event, pretty, true)).collect();
        let (mut splitter, mut parts) = (WatchSplitter::default(), Vec::new());
        for chunk in chunks(&events.concat(), &sizes) {
            splitter.push(chunk.to_vec().into(), &mut parts).unwrap();
        }
        prop_assert_eq!(splitter.finish(), Ok(()));
        prop_assert_eq!(parts, events.iter().map(|event| event.trim_ascii()).collect::<Vec<_>>());
    }
}

fn list_of(spec: &str) -> String {
    let item = format!(r#"{{"spec" : {spec} ,"metadata":{{"namespace":"shown","resourceVersion":"3"}}}}"#);
    format!(r#"{{"items":[{item}],"metadata":{{"resourceVersion":"9"}}}}"#)
}

#[test]
fn bytes_outside_metadata_are_kept() {
    let spec = r#"{ "z":1.10, "a":"\u003c\/", "n":123456789012345678901234567890,"z":2 }"#;
    let out = String::from_utf8(filter(list_of(spec).as_bytes(), &[5]).unwrap()).unwrap();
    assert!(out.contains(&format!(r#"{{"spec" : {spec} ,"metadata":"#)), "{out}");
}

#[test]
fn limits_are_above_what_kubernetes_stores() {
    let run = |spec: String| filter(list_of(&spec).as_bytes(), &[1 << 16]).map(drop);
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert_eq!(run(nested(10_000)), Ok(()));
    assert_eq!(run(nested(MAX_DEPTH)), Err(Malformed::TooDeep));
    assert_eq!(run(format!("\"{}\"", "x".repeat(18 << 20))), Ok(()));
    assert_eq!(run(format!("\"{}\"", "x".repeat(MAX_OBJECT_BYTES))), Err(Malformed::TooLarge));
}

#[test]
fn ambiguous_or_incomplete_lists_are_rejected() {
    let good = list_of("1");
    for bad in [
        good.replace(r#""namespace":"shown""#, r#""namespace":"shown","namespace":"hidden""#),
        good.replace(r#""spec""#, r#""metadata""#),
        good.replace(r#""namespace":"shown","#, ""),
        good.replace(r#""9""#, r#""9","continue":"more""#),
        good.replace(r#""items""#, r#""other""#),
        good.replace(r#","metadata":{"resourceVersion":"9"}"#, ""),
        format!("{good}{good}"),
    ] {
        assert!(filter(bad.as_bytes(), &[3]).is_err(), "{bad}");
    }
}
