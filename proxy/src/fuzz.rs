//! Properties that the parsers must have for any input. `proxy/fuzz` searches for inputs that violate them,
//! and the test here replays the inputs saved in `proxy/fuzz/cases`.

use http::{HeaderMap, HeaderValue, Method, Uri, header::ACCEPT};
use serde_json::Value;

use crate::{
    api::{
        accept::{Format, json_only},
        labels::Selector,
        query::{Query, escape, name_selector, selected_name, unescape},
        request::{RequestInfo, Target, Verb},
    },
    replica::{Cursor, filter_list},
    rewrite::{Edit, Endpoints, Event, Item, Split, Table, WatchSplitter, pruned},
};

fn request(raw: &[u8]) -> Option<(Uri, RequestInfo)> {
    let uri = Uri::try_from(raw).ok()?;
    RequestInfo::parse(&Method::GET, &uri).ok().map(|info| (uri, info))
}

/// Checks that a path parses the same however it is percent-encoded, and that a URL rebuilt from its parts
/// names the same collection.
pub fn path(data: &[u8]) {
    let Some((uri, info)) = request(data) else { return };
    let decoded = unescape(uri.path()).expect("it was parsed");
    let query = uri.query().unwrap_or_default();
    let reencoded = format!("/{}?{query}", escape(&decoded[1..]));
    if let Some((_, again)) = request(reencoded.as_bytes()) {
        assert_eq!((&again.workspace, &again.shard), (&info.workspace, &info.shard));
        assert_eq!((&again.service, &again.target), (&info.service, &info.target));
    }
    if let Some(workspace) = &info.workspace {
        assert_eq!(unescape(&uri.path()[..info.prefix_len]), Some(format!("/clusters/{workspace}").into()));
    }
    let Target::Resource(resource) = info.target else { return };
    // These never name a replica: an ambiguous path gets 400, and the config rejects these resource names.
    if resource.ambiguous || matches!(&*resource.resource, "" | "watch" | "proxy" | "status" | "finalize") {
        return;
    }
    let rebuilt = resource.collection(resource.namespace.as_deref());
    match request(rebuilt.as_bytes()).map(|(_, info)| info.target) {
        Some(Target::Resource(list)) => {
            assert_eq!((list.group, list.version), (resource.group, resource.version));
            assert_eq!((list.namespace, list.resource), (resource.namespace, resource.resource));
            assert_eq!((list.verb, list.name), (Verb::List, None));
        }
        None => assert!(rebuilt.len() > usize::from(u16::MAX) - 2, "{rebuilt} does not parse"),
        other => panic!("{rebuilt} is {other:?}"),
    }
}

/// Checks that a query is unchanged by being written and parsed again, and that no value can inject a
/// parameter or widen a selector.
pub fn query(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let reread = |query: &Query| Query::parse(query.to_string().trim_start_matches('?'));
    let query = Query::parse(&text);
    assert_eq!(reread(&query).to_string(), query.to_string());
    assert_eq!(reread(&query).flag("watch"), query.flag("watch"));

    let written = Query::default().with("labelSelector", &text);
    assert_eq!(reread(&written).to_string(), written.to_string());
    assert_eq!(reread(&written).get("labelSelector").unwrap_or_default(), text);
    assert!(selected_name(&name_selector(&text)).is_none_or(|name| name == text));

    if let Ok(narrowed) = format!("shared=yes,{text}").parse::<Selector>() {
        assert!(!narrowed.matches(|_| Some("no")), "a caller widened a selector");
    }
}

/// Checks that upstream is only ever asked for JSON, and that each format's own `Accept` value negotiates to
/// that format.
pub fn accept(data: &[u8]) {
    let Ok(value) = HeaderValue::from_bytes(data) else { return };
    let headers = |value| HeaderMap::from_iter([(ACCEPT, value)]);
    let asked = headers(value);
    for verb in [Verb::Get, Verb::List, Verb::Watch] {
        let format = Format::negotiate(&asked, verb).ok();
        if let Some(format) = format {
            assert_eq!(Format::negotiate(&headers(format.accept(verb)), verb), Ok(format));
        }
        let narrowed = json_only(&asked).ok();
        for range in narrowed.iter().flat_map(|ranges| ranges.to_str().expect("ASCII").split(',')) {
            let media = range.split(';').next().unwrap_or_default().trim();
            assert!(media.eq_ignore_ascii_case("application/json"), "{range}");
        }
        assert!(format.is_none() || narrowed.is_some());
    }
}

