//! Path matching and the conflict search: checked against brute force, with their work counted.

use std::collections::BTreeSet;

use proptest::{collection::vec, option, prelude::*};
use serde_json::{Value, json};

use super::load;
use crate::config::{
    ClassesSpec, ReplicaSpec, WorkspaceSelector, matches,
    pattern::{PatternSet, WORK, common_path},
};

#[test]
fn stars_match_whole_segments() {
    for (pattern, path, expected) in [
        ("root:a", "root:a", true),
        ("root:a", "root:ab", false),
        ("root:a", "root:a:b", false),
        ("root:*", "root:a", true),
        ("root:*", "root:a:b", false),
        ("root:**", "root", false),
        ("root:**", "root:a:b", true),
        ("root:**:prod", "root:prod", false),
        ("root:**:prod", "root:prod:a:prod", true),
    ] {
        assert_eq!(matches(pattern, path), expected, "{pattern} {path}");
    }
}

#[test]
fn a_common_path_avoids_the_exceptions() {
    for (a, b, except, expected) in [
        ("root:*:b", "root:a:**", &[][..], Some("root:a:b")),
        ("root:*:b", "root:a:**", &["root:a:b"], None),
        ("root:**", "root:eu:**", &["root:eu:**"], None),
        ("root:**", "root:**", &["root:*", "root:x:*"], Some("root:xx:xx")),
        ("root:*", "root:*:*", &[], None),
    ] {
        let except = PatternSet::new(except);
        assert_eq!(common_path(a, b, [&except, &except]).as_deref(), expected, "{a} {b}");
    }
}

const PATTERN: &str = r"root(:([ab]|[ab]|\*|\*\*)){1,2}";

fn selector() -> impl Strategy<Value = Value> {
    let types = option::weighted(0.6, vec("root:[abc]", 1..3));
    let keys = (option::weighted(0.9, vec(PATTERN, 1..3)), vec(PATTERN, 0..3), types, option::of("[ab]"));
    keys.prop_map(|(paths, except, types, export)| {
        let types = types.or(paths.is_none().then(|| vec!["root:a".into()]));
        let bound_to = export.map(|export| json!({"workspace": "root", "export": export}));
        without_nulls(json!({"paths": paths, "except": except, "types": types, "boundTo": bound_to}))
    })
}

fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    object
}

/// Every path of up to four segments under root, which is enough for two-segment patterns.
fn all_paths() -> Vec<String> {
    let mut paths = vec!["root".to_owned()];
    for parent in 0..1 + 3 + 9 + 27 {
        paths.extend(["a", "b", "x"].map(|segment| format!("{}:{segment}", paths[parent])));
    }
    paths.split_off(1)
}

fn intersect(a: &Option<Vec<String>>, b: &Option<Vec<String>>) -> bool {
    a.as_ref().zip(b.as_ref()).is_none_or(|(a, b)| a.iter().any(|it| b.contains(it)))
}

fn between<'a>(line: &'a str, before: &str, after: &str) -> &'a str {
    line.rsplit_once(before).and_then(|(_, rest)| rest.split_once(after)).expect(line).0
}

fn replicas_conflict(a: &ReplicaSpec, b: &ReplicaSpec, path: &str) -> bool {
    let exports = a.consumers.bound_to.as_ref().zip(b.consumers.bound_to.as_ref());
    a.resource == b.resource
        && (a.source != b.source || a.merge != b.merge)
        && (intersect(&a.namespaces, &b.namespaces) || a.claims(None) && b.claims(None))
        && intersect(&a.consumers.types, &b.consumers.types)
        && exports.is_none_or(|(a, b)| a == b)
        && [a, b].iter().all(|replica| replica.has_consumer(path))
}

fn classes_conflict(a: &ClassesSpec, b: &ClassesSpec, path: &str) -> bool {
    let (own, theirs) = (&a.workspaces, &b.workspaces);
    (a.choices != b.choices || a.default.as_ref().zip(b.default.as_ref()).is_some_and(|(a, b)| a != b))
        && own.types.is_some() == theirs.types.is_some()
        && intersect(&own.types, &theirs.types)
        && own.bound_to == theirs.bound_to
        && [own, theirs].iter().all(|selector| selector.has_path(path))
}

