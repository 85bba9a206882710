//! Evaluates the rules and presets that apply to one write.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    presets,
    request::{AdmissionRequest, Decision},
    rules::{self, Rule},
};
use crate::{
    api::Status,
    config::Preset,
    fair_semaphore::FairSemaphore,
    workspace::{Destination, Workspaces},
};

pub struct AdmissionChain<'a> {
    pub rules: Vec<Arc<Rule>>,
    pub presets: Vec<Preset>,
    pub to: &'a Destination,
    pub workspaces: &'a Workspaces,
    pub evaluations: &'a FairSemaphore,
}

impl AdmissionChain<'_> {
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty() && self.presets.is_empty()
    }

    /// Whether any rule may read this CEL variable, or this field of it.
    pub fn reads(&self, variable: &str, field: Option<&str>) -> bool {
        self.rules.iter().any(|rule| rule.reads(variable, field))
    }

    pub async fn evaluate(&self, request: AdmissionRequest) -> Result<Decision, Status> {
        let mut failures = Vec::new();
        for &preset in &self.presets {
            failures.extend(presets::evaluate(preset, &request, self.to, self.workspaces).await?);
        }
        let mut rules = self.rules.clone();
        rules.retain(|rule| rule.spec.matches.operations.contains(&request.operation));
        let request = Arc::new(request);
        if !rules.is_empty() {
            let (workspace, request) = (self.workspace_variable().await?, request.clone());
            let tenant = self.workspaces.canonical(self.to.workspace().unwrap_or_default()).await;
            let permit = self.evaluations.acquire(&tenant).await;
            let evaluating = tokio::task::spawn_blocking(move || {
                let _permit = permit;
                rules::evaluate(rules, &request, &workspace)
            });
            let failed = |error| Status::unavailable(format!("vwproxy's admission failed: {error}"));
            failures.extend(evaluating.await.map_err(failed)?);
        }
        Ok(request.decide(&failures, self.to))
    }

    /// CEL's `workspace`. A field that cannot be trusted is left out, so that reading it is an error.
    async fn workspace_variable(&self) -> Result<Value, Status> {
        let Some(name) = self.to.workspace().filter(|_| self.reads("workspace", None)) else {
            return Ok(json!({}));
        };
        let workspace = self.workspaces.resolve(name).await?;
        let mut variable = json!({"name": workspace.name});
        let Ok(path) = &workspace.path else { return Ok(variable) };
        variable["path"] = path.as_str().into();
        if self.reads("workspace", Some("type"))
            && let Some(name) = self
                .workspaces
                .type_of(&workspace)
                .await?
                .map_or(Some(String::new()), |it| it.verified.clone())
        {
            variable["type"] = name.into();
        }
        Ok(variable)
    }
}
