//! The functions and operators that an expression may use, and their types.

use cel::common::ast::operators;

/// The name of a static type. It has no parameters: the elements of every list, map and optional are `dyn`.
pub type Type = &'static str;
/// The type of a value that is only known when a request comes.
pub const DYN: Type = "dyn";

/// Names, parameters and result. The name of a method starts with a dot, and its first parameter is the
/// receiver. `docs/cel.md` lists the same names.
///
/// `distinct` and `lists.range` are left out, because one call of them cannot be stopped at the deadline.
pub const SIGNATURES: &[(&str, &str, Type)] = &[
    ("!_", "bool", "bool"),
    ("_&&_ _||_", "bool bool", "bool"),
    ("-_", "int", "int"),
    ("-_", "double", "double"),
    ("_+_ _-_ _*_ _/_ _%_", "int int", "int"),
    ("_+_ _-_ _*_ _/_ _%_", "uint uint", "uint"),
    ("_+_ _-_ _*_ _/_", "double double", "double"),
    ("_+_", "string string", "string"),
    ("_+_", "bytes bytes", "bytes"),
    ("_+_", "list list", "list"),
    ("_+_ _-_", "duration duration", "duration"),
    ("_+_ _-_", "timestamp duration", "timestamp"),
    ("_+_", "duration timestamp", "timestamp"),
    ("_-_", "timestamp timestamp", "duration"),
    (ORDERINGS, "int|uint|double int|uint|double", "bool"),
    (ORDERINGS, "bool bool", "bool"),
    (ORDERINGS, "string string", "bool"),
    (ORDERINGS, "bytes bytes", "bool"),
    (ORDERINGS, "duration duration", "bool"),
    (ORDERINGS, "timestamp timestamp", "bool"),
    ("@in", "dyn list|map|object", "bool"),
    ("_[_]", "list int", DYN),
    ("_[_]", "map|object|optional dyn", DYN),
    // Kubernetes infers an optional for these only if it knows whether it has a list or a map.
    ("_[?_]", "list int", DYN),
    ("_[?_]", "map|optional dyn", DYN),
    ("_?._", "map|object|optional string", "optional"),
    // Conversions
    ("bool", "bool|string", "bool"),
    ("bytes", "bytes|string", "bytes"),
    ("double", "int|uint|double|string", "double"),
    ("duration", "duration|string", "duration"),
    ("dyn", "dyn", DYN),
    ("int", "int|uint|double|string|duration|timestamp", "int"),
    ("string", "bool|int|uint|double|string|bytes|duration|timestamp", "string"),
    ("timestamp", "timestamp|string|int", "timestamp"),
    ("type", "dyn", "type"),
    ("uint", "int|uint|double|string", "uint"),
    // Strings and lists
    ("size .size", "string|bytes|list|map", "int"),
    (".contains .startsWith .endsWith .matches matches", "string string", "bool"),
    (".lowerAscii .upperAscii .trim strings.quote", "string", "string"),
    (".charAt .substring", "string int", "string"),
    (".substring", "string int int", "string"),
    (".format", "string list", "string"),
    (".indexOf .lastIndexOf", "string string", "int"),
    (".indexOf .lastIndexOf", "string string int", "int"),
    (".indexOf .lastIndexOf", "list dyn", "int"),
    (".join", "list", "string"),
    (".join", "list string", "string"),
    (".replace", "string string string", "string"),
    (".replace", "string string string int", "string"),
    (".split", "string string", "list"),
    (".split", "string string int", "list"),
    (".flatten .reverse .sort", "list", "list"),
    (".flatten", "list int", "list"),
    (".slice", "list int int", "list"),
    (".@sortByAssociatedKeys", "list list", "list"),
    // Optionals
    ("optional.none", "", "optional"),
    ("optional.of optional.ofNonZeroValue", "dyn", "optional"),
    (".hasValue", "optional", "bool"),
    (".value", "optional", DYN),
    (".or", "optional optional", "optional"),
    (".orValue", "optional dyn", DYN),
    // Quantities
    ("quantity", "string", "quantity"),
    ("isQuantity", "string", "bool"),
    (".add .sub", "quantity quantity|int", "quantity"),
    (".compareTo", "quantity quantity", "int"),
    (".isGreaterThan .isLessThan", "quantity quantity", "bool"),
    (".isInteger", "quantity", "bool"),
    (".asInteger", "quantity", "int"),
    (".asApproximateFloat", "quantity", "double"),
    // Durations and timestamps
    (".getHours .getMinutes .getSeconds .getMilliseconds", "duration", "int"),
    (TIMESTAMP_METHODS, "timestamp", "int"),
    (TIMESTAMP_METHODS, "timestamp string", "int"),
    // Kubernetes lacks these, so it has no types to hold them to.
    ("base64.encode base64.decode", "dyn", DYN),
    (
        "math.abs math.ceil math.floor math.round math.sign math.sqrt math.trunc math.@max math.@min",
        "dyn",
        DYN,
    ),
    ("math.@max math.@min", "dyn dyn", DYN),
];
const ORDERINGS: &str = "_<_ _<=_ _>_ _>=_";
const TIMESTAMP_METHODS: &str = ".getFullYear .getMonth .getDayOfYear .getDayOfMonth .getDate .getDayOfWeek \
    .getHours .getMinutes .getSeconds .getMilliseconds";

pub fn is_known(name: &str) -> bool {
    SIGNATURES.iter().any(|(names, ..)| names.split(' ').any(|known| known == name))
}

/// The type of a call, or `None` if no function of this name takes these arguments.
pub fn result(name: &str, args: &[Type]) -> Option<Type> {
    match (name, args) {
        (operators::EQUALS | operators::NOT_EQUALS, [left, right]) => {
            return can_be_equal(left, right).then_some("bool");
        }
        (operators::CONDITIONAL, ["bool" | DYN, left, right]) => {
            return Some(if left == right { left } else { DYN });
        }
        _ => {}
    }
    let takes = |(allowed, given): (&str, &Type)| {
        allowed == DYN || *given == DYN || allowed.split('|').any(|allowed| allowed == *given)
    };
    let fitting = SIGNATURES.iter().filter(|(names, parameters, _)| {
        names.split(' ').any(|known| known == name)
            && parameters.split_whitespace().count() == args.len()
            && parameters.split_whitespace().zip(args).all(takes)
    });
    fitting.map(|(.., result)| *result).reduce(|one, other| if one == other { one } else { DYN })
}

/// Kubernetes also refuses `1 == 1.0` and `'a' == null`. Released configs may hold them, so they load here.
fn can_be_equal(left: Type, right: Type) -> bool {
    let is_number = |it| matches!(it, "int" | "uint" | "double");
    let is_map = |it| matches!(it, "map" | "object");
    left == right
        || [left, right].iter().any(|it| matches!(*it, DYN | "null"))
        || (is_number(left) && is_number(right))
        || (is_map(left) && is_map(right))
}
