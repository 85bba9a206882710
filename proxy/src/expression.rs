//! CEL: compiled with its names checked, and evaluated within a deadline. No I/O.

mod quantity;
mod tree;

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use cel::{Context, Env, ExecutionError, IdedExpr, Value, extensions, objects::Key};
use serde_json::Value as Json;
pub use tree::REQUEST_FIELDS;

const MAX_SOURCE: usize = 4_096;
/// Both recurse: the parser as deep as `MAX_SOURCE` allows, the interpreter as deep as `tree` does.
const PARSER_STACK: usize = 32 << 20;
const INTERPRETER_STACK: usize = 8 << 20;
/// For all expressions of one request together.
const DEADLINE: Duration = Duration::from_secs(2);
const MAX_MESSAGE: usize = 300;

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib().with_optional_support(true);
    for extension in [extensions::strings, extensions::lists, extensions::math, extensions::encoders] {
        env.add_extension(extension).expect("the extensions do not clash");
    }
    Arc::new(env)
});

pub struct Expression {
    tree: IdedExpr,
    /// Each variable with the fields that follow it, such as `object.spec.cores`.
    reads: Vec<String>,
}

/// The variables of one request.
pub struct Activation<'a> {
    context: Context<'a, 'a>,
    variables: HashMap<Key, Value>,
    deadline: Instant,
}

impl Expression {
    /// `variables` are the names that may follow `variables.`.
    pub fn compile(source: &str, variables: &[&str]) -> Result<Self, String> {
        if source.len() > MAX_SOURCE {
            return Err(format!("has more than {MAX_SOURCE} bytes; move parts of it into variables"));
        }
        apart(PARSER_STACK, || {
            let program = ENV.compile(source).map_err(|errors| match errors.errors.first() {
                Some(error) => format!("at {}:{} of the expression: {}", error.pos.0, error.pos.1, error.msg),
                None => "is not CEL".into(),
            })?;
            let mut tree = program.expression().clone();
            tree::prepare(&mut tree, variables).map(|reads| Self { tree, reads })
        })?
    }

    /// Whether it may read this variable, or this field of it.
    pub fn reads(&self, variable: &str, field: Option<&str>) -> bool {
        self.reads.iter().any(|path| {
            let mut path = path.split('.');
            path.next() == Some(variable) && path.next().zip(field).is_none_or(|(own, field)| own == field)
        })
    }

    /// The first field of the object that it reads, as far down as it goes.
    pub fn field(&self) -> Option<&str> {
        let mut fields = self
            .reads
            .iter()
            .filter_map(|path| path.strip_prefix("object.").or(path.strip_prefix("oldObject.")));
        let first = fields.next()?;
        Some(fields.fold(first, |best, next| {
            if next.strip_prefix(best).is_some_and(|rest| rest.starts_with('.')) { next } else { best }
        }))
    }
}

impl Activation<'_> {
    /// Blocks until `work` is done.
    pub fn with<T: Send>(
        variables: &[(&str, &Json)],
        work: impl FnOnce(&mut Activation<'_>) -> T + Send,
    ) -> Result<T, String> {
        apart(INTERPRETER_STACK, || {
            let (mut context, deadline) = (Context::with_env(ENV.clone()), Instant::now() + DEADLINE);
            let in_time = move || match Instant::now() < deadline {
                true => Ok(true),
                false => Err(ExecutionError::InternalError("out of time".into())),
            };
            context
                .add_function(tree::IN_TIME, in_time)
                .and_then(|()| quantity::declare(&mut context))
                .expect("the names are new");
            for (name, value) in variables {
                context.add_variable_from_value(*name, convert(value));
            }
            work(&mut Activation { context, variables: HashMap::new(), deadline })
        })
    }

    /// Replaces `variables`. One that fails is left out, so that only its use is an error.
    pub fn define<'e>(&mut self, variables: impl IntoIterator<Item = (&'e str, &'e Expression)>) {
        self.variables.clear();
        self.context.add_variable_from_value("variables", self.variables.clone());
        for (name, expression) in variables {
            if let Ok(value) = self.evaluate(expression) {
                self.variables.insert(name.into(), value);
                self.context.add_variable_from_value("variables", self.variables.clone());
            }
        }
    }

    pub fn holds(&self, expression: &Expression) -> Result<bool, String> {
        match self.evaluate(expression)? {
            Value::Bool(holds) => Ok(holds),
            other => Err(format!("it gives a {}, not a bool", other.type_of())),
        }
    }

    pub fn text(&self, expression: &Expression) -> Option<String> {
        let Ok(Value::String(text)) = self.evaluate(expression) else { return None };
        Some(text.to_string()).filter(|text| !text.trim().is_empty())
    }

    fn evaluate(&self, expression: &Expression) -> Result<Value, String> {
        let outcome = self.context.resolve(&expression.tree);
        // `||` and `exists` can swallow the error that said so.
        if Instant::now() >= self.deadline {
            return Err(format!("the rules took more than {DEADLINE:?}"));
        }
        outcome.map_err(|error| error.to_string().chars().take(MAX_MESSAGE).collect())
    }
}

/// On a thread with a large stack, where a panic is an error.
fn apart<T: Send>(stack: usize, work: impl FnOnce() -> T + Send) -> Result<T, String> {
    std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().name("cel".into()).stack_size(stack).spawn_scoped(scope, work);
        thread
            .map_err(|error| format!("cannot start a thread: {error}"))?
            .join()
            .map_err(|_| "the CEL interpreter failed".into())
    })
}

/// Through serde, positive integers would be `uint`, and `replicas + 1` an error.
fn convert(json: &Json) -> Value {
    match json {
        Json::Null => Value::Null,
        Json::Bool(value) => Value::Bool(*value),
        Json::Number(number) => {
            number.as_i64().map_or_else(|| Value::Float(number.as_f64().unwrap_or(f64::NAN)), Value::Int)
        }
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => Value::List(Arc::new(items.iter().map(convert).collect())),
        Json::Object(fields) => fields
            .iter()
            .map(|(key, value)| (Key::from(key.as_str()), convert(value)))
            .collect::<HashMap<_, _>>()
            .into(),
    }
}

#[cfg(test)]
mod tests;
