//! Parses and matches field selectors, for the reads in which the server does not apply them.

const NAME: &str = "metadata.name";
const NAMESPACE: &str = "metadata.namespace";

#[derive(Default)]
pub struct FieldSelector(Vec<Requirement>);

struct Requirement {
    field: String,
    /// Whether the field has to equal the value, or to differ from it.
    is_equal: bool,
    value: String,
}

impl FieldSelector {
    /// `None` for bad syntax.
    pub fn parse(text: &str) -> Option<Self> {
        let requirement = |term: &str| {
            let (field, rest) = term.split_once('=')?;
            let (field, is_equal, value) = match field.strip_suffix('!') {
                Some(field) => (field, false, rest),
                None => (field, true, rest.strip_prefix('=').unwrap_or(rest)),
            };
            Some(Requirement { field: field.to_owned(), is_equal, value: unescape(value)? })
        };
        terms(text).filter(|term| !term.is_empty()).map(requirement).collect::<Option<_>>().map(Self)
    }

    /// Whether it is on the name and the namespace alone, in a way that no server would refuse.
    pub fn is_on_keys(&self, is_namespaced: bool) -> bool {
        self.0.iter().all(|Requirement { field, value, .. }| {
            (field == NAME || field == NAMESPACE && is_namespaced) && !value.contains(['/', '%'])
        })
    }

    /// The name that every selected object has.
    pub fn name(&self) -> Option<&str> {
        self.0.iter().find(|it| it.field == NAME && it.is_equal).map(|it| it.value.as_str())
    }

    /// `other` gives the value of any field but the name and the namespace.
    pub fn matches(&self, namespace: &str, name: &str, other: impl Fn(&str) -> String) -> bool {
        self.0.iter().all(|Requirement { field, is_equal, value }| match field.as_str() {
            NAME => (name == value) == *is_equal,
            NAMESPACE => (namespace == value) == *is_equal,
            _ => (other(field) == *value) == *is_equal,
        })
    }
}

/// Splits a field selector at the commas that are not escaped.
pub fn terms(selector: &str) -> impl Iterator<Item = &str> {
    let mut is_escaped = false;
    selector.split(move |c| {
        let separates = c == ',' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        separates
    })
}

fn unescape(value: &str) -> Option<String> {
    let (mut chars, mut text) = (value.chars(), String::new());
    while let Some(c) = chars.next() {
        text.push(match c {
            '\\' => chars.next().filter(|escaped| matches!(escaped, '\\' | ',' | '='))?,
            '=' => return None,
            _ => c,
        });
    }
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_like_the_server() {
        let other = |field: &str| if field == "type" { r"a,b=\".to_owned() } else { String::new() };
        let matches = |text| FieldSelector::parse(text).map(|it| it.matches("ns", "one", other));
        for text in ["metadata.name==one,,metadata.namespace!=x", r"type=a\,b\=\\", "absent=", "absent!=x"] {
            assert_eq!(matches(text), Some(true), "{text}");
        }
        for text in ["metadata.name!=one", "metadata.name=one,type=a", "absent=x"] {
            assert_eq!(matches(text), Some(false), "{text}");
        }
        for text in ["type", "type=a=b", r"type=\a", r"type=a\"] {
            assert_eq!(matches(text), None, "{text}");
        }
    }
}
