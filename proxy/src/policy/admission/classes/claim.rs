//! Decides a claim's class from its new and its old state. No I/O.
//!
//! A manifest has the portable name (`standard`) where the stored claim has the full reference (`small`), so
//! applying it again looks like an edit. A label therefore records the portable name of the stored reference.

use serde_json::{Value, json};

use super::Choices;
use crate::api::{payload::set, status::Cause};

/// Where the portable name is recorded. It is a label, since kcp 0.26 drops annotations that a webhook adds on create.
const CLASS: [&str; 3] = ["metadata", "labels", "vwproxy/class"];
const LAST_APPLIED: [&str; 3] =
    ["metadata", "annotations", "kubectl.kubernetes.io/last-applied-configuration"];

#[derive(Debug, PartialEq)]
pub struct Fill {
    reference: Value,
    /// The portable name. `None` for a reference that the user has written in full.
    class: Option<String>,
}

/// The fields of a new or an old claim that concern its class.
struct ClaimState<'a> {
    object: &'a Value,
    /// The class reference, or null if it has no name.
    reference: &'a Value,
    policy: Option<&'a str>,
    class: Option<&'a str>,
}

impl Choices {
    /// Returns the reference and label to set, if any. `old` is null in a create. `written` is the object
    /// as the request body has it, if known.
    pub fn decide(&self, new: &Value, old: &Value, written: &Value) -> Result<Option<Fill>, Cause> {
        let (is_create, new, old) = (old.is_null(), self.read(new), self.read(old));
        let has_stored_class =
            !old.reference.is_null() && (!self.is_typed || name(old.reference, "kind").is_some());
        let kept = || Some(Fill { reference: old.reference.clone(), class: old.class.map(str::to_owned) });
        let new_policy = new.policy.filter(|_| new.policy != old.policy);
        let resolve = |path: &[String], class: &str, namespace: Option<&str>| {
            if has_stored_class
                && old.class == Some(class)
                && namespace.is_none_or(|_| namespace == name(old.reference, "namespace"))
            {
                return Ok(kept());
            }
            self.fill(class, namespace)
                .map(Some)
                .map_err(|message| Cause::invalid(&(path.join(".") + ".name"), message))
        };

        if new.reference.is_null() {
            let has_only_a_kind =
                !has_stored_class && name(at(new.object, &self.class_ref), "kind").is_some();
            return match (new_policy, new.policy) {
                _ if has_only_a_kind => Ok(None),
                (Some(policy), _) => resolve(&self.policy_ref, policy, None),
                _ if has_stored_class => Ok(kept()),
                // A claim from before its type had classes is left as it is.
                _ if !is_create && old.reference.is_null() || self.has_selector(new.object) => Ok(None),
                (None, Some(policy)) => resolve(&self.policy_ref, policy, None),
                (None, None) => {
                    let required = |message| Cause {
                        reason: "FieldValueRequired",
                        field: self.class_ref.join("."),
                        message,
                    };
                    resolve(&self.class_ref, self.default().map_err(required)?, None)
                }
            };
        }
        if new.reference == old.reference {
            return match (old.class, new_policy) {
                (Some(_), Some(policy)) => resolve(&self.policy_ref, policy, None),
                (Some(class), None) if new.class.is_none() && name(new.reference, "name") == Some(class) => {
                    Ok(kept())
                }
                _ => Ok(None),
            };
        }
        // Inline admission has already filled this in, and now the webhook sees the write.
        let is_filled = |class| {
            self.fill(class, name(new.reference, "namespace"))
                .is_ok_and(|fill| fill.reference == *new.reference)
        };
        if new.class != old.class && new.class.is_some_and(is_filled) {
            return Ok(None);
        }
        let Some((class, namespace)) = self.portable(&new, &old, at(written, &self.class_ref)) else {
            return Ok(new
                .class
                .filter(|_| new.class == old.class)
                .map(|_| Fill { reference: new.reference.clone(), class: None }));
        };
        match new.policy {
            Some(policy) if policy != class => {
                let message = format!(
                    "names another class than {}; give only one of the two",
                    self.class_ref.join(".")
                );
                Err(Cause::invalid(&self.policy_ref.join("."), message))
            }
            _ => resolve(&self.class_ref, class, namespace.as_deref()),
        }
    }