/// Checks that a cursor has exactly one text form, so that only text that the proxy could have written is
/// accepted.
pub fn cursor(data: &[u8]) {
    let Ok(text) = str::from_utf8(data) else { return };
    if let Some(cursor) = Cursor::parse(text) {
        assert_eq!(cursor.to_string(), text);
    }
}

/// Checks that a rewritten body does not depend on how the input is split into chunks, is valid JSON, and has
/// no object from a hidden namespace.
pub fn body(data: &[u8]) {
    let chunks = || data.chunks(1 + data.len() % 7);
    let filtered = filter_list([data]).ok();
    assert_eq!(filter_list(chunks()).ok(), filtered);
    if let Some(filtered) = filtered {
        let (sent, got) = (pruned(data), pruned(&filtered));
        // `pruned` can fail on a key that is valid JSON but not valid Unicode, such as half a surrogate pair.
        if let (Ok(sent), Ok(got)) = (sent, got) {
            assert!(namespaces(&got).all(|namespace| namespace == "shown"), "a hidden object passed");
            let shown = namespaces(&sent).filter(|namespace| *namespace == "shown");
            assert_eq!(namespaces(&got).count(), shown.count());
        }
        assert!(str::from_utf8(&filtered).is_ok() && (is_json(&filtered) || !is_json(data)));
    }

    let events = split_events([data]);
    assert_eq!(split_events(chunks()), events);
    for raw in events.iter().flatten() {
        let object = Event::parse(raw).map_or(&raw[..], |event| event.object);
        rewrite(object, false);
        Table::parse(object).into_iter().for_each(|table| rewrite(table.row(), true));
        if let Ok(endpoints) = Endpoints::find(raw) {
            let mut out = Vec::new();
            endpoints.write(&vec![Some("\"".to_owned()); endpoints.urls().count()], &mut out);
            assert!(Endpoints::find(&out).expect("still an object").urls().all(|url| url == "\""));
        }
    }
}

fn namespaces(list: &Value) -> impl Iterator<Item = &Value> {
    let entries = |key: &str| list[key].as_array().into_iter().flatten();
    let objects = entries("items").chain(entries("rows").map(|row| &row["object"]));
    objects.map(|object| &object["metadata"]["namespace"])
}

fn split_events<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Option<Vec<bytes::Bytes>> {
    let (mut splitter, mut events) = (WatchSplitter::default(), Vec::new());
    chunks.into_iter().try_for_each(|chunk| splitter.push(chunk.to_vec().into(), &mut events)).ok()?;
    splitter.finish().ok().map(|()| events)
}

fn rewrite(raw: &[u8], is_row: bool) {
    let Ok(item) = Item::parse(raw, is_row) else { return };
    for tombstone in [false, true] {
        let mut out = Vec::new();
        if item
            .write(&Edit { annotations: &[("a", Some("b"))], tombstone, ..Edit::default() }, &mut out)
            .is_ok()
        {
            let edited = Item::parse(&out, is_row).expect("an edited object is an object");
            assert_eq!(edited.annotation("a"), Ok(Some("b".into())));
            assert_eq!(edited.namespace().ok(), item.namespace().ok());
        }
    }
}

fn is_json(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok() && serde_json::from_slice::<serde::de::IgnoredAny>(bytes).is_ok()
}

#[test]
fn every_saved_case_passes() {
    let checks = [
        ("path", path as fn(&[u8])),
        ("query", query),
        ("accept", accept),
        ("cursor", cursor),
        ("body", body),
    ];
    for (target, check) in checks {
        let folder = format!("{}/fuzz/cases/{target}", env!("CARGO_MANIFEST_DIR"));
        let cases: Vec<_> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert!(!cases.is_empty(), "{target} has no cases");
        for case in cases {
            println!("{}", case.display());
            check(&std::fs::read(case).unwrap());
        }
    }
}
