//! Checks an expression's names and types, which the `cel` crate leaves until evaluation.
//!
//! Kubernetes also infers the types of elements and of variables. Here those are `dyn`, so this check
//! refuses less.

use cel::{
    IdedExpr,
    common::ast::{CallExpr, EntryExpr, Expr, ListExpr, LiteralValue, operators},
};

use super::{
    format,
    signatures::{self, DYN, Type},
};

const MAX_DEPTH: usize = 48;
/// The variables of an admission rule.
pub const ADMISSION_ROOTS: [&str; 5] = ["object", "oldObject", "request", "workspace", "variables"];
/// The fields of an AdmissionRequest that both inline admission and the webhook can supply.
pub const REQUEST_FIELDS: [&str; 7] =
    ["operation", "kind", "resource", "subResource", "name", "namespace", "userInfo"];
const TYPES: [&str; 10] =
    ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];
const NAMESPACES: [&str; 4] = ["base64", "math", "optional", "strings"];

struct TypeChecker<'a> {
    /// The names with which a path may start.
    roots: &'a [&'a str],
    variables: &'a [&'a str],
    /// The variables of the comprehensions around the current node.
    locals: Vec<(&'a str, Type)>,
    reads: Vec<String>,
}

/// Returns each variable that is read, with the fields that follow it.
pub fn check(tree: &IdedExpr, roots: &[&str], variables: &[&str]) -> Result<Vec<String>, String> {
    let mut checker = TypeChecker { roots, variables, locals: Vec::new(), reads: Vec::new() };
    checker.node(tree, 0).map(|_| checker.reads)
}

impl<'a> TypeChecker<'a> {
    fn node(&mut self, node: &'a IdedExpr, depth: usize) -> Result<Type, String> {
        if depth > MAX_DEPTH {
            return Err(format!("nests deeper than {MAX_DEPTH} levels; move parts of it into variables"));
        }
        let is_test = matches!(&node.expr, Expr::Select(select) if select.test);
        if let Some((path, is_optional)) = path_of(&node.expr) {
            let found = self.path(&path)?;
            return Ok(if is_test {
                "bool"
            } else if is_optional {
                "optional"
            } else {
                found
            });
        }
        let depth = depth + 1;
        Ok(match &node.expr {
            Expr::Call(call) => self.call(call, depth)?,
            Expr::Comprehension(each) => {
                let range = self.node(&each.iter_range, depth)?;
                if !matches!(range, "list" | "map" | DYN) {
                    return Err(format!("cannot iterate over a value of type {range}"));
                }
                let (outer, accumulator) = (self.locals.len(), self.node(&each.accu_init, depth)?);
                self.locals.extend([(&*each.iter_var, DYN), (&*each.accu_var, accumulator)]);
                self.node(&each.loop_step, depth)?;
                let result = self.node(&each.result, depth)?;
                self.locals.truncate(outer);
                result
            }
            Expr::Select(select) => match self.node(&select.operand, depth)? {
                "map" | "object" | "optional" | DYN if is_test => "bool",
                "map" | "object" | DYN => DYN,
                "optional" => "optional",
                other => return Err(format!("a value of type {other} has no field {}", select.field)),
            },
            Expr::List(list) => self.elements(list, depth).map(|_| "list")?,
            Expr::Map(map) => {
                for entry in &map.entries {
                    let EntryExpr::MapEntry(entry) = &entry.expr else { continue };
                    let key = self.node(&entry.key, depth)?;
                    if !matches!(key, "bool" | "int" | "uint" | "string" | DYN) {
                        return Err(format!("a map cannot have a key of type {key}"));
                    }
                    self.element(&entry.value, entry.optional, depth)?;
                }
                "map"
            }
            Expr::Literal(literal) => match literal {
                LiteralValue::Boolean(_) => "bool",
                LiteralValue::Bytes(_) => "bytes",
                LiteralValue::Double(_) => "double",
                LiteralValue::Int(_) => "int",
                LiteralValue::Null => "null",
                LiteralValue::String(_) => "string",
                LiteralValue::UInt(_) => "uint",
            },
            Expr::Struct(it) => return Err(format!("the type {} is unknown", it.type_name)),
            Expr::Ident(_) | Expr::Unspecified => return Err("is not CEL".into()),
        })
    }

    fn elements(&mut self, list: &'a ListExpr, depth: usize) -> Result<Vec<Type>, String> {
        let elements = list.elements.iter().enumerate();
        elements
            .map(|(index, item)| self.element(item, list.optional_indices.contains(&index), depth))
            .collect()
    }

    /// The type of an element of a literal. `is_optional` says that it is written with a `?`, as in `[?a]`.
    fn element(&mut self, node: &'a IdedExpr, is_optional: bool, depth: usize) -> Result<Type, String> {
        match self.node(node, depth)? {
            "optional" | DYN if is_optional => Ok(DYN),
            other if is_optional => {
                Err(format!("an element after ? must be an optional, not of type {other}"))
            }
            other => Ok(other),
        }
    }

