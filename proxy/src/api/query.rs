//! Parses query strings as the API server does, and writes them with every key and value escaped.

use std::{
    borrow::Cow,
    fmt::{self, Display, Write},
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, percent_decode_str, utf8_percent_encode};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b':');

/// Escapes one path segment or query value.
pub fn escape(text: &str) -> PercentEncode<'_> {
    utf8_percent_encode(text, RESERVED)
}

/// Percent-decodes once. Returns `None` for a `%` without two hex digits, which Go also rejects.
pub fn unescape(raw: &str) -> Option<Cow<'_, str>> {
    if !raw.contains('%') {
        return Some(raw.into());
    }
    let well_formed = raw
        .split('%')
        .skip(1)
        .all(|rest| rest.as_bytes().get(..2).is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit)));
    well_formed.then(|| percent_decode_str(raw).decode_utf8_lossy())
}

#[derive(Clone, Debug, Default)]
pub struct Query(Vec<(String, String)>);

impl Query {
    /// Parses a query without its `?`. Like Go, it drops a pair that has a `;` or an invalid escape.
    pub fn parse(raw: &str) -> Self {
        let decode = |part: &str| unescape(&part.replace('+', " ")).map(Cow::into_owned);
        let pairs = raw.split('&').filter(|pair| !pair.is_empty() && !pair.contains(';'));
        let pairs = pairs.filter_map(|pair| {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            Some((decode(key)?, decode(value)?))
        });
        Self(pairs.collect())
    }

    fn first(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    /// Returns the first value of `key`, unless it is empty.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.first(key).filter(|value| !value.is_empty())
    }

    /// Reads a boolean as the API server does: any value but `0` and `false` is true. Case is ignored, and
    /// Go's case folding also treats `ſ` as `s`.
    pub fn flag(&self, key: &str) -> Option<bool> {
        let value = self.first(key)?;
        Some(value != "0" && !value.replace('ſ', "s").eq_ignore_ascii_case("false"))
    }

    /// Returns a query with only these keys, each with its first value.
    pub fn only(&self, keys: &[&str]) -> Self {
        keys.iter()
            .filter_map(|key| Some((key, self.first(key)?)))
            .fold(Self::default(), |only, (key, value)| only.with(key, value))
    }

    pub fn and(mut self, other: &Self) -> Self {
        self.0.extend_from_slice(&other.0);
        self
    }

    pub fn with(mut self, key: &str, value: impl Display) -> Self {
        self.0.push((key.to_owned(), value.to_string()));
        self
    }
}

/// Writes the query with its leading `?`. An empty query writes nothing.
impl Display for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (key, value)) in self.0.iter().enumerate() {
            f.write_char(if index == 0 { '?' } else { '&' })?;
            write!(f, "{}={}", escape(key), escape(value))?;
        }
        Ok(())
    }
}

/// Returns the `metadata.name` that a field selector requires. RBAC checks `resourceNames` against that name.
pub fn selected_name(field_selector: &str) -> Option<&str> {
    let name = super::fields::terms(field_selector).find_map(|term| term.strip_prefix("metadata.name="))?;
    let name = name.strip_prefix('=').unwrap_or(name);
    (!name.is_empty() && !name.contains(['\\', '=', '/', '%'])).then_some(name)
}

/// Returns a field selector that matches only the object called `name`.
pub fn name_selector(name: &str) -> String {
    let name = name.replace('\\', "\\\\").replace(',', "\\,").replace('=', "\\=");
    format!("metadata.name={name}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn watch_is_read_as_the_server_reads_it() {
        let on = ["watch=1", "watch=True", "watch=", "watch", "watch=no", "watch=00", "watch=false+"];
        for raw in on.into_iter().chain(["%77atch=1", "watch=%zz&watch=1"]) {
            assert_eq!(Query::parse(raw).flag("watch"), Some(true), "{raw}");
        }
        for raw in ["watch=0", "watch=FALSE", "watch=%66alse", "watch=fal%C5%BFe", "watch=0&watch=1"] {
            assert_eq!(Query::parse(raw).flag("watch"), Some(false), "{raw}");
        }
        for raw in ["Watch=1", "watch=1;x=1", ""] {
            assert_eq!(Query::parse(raw).flag("watch"), None, "{raw}");
        }
    }

    #[test]
    fn a_value_cannot_add_a_parameter() {
        let hostile = "a&watch=1;+ #%/é";
        let written = Query::default().with("labelSelector", hostile).to_string();
        let read = Query::parse(&written[1..]);
        assert_eq!(read.get("labelSelector"), Some(hostile));
        assert_eq!(read.flag("watch"), None);
    }

    #[test]
    fn only_a_required_name_counts() {
        assert_eq!(selected_name("metadata.name=a"), Some("a"));
        assert_eq!(selected_name("x=y,metadata.name==a"), Some("a"));
        assert_eq!(selected_name("metadata.name!=a"), None);
        assert_eq!(selected_name(r"metadata.namespace!=b\,metadata.name=a"), None);
        assert_eq!(selected_name(&name_selector("a,metadata.name=b")), None);
    }
}
