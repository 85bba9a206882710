//! Finds and replaces the URLs of kcp's virtual workspaces.

use std::borrow::Cow;

use serde_json::{Value, value::RawValue};

use super::{Fields, Malformed, write::write_text};

/// How many levels can surround an object: an event holds a Table, whose row holds the object.
const MAX_WRAPPERS: usize = 3;
const SHARD_URL: &str = "/spec/virtualWorkspaceURL";

/// The published URLs in one object, Table, row or event, in the order in which they appear.
pub struct Endpoints<'a> {
    raw: &'a [u8],
    /// Each URL, decoded, and the slice of `raw` that holds it as a JSON string.
    urls: Vec<(Cow<'a, str>, &'a str)>,
}

impl<'a> Endpoints<'a> {
    pub fn find(raw: &'a [u8]) -> Result<Self, Malformed> {
        let mut endpoints = Self { raw, urls: Vec::new() };
        endpoints.search(&Fields::from_bytes(raw)?, MAX_WRAPPERS)?;
        endpoints.urls.sort_by_key(|(_, text)| text.as_ptr());
        Ok(endpoints)
    }

    pub fn urls(&self) -> impl Iterator<Item = &str> {
        self.urls.iter().map(|(url, _)| &**url)
    }

    /// Writes the JSON with its URLs replaced. `replacements` has one entry for each of `urls`, and `None`
    /// keeps that URL. All other bytes are copied.
    pub fn write(&self, replacements: &[Option<String>], out: &mut Vec<u8>) {
        let mut copied = 0;
        for ((_, text), replacement) in self.urls.iter().zip(replacements) {
            if let Some(url) = replacement {
                let start = text.as_ptr() as usize - self.raw.as_ptr() as usize;
                out.extend_from_slice(&self.raw[copied..start]);
                write_text(out, url);
                copied = start + text.len();
            }
        }
        out.extend_from_slice(&self.raw[copied..]);
    }

    fn search(&mut self, fields: &Fields<'a>, wrappers: usize) -> Result<(), Malformed> {
        if let Some(wrappers) = wrappers.checked_sub(1) {
            for inner in fields.object("object")?.into_iter().chain(objects(fields, "rows")?) {
                self.search(&inner, wrappers)?;
            }
        }
        if let Some(spec) = fields.object("spec")? {
            self.urls.extend(spec.text("virtualWorkspaceURL")?.zip(spec.get("virtualWorkspaceURL")?));
        }
        // A `Status` object's `status` is a string, and has no URLs.
        let Some(status) = fields.get("status")?.filter(|status| status.starts_with('{')) else {
            return Ok(());
        };
        let status = Fields::parse(status)?;
        for entry in objects(&status, "endpoints")?.into_iter().chain(objects(&status, "virtualWorkspaces")?)
        {
            self.urls.extend(entry.text("url")?.zip(entry.get("url")?));
        }
        Ok(())
    }
}

/// The values that a Shard, or a patch of any kind, gives for `spec.virtualWorkspaceURL`.
pub fn written_shard_urls(body: &mut Value) -> Vec<&mut Value> {
    let Value::Array(operations) = body else { return body.pointer_mut(SHARD_URL).into_iter().collect() };
    let values = operations.iter_mut().filter_map(|operation| {
        let rest = SHARD_URL.strip_prefix(operation["path"].as_str()?)?;
        operation.get_mut("value")?.pointer_mut(rest)
    });
    values.collect()
}

fn objects<'a>(fields: &Fields<'a>, key: &'static str) -> Result<Vec<Fields<'a>>, Malformed> {
    let entries: Vec<&RawValue> = serde_json::from_str(fields.get(key)?.unwrap_or("[]"))?;
    entries.into_iter().map(|entry| Fields::parse(entry.get())).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_published_urls_change_in_every_wrapper() {
        let object = r#"{"spec":{"baseURL":"a","virtualWorkspaceURL" : "a"}, "status":{"virtualWorkspaces":[{"url":"\u0061"}],"endpoints":[{"url":"b"},{"url" : "a"}]}}"#;
        let expected = object.replace(r"\u0061", r#"x\""#).replace(r#" : "a""#, r#" : "x\"""#);
        for wrapper in
            ["@", r#"{"object":@}"#, r#"{"type":"ADDED","object":{"rows":[{"cells":["a"],"object":@}]}}"#]
        {
            let raw = wrapper.replace('@', object);
            let endpoints = Endpoints::find(raw.as_bytes()).unwrap();
            let replacements: Vec<_> =
                endpoints.urls().map(|url| (url == "a").then(|| "x\"".to_owned())).collect();
            let mut out = Vec::new();
            endpoints.write(&replacements, &mut out);
            assert_eq!(String::from_utf8(out).unwrap(), wrapper.replace('@', &expected));
        }
        assert_eq!(Endpoints::find(br#"{"kind":"Status","status":"Failure"}"#).unwrap().urls().count(), 0);
    }

    #[test]
    fn a_shards_url_is_found_in_every_form_of_write() {
        let spec = json!({"baseURL": "other", "virtualWorkspaceURL": "url"});
        let operation = |path: &str, value: &Value| json!({"op": "replace", "path": path, "value": value});
        for (mut body, expected) in [
            (json!({"spec": spec}), 1),
            (json!({"metadata": {"labels": {"virtualWorkspaceURL": "other"}}}), 0),
            (json!([operation("", &json!({"spec": spec})), operation("/spec", &spec)]), 2),
            (json!([operation(SHARD_URL, &json!("url")), operation("/spec/baseURL", &json!("other"))]), 1),
            (json!([operation("/spec/virtual", &json!("other")), {"op": "remove", "path": SHARD_URL}, 1]), 0),
        ] {
            assert_eq!(json!(written_shard_urls(&mut body)), json!(vec!["url"; expected]));
        }
    }
}
