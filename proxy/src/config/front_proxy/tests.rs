use clap::Parser;
use serde_json::{Value, json};

use super::FrontProxyFlags;
use crate::config::{self, Config, OtherTokens, Overrides};

const REQUIRED: &str = "--mapping-file=m --root-kubeconfig=/k --tls-cert-file=/c --tls-private-key-file=/p";

#[derive(Parser)]
#[command(args_override_self = true)]
struct Command {
    #[command(flatten)]
    flags: FrontProxyFlags,
}

fn entry(path: &str) -> Value {
    json!({"path": path, "backend": "https://kcp:6443", "backend_server_ca": "/ca", "proxy_client_cert": "/r.crt", "proxy_client_key": "/r.key"})
}

fn parse(flags: &str) -> Result<FrontProxyFlags, String> {
    let arguments =
        ["kcp-front-proxy"].into_iter().chain(REQUIRED.split(' ')).chain(flags.split_whitespace());
    Command::try_parse_from(arguments).map(|command| command.flags).map_err(|error| error.to_string())
}

fn load(flags: &str, mapping_file: &[u8], file: Option<Value>) -> Result<Config, String> {
    let settings =
        parse(flags)?.settings(mapping_file, file.is_some()).map_err(|error| format!("{error:#}"))?;
    let text = file.unwrap_or(json!({})).to_string();
    let loaded =
        config::read("/f.yaml".as_ref(), text.as_bytes(), &Overrides { settings, ..Overrides::default() });
    if loaded.report.is_clean() { Ok(loaded.config) } else { Err(loaded.report.to_string()) }
}

fn with_flags(flags: &str) -> Result<Config, String> {
    load(flags, json!([entry("/clusters/")]).to_string().as_bytes(), None)
}

fn with_entries(entries: &[Value]) -> Result<Config, String> {
    load("", json!(entries).to_string().as_bytes(), None)
}

#[track_caller]
fn assert_refused(outcome: Result<Config, String>, cause: &str) {
    let error = outcome.err().unwrap_or_else(|| panic!("accepted, and not refused with {cause:?}"));
    assert!(error.contains(cause), "{cause:?} is not in {error:?}");
}

#[test]
fn the_printed_config_equals_the_flags() {
    let flags = "--client-ca-file=/u --token-auth-file /t --oidc-issuer-url=https://i --oidc-client-id=c --oidc-required-claim=a=b \
        --service-account-key-file=/1 --service-account-key-file=/2 --requestheader-client-ca-file=/h --logging-format=json \
        --authentication-token-webhook-config-file=/w --authentication-token-webhook-cache-ttl=1m30s --tls-min-version=VersionTLS13 \
        --feature-gates=WorkspaceMounts=true,WorkspaceAuthentication=true --cors-allowed-origins=\"a{1,2}\",b --secure-port=1 --secure-port=2";
    let mapping_file = json!([entry("/clusters/"), entry("/services/")]).to_string();
    let printed = parse(flags).unwrap().to_document(mapping_file.as_bytes()).unwrap().to_string();
    let from_file = config::read("/f.yaml".as_ref(), printed.as_bytes(), &Overrides::default());
    assert!(from_file.report.is_clean(), "{}", from_file.report);
    let config = load(flags, mapping_file.as_bytes(), None).unwrap();
    assert_eq!(Config { api_version: None, kind: None, ..from_file.config }, config);
    assert_eq!((&*config.listen.address, config.listen.require_tls13), ("[::]:2", true));
    assert_eq!(config.listen.cors_origins, ["a{1,2}", "b"]);
    assert_eq!(config.authentication.webhook.unwrap().cache_seconds, Some(90));
}

#[test]
fn tokens_are_refused_exactly_where_kcp_front_proxy_refuses_them() {
    for (flags, expected) in [
        ("--client-ca-file=/u --requestheader-client-ca-file=/h", OtherTokens::Pass),
        (
            "--oidc-issuer-url= --oidc-client-id= --oidc-groups-claim= --oidc-username-prefix=",
            OtherTokens::Pass,
        ),
        ("--authentication-token-webhook-config-file=/w", OtherTokens::Pass),
        ("--authentication-config=/a", OtherTokens::Pass),
        ("--feature-gates=WorkspaceAuthentication=true", OtherTokens::Review),
        ("--feature-gates=WorkspaceAuthentication=true --token-auth-file=/t", OtherTokens::Refuse),
        ("--service-account-key-file=/1 --service-account-lookup=false", OtherTokens::Refuse),
        (
            "--oidc-issuer-url=https://i --oidc-client-id=c -v=2 --v=4 --profiler-address=:1 --root-directory=x",
            OtherTokens::Refuse,
        ),
    ] {
        assert_eq!(with_flags(flags).unwrap().authentication.other_tokens(), expected, "{flags}");
    }
}

