//! Field selectors on an object's name and namespace, which every type supports.

/// Each requirement is a field, whether it has to equal the value or differ from it, and the value.
#[derive(Default)]
pub struct FieldSelector(Vec<(Field, bool, String)>);

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Name,
    Namespace,
}

impl FieldSelector {
    /// `None` for what only the server can evaluate or refuse: another field, an escape or bad syntax.
    pub fn parse(text: &str, is_namespaced: bool) -> Option<Self> {
        let requirement = |term: &str| {
            let (field, rest) = match term.strip_prefix("metadata.namespace") {
                Some(rest) => (Some(Field::Namespace).filter(|_| is_namespaced)?, rest),
                None => (Field::Name, term.strip_prefix("metadata.name")?),
            };
            let operator = ["!=", "==", "="].into_iter().find(|operator| rest.starts_with(operator))?;
            let value = &rest[operator.len()..];
            (!value.contains(['\\', '=', '/', '%'])).then(|| (field, operator != "!=", value.to_owned()))
        };
        text.split(',').map(requirement).collect::<Option<_>>().map(Self)
    }

    /// The name that every selected object has.
    pub fn name(&self) -> Option<&str> {
        let required = self.0.iter().find(|(field, is_equal, _)| *field == Field::Name && *is_equal);
        required.map(|(.., name)| name.as_str())
    }

    pub fn matches(&self, namespace: &str, name: &str) -> bool {
        let value_of = |field: Field| if field == Field::Name { name } else { namespace };
        self.0.iter().all(|(field, is_equal, value)| (value_of(*field) == value) == *is_equal)
    }
}
