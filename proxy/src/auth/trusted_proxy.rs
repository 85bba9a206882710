//! Takes the user from the headers of a proxy in front of this one. No I/O.

use anyhow::Result;
use http::{HeaderMap, HeaderName};
use rustls::pki_types::CertificateDer;

use super::{certificate, user::User};
use crate::{api::query::unescape, config, tls::Roots};

pub struct TrustedProxy {
    pub ca: Roots,
    allowed_names: Vec<String>,
    username_headers: Vec<HeaderName>,
    group_headers: Vec<HeaderName>,
    extra_prefixes: Vec<HeaderName>,
}

impl TrustedProxy {
    pub fn new(keys: &config::TrustedProxy, ca: Roots) -> Result<Self> {
        let parse = |names: &[String]| names.iter().map(|name| name.parse()).collect::<Result<_, _>>();
        Ok(Self {
            ca,
            allowed_names: keys.allowed_names.clone(),
            username_headers: parse(&keys.username_headers)?,
            group_headers: parse(&keys.group_headers)?,
            extra_prefixes: parse(&keys.extra_header_prefixes)?,
        })
    }

    pub fn accepts(&self, chain: &[CertificateDer<'_>]) -> bool {
        let proxy = certificate::user_in(chain, &self.ca);
        proxy.is_ok_and(|proxy| self.allowed_names.is_empty() || self.allowed_names.contains(&proxy.name))
    }

    /// The user that the headers name, whoever has sent them.
    pub fn user_in(&self, headers: &HeaderMap) -> Option<User> {
        let text = |value: &http::HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let name = self
            .username_headers
            .iter()
            .filter_map(|name| headers.get(name))
            .find(|name| !name.is_empty())?;
        let extra = headers.iter().filter_map(|(name, value)| {
            let key = self.extra_key(name)?;
            Some((unescape(key).unwrap_or(key.into()).into_owned(), text(value)))
        });
        Some(User {
            name: text(name),
            groups: self.group_headers.iter().flat_map(|name| headers.get_all(name)).map(text).collect(),
            extra: extra.collect(),
        })
    }

    /// Removes those headers, since a server that trusts this proxy may read them too.
    pub fn remove_headers(&self, headers: &mut HeaderMap) {
        let names_user = |name: &&HeaderName| {
            self.username_headers.contains(name)
                || self.group_headers.contains(name)
                || self.extra_key(name).is_some()
        };
        for name in headers.keys().filter(names_user).cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
    }

    fn extra_key<'a>(&self, name: &'a HeaderName) -> Option<&'a str> {
        self.extra_prefixes.iter().find_map(|prefix| name.as_str().strip_prefix(prefix.as_str()))
    }
}
