//! What rules see, what their failures do, and how they are reported.

use serde_json::{Value, json};

use super::{Kcp, json_of};
use crate::{api::body, metrics::METRICS};

fn rule(name: &str, action: &str, expression: &str) -> Value {
    let matches = json!({"group": "", "resources": ["*", "pods/status"]});
    json!({"name": name, "match": matches, "action": action, "validations": [{"expression": expression}]})
}

#[tokio::test]
async fn every_kind_of_failure_follows_the_rules_action_and_is_counted() {
    let kinds: [fn(&mut Value); 4] = [
        |rule| rule["validations"] = json!([{"expression": "false"}, {"expression": "false"}]),
        |rule| rule["validations"][0]["expression"] = "object.missing == 1".into(),
        |rule| rule["matchConditions"] = json!([{"name": "c", "expression": "object.missing == 1"}]),
        |rule| {
            rule["variables"] = json!([{"name": "v", "expression": "object.missing"}]);
            rule["validations"][0]["expression"] = "variables.v == 1".into();
        },
    ];
    for (index, break_rule) in kinds.into_iter().enumerate() {
        for (action, code) in [("deny", 422), ("warn", 201)] {
            let name = format!("kind-{index}-{action}");
            let mut broken = rule(&name, action, "true");
            break_rule(&mut broken);
            let proxy =
                Kcp::new().proxy(json!({"admission": {"rules": [broken, rule("holds", action, "true")]}}));
            let response = proxy.post("root:consumer", "/api/v1/pods", json!({"kind": "Pod"})).await;
            assert_eq!(
                (response.status().as_u16(), response.headers().contains_key("warning")),
                (code, action == "warn"),
                "{name}"
            );
            assert_eq!(
                [&*name, "holds"].map(|rule| METRICS.refusals("admission.rules", rule, action)),
                [1, 0]
            );
        }
    }
}

#[tokio::test]
async fn request_has_only_the_fields_that_kubernetes_sets() {
    let mut present = rule("present", "deny", "false");
    present["validations"][0]["messageExpression"] =
        "[request.?subResource.orValue('-'), request.?namespace.orValue('-'), request.?name.orValue('-')].join(' ')".into();
    let proxy = Kcp::new().proxy(json!({"admission": {"rules": [present]}}));
    for (path, metadata, expected) in [
        ("nodes", json!({}), "- - -"),
        ("nodes", json!({"name": "n"}), "- - n"),
        ("namespaces", json!({"name": "n"}), "- n n"),
        ("namespaces/a/pods", json!({"name": "p"}), "- a p"),
        ("namespaces/a/pods/p/status", json!({}), "status a p"),
    ] {
        let refusal = json_of(
            proxy.post("root:consumer", &format!("/api/v1/{path}"), json!({"metadata": metadata})).await,
        )
        .await;
        assert_eq!(
            refusal["details"]["causes"][0]["message"],
            format!("{expected} (rule present)"),
            "{path}"
        );
    }
}

/// The kcp in memory names each user after the workspace that was asked.
#[tokio::test]
async fn a_provider_is_identified_in_the_workspace_that_owns_the_virtual_workspace() {
    let proxy = Kcp::new().proxy(
        json!({"admission": {"rules": [rule("who", "deny", "request.userInfo.username == object.asked")]}}),
    );
    for (prefix, asked) in [
        ("/clusters/root:consumer", "consumer"),
        ("/services/apiexport/provider/catalog/clusters/consumer", "provider"),
        ("/services/initializingworkspaces/root:provider:kind/clusters/consumer", "provider"),
        ("/services/other/clusters/consumer", "root"),
    ] {
        let object = body::full(json!({"asked": asked}).to_string());
        assert_eq!(
            proxy.send(Some("good"), "POST", &format!("{prefix}/api/v1/pods"), object).await.status(),
            201,
            "{prefix}"
        );
    }
}
