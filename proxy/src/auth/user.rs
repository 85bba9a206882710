//! A user that the proxy has authenticated, and the headers that name it to a server. No I/O.

use std::{collections::BTreeSet, sync::Arc};

use http::{HeaderMap, HeaderName, HeaderValue};
use k8s_openapi::api::authentication::v1::UserInfo;

use crate::{
    api::{REMOTE_EXTRA, REMOTE_GROUP, REMOTE_USER, query::escape},
    config::Config,
};

/// The extra by which an audit log tells one of a user's credentials from another.
pub const CREDENTIAL_ID: &str = "authentication.kubernetes.io/credential-id";
/// The most groups and extras of one user.
const MAX_VALUES: usize = 10_000;

#[derive(Default)]
pub struct User {
    pub name: String,
    pub groups: Vec<String>,
    /// A key occurs once for each of its values.
    pub extra: Vec<(String, String)>,
}

/// A user as `X-Remote-*` headers, after the `GroupFilter`.
pub type RelayedUser = Arc<HeaderMap>;

/// `dropGroups` and `passOnGroups`.
#[derive(Clone, Default)]
pub struct GroupFilter {
    dropped: Vec<String>,
    passed_on: Vec<String>,
}

impl GroupFilter {
    pub fn of(config: &Config) -> Self {
        let keys = config.request_header();
        keys.map_or_else(Self::default, |keys| Self {
            dropped: keys.drop_groups.clone(),
            passed_on: keys.pass_on_groups.clone(),
        })
    }

    /// The only way from a `User` to headers, so that no method of authentication skips the filter.
    pub fn relay(&self, user: &User) -> Result<RelayedUser, String> {
        if user.name.is_empty() || user.groups.len() + user.extra.len() > MAX_VALUES {
            return Err(format!("its user has no name, or more than {MAX_VALUES} groups and extras"));
        }
        let mut groups: BTreeSet<&str> =
            user.groups.iter().map(String::as_str).filter(|it| !it.is_empty()).collect();
        if user.name != "system:anonymous" && !groups.contains("system:unauthenticated") {
            groups.insert("system:authenticated");
        }
        let mut headers = HeaderMap::from_iter([(REMOTE_USER, header_value(&user.name)?)]);
        for group in groups.into_iter().filter(|group| self.passes(group)) {
            headers.append(REMOTE_GROUP, header_value(group)?);
        }
        for (key, value) in &user.extra {
            let name = HeaderName::try_from(format!("{REMOTE_EXTRA}{}", escape(key)).replace(':', "%3a"));
            headers.append(name.map_err(|_| "the key of an extra is too long")?, header_value(value)?);
        }
        Ok(Arc::new(headers))
    }

    pub fn passes(&self, group: &str) -> bool {
        let matches = |pattern: &String| {
            pattern.strip_suffix('*').map_or(group == pattern, |start| group.starts_with(start))
        };
        !self.dropped.iter().any(matches) && (self.passed_on.is_empty() || self.passed_on.iter().any(matches))
    }
}

/// Refuses surrounding spaces: servers trim them, so " system:masters" would get past `dropGroups`.
fn header_value(text: &str) -> Result<HeaderValue, &'static str> {
    let value = HeaderValue::from_bytes(text.as_bytes()).ok().filter(|_| text.trim() == text);
    value
        .ok_or("its user's name, a group or an extra has a control character, or starts or ends with a space")
}

impl From<UserInfo> for User {
    fn from(info: UserInfo) -> Self {
        let extra = info.extra.into_iter().flatten();
        Self {
            name: info.username.unwrap_or_default(),
            groups: info.groups.unwrap_or_default(),
            extra: extra
                .flat_map(|(key, values)| values.into_iter().map(move |value| (key.clone(), value)))
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn groups_of(dropped: &[&str], passed_on: &[&str], groups: &[&str]) -> Result<String, String> {
        let own = |texts: &[&str]| texts.iter().map(|text| (*text).to_owned()).collect();
        let user = User { name: "ann".into(), groups: own(groups), extra: Vec::new() };
        let headers = GroupFilter { dropped: own(dropped), passed_on: own(passed_on) }.relay(&user)?;
        Ok(headers.get_all(REMOTE_GROUP).iter().map(|it| it.to_str().unwrap()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn dropping_wins_over_passing_on() {
        assert_eq!(groups_of(&[], &[], &["b", "a", "", "b"]).unwrap(), "a b system:authenticated");
        assert_eq!(
            groups_of(&["ab", "c*"], &["a*", "c", "d"], &["a", "ab", "abc", "c", "d", "de"]).unwrap(),
            "a abc d"
        );
    }

    #[test]
    fn no_spelling_of_a_dropped_group_reaches_a_server() {
        for group in [
            " masters",
            "masters ",
            "masters\t",
            "\u{a0}masters",
            "a\r\nx-remote-group: masters",
            "masters\0",
        ] {
            assert!(groups_of(&["masters"], &[], &[group]).is_err(), "{group:?}");
        }
    }
}
