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

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.requirements.iter().map(|(key, _)| key.as_str())
    }

    /// The text of each requirement.
    pub fn terms(&self) -> impl Iterator<Item = &str> {
        terms(&self.text)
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
        let requirements = terms(text).map(requirement).collect::<Result<_, _>>()?;
        Ok(Self { text: text.trim_ascii().to_owned(), requirements })
    }
}

/// Rewrites a selector so that it matches as if no object had a label that `is_absent`. `None` matches everything.
pub fn as_if_absent(selector: String, is_absent: impl Fn(&str) -> bool) -> Option<String> {
    let on_absent = |term: &str| requirement(term).ok().filter(|(key, _)| is_absent(key));
    if !terms(&selector).any(|term| on_absent(term).is_some()) {
        return Some(selector);
    }
    let rewritten = terms(&selector).filter_map(|term| match on_absent(term) {
        None => Some(term.to_owned()),
        Some((_, Operator::DoesNotExist | Operator::NotIn(_))) => None,
        Some((key, _)) => Some(format!("{key},!{key}")),
    });
    Some(rewritten.collect::<Vec<_>>().join(",")).filter(|rewritten| !rewritten.is_empty())
}

fn terms(selector: &str) -> impl Iterator<Item = &str> {
    let mut in_set = false;
    let terms = selector.split(move |c| {
        in_set = (in_set || c == '(') && c != ')';
        c == ',' && !in_set
    });
    terms.map(str::trim_ascii)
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
    fn terms_on_an_absent_label_do_not_depend_on_its_value() {
        let stored =
            |key: &str| [("tier", "gold"), ("gone", "1")].iter().find(|it| it.0 == key).map(|it| it.1);
        for term in ["gone", "!gone", "gone=1", "gone!=1", "gone in (1,2)", "gone notin (1,2)", "gone>0"] {
            for text in [term.to_owned(), format!("tier in (a,gold), {term}"), format!("{term},tier=tin")] {
                let expected =
                    text.parse::<Selector>().unwrap().matches(|key| stored(key).filter(|_| key != "gone"));
                let rewritten = as_if_absent(text.clone(), |key| key == "gone");
                assert_eq!(
                    rewritten.is_none_or(|it| it.parse::<Selector>().unwrap().matches(stored)),
                    expected,
                    "{text}"
                );
            }
        }
    }

    #[test]
    fn rejects_incomplete_and_invalid_selectors() {
        for text in ["", "a,", "a in (b", "a in", "a: b", "a=b c", "!a=b", "a=b\0", "a>x"] {
            assert!(text.parse::<Selector>().is_err(), "{text:?}");
        }
    }
}
