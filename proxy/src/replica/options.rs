//! Parses the query options of a replica read, and validates them as the API server does.

use std::time::Duration;

use http::{HeaderMap, StatusCode};

use super::{
    ViewCursor,
    page::{Page, Token, server_token},
};
use crate::api::{
    Status,
    accept::Format,
    query::{Query, name_selector},
    request::{Resource, Verb},
};

pub struct Options {
    pub format: Format,
    pub include_object: IncludeObject,
    pub label_selector: Option<String>,
    pub field_selector: Option<String>,
    pub start: Start,
    /// Set for a list with `limit` or `continue`.
    pub page: Option<Box<Page>>,
    /// The query parameters that `start` was parsed from. They are forwarded to a source whose
    /// resourceVersions the proxy does not rewrite.
    pub versions: Query,
    pub bookmarks: bool,
    pub timeout: Option<Duration>,
    /// Set if the options are invalid. The other fields then hold their defaults.
    pub invalid: Option<Box<InvalidOptions>>,
}

pub struct InvalidOptions {
    pub status: Status,
    /// The parameters that may have caused the error. They are sent to the source, so that the client gets
    /// the API server's own message.
    pub query: Query,
}

#[derive(Clone, Copy, PartialEq)]
pub enum IncludeObject {
    None,
    Metadata,
    Object,
}

/// Where in the history a read starts.
#[derive(PartialEq)]
pub enum Start {
    /// The current state. A watch gets it as initial events.
    Current,
    /// The current state as initial events, followed by a bookmark that marks their end.
    WatchList,
    /// A watch with no initial events.
    Now,
    /// This resourceVersion, for a resumed watch, a later page, or a list with `resourceVersionMatch=Exact`.
    At(String),
}

impl Options {
    pub fn parse(resource: &Resource, query: &Query, headers: &HeaderMap) -> Result<Self, Status> {
        let format = Format::negotiate(headers, resource.verb)?;
        Self::validate(resource, query, format).or_else(|status| {
            if status.code == StatusCode::GONE {
                return Err(status);
            }
            let mut suspect = query.only(&[
                "includeObject",
                "limit",
                "timeoutSeconds",
                "resourceVersionMatch",
                "sendInitialEvents",
            ]);
            if let Some(version) = query.get("resourceVersion") {
                suspect = suspect.with(
                    "resourceVersion",
                    if ViewCursor::parse(version).is_some() { "1" } else { version },
                );
            }
            if let Some(token) = query.get("continue") {
                let own = Token::parse(token).ok().map(|_| server_token(1, "any"));
                suspect = suspect.with("continue", own.as_deref().unwrap_or(token));
            }
            let invalid = Some(Box::new(InvalidOptions {
                status,
                query: suspect.with("watch", resource.verb == Verb::Watch),
            }));
            Ok(Self { invalid, ..Self::validate(resource, &Query::default(), format)? })
        })
    }

    /// The options of a read with no query.
    pub fn plain(format: Format) -> Self {
        Self {
            format,
            include_object: IncludeObject::Metadata,
            label_selector: None,
            field_selector: None,
            start: Start::Current,
            page: None,
            versions: Query::default(),
            bookmarks: false,
            timeout: None,
            invalid: None,
        }
    }

