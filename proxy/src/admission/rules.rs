//! CEL rules, in the form of a ValidatingAdmissionPolicy. No I/O.

use std::sync::Arc;

use serde_json::Value;

use super::{Attempt, Findings};
use crate::{
    api::status::Cause,
    config::{self, Operation, ValidationAction},
    expression::{Activation, Expression},
};

/// The field of a cause that is about none in particular.
const WHOLE: &str = "object";

pub struct Rule {
    name: String,
    pub operations: Vec<Operation>,
    action: ValidationAction,
    conditions: Vec<(String, Expression)>,
    variables: Vec<(String, Expression)>,
    validations: Vec<Validation>,
}

struct Validation {
    expression: Expression,
    source: String,
    message: Option<String>,
    message_expression: Option<Expression>,
    field: String,
}

impl Rule {
    pub fn compile(rule: &config::AdmissionRule) -> Result<Self, String> {
        let names: Vec<&str> = rule.variables.iter().map(|variable| variable.name.as_str()).collect();
        let compile = |source: &str| Expression::compile(source, &names);
        let named = |all: &[config::NamedExpression]| {
            all.iter()
                .map(|it| Ok((it.name.clone(), compile(&it.expression)?)))
                .collect::<Result<_, String>>()
        };
        let validation = |it: &config::Validation| {
            let expression = compile(&it.expression)?;
            Ok(Validation {
                field: it
                    .field_path
                    .as_deref()
                    .or(expression.field())
                    .unwrap_or(WHOLE)
                    .trim_start_matches('.')
                    .to_owned(),
                expression,
                source: it.expression.split_whitespace().collect::<Vec<_>>().join(" "),
                message: it.message.clone(),
                message_expression: it.message_expression.as_deref().map(compile).transpose()?,
            })
        };
        Ok(Self {
            name: rule.name.clone(),
            operations: rule.matches.operations.clone(),
            action: rule.action,
            conditions: named(&rule.match_conditions)?,
            variables: named(&rule.variables)?,
            validations: rule.validations.iter().map(validation).collect::<Result<_, String>>()?,
        })
    }

    pub fn reads(&self, variable: &str, field: Option<&str>) -> bool {
        let named = self.conditions.iter().chain(&self.variables).map(|(_, expression)| expression);
        let others =
            self.validations.iter().flat_map(|it| [&it.expression].into_iter().chain(&it.message_expression));
        named.chain(others).any(|expression| expression.reads(variable, field))
    }

    fn judge(&self, scope: &mut Activation<'_>, findings: &mut Findings) {
        let cause = |field: &str, message: &str| {
            Cause::invalid(field, format!("{message:.1000} (rule {})", self.name))
        };
        // A false condition wins over a failed one, as in Kubernetes.
        let conditions: Vec<_> =
            self.conditions.iter().map(|(name, expression)| (name, scope.holds(expression))).collect();
        if conditions.iter().any(|(_, holds)| *holds == Ok(false)) {
            return;
        }
        if let Some((name, Err(error))) = conditions.iter().find(|(_, holds)| holds.is_err()) {
            return findings
                .causes
                .push(cause(WHOLE, &format!("cannot evaluate the match condition {name}: {error}")));
        }
        scope.define(self.variables.iter().map(|(name, expression)| (name.as_str(), expression)));
        for Validation { expression, source, message, message_expression, field } in &self.validations {
            let message = match scope.holds(expression) {
                Ok(true) => continue,
                Ok(false) => {
                    let computed = message_expression.as_ref().and_then(|expression| scope.text(expression));
                    computed.or(message.clone()).unwrap_or_else(|| format!("failed expression: {source}"))
                }
                Err(error) => {
                    findings.causes.push(cause(field, &format!("cannot evaluate {source:.200}: {error}")));
                    continue;
                }
            };
            match self.action {
                ValidationAction::Deny => findings.causes.push(cause(field, &message)),
                ValidationAction::Warn if field == WHOLE => {
                    findings.warnings.push(cause(field, &message).message)
                }
                ValidationAction::Warn => findings.warnings.push(cause(field, &message).to_string()),
            }
        }
    }
}

/// Blocks.
pub fn judge(rules: &[Arc<Rule>], attempt: &Attempt, workspace: &Value, findings: &mut Findings) {
    let variables = [
        ("object", &attempt.object),
        ("oldObject", &attempt.old),
        ("request", &attempt.request),
        ("workspace", workspace),
    ];
    if let Err(error) =
        Activation::with(&variables, |scope| rules.iter().for_each(|rule| rule.judge(scope, findings)))
    {
        findings.causes.push(Cause::invalid(WHOLE, format!("cannot evaluate the rules: {error}")));
    }
}
