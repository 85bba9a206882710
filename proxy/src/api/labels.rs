//! Label selectors. Lists and watches leave them to the server; a get is matched here.

use std::str::FromStr;

use super::names::{is_label_key, is_label_value};

#[derive(Clone, Debug)]
pub struct Selector {
    text: String,
    requirements: Vec<(String, Test)>,
}

#[derive(Clone, Debug)]
enum Test {
    Exists,
    Absent,
    In(Vec<String>),
    NotIn(Vec<String>),
    Above(i64),
    Below(i64),
}

impl Selector {
    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.requirements.iter().all(|(key, test)| {
            let value = label(key);
            let listed = |values: &[String]| values.iter().any(|listed| Some(listed.as_str()) == value);
            let number = value.and_then(|value| value.parse::<i64>().ok());
            match test {
                Test::Exists => value.is_some(),
                Test::Absent => value.is_none(),
                Test::In(values) => listed(values),
                Test::NotIn(values) => !listed(values),
                Test::Above(bound) => number.is_some_and(|number| number > *bound),
                Test::Below(bound) => number.is_some_and(|number| number < *bound),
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

fn requirement(term: &str) -> Result<(String, Test), String> {
    let malformed =
        || format!("{term:?} is not a label requirement such as key=value, key in (a,b), key or !key");
    let (key, test) = match term.strip_prefix('!') {
        Some(key) => (key.trim_ascii(), Test::Absent),
        None => {
            let (key, rest) = term.split_at(term.find([' ', '=', '!', '<', '>']).unwrap_or(term.len()));
            (key, test(rest.trim_ascii()).ok_or_else(malformed)?)
        }
    };
    if is_label_key(key) { Ok((key.to_owned(), test)) } else { Err(malformed()) }
}

fn test(text: &str) -> Option<Test> {
    let value = |text: &str| Some(text.trim_ascii().to_owned()).filter(|value| is_label_value(value));
    let set = |text: &str| -> Option<Vec<String>> {
        text.trim_ascii().strip_prefix('(')?.strip_suffix(')')?.split(',').map(value).collect()
    };
    let operator = ["==", "=", "!=", "in", "notin", ">", "<"].into_iter().find(|op| text.starts_with(op));
    let Some(operator) = operator else {
        return text.is_empty().then_some(Test::Exists);
    };
    let operand = &text[operator.len()..];
    Some(match operator {
        "==" | "=" => Test::In(vec![value(operand)?]),
        "!=" => Test::NotIn(vec![value(operand)?]),
        "in" => Test::In(set(operand)?),
        "notin" => Test::NotIn(set(operand)?),
        ">" => Test::Above(value(operand)?.parse().ok()?),
        _ => Test::Below(value(operand)?.parse().ok()?),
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
    fn refuses_what_a_callers_selector_could_complete() {
        for text in ["", "a,", "a in (b", "a in", "a: b", "a=b c", "!a=b", "a=b\0", "a>x"] {
            assert!(text.parse::<Selector>().is_err(), "{text:?}");
        }
    }
}