    fn call(&mut self, call: &'a CallExpr, depth: usize) -> Result<Type, String> {
        let (name, receiver) = match call.target.as_deref() {
            Some(IdedExpr { expr: Expr::Ident(space), .. })
                if NAMESPACES.contains(&space.as_str()) && self.local(space).is_none() =>
            {
                (format!("{space}.{}", call.func_name), None)
            }
            Some(receiver) => (format!(".{}", call.func_name), Some(receiver)),
            None => (call.func_name.clone(), None),
        };
        let shown = name.trim_start_matches('.');
        let is_operator = shown.starts_with(['_', '!', '-', '@']);
        if !is_operator && !signatures::is_known(shown) && !signatures::is_known(&format!(".{shown}")) {
            return Err(format!("there is no function {shown}(); docs/cel.md lists those that there are"));
        }
        let types = match (receiver.and_then(constant_text), &call.args[..]) {
            (Some(template), [IdedExpr { expr: Expr::List(list), .. }]) if name == ".format" => {
                format::check(template, &self.elements(list, depth + 1)?)?;
                vec!["string", "list"]
            }
            _ => receiver
                .into_iter()
                .chain(&call.args)
                .map(|it| self.node(it, depth))
                .collect::<Result<_, _>>()?,
        };
        signatures::result(&name, &types).ok_or_else(|| match types.split_first() {
            _ if is_operator => {
                format!("the operator {} does not take ({})", shown.replace(['_', '@'], ""), types.join(", "))
            }
            Some((first, rest)) if receiver.is_some() => {
                format!("there is no method {first}{name}({})", rest.join(", "))
            }
            _ => format!("there is no function {name}({})", types.join(", ")),
        })
    }

    fn local(&self, name: &str) -> Option<Type> {
        self.locals.iter().rev().find(|(local, _)| *local == name).map(|(_, it)| *it)
    }

    /// Checks a variable and the fields that follow it, and records that they are read.
    fn path(&mut self, path: &[&str]) -> Result<Type, String> {
        let Some((root, fields)) = path.split_first() else { return Ok(DYN) };
        if let Some(local) = self.local(root) {
            return Ok(if fields.is_empty() { local } else { DYN });
        }
        let found = match (*root, fields) {
            (_, []) if TYPES.contains(root) => return Ok("type"),
            _ if !self.roots.contains(root) => {
                return Err(format!("there is no variable {root}; there are {}", self.roots.join(", ")));
            }
            ("variables", []) => "object",
            ("variables", [name, ..]) if !self.variables.contains(name) => {
                return Err(format!("variables.{name} is not defined before this expression"));
            }
            ("workspace", [field, ..]) if !["name", "path", "type"].contains(field) => {
                return Err(format!("workspace has name, path and type, but no {field}"));
            }
            ("request", [field, ..]) if !REQUEST_FIELDS.contains(field) => {
                return Err(format!("request has {}, but no {field}", REQUEST_FIELDS.join(", ")));
            }
            ("request", _) => {
                request_type(fields).ok_or_else(|| format!("there is no field {}", path.join(".")))?
            }
            _ => DYN,
        };
        self.reads.push(path.join("."));
        Ok(found)
    }
}

fn request_type(fields: &[&str]) -> Option<Type> {
    Some(match fields {
        [] | ["kind" | "resource" | "userInfo"] => "object",
        [_] | ["kind", "group" | "version" | "kind"] | ["resource", "group" | "version" | "resource"] => {
            "string"
        }
        ["userInfo", "username" | "uid"] => "string",
        ["userInfo", "groups"] | ["userInfo", "extra", _] => "list",
        ["userInfo", "extra"] => "map",
        _ => return None,
    })
}

/// If the node is only a variable and its fields, returns their names, and whether any is selected with `.?`.
fn path_of(mut expr: &Expr) -> Option<(Vec<&str>, bool)> {
    let (mut path, mut is_optional) = (Vec::new(), false);
    while path.len() <= MAX_DEPTH {
        let (operand, field) = match expr {
            Expr::Ident(name) => {
                path.insert(0, name.as_str());
                return Some((path, is_optional));
            }
            Expr::Select(select) => (&*select.operand, select.field.as_str()),
            Expr::Call(CallExpr { func_name, args, .. }) if func_name == operators::OPT_SELECT => {
                is_optional = true;
                (args.first()?, constant_text(args.get(1)?)?)
            }
            _ => return None,
        };
        path.insert(0, field);
        expr = &operand.expr;
    }
    None
}

/// The text of a string literal.
pub fn constant_text(node: &IdedExpr) -> Option<&str> {
    if let Expr::Literal(LiteralValue::String(text)) = &node.expr { Some(text.inner()) } else { None }
}
