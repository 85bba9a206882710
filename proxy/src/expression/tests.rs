use serde_json::json;

use super::{tree::FUNCTIONS, *};

fn holds(source: &str, object: &Json) -> Result<bool, String> {
    let expression = Expression::compile(source, &[]).unwrap_or_else(|error| panic!("{source}: {error}"));
    Activation::with(&[("object", object)], |scope| scope.holds(&expression))?
}

const TRUTHS: [&str; 25] = [
    "object.n + 1 == 4 && object.n == 3 && type(object.n) == int && object.half < 1.0 && object.half < 1",
    "object.metadata.namespace == 'a' && 'app.kubernetes.io/name' in object.metadata.labels",
    "has(object.n) && !has(object.m) && object.?m.orValue(7) == 7 && !object[?'m'].hasValue()",
    "object.list.all(x, x > 0) && object.list.exists(x, x == 2) && object.list.exists_one(x, x == 2)",
    "object.list.map(x, x * 2) == [6, 2, 4] && object.list.filter(x, x > 1).size() == 2",
    "[0, 1].exists(x, 1 / x == 1) && size('é') == 1 && object.metadata.labels.all(key, key.contains('/'))",
    "'abc'.startsWith('a') && 'abc'.endsWith('c') && 'abc'.matches('^a.c$')",
    "bool('true') && bytes('a') == b'a' && double(1) == 1.0 && dyn(1) == 1 && int('2') == 2 && string(2) == '2' && uint(1) == 1u",
    "optional.none().or(optional.of(1)).value() == 1 && !optional.ofNonZeroValue('').hasValue()",
    "'abc'.charAt(1) == 'b' && '%d cores'.format([8]) == '8 cores' && 'aba'.indexOf('a') == 0 && 'aba'.lastIndexOf('a') == 2",
    "['a', 'b'].join('-').split('-') == ['a', 'b'] && 'Ab'.lowerAscii() == 'ab' && 'Ab'.upperAscii() == 'AB'",
    "' ab '.trim().replace('a', 'c').substring(0, 1) == 'c' && strings.quote('a') == '\"a\"'",
    "[[1], [2]].flatten().reverse() == [2, 1] && object.list.sort().slice(0, 2) == [1, 2]",
    "object.list.sortBy(x, -x) == [3, 2, 1] && math.greatest(1, 2) == 2 && math.least(object.list) == 1",
    "math.abs(-1) == 1 && math.ceil(0.5) == 1.0 && math.floor(0.5) == 0.0 && math.round(0.6) == 1.0",
    "math.sign(-2) == -1 && math.sqrt(4.0) == 2.0 && math.trunc(1.9) == 1.0",
    "base64.decode(base64.encode(b'a')) == b'a'",
    "quantity('1Gi').isGreaterThan(quantity('1G')) && quantity('999m').isLessThan(quantity('1'))",
    "quantity('1.5Ki').asInteger() == 1536 && quantity('1e3').compareTo(quantity('1k')) == 0",
    "quantity('1').add(quantity('500m')).sub(1).asApproximateFloat() == 0.5",
    "quantity('-.5') == quantity('-500m') && quantity('0.1n') == quantity('1n') && quantity('1E') == quantity('1e18')",
    "isQuantity('2Mi') && ['', 'Mi', '1.2.3', '1 Mi', '1mi', '--1', '1e', '1e999999999'].all(text, !isQuantity(text))",
    "{'a': object.n}.a == 3",
    "object.m == 1 || true",
    "[{'x': 1}].all(math, math.x == 1)",
];

#[test]
fn every_function_works_and_is_documented() {
    let metadata = json!({"namespace": "a", "labels": {"app.kubernetes.io/name": "x"}});
    let object = json!({"n": 3, "half": 0.5, "list": [3, 1, 2], "metadata": metadata});
    for source in TRUTHS {
        assert_eq!(holds(source, &object), Ok(true), "{source}");
    }
    for function in FUNCTIONS.split(' ') {
        assert!(
            TRUTHS.iter().any(|source| source.contains(&format!("{function}("))),
            "{function} is not tried"
        );
        assert!(
            include_str!("../../../docs/admission.md").contains(&format!("`{function}`")),
            "{function} is not documented"
        );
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
fn what_cannot_be_evaluated_is_an_error() {
    let object = json!({"list": (0..20_000).collect::<Vec<_>>()});
    let deepest = format!("size({}1{}) == 2", "string(".repeat(45), ")".repeat(45));
    assert_eq!(holds(&deepest, &object), Ok(false));
    for (source, expected) in [
        ("object.missing == 1", "No such key: missing"),
        ("size(object.list)", "not a bool"),
        ("quantity('x') == 1", "not a quantity"),
        (
            "object.list.all(a, object.list.all(b, object.list.all(c, a + b + c >= 0))) || true",
            "took more than",
        ),
    ] {
        let error = holds(source, &object).unwrap_err();
        assert!(error.contains(expected), "{source}: {error}");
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
