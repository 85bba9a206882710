//! From a method and a URL to a destination and a plan.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde_json::json;

use super::config;
use crate::{
    api::{Status, request::RequestInfo},
    pipeline::{Handler, Plan, RuleSet},
    workspace::Destination,
};

fn plan(line: &str, claims: Option<&str>) -> Result<(Destination, Plan), Status> {
    let tenants = json!({"paths": ["root:t:*"], "except": ["root:t:staff"]});
    let config = config(json!({
        "defaultWorkspace": "root:t:default",
        "clusters": [{"path": "root:t:edge", "kubeconfig": "none"}],
        "replicas": [
            {"name": "w", "group": "g", "resource": "widgets", "source": {"workspace": "root:t:p"}, "consumers": tenants},
            {"name": "c", "group": "", "resource": "configmaps", "labelSelector": "a", "namespaces": ["trust"],
             "source": {"workspace": "root:p"}, "consumers": {"paths": ["**"]}},
        ],
        "apiPolicies": [{"workspaces": tenants, "hide": [{"group": "", "resources": ["pods"]}]}],
        "systemBindings": [{"workspaces": {"paths": ["root:s"]}, "export": {"workspace": "root:p", "name": "e"}}],
        "admission": {"rules": [{"name": "r", "match": {"group": "", "resources": ["events"]}, "validations": [{"expression": "true"}]}]},
    }));
    let (method, uri) = line.split_once(' ').unwrap_or(("GET", line));
    let info = RequestInfo::parse(&method.parse().unwrap(), &uri.parse().unwrap())?;
    let token =
        claims.map(|claims| format!("Bearer e30.{}.sig", URL_SAFE_NO_PAD.encode(claims)).parse().unwrap());
    let to = Destination::of(&config, &info, token.as_ref())?;
    RuleSet::compile(&config, None).unwrap().plan(&info, &to).map(|plan| (to, plan))
}

#[test]
fn only_what_a_rule_may_touch_leaves_the_fast_path() {
    for (line, route) in [
        ("/clusters/root:t:a/apis/g/v9/widgets:x", "replica"),
        ("/clusters/2x7name/apis/g/v1/widgets", "replica"),
        ("/clusters/2x7name:child/apis/g/v1/widgets", "replica"),
        ("/apis/g/v1/widgets", "replica"),
        ("/clusters/root:t:staff/apis/g/v1/widgets", "pass"),
        ("/clusters/root:t:p/apis/g/v1/widgets", "pass"),
        ("/clusters/root:other/apis/g/v1/widgets", "pass"),
        ("/clusters/*/apis/g/v1/widgets", "pass"),
        ("/clusters/root:t:a/services/apiexport/p/e/clusters/x/apis/g/v1/widgets", "pass"),
        ("/clusters/root:a/api/v1/namespaces/trust/configmaps", "replica"),
        ("/clusters/system:admin/api/v1/namespaces/trust/configmaps", "pass"),
        ("/clusters/root:a/api/v1/namespaces/other/configmaps", "pass"),
        ("/clusters/root:a/api/v1/configmaps", "pass"),
        ("/clusters/root:t:a/apis", "discovery"),
        ("/clusters/root:a/apis", "pass"),
        ("/clusters/root:t:a/apis/other/v1", "pass"),
        ("/clusters/%2A/apis/apis.kcp.io/v1alpha2/apibindings:x", "stamp"),
        ("/services/apiexport/p/e/clusters/*/apis/apis.kcp.io/v1alpha1/apibindings", "stamp"),
        ("/shards/s/services/apiexport/p/e/clusters/*/apis/apis.kcp.io/v1alpha1/apibindings", "stamp"),
        ("/clusters/*/apis/apis.kcp.io/v1alpha2/apiexports:x", "endpoints"),
        ("/clusters/root/apis/apis.kcp.io/v1alpha1/watch/apiexportendpointslices", "endpoints"),
        ("/clusters/root/apis/core.kcp.io/v1alpha1/shards/root", "endpoints"),
        ("/clusters/root/apis/tenancy.kcp.io/v1alpha1/workspacetypes", "endpoints"),
        ("/clusters/root/apis/cache.kcp.io/v1alpha1/cachedresourceendpointslices", "endpoints"),
        ("/clusters/root:t:edge/apis/apis.kcp.io/v1alpha1/apiexports", "pass"),
    ] {
        assert_eq!(plan(line, None).unwrap().1.handler.route(), route, "{line}");
    }
}

