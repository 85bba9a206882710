//! Replicas in OpenAPI v2, compared with what real servers write.

use crate::{
    eventually,
    harness::{space::CRDS, *},
};

const V2: &str = "/openapi/v2";
const PROTOBUF: &str = "application/com.github.proto-openapi.spec.v2@v1.0+protobuf";

pub async fn kubectl_finds_a_replica_in_openapi_v2(s: Scene) {
    let (kubectl, path) =
        (s.kubectl().await, format!("/apis/{}/v1/namespaces/{{namespace}}/widgets/{{name}}", s.group));
    let url = format!("{CRDS}/widgets.{}", s.group);
    let mut versions = s.provider.admin.read(&url).await["spec"]["versions"].take();
    versions[0]["schema"]["openAPIV3Schema"]["properties"]["details"] = json!({
        "type": "object", "required": ["shade", "note"], "description": "Odd characters: \" é",
        "properties": {
            "shade": {"type": "string", "description": "How dark it is.", "enum": ["a", "b"], "default": "a", "maxLength": 9},
            "note": {"type": "string", "nullable": true},
            "port": {"x-kubernetes-int-or-string": true, "anyOf": [{"type": "integer"}, {"type": "string"}]},
            "ratio": {"type": "number", "minimum": -1.5, "exclusiveMinimum": true},
            "tags": {"type": "object", "additionalProperties": {"type": "string", "nullable": true}},
            "parts": {"type": "array", "items": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
        },
    });
    s.provider.admin.patch(&url, json!({"spec": {"versions": versions}})).await;
    s.provider.add_type(&s.group, "Private", "Namespaced").await;
    let explain =
        format!("explain widgets.details.shade --api-version={}/v1 --output=plaintext-openapiv2", s.group);
    eventually!(kubectl.run(&explain).await.stdout.contains("How dark it is."));

    let (document, mut own) = (s.via.read(V2).await, s.consumer.admin.read(V2).await);
    let operations: Vec<_> = document["paths"][&path].as_object().unwrap().keys().collect();
    assert_eq!(operations, ["get", "parameters"]);
    assert!(document["paths"].get(path.replace("widgets", "privates")).is_none());
    let core = "/api/v1/namespaces/{namespace}/configmaps";
    assert!(own["paths"][core].is_object() && document["paths"][core] == own["paths"][core].take());

    // A plain cluster has its CRDs in v2, which shows what the conversion should give.
    if s.upstreams.topology == Topology::PlainSource {
        let prefix: Vec<_> = s.group.rsplit('.').collect();
        for kind in ["Widget", "WidgetList"] {
            let name = format!("{}.v1.{kind}", prefix.join("."));
            let real = async || s.provider.admin.read(V2).await["definitions"][&name].take();
            eventually!(kind != "Widget" || real().await["properties"]["details"].is_object());
            assert_eq!(document["definitions"][&name], real().await);
        }
    }

    // The proxy relies on this to spare itself the download.
    let unchanged = s.consumer.admin.with("if-none-match", "*").get(V2).await;
    assert!(unchanged.code == 304 && unchanged.headers.contains_key("etag"));
    s.via.user("nobody").get(V2).await.status(401);
    s.via.accept("application/yaml").get(V2).await.status(406);
}

/// The API set hides nothing that exists, so the proxy's encoding has to say all that the server's does.
pub async fn the_protobuf_equals_a_real_servers(mut s: Scene) {
    let hide = json!([{"group": s.group}]);
    s.set_policies(json!({"replicas": [], "apiPolicies": [{"workspaces": s.here(), "hide": hide}]})).await;
    let mut difference;
    // Other scenarios add CRDs to a plain cluster meanwhile.
    for attempts_left in (0..5).rev() {
        let (via, direct) = (s.via.accept(PROTOBUF), s.consumer.admin.accept(PROTOBUF));
        let (own, real) = tokio::join!(via.get(V2), direct.get(V2));
        assert!(own.body.len() > 500_000 && own.headers["etag"] != real.headers["etag"]);
        assert_eq!(own.headers["content-type"], real.headers["content-type"]);
        difference = compare(&own.body, &real.body);
        if difference.is_ok() {
            break;
        }
        assert!(attempts_left > 0, "{difference:?}");
    }
}

/// Compares two messages, or two strings of YAML. The error has the field numbers that lead to a difference.
fn compare(own: &[u8], real: &[u8]) -> Result<(), String> {
    let yaml = |text| serde_saphyr::from_slice::<Value>(text).ok();
    let outcome = match (fields(own), fields(real)) {
        _ if own == real => return Ok(()),
        (Some(own), Some(real)) if own.iter().map(|it| it.0).eq(real.iter().map(|it| it.0)) => {
            let mut pairs = own.iter().zip(real);
            pairs.try_for_each(|(own, real)| {
                compare(own.1, real.1).map_err(|at| format!("{} {at}", own.0 >> 3))
            })
        }
        _ => {
            Err(format!("{:.300?} != {:.300?}", String::from_utf8_lossy(own), String::from_utf8_lossy(real)))
        }
    };
    outcome.or_else(|at| {
        if own.len() < 100_000 && yaml(own).is_some_and(|it| Some(it) == yaml(real)) {
            Ok(())
        } else {
            Err(at)
        }
    })
}

/// Each field's tag and bytes, except for empty and zero values, which an encoder may leave out.
fn fields(mut message: &[u8]) -> Option<Vec<(u64, &[u8])>> {
    let digits = |bytes: &[u8]| Some(bytes.iter().take(10).position(|byte| *byte < 0x80)? + 1);
    let varint = |bytes: &mut &[u8]| {
        Some(
            bytes
                .split_off(..digits(bytes)?)?
                .iter()
                .rev()
                .fold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f)),
        )
    };
    let mut fields = Vec::new();
    while !message.is_empty() {
        let tag = varint(&mut message)?;
        let length = match tag & 7 {
            0 => digits(message)?,
            1 => 8,
            2 => varint(&mut message)? as usize,
            _ => return None,
        };
        fields.push((tag, message.split_off(..length)?));
    }
    fields.retain(|(_, bytes)| bytes.iter().any(|byte| *byte != 0));
    Some(fields)
}
