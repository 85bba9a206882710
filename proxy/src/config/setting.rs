//! Keys of the config that come from flags, and are added to those of the file.

use serde_json::Value;

use super::Report;

#[derive(Clone, Debug)]
pub struct Setting {
    /// The flag that gives the value. `None` for a default, which the file may replace.
    pub flag: Option<&'static str>,
    /// Such as `listen.address`.
    pub key: &'static str,
    pub value: Value,
}

/// Adds `settings` to the file's keys. A key that both a flag and the file set is an error, since either may guard something.
pub fn add_to(document: &mut Value, settings: &[Setting], report: &mut Report) {
    let is_in_file =
        |setting: &&Setting| document.pointer(&format!("/{}", setting.key.replace('.', "/"))).is_some();
    let (repeated, new): (Vec<_>, Vec<_>) = settings.iter().partition(is_in_file);
    for (flag, key) in repeated.into_iter().filter_map(|setting| Some((setting.flag?, setting.key))) {
        report.error(key, format!("{flag} sets this too; remove the key"));
    }
    for Setting { flag, key, value } in new {
        *key.split('.').fold(&mut *document, |parent, name| &mut parent[name]) = value.clone();
        flag.inspect(|flag| report.overridden(key, flag));
    }
}