#[test]
fn policies_run_only_where_they_may_apply_and_need_one_workspace() {
    for (line, expected) in [
        ("/clusters/root:t:a/api/v1/pods", "restricted"),
        ("/clusters/2x7name/api/v1/pods", "restricted"),
        ("/clusters/root:t:a/api/v1/./secrets", "restricted"),
        ("/services/apiexport/p/e/clusters/x/api/v1/pods", "restricted"),
        ("/clusters/root:t:a/vwproxy/classes", "restricted"),
        ("POST /clusters/root:a/api/v1/events", "restricted"),
        ("/clusters/root:s/apis/g/v1/things", "granted"),
        ("/clusters/root:t:staff/api/v1/pods", "none"),
        ("/clusters/root:t:a/api/v1/secrets", "none"),
        ("/clusters/root:s/api/v1/secrets", "none"),
        ("/clusters/root:a/api/v1/events", "none"),
        ("POST /clusters/system:admin/api/v1/events", "none"),
        ("/clusters/*/api/v1/pods", "none"),
        ("/clusters/*/api", "none"),
        ("POST /clusters/*/api/v1/pods", "400"),
        ("POST /clusters/Root/api/v1/events", "400"),
        ("/clusters/*/vwproxy/classes", "400"),
    ] {
        let found = match plan(line, None).map(|(_, plan)| (plan.has_policies, plan.is_restricted)) {
            Ok((true, true)) => "restricted".into(),
            Ok((true, false)) => "granted".into(),
            Ok(_) => "none".into(),
            Err(status) => status.code.as_u16().to_string(),
        };
        assert_eq!(found, expected, "{line}");
    }
}

#[test]
fn every_spelling_of_a_read_is_checked_for_a_virtual_resource() {
    for (rest, expected) in [
        ("apis/other/v1/things:abc/", true),
        ("apis/other/v1/watch/things/one", true),
        ("apis/other/v1/namespaces//things", true),
        ("apis/other/v1/namespaces/a/things/one/status", true),
        ("apis/gateway.networking.k8s.io/v1/gateways", true),
        ("apis/other/v1/things/one", false),
        ("apis/rbac.authorization.k8s.io/v1/roles", false),
        ("api/v1/secrets", false),
    ] {
        let handler = plan(&format!("/clusters/root:a/{rest}"), None).unwrap().1.handler;
        assert_eq!(matches!(handler, Handler::InPlace), expected, "{rest}");
    }
}

#[test]
fn the_prefix_beats_the_token_which_beats_the_default() {
    let workspace = |uri, claims| plan(uri, claims).map(|(to, _)| to.workspace().unwrap().to_owned());
    let bound = Some(r#"{"kubernetes.io":{"clusterName":"abc"}}"#);
    let legacy = Some(r#"{"kubernetes.io/serviceaccount/clusterName":"old"}"#);
    assert_eq!(workspace("/clusters/root/api", bound).unwrap(), "root");
    assert_eq!(workspace("/api", bound).unwrap(), "abc");
    assert_eq!(workspace("/api", legacy).unwrap(), "old");
    assert_eq!(workspace("/api", Some("{}")).unwrap(), "root:t:default");
    let escaping = Some(r#"{"kubernetes.io":{"clusterName":"a/../b"}}"#);
    assert_eq!(workspace("/api", escaping).unwrap_err().code, 401);
}
