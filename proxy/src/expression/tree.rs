//! Checks an expression's names, which cel leaves to run time, and makes it look at the clock.

use cel::{
    IdedExpr,
    common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, operators},
};

/// No expression can spell it.
pub const IN_TIME: &str = "@in_time";
const MAX_DEPTH: usize = 48;
const VARIABLES: [&str; 5] = ["object", "oldObject", "request", "workspace", "variables"];
/// What both doors of admission can say of a request.
pub const REQUEST_FIELDS: [&str; 7] =
    ["operation", "kind", "resource", "subResource", "name", "namespace", "userInfo"];
const TYPES: [&str; 10] =
    ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];
const NAMESPACES: [&str; 4] = ["base64", "math", "optional", "strings"];

/// `docs/admission.md` lists the same. `distinct` and `lists.range` are left out: one call of them cannot be stopped.
pub const FUNCTIONS: &str = "size contains startsWith endsWith matches bool bytes double dyn int string type uint \
    optional.of optional.ofNonZeroValue optional.none hasValue value or orValue \
    charAt format indexOf join lastIndexOf lowerAscii upperAscii replace split substring trim strings.quote \
    flatten reverse slice sort math.abs math.ceil math.floor math.round math.sign math.sqrt math.trunc \
    base64.encode base64.decode quantity isQuantity isGreaterThan isLessThan compareTo add sub asInteger \
    asApproximateFloat";

struct Walk<'a> {
    variables: &'a [&'a str],
    /// Those of the comprehensions around the node.
    locals: Vec<String>,
    reads: Vec<String>,
}

/// Returns each variable that is read, with the fields that follow it.
pub fn prepare(tree: &mut IdedExpr, variables: &[&str]) -> Result<Vec<String>, String> {
    let mut walk = Walk { variables, locals: Vec::new(), reads: Vec::new() };
    walk.node(tree, 0).map(|()| walk.reads)
}

impl Walk<'_> {
    fn node(&mut self, node: &mut IdedExpr, depth: usize) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err(format!("nests deeper than {MAX_DEPTH} levels; move parts of it into variables"));
        }
        if let Some(path) = path_of(&node.expr) {
            return self.read(path);
        }
        let depth = depth + 1;
        let may_be_slow = match &mut node.expr {
            Expr::Call(call) => self.call(call, depth)?,
            Expr::Comprehension(each) => {
                self.node(&mut each.iter_range, depth)?;
                let outer = self.locals.len();
                self.locals
                    .extend([&each.iter_var, &each.accu_var].into_iter().chain(&each.iter_var2).cloned());
                for part in [&mut each.accu_init, &mut each.loop_step, &mut each.result] {
                    self.node(part, depth)?;
                }
                self.locals.truncate(outer);
                true
            }
            Expr::Select(select) => return self.node(&mut select.operand, depth),
            Expr::List(list) => return list.elements.iter_mut().try_for_each(|item| self.node(item, depth)),
            Expr::Map(map) => {
                return map.entries.iter_mut().try_for_each(|entry| match &mut entry.expr {
                    EntryExpr::MapEntry(entry) => {
                        self.node(&mut entry.key, depth).and(self.node(&mut entry.value, depth))
                    }
                    EntryExpr::StructField(_) => Ok(()),
                });
            }
            Expr::Struct(it) => return Err(format!("the type {} is unknown", it.type_name)),
            _ => false,
        };
        if may_be_slow {
            let (id, inner) = (node.id, std::mem::take(node));
            let call = |name: &str, args| IdedExpr {
                id,
                expr: Expr::Call(CallExpr { func_name: name.into(), target: None, args }),
            };
            let never = IdedExpr { id, expr: Expr::Literal(LiteralValue::Null) };
            *node = call(operators::CONDITIONAL, vec![call(IN_TIME, Vec::new()), inner, never]);
        }
        Ok(())
    }

    /// Returns whether its time can grow with the object.
    fn call(&mut self, call: &mut CallExpr, depth: usize) -> Result<bool, String> {
        let mut name = call.func_name.clone();
        match call.target.as_deref_mut() {
            Some(IdedExpr { expr: Expr::Ident(space), .. })
                if NAMESPACES.contains(&space.as_str()) && !self.locals.contains(space) =>
            {
                name = format!("{space}.{name}");
            }
            Some(target) => self.node(target, depth)?,
            None => {}
        }
        // Operators, and what macros expand to, have names that cannot be written.
        let is_named = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '.');
        if is_named && !FUNCTIONS.split(' ').any(|known| known == name) {
            return Err(format!(
                "there is no function {name}(); docs/admission.md lists those that there are"
            ));
        }
        if let ("matches", Some(IdedExpr { expr: Expr::Literal(LiteralValue::String(pattern)), .. })) =
            (&*name, call.args.last())
            && let Err(error) = regex::Regex::new(pattern.inner())
        {
            let why =
                error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned();
            return Err(format!("{:?} is not a regular expression: {why}", pattern.inner()));
        }
        call.args.iter_mut().try_for_each(|argument| self.node(argument, depth))?;
        Ok(is_named || [operators::IN, operators::EQUALS, operators::NOT_EQUALS].contains(&name.as_str()))
    }

    fn read(&mut self, path: String) -> Result<(), String> {
        let mut segments = path.split('.');
        match (segments.next().unwrap_or_default(), segments.next()) {
            (root, _) if self.locals.iter().any(|local| local == root) || TYPES.contains(&root) => {
                return Ok(());
            }
            ("variables", Some(name)) if !self.variables.contains(&name) => {
                return Err(format!("variables.{name} is not defined before this expression"));
            }
            ("workspace", Some(field)) if !["name", "path", "type"].contains(&field) => {
                return Err(format!("workspace has name, path and type, but no {field}"));
            }
            ("request", Some(field)) if !REQUEST_FIELDS.contains(&field) => {
                return Err(format!("request has {}, but no {field}", REQUEST_FIELDS.join(", ")));
            }
            (root, _) if !VARIABLES.contains(&root) => {
                return Err(format!("there is no variable {root}; there are {}", VARIABLES.join(", ")));
            }
            _ => {}
        }
        self.reads.push(path);
        Ok(())
    }
}

/// `a.b.c`, if the node is nothing but a variable and its fields.
fn path_of(mut expr: &Expr) -> Option<String> {
    let mut fields = Vec::new();
    loop {
        expr = match expr {
            Expr::Ident(name) => {
                return Some(fields.iter().rev().fold(name.clone(), |path, field| format!("{path}.{field}")));
            }
            Expr::Select(select) => {
                fields.push(select.field.as_str());
                &select.operand.expr
            }
            Expr::Call(CallExpr { func_name, args, .. }) if func_name == operators::OPT_SELECT => {
                let [operand, IdedExpr { expr: Expr::Literal(LiteralValue::String(field)), .. }] = &args[..]
                else {
                    return None;
                };
                fields.push(field.inner());
                &operand.expr
            }
            _ => return None,
        };
        if fields.len() > MAX_DEPTH {
            return None;
        }
    }
}
