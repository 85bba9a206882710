use proptest::prelude::*;
use serde_json::json;
use table::{Verdict, Write};

use super::{signatures::SIGNATURES, *};

#[path = "../../tests/e2e/cel/table.rs"]
#[allow(dead_code, reason = "only the scenario reads the verdicts of older servers")]
mod table;

fn holds(source: &str, object: &Json) -> Result<bool, String> {
    let expression = Expression::compile(source, &[]).unwrap_or_else(|error| panic!("{source}: {error}"));
    Activation::with(&[("object", object)], |scope| scope.holds(&expression))?
}

/// `object`, `oldObject` and `request`, as kube-apiserver has them in the scenario.
fn inputs(write: Write) -> [Json; 3] {
    let metadata = json!({"namespace": "default", "creationTimestamp": "2026-01-01T00:00:00Z"});
    let (mut object, mut old) = (json!({"metadata": metadata, "spec": table::spec()}), Json::Null);
    let mut request = json!({
        "operation": "CREATE", "name": "new", "namespace": "default",
        "kind": {"group": "a.io", "version": "v1", "kind": "Probe"},
        "resource": {"group": "a.io", "version": "v1", "resource": "probes"},
        "userInfo": {"username": "admin", "uid": "1", "groups": ["admins"]},
    });
    if matches!(write, Write::Update | Write::Status) {
        (old, request["operation"], request["name"]) = (object.clone(), "UPDATE".into(), "stored".into());
        old["spec"]["n"] = 2.into();
    }
    if write == Write::Status {
        (object["status"], request["subResource"]) = (json!({}), "status".into());
    }
    if write == Write::Cluster {
        (object["metadata"], request["kind"]["kind"]) = (json!({}), "Globe".into());
        request.as_object_mut().unwrap().remove("namespace");
    }
    [object, old, request]
}

