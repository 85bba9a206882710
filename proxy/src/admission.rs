//! Judges writes: one engine behind two doors, `inline` and `webhook`.

mod classes;
mod inline;
mod presets;
mod rules;
pub mod webhook;

use std::sync::Arc;

use classes::Choices;
pub use classes::list_classes;
use rules::Rule;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::{
    api::{Status, status::Cause},
    catalog::Subject,
    config::{Config, Operation, Preset},
    metrics::METRICS,
    route::Judges,
};

/// So that slow rules leave cores for everything else.
static EVALUATIONS: Semaphore = Semaphore::const_new(2);
/// Of causes, and of warnings.
const MAX_FINDINGS: usize = 50;

pub struct Admission {
    rules: Vec<Arc<Rule>>,
}

/// The judges that a write does have in its workspace.
pub struct Panel {
    rules: Vec<Arc<Rule>>,
    presets: Vec<Preset>,
    choices: Option<Choices>,
}

/// A write as an AdmissionRequest describes it.
#[derive(Clone)]
struct Attempt {
    operation: Operation,
    /// The AdmissionRequest without its objects.
    request: Value,
    /// Null in a delete.
    object: Value,
    /// Null in a create, and where no judge reads it.
    old: Value,
}

#[derive(Default)]
struct Findings {
    causes: Vec<Cause>,
    warnings: Vec<String>,
}

impl Admission {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let rules = config.admission.rules.iter().map(|rule| Rule::compile(rule).map(Arc::new));
        Ok(Self { rules: rules.collect::<Result<_, _>>().map_err(anyhow::Error::msg)? })
    }

    pub async fn panel(&self, subject: &Subject<'_>, judges: &Judges) -> Result<Panel, Status> {
        let mut rules = Vec::new();
        for &index in &judges.rules {
            let applies = match &subject.config.admission.rules[index].workspaces {
                Some(selector) => subject.is_restricted_by(selector).await?,
                None => true,
            };
            rules.extend(applies.then(|| self.rules[index].clone()));
        }
        Ok(Panel {
            rules,
            presets: judges.presets.clone(),
            choices: Choices::of(subject, &judges.classes).await?,
        })
    }
}

impl Panel {
    fn validates(&self) -> bool {
        !self.rules.is_empty() || !self.presets.is_empty()
    }

    fn reads(&self, variable: &str, field: Option<&str>) -> bool {
        self.rules.iter().any(|rule| rule.reads(variable, field))
    }

    /// The inner `Err` is the refusal. Either way there may be warnings.
    async fn validate(
        &self,
        subject: &Subject<'_>,
        attempt: Attempt,
    ) -> Result<(Result<(), Status>, Vec<String>), Status> {
        let mut findings = Findings::default();
        for preset in &self.presets {
            presets::judge(*preset, subject, &attempt, &mut findings).await?;
        }
        let rules: Vec<Arc<Rule>> =
            self.rules.iter().filter(|rule| rule.operations.contains(&attempt.operation)).cloned().collect();
        let attempt = Arc::new(attempt);
        if !rules.is_empty() {
            let (workspace, attempt) = (self.describe_workspace(subject).await?, attempt.clone());
            let turn = EVALUATIONS.acquire().await;
            let judging = tokio::task::spawn_blocking(move || {
                let _turn = turn;
                rules::judge(&rules, &attempt, &workspace, &mut findings);
                findings
            });
            findings = judging
                .await
                .map_err(|error| Status::unavailable(format!("vwproxy's admission failed: {error}")))?;
        }
        let Findings { mut causes, mut warnings } = findings;
        causes.truncate(MAX_FINDINGS);
        warnings.truncate(MAX_FINDINGS);
        if !causes.is_empty() {
            return Ok((Err(attempt.refusal(&causes)), warnings));
        }
        METRICS.admissions.of(if warnings.is_empty() { "allowed" } else { "warned" }).inc();
        Ok((Ok(()), warnings))
    }

    /// What is refuted is left out, so that reading it is an error, which denies.
    async fn describe_workspace(&self, subject: &Subject<'_>) -> Result<Value, Status> {
        let (workspaces, mut described) = (&subject.catalog.workspaces, json!({}));
        if self.reads("workspace", None) {
            let workspace = workspaces.resolve(subject.workspace).await?;
            described["name"] = workspace.name.as_str().into();
            if let Ok(path) = &workspace.path {
                described["path"] = path.as_str().into();
                if self.reads("workspace", Some("type")) {
                    described["type"] = workspaces.type_of(&workspace).await?.unwrap_or_default().into();
                }
            }
        }
        Ok(described)
    }
}

impl Attempt {
    fn refusal(&self, causes: &[Cause]) -> Status {
        METRICS.admissions.of("denied").inc();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let kind = &self.request["kind"];
        Status::invalid_object(
            &text(&kind["group"]),
            &text(&kind["kind"]),
            &text(&self.request["name"]),
            causes,
        )
    }
}