    /// The portable name in a changed reference, and the namespace that the user gave. `None` for a full reference.
    fn portable<'a>(
        &self,
        new: &ClaimState<'a>,
        old: &ClaimState<'_>,
        written: &Value,
    ) -> Option<(&'a str, Option<String>)> {
        let class = name(new.reference, "name")?;
        let is_known = self.meanings.contains_key(class) || old.class == Some(class);
        let given = |reference: &Value| Some((class, name(reference, "namespace").map(str::to_owned)));
        if !self.is_typed {
            let is_target = self.meanings.values().flatten().any(|meaning| meaning.name == class);
            return given(new.reference).filter(|_| is_known || !is_target && !self.has_selector(new.object));
        }
        if name(new.reference, "kind").is_none() {
            return given(new.reference);
        }
        // A patch or an apply of the name alone inherits the kind that the proxy has filled in.
        let is_inherited = |key: &str| new.reference[key] == old.reference[key];
        if old.class.is_none()
            || new.class != old.class
            || !is_inherited("kind")
            || !is_inherited("apiVersion")
            || name(written, "kind").is_some()
        {
            return None;
        }
        let last_applied = at(new.object, &LAST_APPLIED)
            .as_str()
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default();
        let written_forms = [at(&last_applied, &self.class_ref), written, &self.applied(new)];
        match written_forms.into_iter().find(|form| name(form, "name") == Some(class)) {
            Some(form) => given(form).filter(|_| name(form, "kind").is_none()),
            None => given(if is_inherited("namespace") { &Value::Null } else { new.reference })
                .filter(|_| is_known),
        }
    }

    fn fill(&self, class: &str, namespace: Option<&str>) -> Result<Fill, String> {
        let mut meaning = self.meaning(class)?.clone();
        match (&meaning.namespace, namespace) {
            (Some(own), Some(given)) if own != given => {
                return Err(format!(
                    "the class {class:?} is in the namespace {own:?}; leave the namespace out"
                ));
            }
            (None, given) => meaning.namespace = given.map(str::to_owned),
            _ => {}
        }
        Ok(Fill { reference: json!(meaning), class: Some(class.to_owned()) })
    }

    pub fn apply(&self, fill: Fill, claim: &mut Value) {
        set(claim, &self.class_ref, fill.reference);
        match (fill.class, claim.pointer_mut("/metadata/labels").and_then(Value::as_object_mut)) {
            (Some(class), _) => set(claim, &CLASS, class.into()),
            (None, labels) => drop(labels.map(|labels| labels.shift_remove(CLASS[2]))),
        }
    }

    /// Whether a server-side apply omits the class, and `manager` owns none of its fields, so the stored class stays.
    pub fn is_left_to_others(&self, applied: &Value, old: &Value, manager: &str) -> bool {
        let (new, held) = (self.read(applied), self.read(old));
        let omits_class = new.reference.is_null() && new.policy.is_none_or(|_| new.policy == held.policy);
        omits_class
            && !held.reference.is_null()
            && self.appliers(old).all(|(entry, _)| entry["manager"] != manager)
    }

    /// Reconstructs the reference as the last server-side apply wrote it, from the fields that the apply owns.
    fn applied(&self, new: &ClaimState<'_>) -> Value {
        let owned =
            self.appliers(new.object).map(|(_, fields)| fields).find(|fields| fields.get("f:name").is_some());
        let fields = new.reference.as_object().into_iter().flatten();
        fields
            .filter(|(key, _)| owned.is_some_and(|owned| owned.get(format!("f:{key}")).is_some()))
            .map(|(key, value)| (key, value.clone()))
            .collect()
    }

    /// The `managedFields` entries whose apply owns part of the reference, each with the fields that it owns there.
    fn appliers<'a>(&self, claim: &'a Value) -> impl Iterator<Item = (&'a Value, &'a Value)> {
        let path: Vec<String> = self.class_ref.iter().map(|key| format!("f:{key}")).collect();
        let entries = claim["metadata"]["managedFields"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|entry| entry["operation"] == "Apply");
        entries
            .map(move |entry| (entry, at(&entry["fieldsV1"], &path)))
            .filter(|(_, fields)| !fields.is_null())
    }

    /// Whether the claim has Crossplane's `classSelector` or `compositionSelector`, so Crossplane picks the class.
    fn has_selector(&self, claim: &Value) -> bool {
        let selector = self.class_ref.join(".").strip_suffix("Ref").map(|stem| format!("{stem}Selector"));
        selector.is_some_and(|path| !at(claim, &path.split('.').collect::<Vec<_>>()).is_null())
    }

    fn read<'a>(&self, object: &'a Value) -> ClaimState<'a> {
        let reference =
            Some(at(object, &self.class_ref)).filter(|reference| name(reference, "name").is_some());
        let policy = name(at(object, &self.policy_ref), "name");
        ClaimState {
            object,
            reference: reference.unwrap_or(&Value::Null),
            policy,
            class: at(object, &CLASS).as_str(),
        }
    }
}

fn at<'a, K: AsRef<str>>(root: &'a Value, path: &[K]) -> &'a Value {
    path.iter().fold(root, |parent, key| &parent[key.as_ref()])
}

fn name<'a>(reference: &'a Value, key: &str) -> Option<&'a str> {
    reference[key].as_str().filter(|text| !text.is_empty())
}