#[test]
fn the_table_has_the_verdicts_that_it_records() {
    let names = table::VARIABLES.map(|(name, _)| name);
    let variables = table::VARIABLES.map(|(_, source)| Expression::compile(source, &names).unwrap());
    let workspace = json!({"name": "a"});
    let mut mismatches = Vec::new();
    for row in table::rows() {
        let [object, old, request] = inputs(row.write);
        let inputs =
            [("object", &object), ("oldObject", &old), ("request", &request), ("workspace", &workspace)];
        let outcome = Expression::compile(row.expression, &names).map(|expression| {
            let evaluate = |scope: &mut Activation<'_>| {
                scope.define(names.into_iter().zip(&variables));
                scope.holds(&expression)
            };
            Activation::with(&inputs, evaluate).unwrap()
        });
        let verdict = match outcome {
            Ok(Ok(holds)) => (if holds { Verdict::Admit } else { Verdict::Deny }, String::new()),
            Ok(Err(error)) => (Verdict::Error, error),
            Err(error) => (Verdict::Refused, error),
        };
        mismatches.extend(row.mismatch("vwproxy", row.vwproxy, &verdict));
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

#[test]
fn every_function_is_in_the_table_and_in_the_docs() {
    let admitted: Vec<_> = table::rows().into_iter().filter(|row| row.vwproxy == Verdict::Admit).collect();
    let names = SIGNATURES.iter().flat_map(|(names, ..)| names.split(' '));
    for name in names.filter(|name| !name.contains(['_', '@'])) {
        assert!(
            admitted.iter().any(|row| row.expression.contains(&format!("{name}("))),
            "{name} is not tried"
        );
        let listed = format!("`{}`", name.trim_start_matches('.'));
        assert!(include_str!("../../../docs/cel.md").contains(&listed), "{name} is not documented");
    }
}

#[test]
fn mistakes_are_found_when_compiling() {
    for (source, expected) in [
        ("object.spec.cores <=", "at 1:21 of the expression"),
        ("", "of the expression"),
        ("objet.spec.cores <= 8", "no variable objet"),
        ("object.list.all(x, y > 0)", "no variable y"),
        ("object.list.all(x, true) && x > 0", "no variable x"),
        ("{'a': [authorizer]}", "no variable authorizer"),
        ("object.list.isSorted()", "no function isSorted()"),
        ("variables.later", "variables.later is not defined"),
        ("workspace.kind == ''", "no kind"),
        ("request.user.name == 'a'", "but no user"),
        ("object.name.matches('[')", "not a regular expression: unclosed character class"),
        ("request.kind == 'Pod'", "the operator == does not take (object, string)"),
        ("request.name.startsWith(1)", "no method string.startsWith(int)"),
        ("duration('1d')", "duration() cannot read 1d"),
        ("timestamp(0).getHours('Europe/Paris')", "time zone of getHours() must be"),
        (r"'a'.matches(r'\pL{1000}\pL{1000}')", "not a regular expression"),
        ("Object{a: 1}", "type Object is unknown"),
        (&format!("{}1{}", "[".repeat(2_000), "]".repeat(2_000)), ""),
        (&format!("1{}", "+1".repeat(2_000)), ""),
        (&format!("object{}", ".a".repeat(2_000)), ""),
        (&" ".repeat(5_000), "more than 4096 bytes"),
    ] {
        let error =
            Expression::compile(source, &["earlier"]).err().unwrap_or_else(|| panic!("{source} compiled"));
        assert!(error.contains(expected), "{source:.40}: {error}");
    }
}

#[test]
fn errors_say_what_failed() {
    for (source, expected) in [
        ("object.missing == 1", "No such key: missing"),
        ("size(object)", "not a bool"),
        ("quantity('x').isInteger()", "not a quantity"),
        ("quantity('1e999999999').isInteger()", "limited to 1000"),
    ] {
        let error = holds(source, &json!({})).unwrap_err();
        assert!(error.contains(expected), "{source}: {error}");
    }
}

#[test]
fn the_deepest_expressions_fit_the_stack() {
    for (before, after) in [("string(", ")"), ("[", "]"), ("dyn(", ")"), ("object.?a.orValue(", ")")] {
        let nested = |depth| format!("{}1{} != dyn(2)", before.repeat(depth), after.repeat(depth));
        assert_eq!(holds(&nested(46), &json!({})), Ok(true), "{before}");
        assert!(Expression::compile(&nested(48), &[]).is_err(), "{before}");
    }
}

#[test]
fn evaluation_stops_at_the_deadline() {
    let mut random = fastrand::Rng::with_seed(1);
    let text: String = (0..3 << 20).map(|_| if random.bool() { 'a' } else { 'b' }).collect();
    let object = json!({"list": (0..20_000).collect::<Vec<_>>(), "text": text});
    // Without the deadline, each would take many minutes.
    for source in [
        "object.list.all(a, object.list.all(b, object.list.all(c, a + b + c >= 0))) || true",
        "object.text.matches('a[ab]{999}[ab]{999}[ab]{999}[ab]{999}c') || true",
    ] {
        assert_eq!(holds(source, &object), Err("the rules took more than 2s".into()), "{source}");
    }
}

#[test]
fn values_cannot_grow_beyond_the_memory_limit() {
    let object = json!({"list": (0..20_000).collect::<Vec<_>>(), "text": "a".repeat(2 << 20)});
    for source in [
        "object.text.replace('a', object.text)",
        "object.text.split('')",
        "object.list.slice(0, 99).map(x, '').join(object.text)",
        "object.list.map(x, object.text)",
        "object.list.map(x, {'a': object.text})",
        &format!("object.list.map(x, '{}')", "a".repeat(4_000)),
        &format!("[object.text]{}", ".map(s, s + s)".repeat(20)),
    ] {
        let error = holds(&format!("size({source}) > 0 || true"), &object).unwrap_err();
        assert!(error.contains("more than 64 MiB"), "{source:.60}: {error}");
    }
}

#[test]
fn an_optional_chain_copies_only_its_result() {
    let object = json!({"spec": {"list": (0..5_000).collect::<Vec<_>>(), "least": 0}});
    assert_eq!(holds("object.spec.list.all(x, x >= object.?spec.?least.value())", &object), Ok(true));
}

#[test]
fn constant_patterns_are_compiled_at_load() {
    let source = "object.a.matches('a') && matches(object.a, 'b' + 'c') && object.a.matches(object.b)";
    assert_eq!(Expression::compile(source, &[]).unwrap().program.patterns.len(), 2);
}

#[test]
fn a_message_is_one_line_of_text() {
    let object = json!({"long": "a".repeat(6_000)});
    for (source, expected) in [
        (r"' a b\n'", Some("a b")),
        (r"'a\nb'", None),
        ("' '", None),
        ("1", None),
        ("object.long", None),
        ("object.x", None),
    ] {
        let expression = Expression::compile(source, &[]).unwrap();
        let text = Activation::with(&[("object", &object)], |scope| scope.text(&expression)).unwrap();
        assert_eq!(text.as_deref(), expected, "{source}");
    }
}

#[test]
fn the_field_is_the_first_that_is_read() {
    for (source, expected) in [
        ("object.spec.cores <= 8", Some("spec.cores")),
        ("!has(object.spec) || object.spec.cores <= object.spec.most", Some("spec.cores")),
        ("object.?spec.?zone.orValue('') != ''", Some("spec.zone")),
        ("object.spec.disks.all(disk, disk.size < 9)", Some("spec.disks")),
        ("request.name != ''", None),
    ] {
        assert_eq!(Expression::compile(source, &[]).unwrap().field(), expected, "{source}");
    }
}

/// Pieces of patterns, numbers, durations, timestamps and templates.
const PIECES: &str = r"\ \x \p \Q \E \d \B [ [: :] ] ^ - + ( (? ) { } , * ? | . _ : % é 0 1 9 99999999999999999999 0x p e f s h Ki T Z 2024-01-01T 00:00:00";

proptest! {
    #![proptest_config(crate::seeded(3_000))]

    #[test]
    fn no_text_makes_a_parser_panic(
        pieces in prop::collection::vec(prop::sample::select(PIECES.split(' ').collect::<Vec<_>>()), 0..7),
        position in -1_i64..9,
    ) {
        let text = pieces.concat();
        // What is read must read the same after it is written out.
        if let Some(read) = timestamp::Timestamp::parse(&text) {
            prop_assert_eq!(timestamp::Timestamp::parse(&read.to_string()).map(|it| it.nanos()), Some(read.nanos()));
        }
        if let Some(read) = number::parse(&text) {
            prop_assert_eq!(number::parse(&number::to_text(read)), Some(read));
        }
        if let Some(read) = duration::parse(&text) {
            prop_assert_eq!(duration::parse(&format!("{read}ns")), Some(read));
        }
        if let Ok(read) = quantity::Quantity::parse(&text) {
            prop_assert!(read.plus(&read.negated()).compare(&0.into()).is_eq());
        }
        if let Ok(pattern) = pattern::Pattern::compile(&text) {
            prop_assert!(pattern.is_match(&text).is_ok());
        }
        if format::check(&text, &[]).is_ok() {
            prop_assert_eq!(format::format(&text, &[]), Ok(text.replace("%%", "%")));
        }
        for find in [strings::index_of, strings::last_index_of] {
            prop_assert_eq!(find(&text, "é", position).is_ok(), position >= 0);
        }
    }
}
