//! Compiles and evaluates CEL with the meaning that it has in a ValidatingAdmissionPolicy. No I/O.
//!
//! The `cel` crate parses and interprets. `check` refuses unknown names and wrong types. `rewrite` then
//! sends each operation that the crate lacks, or evaluates differently from Kubernetes, to `library`.

mod check;
mod duration;
mod fields;
mod format;
mod library;
mod limits;
mod number;
mod pattern;
mod quantity;
mod re2;
mod rewrite;
mod signatures;
mod strings;
mod timestamp;
mod value;

use std::sync::Arc;

use cel::{Context, ExecutionError, Value};
pub use check::REQUEST_FIELDS;
pub use duration::parse as parse_duration;
use library::ENV;
use rewrite::Program;
use serde_json::Value as Json;
use value::{Boxed, Custom, Variables, Variant};

const MAX_SOURCE: usize = 4_096;
/// The parser recurses as deep as `MAX_SOURCE` bytes can nest.
const PARSER_STACK: usize = 32 << 20;
/// The interpreter recurses as deep as `check` lets an expression nest.
const INTERPRETER_STACK: usize = 8 << 20;
const MAX_ERROR_CHARS: usize = 300;
/// Kubernetes' limit on the result of a `messageExpression`.
const MAX_MESSAGE_BYTES: usize = 5 << 10;

pub struct Expression {
    program: Program,
    /// Each variable that is read, with the fields that follow it, such as `object.spec.cores`.
    reads: Vec<String>,
}

/// The variables of one request.
pub struct Activation<'a> {
    context: Context<'a, 'static>,
}

impl Expression {
    /// Compiles an expression of an admission rule. `variables` are the names that may follow `variables.`.
    pub fn compile(source: &str, variables: &[&str]) -> Result<Self, String> {
        Self::compile_with(source, &check::ADMISSION_ROOTS, variables)
    }

    /// Compiles an expression that reads only the variable `root`.
    pub fn compile_over(source: &str, root: &str) -> Result<Self, String> {
        Self::compile_with(source, &[root], &[])
    }

    fn compile_with(source: &str, roots: &[&str], variables: &[&str]) -> Result<Self, String> {
        if source.len() > MAX_SOURCE {
            return Err(format!("has more than {MAX_SOURCE} bytes; move parts of it into variables"));
        }
        on_own_thread(PARSER_STACK, || {
            let tree = ENV.parser().parse(source).map_err(|errors| match errors.errors.first() {
                Some(error) => format!("at {}:{} of the expression: {}", error.pos.0, error.pos.1, error.msg),
                None => "is not CEL".into(),
            })?;
            let reads = check::check(&tree, roots, variables)?;
            Ok(Self { program: Program::new(tree)?, reads })
        })?
    }

    /// Whether the expression may read this variable, or this field of the variable.
    pub fn reads(&self, variable: &str, field: Option<&str>) -> bool {
        self.reads.iter().any(|path| {
            let mut path = path.split('.');
            path.next() == Some(variable) && path.next().zip(field).is_none_or(|(own, field)| own == field)
        })
    }

    /// The fields of `object` and `oldObject` that the expression reads.
    pub fn fields(&self) -> impl Iterator<Item = &str> {
        self.reads.iter().filter_map(|path| path.strip_prefix("object.").or(path.strip_prefix("oldObject.")))
    }

    /// The first of its `fields`, extended to the deepest field read below it.
    pub fn field(&self) -> Option<&str> {
        let mut fields = self.fields();
        let first = fields.next()?;
        Some(fields.fold(first, |best, next| {
            if next.strip_prefix(best).is_some_and(|rest| rest.starts_with('.')) { next } else { best }
        }))
    }
}

