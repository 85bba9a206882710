//! Turns the claims of a verified ID token into a user, by the rules of an API server. No I/O.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};

use super::issuer_spec::{ClaimMapping, IssuerSpec, Rule};
use crate::{
    auth::user::{CREDENTIAL_ID, User},
    expression::{Activation, Expression},
};

pub struct ClaimRules {
    required: Vec<(String, String)>,
    /// Each expression that has to hold, with its message.
    on_claims: Vec<(Expression, String)>,
    on_user: Vec<(Expression, String)>,
    username: Source,
    groups: Option<Source>,
    uid: Option<Source>,
    extra: Vec<(String, Source)>,
}

/// Where a field of the user comes from.
enum Source {
    Claim { name: String, prefix: String },
    Expression(Expression),
}

impl ClaimRules {
    pub fn compile(spec: &IssuerSpec) -> Result<Self> {
        let mappings = &spec.claim_mappings;
        let (required, on_claims): (Vec<_>, Vec<_>) =
            spec.claim_validation_rules.iter().partition(|rule| !rule.claim.is_empty());
        ensure!(
            required.iter().all(|rule| rule.expression.is_empty()),
            "a rule has both a claim and an expression"
        );
        for (key, mapping) in [("username", &mappings.username), ("groups", &mappings.groups)] {
            ensure!(
                mapping.claim.is_empty() || mapping.prefix.is_some(),
                "claimMappings.{key} needs a prefix, which may be \"\""
            );
        }
        let rule = |rule: &Rule, root| Ok((compile(&rule.expression, root)?, rule.message.clone()));
        let extra = mappings
            .extra
            .iter()
            .map(|it| Ok((it.key.clone(), Source::Expression(compile(&it.value_expression, "claims")?))));
        Ok(Self {
            required: required.iter().map(|rule| (rule.claim.clone(), rule.required_value.clone())).collect(),
            on_claims: on_claims.iter().map(|it| rule(it, "claims")).collect::<Result<_>>()?,
            on_user: spec.user_validation_rules.iter().map(|it| rule(it, "user")).collect::<Result<_>>()?,
            username: Source::of(&mappings.username)?
                .context("claimMappings.username needs a claim or an expression")?,
            groups: Source::of(&mappings.groups)?,
            uid: Source::of(&mappings.uid)?,
            extra: extra.collect::<Result<_>>()?,
        })
    }

    /// Blocks. An error says why the token is refused.
    pub fn user(&self, claims: &Value) -> Result<User, String> {
        if let Some((claim, _)) = self.required.iter().find(|(claim, value)| claims[claim] != *value) {
            return Err(format!("its claim {claim} lacks the required value"));
        }
        let is_email = matches!(&self.username, Source::Claim { name, .. } if name == "email");
        if is_email && claims.get("email_verified").is_some_and(|verified| *verified != true) {
            return Err("its email is not verified".into());
        }
        let (user, uid) = Activation::with(&[("claims", claims)], |scope| self.map(claims, scope))??;
        if !self.on_user.is_empty() {
            let mut extra = BTreeMap::<_, Vec<_>>::new();
            user.extra.iter().for_each(|(key, value)| extra.entry(key).or_default().push(value));
            let info = json!({"username": user.name, "uid": uid, "groups": user.groups, "extra": extra});
            Activation::with(&[("user", &info)], |scope| check(&self.on_user, scope))??;
        }
        Ok(user)
    }

    /// Returns the user and its UID, which only `userValidationRules` get to see.
    fn map(&self, claims: &Value, scope: &Activation<'_>) -> Result<(User, String), String> {
        check(&self.on_claims, scope)?;
        let one = |source: &Source, field| match (source.values(claims, scope)?.as_slice(), source) {
            (_, Source::Claim { name, .. }) if !claims[name].is_string() => {
                Err(format!("its claim {name} is missing, or is not text"))
            }
            ([value], _) => Ok(value.clone()),
            _ => Err(format!("it gives no single {field}")),
        };
        let mut user = User { name: one(&self.username, "username")?, ..User::default() };
        user.groups = self.groups.as_ref().map_or(Ok(Vec::new()), |groups| groups.values(claims, scope))?;
        user.extra.extend(
            claims["jti"]
                .as_str()
                .filter(|id| !id.is_empty())
                .map(|id| (CREDENTIAL_ID.into(), format!("JTI={id}"))),
        );
        for (key, source) in &self.extra {
            user.extra.extend(source.values(claims, scope)?.into_iter().map(|value| (key.clone(), value)));
        }
        Ok((user, self.uid.as_ref().map_or(Ok(String::new()), |uid| one(uid, "UID"))?))
    }
}

impl Source {
    fn of(ClaimMapping { claim, prefix, expression }: &ClaimMapping) -> Result<Option<Self>> {
        Ok(match (claim.is_empty(), expression.is_empty()) {
            (true, true) => None,
            (false, true) => {
                Some(Self::Claim { name: claim.clone(), prefix: prefix.clone().unwrap_or_default() })
            }
            (true, false) if prefix.is_none() => Some(Self::Expression(compile(expression, "claims")?)),
            _ => bail!("a mapping has an expression, and also a claim or a prefix"),
        })
    }

