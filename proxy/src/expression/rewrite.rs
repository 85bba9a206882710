//! Rewrites a checked tree for evaluation. It sends operations to `library`, adds checks of the limits,
//! and compiles or validates constant arguments.

use std::sync::Arc;

use cel::{
    Context, ExecutionError, IdedExpr, Value,
    common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, ListExpr, LiteralValue, operators},
};

use super::{
    check::constant_text,
    fields,
    library::{self, CALL, CHARGE, CHECK_LIMITS, ENV, FOLLOW},
    pattern::Pattern,
    timestamp,
};

/// The accumulator in the expansion of a macro such as `map`.
const ACCUMULATOR: &str = "@result";
/// The variable that `match_optional` binds.
const BOUND: &str = "@optional";
const CONVERSIONS: [&str; 7] = ["bool", "double", "duration", "int", "string", "timestamp", "uint"];

pub struct Program {
    pub tree: IdedExpr,
    /// The constant patterns, each with the variable that replaces it in the tree.
    pub patterns: Vec<(String, Arc<Pattern>)>,
}

impl Program {
    pub fn new(mut tree: IdedExpr) -> Result<Self, String> {
        let mut program = Self { tree: IdedExpr::default(), patterns: Vec::new() };
        program.rewrite(&mut tree)?;
        Ok(Self { tree, ..program })
    }