impl Activation<'_> {
    /// Runs `work` with these variables, and blocks until it is done. All its evaluations share one deadline.
    pub fn with<T: Send>(
        variables: &[(&str, &Json)],
        work: impl FnOnce(&mut Activation<'_>) -> T + Send,
    ) -> Result<T, String> {
        on_own_thread(INTERPRETER_STACK, || {
            limits::start_clock();
            let mut context = Context::with_env(ENV.clone());
            for (name, json) in variables {
                context.add_variable_as_val(*name, value::from_json(json));
            }
            work(&mut Activation { context })
        })
    }

    /// Evaluates the entries of `variables`, in place of any earlier ones. If an entry fails, its error
    /// is raised only by the expressions that read it.
    pub fn define<'e>(&mut self, variables: impl IntoIterator<Item = (&'e str, &'e Expression)>) {
        // The results stay in memory together, so they share one allowance.
        limits::reset_memory();
        let mut defined = Variables::new();
        self.context.add_variable_as_val("variables", Box::new(Custom::Variables(defined.clone())));
        for (name, expression) in variables {
            let result = self.evaluate(expression).and_then(|value| {
                limits::charge(value::size(value.as_ref())).map_err(library::error).map(|()| value)
            });
            defined.insert(name.to_owned(), Arc::new(result));
            self.context.add_variable_as_val("variables", Box::new(Custom::Variables(defined.clone())));
        }
    }

    pub fn holds(&self, expression: &Expression) -> Result<bool, String> {
        let value = self.result(expression)?;
        match Variant::of(value.as_ref()) {
            Variant::Bool(holds) => Ok(holds),
            _ => Err(format!("it gives a {}, not a bool", value.get_type().name())),
        }
    }

    /// The result of a `messageExpression`. As in Kubernetes, there is none unless it is one line of text.
    pub fn text(&self, expression: &Expression) -> Option<String> {
        limits::reset_memory();
        let value = self.evaluate(expression).ok()?;
        let Variant::Text(text) = Variant::of(value.as_ref()) else { return None };
        let text = text.trim();
        ((1..=MAX_MESSAGE_BYTES).contains(&text.len()) && !text.contains('\n')).then(|| text.to_owned())
    }

    /// The result of an expression that gives a string, a list of strings or null. Empty strings are left out.
    pub fn strings(&self, expression: &Expression) -> Result<Vec<String>, String> {
        let value = self.result(expression)?;
        let items = match Variant::of(value.as_ref()) {
            Variant::List(items) => items.iter().map(|item| Variant::of(item.as_ref())).collect(),
            Variant::Null => Vec::new(),
            other => vec![other],
        };
        let text = |item| match item {
            Variant::Text("") => None,
            Variant::Text(text) => Some(Ok(text.to_owned())),
            _ => Some(Err("it gives neither a string nor a list of strings".to_owned())),
        };
        items.into_iter().filter_map(text).collect()
    }

    fn result(&self, expression: &Expression) -> Result<Boxed, String> {
        limits::reset_memory();
        self.evaluate(expression).map_err(|error| match error {
            ExecutionError::InternalError(message) => format!("{message:.MAX_ERROR_CHARS$}"),
            error => format!("{:.MAX_ERROR_CHARS$}", error.to_string()),
        })
    }

    fn evaluate(&self, Expression { program, .. }: &Expression) -> Result<Boxed, ExecutionError> {
        let mut scope = self.context.new_inner_scope();
        for (name, pattern) in &program.patterns {
            scope.add_variable_as_val(name, Box::new(Custom::Pattern(pattern.clone())));
        }
        let result = Value::resolve_val(&program.tree, &scope).map(|value| value.into_owned());
        // `||` and `exists` can discard the error that reported an exceeded limit.
        limits::check().map_err(library::error).and(result)
    }
}

/// Runs `work` on a new thread with a stack of this size. A panic in it becomes an error.
fn on_own_thread<T: Send>(stack: usize, work: impl FnOnce() -> T + Send) -> Result<T, String> {
    std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().name("cel".into()).stack_size(stack).spawn_scoped(scope, work);
        thread
            .map_err(|error| format!("cannot start a thread: {error}"))?
            .join()
            .map_err(|_| "the CEL interpreter failed".into())
    })
}

#[cfg(test)]
mod tests;
