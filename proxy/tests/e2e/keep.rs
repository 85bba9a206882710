//! `keep`: puts a marker in every field that is left out, and searches every byte that the consumer receives for it.

use crate::harness::{scene::unique, space::CRDS, websocket::WebSocketWatch, *};

const MARKER: &str = "xyzzy";

pub async fn a_field_that_is_left_out_leaves_no_trace(mut s: Scene) {
    let text = |description: &str| json!({"type": "string", "description": description});
    let spec = json!({"type": "object", "required": [MARKER], "description": "The terms.", "properties": {"price": text("Per hour."), MARKER: text(MARKER)}});
    let status = json!({"type": "object", "properties": {"margin": text(MARKER)}});
    let column = |name: &str, path: &str| json!({"name": name, "type": "string", "jsonPath": path});
    let version_v1 = json!({
        "name": "v1", "served": true, "storage": true,
        "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec, "status": status}}},
        "additionalPrinterColumns": [
            column("Price", ".spec.price"), column(MARKER, &format!(".spec.{MARKER}")), column("All", ".spec"),
            column("Margin", ".status.margin"),
        ],
    });
    let names_of_type = json!({"kind": "Price", "plural": "prices"});
    let crd = json!({"metadata": {"name": format!("prices.{}", s.group)}, "spec": {"group": s.group, "scope": "Namespaced", "names": names_of_type, "versions": [version_v1]}});
    s.provider.admin.create(CRDS, crd).await;
    let (all, within) =
        (s.all().replace("widgets", "prices"), s.within(&s.both).replace("widgets", "prices"));
    let url = format!("{within}/small");
    let metadata = json!({
        "name": "small", "labels": {"tier": "gold", "supplier": MARKER}, "finalizers": [format!("example.io/{MARKER}")],
        "annotations": {"kubectl.kubernetes.io/last-applied-configuration": MARKER, "note": MARKER},
    });
    let price = json!({"apiVersion": format!("{}/v1", s.group), "kind": "Price", "metadata": metadata, "spec": {"price": "1", MARKER: MARKER}, "status": {"margin": MARKER}});
    s.provider.admin.create_soon(&format!("{within}?fieldManager={MARKER}"), price).await;
    let openapi = format!("/openapi/v3/apis/{}/v1", s.group);
    crate::eventually!(s.provider.admin.get(&openapi).await.text().contains(MARKER));
    let keep = json!([["spec", "price"], ["metadata", "labels", "tier"]]);

    for (cache, merge) in [(false, false), (true, false), (true, true)] {
        let keys = json!({"resource": "prices", "keep": keep, "labelSelector": "supplier", "cache": cache, "merge": merge, "keepBookkeeping": merge});
        s.reconfigure(keys).await;
        let (list, mut watches) = (s.via.read(&all).await, Vec::new());
        let mut socket = WebSocketWatch::open(&s.via, &format!("{all}?watch=1")).await;
        for (accept, of_list) in
            [("application/json", "application/json"), (TABLE, TABLE), (METADATA, METADATA_LIST)]
        {
            for query in [
                "includeObject=Object",
                "includeObject=Metadata",
                "includeObject=None&limit=1",
                "resourceVersion=0",
            ] {
                for (accept, path) in [(of_list, &all), (of_list, &within), (accept, &url)] {
                    let reply = s.via.accept(accept).get(&format!("{path}?{query}")).await;
                    assert_has(&reply.text(), "small");
                    assert_lacks(&format!("{:?} {}", reply.headers, reply.ok()), MARKER);
                }
            }
            watches.push(s.via.accept(accept).watch(&format!("{all}?watch=1&includeObject=Object")).await);
        }
        assert_lacks(&s.via.get(&format!("{url}/status")).await.text(), MARKER);

        // A selector cannot tell a right guess from a wrong one.
        for (selector, expected) in
            [("tier", 1), ("supplier", 0), ("supplier%3Dxyzzy", 0), ("supplier!%3Dxyzzy", 1)]
        {
            assert_eq!(
                s.via.names(&format!("{all}?labelSelector={selector}")).await.len(),
                expected,
                "{selector}"
            );
        }

        // A change to a field that is left out sends no event.
        let (price, new) = (unique("p"), unique("n"));
        s.provider.admin.patch(&url, json!({"spec": {MARKER: unique(MARKER)}})).await;
        s.provider.admin.patch(&url, json!({"spec": {"price": price}})).await;
        s.provider.admin.patch(&url, json!({"metadata": {"labels": {"supplier": null}}})).await;
        s.provider
            .admin
            .patch(&url, json!({"metadata": {"labels": {"supplier": MARKER}}, "spec": {"price": new}}))
            .await;
        for event in ["ADDED small", "MODIFIED small", "DELETED small", "ADDED small"] {
            let object = socket.expect(event).await;
            assert!(event != "MODIFIED small" || object["spec"] == json!({"price": price}), "{object}");
            assert_lacks(&object.to_string(), MARKER);
            for watch in &mut watches {
                assert_lacks(&watch.expect(event).await.to_string(), MARKER);
            }
        }
        assert_eq!(list["items"][0]["metadata"]["labels"], json!({"tier": "gold"}));

        for document in [&openapi, "/openapi/v2"] {
            let text = s.via.accept("application/json").get(document).await.text();
            assert_has(&text, "Per hour.");
            assert_lacks(&text, MARKER);
        }
        let kubectl = s.kubectl().await;
        let table = kubectl.ok(&format!("get prices.{} -n {} -o wide", s.group, s.both)).await;
        assert!(table.starts_with("NAME PRICE") && table.contains(&format!("small {new}")), "{table}");
        assert_has(
            &kubectl.ok(&format!("explain prices.spec --api-version {}/v1", s.group)).await,
            "Per hour.",
        );
    }
}
