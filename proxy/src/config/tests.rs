mod matching;

use proptest::prelude::*;

use super::*;

const SAMPLE: &str = "\
# shared with café owners
upstream: {kubeconfig: kcp.kubeconfig}
replicas:
  - name: a
    group: example.io
    resource: widgets
    source: {workspace: root:provider}
    consumers: {paths: [\"root:*\"]}
  - name: b
    group: example.io
    resource: gadgets
    source: {workspace: root:provider}
    consumers: {paths: [\"root:*\"]}
";

fn load(bytes: impl AsRef<[u8]>) -> Loaded {
    read(Path::new("etc/p.yaml"), bytes.as_ref(), &Overrides::default())
}

fn errors(text: &str) -> String {
    load(text).report.to_string()
}

fn consumers(keys: &str) -> String {
    SAMPLE.replace("paths: [\"root:*\"]", keys)
}

fn source(keys: &str) -> String {
    SAMPLE.replace("workspace: root:provider", keys)
}

#[test]
fn every_way_to_save_a_file_reads_the_same() {
    let expected = load(SAMPLE).config;
    assert_eq!(expected.replicas.len(), 2);
    assert_eq!(expected.upstream.as_ref().unwrap().kubeconfig, Path::new("etc/kcp.kubeconfig"));

    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let marked = format!("\u{feff}{SAMPLE}");
    let anchors = "upstream: {kubeconfig: kcp.kubeconfig}\nreplicas:\n\
        - &a {name: a, group: &g example.io, resource: widgets, source: {workspace: 'root:provider'}, consumers: {paths: ['root:*']}}\n\
        - {<<: *a, name: b, group: *g, resource: gadgets}";
    let json: serde_json::Value = serde_saphyr::from_str(SAMPLE).unwrap();
    let variants: [Vec<u8>; 14] = [
        marked.clone().into(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(SAMPLE, u16::to_le_bytes),
        SAMPLE.chars().map(|c| c as u8).collect(),
        SAMPLE.replace('\n', "\r\n").into(),
        format!("---\n{SAMPLE}").into(),
        format!("{SAMPLE}---\n").into(),
        format!("---\n# nothing\n---\n{SAMPLE}...\n").into(),
        format!("{SAMPLE}clusters:\n").into(),
        SAMPLE.replace("replicas:\n", &format!("replicas:\n{}", "  # - name: old\n".repeat(100))).into(),
        anchors.into(),
        json.to_string().into(),
        format!("{json:#}").replace("  ", "\t").into(),
    ];
    for (index, variant) in variants.into_iter().enumerate() {
        let loaded = load(variant);
        assert_eq!(loaded.report.to_string(), "", "variant {index}");
        assert_eq!(loaded.config, expected, "variant {index}");
    }
}

#[test]
fn all_errors_are_reported_together_and_each_once() {
    let text = "\
mode: sidcar
listen: {address: 8443}
upstream: {kubeconfg: k}
replicas:
  - name: a
    name: b
    group: ''
    resource: Secrets
    shadow: yes
    source: root:provider
    consumers: {paths: [root:a*, team]}
limits: {reviewSeconds: 90}
colour: red
";
    let expected = [
        "1:7: mode: unknown value \"sidcar\"; did you mean \"sidecar\"?",
        "2:19: listen.address: expected text; put 8443 in quotes",
        "3:12: upstream: unknown key \"kubeconfg\"; did you mean \"kubeconfig\"?",
        "5:5: replicas[0].labelSelector: a core type needs one",
        "6:5: replicas[0].name: already set on line 5",
        "8:15: replicas[0].resource: \"Secrets\" is not a plural",
        "9:13: replicas[0].shadow: expected true or false, found \"yes\"",
        "10:13: replicas[0].source: expected a map of keys",
        "11:25: replicas[0].consumers.paths[0]: \"root:a*\" is not a pattern",
        "11:34: replicas[0].consumers.paths[1]: team must start at root",
        "12:25: limits.reviewSeconds: expected a whole number from 1 to 20",
        "13:1: unknown key \"colour\"; valid keys: apiVersion,",
    ];
    let found = errors(text);
    assert_eq!(found.lines().count(), expected.len(), "{found}");
    for (line, expected) in found.lines().zip(expected) {
        assert!(line.starts_with(&format!("etc/p.yaml:{expected}")), "{line}");
    }
}

#[test]
fn invalid_values_are_explained() {
    for (text, expected) in [
        (String::new(), "1:1: the file is empty"),
        ("mode: gateway".into(), "nothing to proxy"),
        (format!("{SAMPLE}defaultWorkspace: team"), "as in root:team"),
        ("a: [1\nb: 2".into(), "not valid YAML"),
        ("kind:\u{a0}ProxyConfig\nmode: gateway".into(), "line 1 has a no-break space"),
        (format!("```yaml\n{SAMPLE}```"), "line 1 has a Markdown code fence"),
        ("// kcp\n{\n  \"upstream\": {}\n}".into(), "line 1 has a comment that does not start with #"),
        (format!("{SAMPLE}---\nmode: sidecar"), "15:1: a second YAML document"),
        (format!("{SAMPLE}mode: sidecar\nlisten: {{address: ':1'}}"), "loopback only"),
        (format!("{SAMPLE}    labelSelector:\n"), "labelSelector: expected text, found nothing"),
        (format!("{SAMPLE}    namespaces: [a]\n    shadow: true"), "cannot be combined with shadow"),
        (
            two_sources(&SAMPLE.replace("gadgets", "widgets")),
            "\"a\" also claims widgets.example.io in root:x",
        ),
        (SAMPLE.replace("gadgets", "widgets\n    merge: true"), "give merge to both or to neither"),
        (format!("{SAMPLE}    merge: true\n    shadow: true"), "merge: cannot be combined with shadow"),
        (format!("{SAMPLE}    fromNamespace: A"), "fromNamespace: \"A\" is not a namespace name"),
        (format!("{SAMPLE}    consumerLabel: a=b"), "consumerLabel: \"a=b\" is not a label key"),
        (format!("{SAMPLE}    keep: []"), "keep: is empty"),
        (format!("{SAMPLE}    keep:\n"), "keep: expected a list"),
        (format!("{SAMPLE}    keep: [spec.cores]"), "keep[0]: expected a list"),
        (format!("{SAMPLE}    keep: [[spec.cores]]"), "an item of its own: [spec, cores]"),
        (format!("{SAMPLE}    keep: [[metadata]]"), "name each one to keep"),
        (format!("{SAMPLE}    keep: [[metadata, managedFields]]"), "would reveal"),
        (SAMPLE.replace("root:*", "root:provider"), "never its own consumer"),
        (SAMPLE.replace("name: b", "name: a"), "replicas[0] has the same name"),
        (consumers("except: [root]"), "consumers: needs at least one of paths, types and boundTo"),
        (consumers("types: []"), "types: is empty"),
        (consumers("types: [universal]"), "such as root:universal"),
        (consumers("types: ['root:a'], paths: "), "paths: expected a list, such as [a, b], found nothing"),
        (consumers("paths: [root], boundTo: "), "boundTo: expected a map of keys, found nothing"),
        (consumers("boundTo: {workspace: provider, export: e}"), "as in root:provider"),
        (consumers("boundTo: {workspace: root, export: a/b}"), "boundTo.export: \"a/b\" is not a name"),
        (source(""), "source: needs either workspace or endpointSlice"),
        (source("workspace: root, endpointSlice: {workspace: root, name: s}"), "needs either"),
        (source("endpointSlice: {workspace: root, name: s}"), "needs consumers.boundTo"),
        (
            SAMPLE.replace(
                "kcp.kubeconfig",
                "k, requestHeader: {certFile: c, keyFile: k, dropGroups: ['*:x']}",
            ),
            "dropGroups[0]: \"*:x\" is not",
        ),
        (SAMPLE.to_owned() + "listen: {clientCAFile: ca}", "clientCAFile: needs upstream.requestHeader"),
        (SAMPLE.to_owned() + "listen: {clientCAFile: ca}\nmode: sidecar", "accepts its own token only"),
        (SAMPLE.to_owned() + "limits: {perCaller: {watches: -1}}", "watches: expected a whole number from 0"),
        (SAMPLE.replace("    group: example.io\n", ""), "4:5: replicas[0]: the key \"group\" is missing"),
    ] {
        let found = errors(&text);
        assert!(found.contains(expected), "{expected:?} is not in {found:?}");
    }
}

/// Gives the first replica another source, so that it cannot add up with the second.
fn two_sources(text: &str) -> String {
    text.replacen("root:provider", "root:other:provider", 1)
}

#[test]
fn replicas_of_one_type_and_one_source_add_up() {
    assert_eq!(errors(&SAMPLE.replace("gadgets", "widgets")), "");
}

#[test]
fn replicas_of_one_type_may_split_its_namespaces() {
    let text = two_sources(SAMPLE).replace("widgets", "things\n    namespaces: [a]");
    assert_eq!(errors(&text.replace("gadgets", "things\n    namespaces: [b]")), "");
    assert!(errors(&text.replace("gadgets", "things\n    namespaces: [b, a]")).contains("also claims"));
}

#[test]
fn replicas_of_one_type_may_split_workspace_types_or_exports() {
    let clash = |first: &str, second: &str| {
        let text =
            consumers("@").replace("gadgets", "widgets").replacen('@', first, 1).replacen('@', second, 1);
        errors(&two_sources(&text)).contains("also claims")
    };
    let [a, b] = ["a", "b"].map(|export| format!("boundTo: {{workspace: root, export: {export}}}"));
    assert!(!clash(&a, &b) && !clash("types: ['root:a']", "types: ['root:b']"));
    assert!(
        clash(&a, &a) && clash(&a, "types: ['root:b']") && clash("types: ['root:a']", "paths: ['root:x']")
    );
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn a_damaged_file_is_read_or_gets_a_place(at in 0..SAMPLE.len(), cut in 0..20_usize, junk in "[ -~\n\t]{0,6}") {
        let bytes = SAMPLE.as_bytes();
        let damaged = [&bytes[..at], junk.as_bytes(), &bytes[(at + cut).min(bytes.len())..]].concat();
        let Loaded { config, report } = load(damaged);
        if report.is_clean() {
            prop_assert!(config.upstream.is_some());
        } else {
            prop_assert!(report.to_string().starts_with("etc/p.yaml:"));
        }
    }
}

const POLICIES: &str = "\
upstream: {kubeconfig: k}
apiPolicies:
  - {workspaces: {types: ['root:universal']}, hide: [{group: '', resources: [secrets]}]}
systemBindings:
  - {workspaces: {paths: ['root:**']}, export: {workspace: 'root:provider', name: databases}}
admission:
  presets: [kube-bind]
  rules:
    - name: small
      match: {group: a.io, resources: [instances], operations: [CREATE]}
      validations: [{expression: 'object.spec.cores <= 8'}]
classes:
  - {claim: {group: a.io, resource: claims}, workspaces: {paths: ['root:eu:**']}, default: a, choices: {a: {kind: K, name: x}}}
  - {claim: {group: a.io, resource: claims}, workspaces: {paths: ['root:us:**']}, default: b, choices: {a: {kind: K, name: y}, b: {kind: K, name: z}}}
";

#[test]
fn each_error_in_a_policy_is_reported_at_its_place() {
    assert_eq!(errors(POLICIES), "");
    for (from, to, expected) in [
        ("hide: [", "only: [{group: a}], hide: [", &[":3:5: apiPolicies[0]: needs either hide or only"][..]),
        ("[secrets]", "", &["apiPolicies[0].hide[0].resources: expected a list"]),
        ("[secrets]", "[Secret]", &["resources[0]: \"Secret\" is not a plural"]),
        ("{types: ['root:universal']}", "{}", &["workspaces: needs at least one"]),
        ("'root:provider'", "provider", &["export.workspace: provider must start at root"]),
        ("[kube-bind]", "[kubebind]", &["did you mean \"kube-bind\""]),
        ("[CREATE]", "[CONNECT]", &["operations[0]: unknown value"]),
        ("[instances]", "[pods/exec]", &["only these can be matched"]),
        ("<= 8", "<=", &[":11:34: admission.rules[0].validations[0].expression: at 1:21 of the expression"]),
        ("<= 8", "<=\u{a0}8", &["<no-break space>"]),
        ("object.spec", "objcet.spec", &["no variable objcet"]),
        ("default: b", "default: c", &["classes[1].default: \"c\" is not among the choices"]),
        ("kind: K, name: z", "name: z", &["choices.b.kind: is missing"]),
        ("default: a, choices: {a: {kind: K, name: x}}", "choices: {a: x}", &["choices.a: expected a map"]),
        ("name: z", "nmae: z", &["did you mean \"name\""]),
        (
            "root:us:**",
            "root:*:prod",
            &["has the default \"a\" in root:eu:prod", "choices.a: classes[0] gives it another meaning"],
        ),
        (
            "default: b,",
            "fields: {classRef: 'spec.a[0]'},",
            &["other fields for the same claim", "is not a field such as"],
        ),
    ] {
        let found = errors(&POLICIES.replace(from, to));
        assert_eq!(found.lines().count(), expected.len(), "{to}: {found}");
        assert!(expected.iter().all(|expected| found.contains(expected)), "{to}: {found}");
    }
}

/// Replicas of different resources, of which all but the first take their other keys from its anchor.
fn merged(first: &str, uses: usize) -> String {
    let rest = (0..uses).map(|index| format!("- {{<<: *first, name: r{index}, resource: r{index}}}\n"));
    format!(
        "upstream: {{kubeconfig: k}}\nreplicas:\n\
        - &first {{name: a, resource: a, group: a.io, source: {{workspace: root}}, {first}}}\n{}",
        rest.collect::<String>()
    )
}

#[test]
fn an_anchor_can_be_used_any_number_of_times() {
    let Loaded { config, report } = load(merged("consumers: {paths: ['root:*']}", 101));
    assert_eq!((report.to_string().as_str(), config.replicas.len()), ("", 102));
    assert!(config.replicas.iter().all(|replica| replica.has_consumer("root:a")));

    // Beyond the parser's default limits of 10,000 merge keys and 50,000 aliases.
    let text = format!("[&a {{}}, &b b{}{}]", ", {<<: *a}".repeat(10_001), ", *b".repeat(40_001));
    let document = yaml::parse(text.as_bytes(), &mut Report::default()).unwrap();
    assert!(matches!(document.value, yaml::Content::List(items) if items.len() == 50_004));
}

#[test]
fn an_error_under_an_anchor_is_reported_once_and_a_conflict_for_each_use() {
    let found = errors(&merged("consumers: {paths: [team], exept: []}", 20));
    assert_eq!(found.lines().count(), 2, "{found}");
    assert!(found.lines().all(|line| line.starts_with("etc/p.yaml:3:")), "{found}");
    let found = errors(
        &merged("consumers: {paths: ['root:*']}", 20).replace("resource: r", "merge: true, labelSelector: r"),
    );
    assert_eq!(found.matches("replica \"a\" also claims").count(), 20, "{found}");
}

#[test]
fn the_size_limit_counts_each_key_and_value_that_an_alias_stands_for() {
    // The outer list, 999 times a map of 1,000 nodes, and then single values up to the limit and one more.
    let map = format!("{{key: [{}]}}", "x,".repeat(997));
    let found = errors(&format!("- &a {map}\n{}{}", "- *a\n".repeat(998), "- x\n".repeat(2_000)));
    assert!(found.starts_with("etc/p.yaml:1999:3: with its aliases expanded"), "{found}");
}

#[test]
fn alias_bombs_are_refused() {
    for (leaf, expected) in [("x".into(), "1000000 keys and values"), ("x".repeat(100_000), "64 MiB of text")]
    {
        let levels =
            (0..30).map(|level| format!("- &a{} [{}]\n", level + 1, format!("*a{level},").repeat(9)));
        let found = errors(&format!("- &a0 {leaf}\n{}", levels.collect::<String>()));
        assert!(found.ends_with(&format!("aliases expanded, the file has more than {expected}")), "{found}");
    }
}
