//! CEL rules, which behave like a ValidatingAdmissionPolicy. No I/O.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::Value;

use super::request::{AdmissionRequest, RuleFailure, WHOLE_OBJECT};
use crate::{
    api::status::Cause,
    config::{AdmissionRule, NamedExpression, Validation, ValidationAction},
    expression::{Activation, Expression},
};

/// Each list has the compiled expressions of the list of the same name in `spec`.
pub struct Rule {
    pub spec: AdmissionRule,
    match_conditions: Vec<Expression>,
    variables: Vec<Expression>,
    /// Each with its `messageExpression`.
    validations: Vec<(Expression, Option<Expression>)>,
}

/// Blocks. All rules share one deadline, so those that only warn run last and cannot make others fail.
pub fn evaluate(
    mut rules: Vec<Arc<Rule>>,
    request: &AdmissionRequest,
    workspace: &Value,
) -> Vec<RuleFailure> {
    rules.sort_by_key(|rule| rule.spec.action == ValidationAction::Warn);
    let AdmissionRequest { object, old, request, .. } = request;
    let variables = [("object", object), ("oldObject", old), ("request", request), ("workspace", workspace)];
    let evaluated =
        Activation::with(&variables, |scope| rules.iter().flat_map(|rule| rule.evaluate(scope)).collect());
    evaluated.unwrap_or_else(|error| {
        rules
            .iter()
            .map(|rule| rule.failure(WHOLE_OBJECT, &format!("cannot evaluate the rules: {error}")))
            .collect()
    })
}

impl Rule {
    pub fn compile(spec: &AdmissionRule) -> Result<Self, String> {
        let names: Vec<&str> = spec.variables.iter().map(|variable| variable.name.as_str()).collect();
        let compile = |source: &str| Expression::compile(source, &names);
        let named =
            |all: &[NamedExpression]| all.iter().map(|it| compile(&it.expression)).collect::<Result<_, _>>();
        let validation = |it: &Validation| {
            Ok((compile(&it.expression)?, it.message_expression.as_deref().map(compile).transpose()?))
        };
        Ok(Self {
            spec: spec.clone(),
            match_conditions: named(&spec.match_conditions)?,
            variables: named(&spec.variables)?,
            validations: spec.validations.iter().map(validation).collect::<Result<_, String>>()?,
        })
    }

    pub fn reads(&self, variable: &str, field: Option<&str>) -> bool {
        self.expressions().any(|it| it.reads(variable, field))
    }

    /// The fields of `object` and `oldObject` that the rule reads, such as `spec.cores`.
    pub fn fields(&self) -> BTreeSet<&str> {
        self.expressions().flat_map(Expression::fields).collect()
    }

    fn expressions(&self) -> impl Iterator<Item = &Expression> {
        let validations =
            self.validations.iter().flat_map(|(expression, message)| message.iter().chain([expression]));
        self.match_conditions.iter().chain(&self.variables).chain(validations)
    }

    /// As in Kubernetes, an expression that cannot be evaluated counts as a failure under the rule's action.
    fn evaluate(&self, scope: &mut Activation<'_>) -> Vec<RuleFailure> {
        // A false condition wins over one that cannot be evaluated.
        let conditions: Vec<_> =
            self.match_conditions.iter().map(|expression| scope.holds(expression)).collect();
        if conditions.contains(&Ok(false)) {
            return Vec::new();
        }
        if let Some((Err(error), it)) =
            conditions.iter().zip(&self.spec.match_conditions).find(|it| it.0.is_err())
        {
            return vec![self.failure(
                WHOLE_OBJECT,
                &format!("cannot evaluate the match condition {}: {error}", it.name),
            )];
        }
        scope.define(self.spec.variables.iter().map(|variable| variable.name.as_str()).zip(&self.variables));
        let validate = |(spec, (expression, message)): (&Validation, &(Expression, Option<Expression>))| {
            let source = || spec.expression.split_whitespace().collect::<Vec<_>>().join(" ");
            let message = match scope.holds(expression) {
                Ok(true) => return None,
                Ok(false) => (message.as_ref().and_then(|it| scope.text(it)).or(spec.message.clone()))
                    .unwrap_or_else(|| format!("failed expression: {}", source())),
                Err(error) => format!("cannot evaluate {:.200}: {error}", source()),
            };
            let field = spec.field_path.as_deref().or(expression.field()).unwrap_or(WHOLE_OBJECT);
            Some(self.failure(field.trim_start_matches('.'), &message))
        };
        self.spec.validations.iter().zip(&self.validations).filter_map(validate).collect()
    }

    fn failure(&self, field: &str, message: &str) -> RuleFailure {
        let AdmissionRule { name, action, .. } = &self.spec;
        let cause = Cause::invalid(field, format!("{message:.1000} (rule {name})"));
        RuleFailure { rule: ("admission.rules", name.clone()), action: *action, cause }
    }
}
