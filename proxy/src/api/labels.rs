//! Parses and matches label selectors, for the reads in which the server does not apply them, such as a get.

use std::str::FromStr;

use super::names::{is_label_key, is_label_value};

#[derive(Clone, Debug)]
pub struct Selector {
    text: String,
    requirements: Vec<(String, Operator)>,
}

#[derive(Clone, Debug)]
enum Operator {
    Exists,
    DoesNotExist,
    In(Vec<String>),
    NotIn(Vec<String>),
    GreaterThan(i64),
    LessThan(i64),
}

impl Selector {
    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.requirements.iter().all(|(key, operator)| {
            let value = label(key);
            let listed = |values: &[String]| values.iter().any(|listed| Some(listed.as_str()) == value);
            let number = value.and_then(|value| value.parse::<i64>().ok());
            match operator {
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
                Operator::In(values) => listed(values),
                Operator::NotIn(values) => !listed(values),
                Operator::GreaterThan(bound) => number.is_some_and(|number| number > *bound),
                Operator::LessThan(bound) => number.is_some_and(|number| number < *bound),
            }
        })
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut in_set = false;
        let terms = text.split(|c| {
            in_set = (in_set || c == '(') && c != ')';
            c == ',' && !in_set
        });
        let requirements = terms.map(|term| requirement(term.trim_ascii())).collect::<Result<_, _>>()?;
        Ok(Self { text: text.trim_ascii().to_owned(), requirements })
    }
}

fn requirement(term: &str) -> Result<(String, Operator), String> {
    let malformed =
        || format!("{term:?} is not a label requirement such as key=value, key in (a,b), key or !key");
    let (key, operator) = match term.strip_prefix('!') {
        Some(key) => (key.trim_ascii(), Operator::DoesNotExist),
        None => {
            let (key, rest) = term.split_at(term.find([' ', '=', '!', '<', '>']).unwrap_or(term.len()));
            (key, parse_operator(rest.trim_ascii()).ok_or_else(malformed)?)
        }
    };
    if is_label_key(key) { Ok((key.to_owned(), operator)) } else { Err(malformed()) }
}

fn parse_operator(text: &str) -> Option<Operator> {
    let value = |text: &str| Some(text.trim_ascii().to_owned()).filter(|value| is_label_value(value));
    let set = |text: &str| -> Option<Vec<String>> {
        text.trim_ascii().strip_prefix('(')?.strip_suffix(')')?.split(',').map(value).collect()
    };
    let operator = ["==", "=", "!=", "in", "notin", ">", "<"].into_iter().find(|op| text.starts_with(op));
    let Some(operator) = operator else {
        return text.is_empty().then_some(Operator::Exists);
    };
    let operand = &text[operator.len()..];
    Some(match operator {
        "==" | "=" => Operator::In(vec![value(operand)?]),
        "!=" => Operator::NotIn(vec![value(operand)?]),
        "in" => Operator::In(set(operand)?),
        "notin" => Operator::NotIn(set(operand)?),
        ">" => Operator::GreaterThan(value(operand)?.parse().ok()?),
        _ => Operator::LessThan(value(operand)?.parse().ok()?),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_like_the_server() {
        let label = |key: &str| match key {
            "tier" => Some("gold"),
            "example.io/size" => Some("4"),
            _ => None,
        };
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(label);
        for text in ["tier", "!x", "tier = gold,x!=y", "tier in (a, gold),x notin(a)", "example.io/size>3"] {
            assert!(matches(text), "{text}");
        }
        for text in ["x", "x=", "!tier", "tier==gold,x", "tier notin (gold)", "example.io/size<4", "tier>1"] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn rejects_incomplete_and_invalid_selectors() {
        for text in ["", "a,", "a in (b", "a in", "a: b", "a=b c", "!a=b", "a=b\0", "a>x"] {
            assert!(text.parse::<Selector>().is_err(), "{text:?}");
        }
    }
}