    fn values(&self, claims: &Value, scope: &Activation<'_>) -> Result<Vec<String>, String> {
        let (name, prefix) = match self {
            Self::Claim { name, prefix } => (name, prefix),
            Self::Expression(expression) => return scope.strings(expression).map_err(failed),
        };
        let values = match &claims[name] {
            // Fetching it would send a request to a URL that the token chooses.
            Value::Null if claims["_claim_names"].get(name).is_some() => {
                return Err(format!("its claim {name} is distributed, and vwproxy fetches no claim"));
            }
            Value::Null => &[][..],
            Value::Array(values) => values,
            value => std::slice::from_ref(value),
        };
        let text = |value: &Value| Some(format!("{prefix}{}", value.as_str()?));
        values.iter().map(text).collect::<Option<_>>().ok_or_else(|| format!("its claim {name} is not text"))
    }
}

fn compile(source: &str, root: &str) -> Result<Expression> {
    Expression::compile_over(source, root).map_err(|error| anyhow!("the expression {source:.200?}: {error}"))
}

fn check(rules: &[(Expression, String)], scope: &Activation<'_>) -> Result<(), String> {
    rules.iter().try_for_each(|(expression, message)| match scope.holds(expression).map_err(failed)? {
        true => Ok(()),
        false => Err(format!("a validation rule refuses it: {message:?}")),
    })
}

fn failed(error: String) -> String {
    format!("an expression fails on its claims: {error}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `<name> <groups>`, or why the claims are refused, under these keys of `authentication.oidc`.
    fn outcome(mut keys: Value, claims: Value) -> String {
        json_patch::merge(&mut keys, &json!({"issuerURL": "https://i", "clientID": "c"}));
        let rules = ClaimRules::compile(&IssuerSpec::of(&serde_json::from_value(keys).unwrap())).unwrap();
        rules.user(&claims).map_or_else(|why| why, |user| format!("{} {}", user.name, user.groups.join(",")))
    }

    #[test]
    fn the_keys_mean_what_an_api_servers_flags_mean() {
        let (email, groups) =
            (json!({"usernameClaim": "email"}), json!({"groupsClaim": "g", "groupsPrefix": "p:"}));
        for (keys, claims, expected) in [
            (&json!({}), json!({"sub": "a", "g": ["x"]}), "https://i#a "),
            (&json!({"usernamePrefix": "-"}), json!({"sub": "a"}), "a "),
            (&json!({}), json!({"sub": ["a"]}), "its claim sub is missing, or is not text"),
            (&email, json!({"email": "a@b"}), "a@b "),
            (&email, json!({"email": "a@b", "email_verified": true}), "a@b "),
            (&email, json!({"email": "a@b", "email_verified": "true"}), "its email is not verified"),
            (&groups, json!({"sub": "a", "g": ["x", "y"]}), "https://i#a p:x,p:y"),
            (
                &groups,
                json!({"sub": "a", "_claim_names": {"g": "src"}}),
                "its claim g is distributed, and vwproxy fetches no claim",
            ),
            (
                &json!({"requiredClaims": {"n": "1"}}),
                json!({"sub": "a", "n": 1}),
                "its claim n lacks the required value",
            ),
        ] {
            assert_eq!(outcome(keys.clone(), claims), expected, "{keys}");
        }
    }

    #[test]
    fn a_file_with_anything_that_would_be_ignored_is_refused() {
        for (change, cause) in [
            (json!({"issuer": {"egressSelectorType": "cluster"}}), "egressSelectorType"),
            (json!({"issuer": {"audiences": ["a", "b"]}}), "MatchAny"),
            (json!({"claimValidationRule": []}), "claimValidationRule"),
            (
                json!({"claimValidationRules": [{"claim": "a", "expression": "true"}]}),
                "both a claim and an expression",
            ),
            (json!({"claimValidationRules": [{"requiredValue": "a"}]}), "the expression"),
            (json!({"userValidationRules": [{"expression": "claims.a == 'b'"}]}), "no variable claims"),
            (json!({"claimMappings": {"username": {"prefix": null}}}), "needs a prefix"),
            (json!({"claimMappings": {"groups": {"expression": "claims.g.unknown()"}}}), "no function"),
        ] {
            let mut jwt = json!({"issuer": {"url": "https://i", "audiences": ["a"]}, "claimMappings": {"username": {"claim": "sub", "prefix": ""}}});
            json_patch::merge(&mut jwt, &change);
            let file = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AuthenticationConfiguration", "jwt": [jwt]});
            let compiled = IssuerSpec::all_in(file.to_string().as_bytes())
                .and_then(|specs| ClaimRules::compile(&specs[0]));
            let error = compiled.err().unwrap_or_else(|| panic!("{change} is accepted")).to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
