//! The `X-Remote-*` headers, in which a front proxy names the user that it has authenticated.

use http::{HeaderMap, HeaderName};

pub const REMOTE_USER: HeaderName = HeaderName::from_static("x-remote-user");
pub const REMOTE_GROUP: HeaderName = HeaderName::from_static("x-remote-group");
pub const REMOTE_EXTRA: &str = "x-remote-extra-";

/// The names under which one server expects those headers.
pub struct UserHeaders {
    user: HeaderName,
    group: HeaderName,
    extra_prefix: HeaderName,
}

impl UserHeaders {
    /// `None` keeps the usual name.
    pub fn new(
        [user, group, extra_prefix]: [Option<&str>; 3],
    ) -> Result<Self, http::header::InvalidHeaderName> {
        Ok(Self {
            user: user.map_or(Ok(REMOTE_USER), str::parse)?,
            group: group.map_or(Ok(REMOTE_GROUP), str::parse)?,
            extra_prefix: extra_prefix.unwrap_or(REMOTE_EXTRA).parse()?,
        })
    }

    /// Renames the `X-Remote-*` headers, and drops what the caller has sent under the new names.
    pub fn rename(&self, headers: &HeaderMap) -> HeaderMap {
        let new_name = |name: &HeaderName| match name.as_str().strip_prefix(REMOTE_EXTRA) {
            Some(key) => format!("{}{key}", self.extra_prefix).parse().ok(),
            None if name == REMOTE_USER => Some(self.user.clone()),
            None if name == REMOTE_GROUP => Some(self.group.clone()),
            None if name == self.user || name == self.group => None,
            None => (!name.as_str().starts_with(self.extra_prefix.as_str())).then(|| name.clone()),
        };
        headers.iter().filter_map(|(name, value)| Some((new_name(name)?, value.clone()))).collect()
    }
}
