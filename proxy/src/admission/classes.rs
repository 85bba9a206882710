//! What portable class names mean in one workspace.

mod claim;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::{
    api::{Response, Status, body, json_response},
    catalog::{Selected, Subject},
    config::{ClassReference, ClassesSpec},
};

/// Of one type of claim. More than one meaning or default is an ambiguity, which is an error where it is used.
pub struct Choices {
    class_ref: Vec<String>,
    policy_ref: Vec<String>,
    /// Whether a full reference has a kind.
    is_typed: bool,
    meanings: BTreeMap<String, Vec<ClassReference>>,
    defaults: BTreeSet<String>,
}

impl Choices {
    /// `candidates` are for one type of claim. `None` if none applies.
    pub async fn of(subject: &Subject<'_>, candidates: &[usize]) -> Result<Option<Self>, Status> {
        let (all, mut entries, mut applies) = (&subject.config.classes, Vec::new(), false);
        for &index in candidates {
            let selected = subject.selected_by(&all[index].workspaces).await?;
            entries.extend((selected == Selected::Yes).then_some(&all[index]));
            applies |= selected != Selected::No;
        }
        Ok(candidates.first().filter(|_| applies).map(|&index| Self::new(&all[index], all, &entries)))
    }

    fn new(like: &ClassesSpec, all: &[ClassesSpec], entries: &[&ClassesSpec]) -> Self {
        let mut meanings = BTreeMap::<String, Vec<ClassReference>>::new();
        for (name, choice) in entries.iter().flat_map(|entry| &entry.choices) {
            let known = meanings.entry(name.clone()).or_default();
            if !known.contains(choice) {
                known.push(choice.clone());
            }
        }
        let segments = |path: &str| path.split('.').map(str::to_owned).collect();
        let mut siblings =
            all.iter().filter(|other| other.claim == like.claim).flat_map(|other| other.choices.values());
        Self {
            class_ref: segments(&like.fields.class_ref),
            policy_ref: segments(&like.fields.policy_ref),
            is_typed: siblings.any(|choice| choice.kind.is_some()),
            meanings,
            defaults: entries.iter().filter_map(|entry| entry.default.clone()).collect(),
        }
    }

    fn meaning(&self, name: &str) -> Result<&ClassReference, String> {
        match self.meanings.get(name).map(Vec::as_slice) {
            Some([meaning]) => Ok(meaning),
            Some(_) => Err(format!(
                "vwproxy's classes give {name:?} several meanings in this workspace; its operator has to separate them"
            )),
            None => Err(format!("there is no class {:?}; {}", format!("{name:.253}"), self.offer())),
        }
    }

    fn default(&self) -> Result<&str, String> {
        match Vec::from_iter(&self.defaults)[..] {
            [name] => Ok(name),
            [] => Err(format!("name a class, since this workspace has no default; {}", self.offer())),
            _ => Err(format!(
                "vwproxy's classes have several defaults in this workspace, so name a class; {}",
                self.offer()
            )),
        }
    }

    fn offer(&self) -> String {
        match self.meanings.keys().map(String::as_str).collect::<Vec<_>>().join(", ") {
            names if names.is_empty() => "this workspace has no choices".into(),
            names => format!("the choices in this workspace are: {names}"),
        }
    }

    fn describe(&self, entry: &ClassesSpec) -> Value {
        let meanings = || self.meanings.keys().map(|name| (name, self.meaning(name)));
        let choices: BTreeMap<_, _> =
            meanings().filter_map(|(name, meaning)| Some((name, meaning.ok()?))).collect();
        let mut described = json!({"group": entry.claim.group, "resource": entry.claim.resource, "default": self.default().ok(), "choices": choices});
        let errors = meanings()
            .filter_map(|(_, meaning)| meaning.err())
            .chain(self.default().err().filter(|_| self.defaults.len() > 1));
        let errors: Vec<String> = errors.collect();
        if !errors.is_empty() {
            described["errors"] = errors.into();
        }
        described
    }
}

/// `/vwproxy/classes`, for anyone who may enter the workspace.
pub async fn list_classes(subject: &Subject<'_>, candidates: &[usize]) -> Result<Response, Status> {
    subject.let_in().await?;
    let (all, mut rest, mut claims) = (&subject.config.classes, candidates.to_vec(), Vec::new());
    while let Some(entry) = rest.first().map(|&index| &all[index]) {
        let same: Vec<usize> = rest.extract_if(.., |index| all[*index].claim == entry.claim).collect();
        claims.extend(Choices::of(subject, &same).await?.map(|choices| choices.describe(entry)));
    }
    Ok(json_response(body::full(format!("{:#}\n", json!({"claims": claims})))))
}