    fn rewrite(&mut self, node: &mut IdedExpr) -> Result<(), String> {
        match &mut node.expr {
            Expr::Call(call) => {
                for operand in call.target.as_deref_mut().into_iter().chain(&mut call.args) {
                    self.rewrite(operand)?;
                }
                *node = self.call(std::mem::take(call))?;
            }
            Expr::Select(select) => {
                self.rewrite(&mut select.operand)?;
                let step = if select.test { fields::TEST } else { fields::REQUIRED };
                *node = follow(std::mem::take(&mut select.operand), step, text(&select.field));
            }
            Expr::Comprehension(each) => {
                for part in [&mut each.iter_range, &mut each.accu_init, &mut each.loop_step, &mut each.result]
                {
                    self.rewrite(part)?;
                }
                *node = within_limits(std::mem::take(node));
            }
            Expr::List(list) => {
                // `map` appends lists of one element, so even a constant counts there.
                let may_accumulate = list.elements.len() == 1;
                list.elements.iter_mut().try_for_each(|item| self.element(item, may_accumulate))?;
            }
            Expr::Map(map) => {
                for entry in &mut map.entries {
                    if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                        self.element(&mut entry.key, false)?;
                        self.element(&mut entry.value, false)?;
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Rewrites a part of a list or map literal. The interpreter copies it, so it counts against the memory limit.
    fn element(&mut self, node: &mut IdedExpr, charge_constants: bool) -> Result<(), String> {
        self.rewrite(node)?;
        if charge_constants || !is_constant(node) {
            *node = own(CHARGE, [std::mem::take(node)]);
        }
        Ok(())
    }

    /// The call's operands are rewritten already.
    fn call(&mut self, mut call: CallExpr) -> Result<IdedExpr, String> {
        use std::mem::take;
        let name = call.func_name.as_str();
        match (name, call.target.as_deref_mut(), &mut call.args[..]) {
            (
                operators::LOGICAL_AND
                | operators::LOGICAL_OR
                | operators::LOGICAL_NOT
                | operators::CONDITIONAL,
                ..,
            ) => {
                return Ok(node(Expr::Call(call)));
            }
            // The interpreter appends in place only if it recognises this shape.
            (operators::ADD, _, [left, _]) if matches!(&left.expr, Expr::Ident(name) if name == ACCUMULATOR) =>
            {
                return Ok(node(Expr::Call(call)));
            }
            (operators::ADD, _, [left, right]) => {
                if let Some((left, right)) = constant_text(left).zip(constant_text(right)) {
                    return Ok(text(&format!("{left}{right}")));
                }
            }
            // Kubernetes does not evaluate the left side, so an error in it does not count.
            (operators::IN, _, [_, list]) if list.expr == Expr::List(ListExpr::default()) => {
                return Ok(node(Expr::Literal(LiteralValue::Boolean(false.into()))));
            }
            (operators::EQUALS | operators::NOT_EQUALS, _, [_, right])
                if matches!(own_name(right), Some("add" | "sub")) =>
            {
                return Err(
                    "Kubernetes cannot compare with the result of add() or sub(); use compareTo()".into()
                );
            }
            (operators::INDEX, _, [operand, key]) => {
                return Ok(follow(take(operand), fields::REQUIRED, take(key)));
            }
            (operators::OPT_INDEX | operators::OPT_SELECT, _, [operand, key]) => {
                return Ok(follow(take(operand), fields::OPTIONAL, take(key)));
            }
            // Unlike the crate, Kubernetes evaluates the alternative only if it is needed.
            ("or", Some(optional), [other]) => {
                return Ok(match_optional(take(optional), ident(BOUND), take(other)));
            }
            ("orValue", Some(optional), [other]) => {
                return Ok(match_optional(take(optional), on_bound("value"), take(other)));
            }
            ("matches", _, [.., source]) => {
                if let Some(pattern) = constant_text(source).map(Pattern::compile_constant).transpose()? {
                    let variable = format!("@pattern{}", self.patterns.len());
                    *source = ident(&variable);
                    self.patterns.push((variable, Arc::new(pattern)));
                }
            }
            (_, Some(_), [zone])
                if name.starts_with("get")
                    && constant_text(zone).and_then(timestamp::parse_zone).is_none() =>
            {
                return Err(format!(
                    "the time zone of {name}() must be a constant: 'UTC', or an offset such as '-08:00'"
                ));
            }
            _ => {}
        }
        if !name.starts_with("get") && !library::OPERATIONS.split(' ').any(|own| own == name) {
            let can_grow = matches!(name, "encode" | "quote");
            let call = within_limits(node(Expr::Call(call)));
            return Ok(if can_grow { own(CHARGE, [call]) } else { call });
        }
        let converts_a_constant = CONVERSIONS.contains(&name) && call.args.iter().all(is_constant);
        let rewritten = own(name, call.target.map(|target| *target).into_iter().chain(call.args));
        // Kubernetes refuses a constant that cannot be converted, as in `duration('1d')`.
        if converts_a_constant {
            Value::resolve_val(&rewritten, &Context::with_env(ENV.clone())).map_err(|error| match error {
                ExecutionError::InternalError(message) => message,
                error => error.to_string(),
            })?;
        }
        Ok(rewritten)
    }
}

/// Selects `key` from `operand`. If the operand is a chain of selections, the step is added to that chain.
fn follow(mut operand: IdedExpr, step: char, key: IdedExpr) -> IdedExpr {
    let is_chain = own_name(&operand) == Some(FOLLOW);
    if let Expr::Call(chain) = &mut operand.expr
        && is_chain
        && let Some(steps) = chain.args.get(2).and_then(constant_text)
    {
        // After an absent optional, Kubernetes does not evaluate the key, so an error in it does not count.
        if steps.contains(fields::OPTIONAL) && !matches!(key.expr, Expr::Literal(_) | Expr::Ident(_)) {
            return match_optional(operand, follow(ident(BOUND), step, key), ident(BOUND));
        }
        if chain.args.len() < library::MAX_ARGUMENTS && !steps.ends_with(fields::TEST) {
            chain.args[2] = text(&format!("{steps}{step}"));
            chain.args.push(key);
            return operand;
        }
    }
    own(FOLLOW, [operand, text(&step.to_string()), key])
}

/// Binds `optional` to `BOUND`, and evaluates one of two branches. A comprehension over nothing does the binding.
fn match_optional(optional: IdedExpr, if_present: IdedExpr, if_absent: IdedExpr) -> IdedExpr {
    node(Expr::Comprehension(Box::new(ComprehensionExpr {
        iter_range: node(Expr::List(ListExpr::default())),
        iter_var: String::new(),
        iter_var2: None,
        accu_var: BOUND.into(),
        accu_init: optional,
        loop_cond: ident(BOUND),
        loop_step: ident(BOUND),
        result: function(operators::CONDITIONAL, vec![on_bound("hasValue"), if_present, if_absent]),
    })))
}

fn on_bound(method: &str) -> IdedExpr {
    node(Expr::Call(CallExpr {
        func_name: method.into(),
        target: Some(Box::new(ident(BOUND))),
        args: Vec::new(),
    }))
}

/// Evaluates `inner` only while no limit is exceeded.
fn within_limits(inner: IdedExpr) -> IdedExpr {
    function(
        operators::CONDITIONAL,
        vec![own(CHECK_LIMITS, []), inner, node(Expr::Literal(LiteralValue::Null))],
    )
}

/// A call of an operation in `library`.
fn own(name: &str, args: impl IntoIterator<Item = IdedExpr>) -> IdedExpr {
    function(CALL, [text(name)].into_iter().chain(args).collect())
}

/// The operation's name, if `own` built the node.
fn own_name(node: &IdedExpr) -> Option<&str> {
    match &node.expr {
        Expr::Call(call) if call.func_name == CALL => call.args.first().and_then(constant_text),
        _ => None,
    }
}

fn is_constant(node: &IdedExpr) -> bool {
    matches!(node.expr, Expr::Literal(_))
}

fn function(name: &str, args: Vec<IdedExpr>) -> IdedExpr {
    node(Expr::Call(CallExpr { func_name: name.into(), target: None, args }))
}

fn ident(name: &str) -> IdedExpr {
    node(Expr::Ident(name.into()))
}

fn text(text: &str) -> IdedExpr {
    node(Expr::Literal(LiteralValue::String(text.to_owned().into())))
}

fn node(expr: Expr) -> IdedExpr {
    IdedExpr { id: 0, expr }
}