/// Each reported pair conflicts at the reported path, and each entry with a conflict is reported.
fn assert_reported<T>(
    entries: &[T],
    conflict: fn(&T, &T, &str) -> bool,
    reported: impl Iterator<Item = (usize, usize, String)>,
) {
    let mut named = BTreeSet::new();
    for (earlier, later, path) in reported {
        assert!(earlier < later && conflict(&entries[earlier], &entries[later], &path), "{later} {path}");
        named.extend([earlier, later]);
    }
    let (paths, all) = (all_paths(), || 0..entries.len());
    let is_pair = |a, b| a != b && paths.iter().any(|path| conflict(&entries[a], &entries[b], path));
    assert_eq!(named, all().filter(|&a| all().any(|b| is_pair(a, b))).collect());
}

proptest! {
    #![proptest_config(crate::seeded(150))]

    #[test]
    fn a_selector_agrees_with_a_scan(
        lists in [1, 2].map(|_| vec(r"([ab]|\*|\*\*)(:([abc]|\*|\*\*)){2,5}", 0..30)),
        paths in vec(r"[abc](:[abc*]){0,7}", 30),
    ) {
        let selector: WorkspaceSelector =
            serde_json::from_value(json!({"paths": lists[0], "except": lists[1]})).unwrap();
        let unused = selector.clone();
        for path in paths {
            let [named, excepted] = lists.each_ref().map(|list| list.iter().any(|it| matches(it, &path)));
            prop_assert_eq!(PatternSet::new(&lists[0]).matches(&path), named);
            prop_assert_eq!(selector.has_path(&path), named && !excepted);
        }
        prop_assert_eq!(format!("{selector:?}"), format!("{unused:?}"));
        prop_assert_eq!(selector, unused);
    }

    #[test]
    fn replica_conflicts_agree_with_brute_force(
        keys in vec(("[ab]", selector(), option::weighted(0.8, vec("[a-f]", 1..3)), "root:[ab]:[ab]:a", any::<bool>()), 2..14),
    ) {
        let replicas = keys.into_iter().enumerate().map(|(index, (resource, consumers, namespaces, source, merge))| {
            without_nulls(json!({
                "name": format!("r{index}"), "group": "a.io", "resource": resource,
                "source": {"workspace": source}, "consumers": consumers, "namespaces": namespaces, "merge": merge,
            }))
        });
        let loaded = load(json!({"upstream": {"kubeconfig": "k"}, "replicas": Value::from_iter(replicas)}).to_string());
        let report = loaded.report.to_string();
        prop_assert!(report.lines().count() < loaded.config.replicas.len());
        assert_reported(&loaded.config.replicas, replicas_conflict, report.lines().map(|line| {
            let [earlier, later] = [between(line, "\"r", "\""), between(line, "replicas[", "]")];
            (earlier.parse().unwrap(), later.parse().unwrap(), between(line, " in ", ";").to_owned())
        }));
    }

    #[test]
    fn class_conflicts_agree_with_brute_force(keys in vec((selector(), "[aab]", option::of("[st]")), 2..14)) {
        let classes = keys.into_iter().map(|(workspaces, class, default)| json!({
            "claim": {"group": "a.io", "resource": "claims"}, "workspaces": workspaces, "default": default,
            "choices": {"s": {"name": class}, "t": {"name": "c"}},
        }));
        let loaded = load(json!({"upstream": {"kubeconfig": "k"}, "classes": Value::from_iter(classes)}).to_string());
        assert_reported(&loaded.config.classes, classes_conflict, loaded.report.to_string().lines().map(|line| {
            let [earlier, later] = [between(line, "classes[", "]"), line.split(['[', ']']).nth(1).unwrap()];
            (earlier.parse().unwrap(), later.parse().unwrap(), between(line, " in ", ";").to_owned())
        }));
    }
}