    fn validate(resource: &Resource, query: &Query, format: Format) -> Result<Self, Status> {
        let include_object =
            match query.get("includeObject").filter(|_| matches!(format, Format::Table { .. })) {
                None | Some("Metadata") => IncludeObject::Metadata,
                Some("None") => IncludeObject::None,
                Some("Object") => IncludeObject::Object,
                Some(other) => {
                    return Err(Status::bad_request(format!(
                        "includeObject is {other:?}; use None, Metadata or Object"
                    )));
                }
            };
        let selector = |key| query.get(key).filter(|text| !text.trim().is_empty()).map(str::to_owned);
        let fields: Vec<String> = resource
            .name
            .as_deref()
            .filter(|_| resource.verb != Verb::Get)
            .map(name_selector)
            .into_iter()
            .chain(selector("fieldSelector"))
            .collect();
        let limit = number(query, "limit")?;
        let (start, page) = match resource.verb {
            Verb::Watch => (watch_start(query)?, None),
            Verb::List => list_page(query, limit)?,
            _ => (Start::Current, None),
        };
        let seconds = number(query, "timeoutSeconds")?.and_then(|seconds| u32::try_from(seconds).ok());
        Ok(Self {
            format,
            invalid: None,
            include_object,
            label_selector: selector("labelSelector"),
            field_selector: (!fields.is_empty()).then(|| fields.join(",")),
            start,
            page: page.map(Box::new),
            versions: query.only(&["resourceVersion", "resourceVersionMatch", "sendInitialEvents"]),
            bookmarks: query.flag("allowWatchBookmarks") == Some(true),
            timeout: seconds
                .filter(|seconds| *seconds > 0)
                .map(|seconds| Duration::from_secs(seconds.into())),
        })
    }
}

fn number(query: &Query, key: &str) -> Result<Option<i64>, Status> {
    let parse = |text: &str| {
        text.parse().map_err(|_| Status::bad_request(format!("{key} is {text:?}, which is not a number")))
    };
    query.get(key).map(parse).transpose()
}

fn resource_version(query: &Query) -> Option<&str> {
    query.get("resourceVersion").filter(|version| *version != "0")
}

fn watch_start(query: &Query) -> Result<Start, Status> {
    let resumed = resource_version(query).map(|version| Start::At(version.to_owned()));
    match (query.flag("sendInitialEvents"), query.get("resourceVersionMatch")) {
        (None, None) => Ok(resumed.unwrap_or(Start::Current)),
        (Some(true), Some("NotOlderThan")) => Ok(Start::WatchList),
        (Some(false), Some("NotOlderThan")) => Ok(resumed.unwrap_or(Start::Now)),
        _ => Err(Status::invalid(
            "on a watch, sendInitialEvents and resourceVersionMatch=NotOlderThan go together",
        )),
    }
}

fn list_page(query: &Query, limit: Option<i64>) -> Result<(Start, Option<Page>), Status> {
    let (start, has_match) = (list_start(query)?, query.get("resourceVersionMatch").is_some());
    let limit = limit.and_then(|limit| usize::try_from(limit).ok()).filter(|limit| *limit > 0);
    if let Some(token) = query.get("continue") {
        let Token { cursor, after, starts, .. } = Token::parse(token)?;
        if has_match || resource_version(query).is_some() {
            return Err(Status::bad_request("continue takes no resourceVersion and no resourceVersionMatch"));
        }
        return Ok((
            Start::At(cursor),
            Some(Page { limit: limit.unwrap_or(usize::MAX), after: Some(after), starts }),
        ));
    }
    // A server ignores `limit` beside resourceVersion=0, and takes any other version beside it as Exact.
    let Some(limit) = limit.filter(|_| query.get("resourceVersion") != Some("0")) else {
        return Ok((start, None));
    };
    let exact = resource_version(query).filter(|version| !has_match && ViewCursor::parse(version).is_some());
    Ok((exact.map_or(start, |version| Start::At(version.to_owned())), Some(Page { limit, ..Page::WHOLE })))
}

fn list_start(query: &Query) -> Result<Start, Status> {
    if query.flag("sendInitialEvents").is_some() {
        return Err(Status::invalid("sendInitialEvents is forbidden for a list"));
    }
    if resource_version(query).is_some_and(|version| !version.bytes().all(|byte| byte.is_ascii_digit())) {
        return Err(Status::bad_request("resourceVersion is not a number"));
    }
    match (query.get("resourceVersionMatch"), resource_version(query)) {
        (None, _) => Ok(Start::Current),
        (Some("NotOlderThan"), _) if query.get("resourceVersion").is_some() => Ok(Start::Current),
        (Some("Exact"), Some(version)) => Ok(Start::At(version.to_owned())),
        _ => Err(Status::invalid(
            "resourceVersionMatch must be NotOlderThan with a resourceVersion, or Exact with one other than 0",
        )),
    }
}
