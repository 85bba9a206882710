//! Cuts an object down to the fields that a replica's `keep` lists.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::{Fields, Malformed, write::ObjectWriter};

const ALWAYS: [&[&str]; 7] = [
    &["apiVersion"],
    &["kind"],
    &["metadata", "name"],
    &["metadata", "namespace"],
    &["metadata", "uid"],
    &["metadata", "creationTimestamp"],
    &["metadata", "resourceVersion"],
];

/// What is kept of one value: all of it, or some of its members. A path that leads into a list applies to each item.
#[derive(Clone, Default)]
pub struct Keep {
    pub is_whole: bool,
    pub members: BTreeMap<String, Self>,
}

impl Keep {
    /// The fields at these paths, and those that identify an object.
    pub fn new<'a>(paths: impl IntoIterator<Item = &'a Vec<String>>) -> Self {
        let mut keep = Self::default();
        ALWAYS.iter().for_each(|path| keep.add(path.iter().copied()));
        paths.into_iter().for_each(|path| keep.add(path.iter().map(String::as_str)));
        keep
    }

    /// Whether all of the value at `path` is kept.
    pub fn covers<'a>(&self, path: impl IntoIterator<Item = &'a str>) -> bool {
        self.at(path).is_some_and(|keep| keep.is_whole)
    }

    /// What is kept of the value at `path`, if anything.
    pub fn at<'a>(&self, path: impl IntoIterator<Item = &'a str>) -> Option<&Self> {
        path.into_iter()
            .try_fold(self, |keep, key| if keep.is_whole { Some(keep) } else { keep.members.get(key) })
    }

    /// Returns the object with the kept fields only. Their bytes are unchanged.
    pub fn trim(&self, object: &[u8]) -> Result<Vec<u8>, Malformed> {
        let mut out = Vec::with_capacity(512);
        self.write_object(&Fields::from_bytes(object)?, &mut out).map(|_| out)
    }

    fn add<'a>(&mut self, path: impl Iterator<Item = &'a str>) {
        path.fold(self, |keep, key| keep.members.entry(key.to_owned()).or_default()).is_whole = true;
    }

    /// Returns whether it has written any kept field.
    fn write_object(&self, fields: &Fields<'_>, out: &mut Vec<u8>) -> Result<bool, Malformed> {
        let (mut object, mut has_field) = (ObjectWriter::new(out), false);
        for (key, value) in fields.iter() {
            let Some(keep) = self.members.get(key) else { continue };
            let mut part = Vec::new();
            // A parent with nothing kept in it is left out, since it would show that it has other fields.
            if keep.is_whole || keep.write_part(value, &mut part)? {
                object.key(key).extend_from_slice(if keep.is_whole { value.as_bytes() } else { &part });
                has_field = true;
            }
        }
        object.end();
        Ok(has_field)
    }

    fn write_part(&self, value: &str, out: &mut Vec<u8>) -> Result<bool, Malformed> {
        if value.starts_with('{') {
            return self.write_object(&Fields::parse(value)?, out);
        }
        let items: Vec<&RawValue> =
            if value.starts_with('[') { serde_json::from_str(value)? } else { Vec::new() };
        let mut has_field = false;
        for (index, item) in items.iter().filter(|item| item.get().starts_with('{')).enumerate() {
            out.push(if index == 0 { b'[' } else { b',' });
            has_field |= self.write_object(&Fields::parse(item.get())?, out)?;
        }
        out.push(b']');
        Ok(has_field)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_the_listed_fields_and_the_identity_stay() {
        let object = json!({
            "kind": "Price", "metadata": {"name": "a", "generation": 3, "labels": {"tier": "gold", "x": "no"}},
            "spec": {"tiers": [{"price": 1, "cost": "no"}, {"cost": "no"}, "no"], "notes": [{"x": "no"}], "size": "no"},
            "data": {"ca.crt": {"all": [1.0]}, "ca.key": "no"}, "status": {"margin": "no"},
        });
        let paths = json!([
            ["metadata", "labels", "tier"],
            ["spec", "tiers", "price"],
            ["spec", "notes", "text"],
            ["spec", "size", "unit"],
            ["data", "ca.crt"],
            ["data", "ca.crt", "all", "below"],
            ["status", "phase"],
        ]);
        let keep = Keep::new(&serde_json::from_value::<Vec<Vec<String>>>(paths).unwrap());
        let expected = json!({
            "kind": "Price", "metadata": {"name": "a", "labels": {"tier": "gold"}},
            "spec": {"tiers": [{"price": 1}, {}]}, "data": {"ca.crt": {"all": [1.0]}},
        });
        for text in [object.to_string(), format!("{object:#}")] {
            assert_eq!(
                serde_json::from_slice::<Value>(&keep.trim(text.as_bytes()).unwrap()).unwrap(),
                expected
            );
        }
        assert!(
            keep.covers(["data", "ca.crt", "x"])
                && !keep.covers(["data"])
                && !keep.covers(["status", "margin"])
        );
    }
}