fn work_of<T>(run: impl FnOnce() -> T) -> (usize, T) {
    WORK.set(0);
    let result = run();
    (WORK.get(), result)
}

#[test]
fn matching_does_not_slow_down_with_more_patterns() {
    let work = |count: usize| {
        let paths = (0..count).flat_map(|at| [format!("root:t{at}:*"), format!("root:**:u{at}")]);
        let except = (0..count).map(|at| format!("root:t{at}:staff"));
        let keys = json!({"paths": Value::from_iter(paths), "except": Value::from_iter(except)});
        let selector: WorkspaceSelector = serde_json::from_value(keys).unwrap();
        work_of(|| ["root:t7:a", "root:a:b:u7", "root:t7:staff", "root:a"].map(|it| selector.has_path(it)))
    };
    assert_eq!(work(10).1, [true, true, false, false]);
    assert_eq!(work(10_000), work(10));
}

/// One replica for each of `consumers`, all of the same resource.
fn replicas(consumers: impl Iterator<Item = Value>) -> Value {
    let replica = |(index, consumers)| json!({"name": format!("r{index}"), "group": "a.io", "resource": "a", "source": {"workspace": format!("user:s{index}")}, "consumers": consumers});
    json!({"replicas": Value::from_iter(consumers.enumerate().map(replica))})
}

fn with_catch_all(count: usize, path: fn(usize) -> String) -> Value {
    let catch_all = json!({"paths": ["root:**"], "except": Value::from_iter((0..count).map(path))});
    replicas((0..count).map(|at| json!({"paths": [path(at)]})).chain([catch_all]))
}

#[test]
fn the_conflict_search_takes_linear_work() {
    let shapes: [fn(usize) -> Value; 9] = [
        |count| with_catch_all(count, |at| format!("root:t{at}")),
        |count| with_catch_all(count, |at| format!("root:t{at}:**")),
        |count| with_catch_all(count, |at| format!("root:**:t{at}")),
        |count| {
            with_catch_all(count, |at| {
                [format!("root:t{at}:a:**"), format!("root:*:t{at}:**")][at % 2].clone()
            })
        },
        |count| replicas((0..count).map(|at| json!({"types": [format!("root:t{at}")]}))),
        |count| {
            replicas(
                (0..count).map(|at| json!({"boundTo": {"workspace": "root", "export": format!("e{at}")}})),
            )
        },
        |count| {
            let side = count.isqrt();
            let cell = |at| json!({"paths": [format!("root:t{}", at / side)], "types": [format!("root:t{}", at % side)]});
            replicas((0..count).map(cell))
        },
        |count| {
            let list =
                |name| json!({"paths": Value::from_iter((0..count).map(|at| format!("root:{name}{at}")))});
            replicas(["a", "b"].into_iter().map(list))
        },
        |count| {
            let claim = json!({"group": "a.io", "resource": "claims"});
            json!({"classes": vec![json!({"claim": claim, "workspaces": {"paths": ["root:*"]}, "choices": {"a": {"name": "a"}}}); count]})
        },
    ];
    for (index, shape) in shapes.into_iter().enumerate() {
        let [small, large] = [100, 400].map(|count| {
            let (work, errors) = check(shape(count));
            assert_eq!(errors, "", "shape {index}");
            work
        });
        assert!(small >= 100 && large <= 5 * small, "shape {index}: {small} steps, then {large}");
    }
}

fn check(mut config: Value) -> (usize, String) {
    config["upstream"] = json!({"kubeconfig": "k"});
    work_of(|| load(config.to_string()).report.to_string())
}

#[test]
fn replicas_that_all_conflict_get_one_line_each() {
    let [(small, _), (large, errors)] =
        [75, 300].map(|count| check(replicas((0..count).map(|_| json!({"paths": ["root:*"]})))));
    assert!(large <= 5 * small, "{small} steps, then {large}");
    assert_eq!(errors.lines().count(), 299);
    for (line, later) in errors.lines().zip(1..) {
        assert!(line.contains(&format!("replicas[{later}].consumers: replica \"r0\" also claims")), "{line}");
    }
}