#[test]
fn a_list_of_groups_is_split_however_it_is_quoted() {
    let dropped = |flags: &str| with_flags(flags).unwrap().request_header().unwrap().drop_groups.clone();
    for list in ["a,b*", "\"a,b*\"", "\"a\",\"b*\"", "a --authentication-drop-groups=b*"] {
        assert_eq!(dropped(&format!("--authentication-drop-groups={list}")), ["a", "b*"], "{list}");
    }
    assert!(dropped("--authentication-drop-groups=\"\"").is_empty());
    assert!(dropped("").contains(&"system:masters".into()));
}

#[test]
fn a_flag_that_is_not_honoured_is_refused() {
    for (flags, cause) in [
        ("--tls-cipher-suites=TLS_AES_128_GCM_SHA256", "remove --tls-cipher-suites"),
        ("--oidc-client-id=c --oidc-groups-claim=g", "needs --oidc-issuer-url"),
        ("--tls-sni-cert-key=a,b", "--tls-sni-cert-key"),
        ("--feature-gates=AllAlpha=true", "AllAlpha"),
        ("--feature-gates=WorkspaceAuthentication", "WorkspaceAuthentication=true"),
        ("--oidc-issuer-url=http://i --oidc-client-id=c", "--oidc-*: authentication.oidc.issuerURL: must be"),
        ("--oidc-issuer-url=https://i", "clientID: must not be empty"),
        (
            "--oidc-issuer-url=https://i --oidc-client-id=c --authentication-config=/a",
            "--authentication-config: replaces",
        ),
        ("--authentication-token-webhook-cache-ttl=-1s", "a duration"),
        ("--authentication-pass-on-groups=a*b", "--authentication-pass-on-groups"),
        ("--cors-allowed-origins=(", "--cors-allowed-origins"),
    ] {
        assert_refused(with_flags(flags), cause);
    }
}

#[test]
fn a_mapping_file_that_is_not_honoured_is_refused() {
    let with = |path, key: &str, value: &str| {
        let mut entry = entry(path);
        entry[key] = value.into();
        entry
    };
    for (entries, cause) in [
        (vec![entry("/services/")], "no entry takes workspaces"),
        (vec![entry("/clusters/"), entry("/clusters/")], "two entries"),
        (vec![entry("/"), entry("/a"), entry("/a/")], "--mapping-file: mappings[2].path: another mapping"),
        (vec![entry("/"), entry("/clusters/root/")], "kcp's own"),
        (vec![entry("/"), entry("/a/{rest...}")], "is not a path"),
        (vec![entry("/"), with("/a", "backend", "http://plain")], "https://"),
        (vec![entry("/"), with("/a", "user_header", "a b")], "a header's name"),
        (vec![with("/", "user_header", "X-User")], "renames X-Remote-*"),
        (vec![with("/", "proxy_client_key", "")], "proxy_client_key"),
        (vec![json!({"path": "/"})], "backend_server_ca"),
        (vec![entry("/"), with("/a", "user_headr", "X-User")], "user_headr"),
    ] {
        assert_refused(with_entries(&entries), cause);
    }
    let text = format!("\u{feff}# saved on Windows\r\n- {}\r\n", with("/", "user_header", "x-remote-user"));
    assert_eq!(load("", text.as_bytes(), None), with_entries(&[entry("/")]));
}

#[test]
fn the_most_specific_mapping_takes_whole_segments() {
    let config = with_entries(&["/", "/a", "/a/b/", "/a/{cluster}", "/a/{cluster}/c"].map(entry)).unwrap();
    for (path, expected) in [
        ("/ab", "/"),
        ("/a", "/a"),
        ("/a/", "/a"),
        ("/a/b", "/a/b/"),
        ("/a/x", "/a/{cluster}"),
        ("/a/b/c/d", "/a/{cluster}/c"),
        ("//a", "/"),
    ] {
        assert_eq!(config.mapping_for(path).unwrap().1.path, expected, "{path}");
    }
    assert_eq!(config.mappings[4].cluster_in("/a/root:x/c"), Some("root:x"));
}

#[test]
fn a_config_file_replaces_a_default_and_never_a_flag() {
    let with_file =
        |file| load("--token-auth-file=/t", json!([entry("/clusters/")]).to_string().as_bytes(), Some(file));
    let config = with_file(json!({"mounts": {"hosts": ["edge"]}, "listen": {"gzip": true}})).unwrap();
    assert!(config.listen.gzip && config.listen.tls.is_some() && !config.keep_endpoints);
    assert_eq!(config.mounts.unwrap().hosts, ["edge"]);
    for (file, cause) in [
        (
            json!({"authentication": {"tokenFile": "other"}}),
            "f.yaml:1:32: authentication.tokenFile: --token-auth-file sets this too",
        ),
        (json!({"upstream": {"kubeconfig": "other"}}), "--root-kubeconfig sets this too"),
        (json!({"authentication": {"oidc": null}}), "found nothing"),
        (json!({"mode": "sidecar"}), "a sidecar"),
        (json!([]), "expected a map"),
    ] {
        assert_refused(with_file(file), cause);
    }
}
