//! Kubernetes' quantities, such as `500m` and `2Gi`, in CEL.

use std::sync::Arc;

use cel::{Context, DeclarationError, ExecutionError, Value, extractors::This, objects::Opaque};

const NANOS: i128 = 1_000_000_000;

/// In billionths, which is as fine as Kubernetes keeps them.
#[derive(Debug, PartialEq, Eq)]
struct Quantity(i128);

impl Opaque for Quantity {
    fn runtime_type_name(&self) -> &str {
        "kubernetes.Quantity"
    }
}

type Outcome = Result<Value, ExecutionError>;
type Operation = fn(i128, i128) -> Outcome;

pub fn declare(context: &mut Context<'_, '_>) -> Result<(), DeclarationError> {
    context.add_function("isQuantity", |text: Arc<String>| parse(&text).is_some())?;
    context.add_function("quantity", |text: Arc<String>| made(parse(&text)))?;
    let binary: [(&str, Operation); 5] = [
        ("isGreaterThan", |a, b| Ok((a > b).into())),
        ("isLessThan", |a, b| Ok((a < b).into())),
        ("compareTo", |a, b| Ok(Value::Int(a.cmp(&b) as i64))),
        ("add", |a, b| made(a.checked_add(b))),
        ("sub", |a, b| made(a.checked_sub(b))),
    ];
    for (name, operation) in binary {
        context.add_function(name, move |This(own): This<Value>, other: Value| -> Outcome {
            operation(nanos(&own)?, nanos(&other)?)
        })?;
    }
    context.add_function("asApproximateFloat", |This(own): This<Value>| -> Outcome {
        Ok((nanos(&own)? as f64 / 1e9).into())
    })?;
    context.add_function("asInteger", |This(own): This<Value>| -> Outcome {
        let whole = Some(nanos(&own)?)
            .filter(|nanos| nanos % NANOS == 0)
            .and_then(|nanos| (nanos / NANOS).try_into().ok());
        whole.map(Value::Int).ok_or_else(|| error("it is not an integer"))
    })
}

fn made(nanos: Option<i128>) -> Outcome {
    Ok(Value::Opaque(Arc::new(Quantity(nanos.ok_or_else(|| error("it is not a quantity, or too large"))?))))
}

fn nanos(value: &Value) -> Result<i128, ExecutionError> {
    let nanos = match value {
        Value::Opaque(opaque) => opaque.downcast_ref::<Quantity>().map(|quantity| quantity.0),
        Value::Int(whole) => Some(i128::from(*whole) * NANOS),
        _ => None,
    };
    nanos.ok_or_else(|| error("expected a quantity"))
}

fn error(message: &str) -> ExecutionError {
    ExecutionError::function_error("quantity", message)
}

fn parse(text: &str) -> Option<i128> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (number, suffix) =
        unsigned.split_at(unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix);
    let (doublings, exponent) = match (
        position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]),
        position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]),
    ) {
        (Some(index), _) => (10 * (index as u32 + 1), 0),
        (_, Some(index)) => (0, 3 * index as i64 - 9),
        _ => (0, suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?.into()),
    };
    let digits = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(1 << doublings)?;
    let shift = exponent + 9 - fraction.len() as i64;
    let scale = 10_u128.checked_pow(shift.unsigned_abs().try_into().ok()?)?;
    // Kubernetes rounds up what is finer.
    let nanos =
        i128::try_from(if shift < 0 { digits.div_ceil(scale) } else { digits.checked_mul(scale)? }).ok()?;
    Some(if text.starts_with('-') { -nanos } else { nanos })
}
