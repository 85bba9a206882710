//! The headers that a proxy must remove or change. No I/O.

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header, request::Parts, uri::Authority};
use smallvec::SmallVec;

use crate::{
    api::{Status, query::escape},
    auth::is_identity_header,
};

/// Kubernetes accepts 1 MiB.
pub const MAX_HEADER_BYTES: usize = 1280 << 10;

/// The host and port that a request was sent to.
pub fn host_of(head: &Parts) -> Option<Authority> {
    let from_header = || Authority::try_from(head.headers.get(header::HOST)?.as_bytes()).ok();
    head.uri.authority().cloned().or_else(from_header).filter(|host| !host.as_str().contains('@'))
}

/// Removes hop-by-hop headers and those that only kcp's own components may set, and adds `X-Forwarded-For`.
pub fn sanitize(headers: &mut HeaderMap, client_address: &HeaderValue) -> Result<(), Status> {
    let size: usize = headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    if size > MAX_HEADER_BYTES {
        let message = format!("the request's headers have {size} bytes; the limit is {MAX_HEADER_BYTES}");
        return Err(Status::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, message));
    }
    let upgrade = headers.get(header::UPGRADE);
    let upgrade =
        upgrade.filter(|_| connection_options(headers).any(|name| name == header::UPGRADE)).cloned();
    remove_hop_by_hop_and(headers, |name| {
        matches!(name, "host" | "expect")
            || ["x-remote-", "x-kcp-", "x-kubernetes-sharded-"].iter().any(|prefix| name.starts_with(prefix))
    });
    if let Some(upgrade) = upgrade {
        headers.insert(header::UPGRADE, upgrade);
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    }
    add_forwarded_for(headers, client_address);
    Ok(())
}

/// Joins all hops into one header, since the API server's audit log reads only the first.
fn add_forwarded_for(headers: &mut HeaderMap, address: &HeaderValue) {
    match headers.entry(HeaderName::from_static("x-forwarded-for")) {
        header::Entry::Vacant(none) => drop(none.insert(address.clone())),
        header::Entry::Occupied(mut earlier) => {
            let hops: Vec<&str> =
                earlier.iter().chain([address]).filter_map(|hop| hop.to_str().ok()).collect();
            earlier.insert(HeaderValue::try_from(hops.join(", ")).unwrap_or_else(|_| address.clone()));
        }
    }
}

/// Adds `/<kind>/<name>` to a redirect, which neither kcp nor a plain cluster does. Without it, the
/// client would send its token to `defaultWorkspace`, which may be on another server.
pub(super) fn prefix_redirect(kind: &str, name: &str, headers: &mut HeaderMap) {
    let location = headers.get(header::LOCATION).and_then(|location| location.to_str().ok());
    let path = location
        .filter(|path| path.starts_with('/') && !path.starts_with("//") && !path.starts_with("/clusters/"));
    if let Some(Ok(prefixed)) = path.map(|path| format!("/{kind}/{}{path}", escape(name)).try_into()) {
        headers.insert(header::LOCATION, prefixed);
    }
}

/// Removes the headers that describe a body's exact bytes.
pub(super) fn remove_representation(headers: &mut HeaderMap) {
    use header::{ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_LENGTH, ETAG, EXPIRES, LAST_MODIFIED};
    for name in [CONTENT_LENGTH, CONTENT_ENCODING, ETAG, LAST_MODIFIED, ACCEPT_RANGES, EXPIRES] {
        headers.remove(name);
    }
}

pub(super) fn remove_hop_by_hop(headers: &mut HeaderMap) {
    remove_hop_by_hop_and(headers, |_| false);
}

fn remove_hop_by_hop_and(headers: &mut HeaderMap, is_internal: impl Fn(&str) -> bool) {
    let is_removed = |name: &str| {
        matches!(name, "connection" | "keep-alive" | "te" | "transfer-encoding" | "upgrade")
            || matches!(name, "proxy-authorization" | "proxy-connection")
            || is_internal(name)
    };
    let mut removed: SmallVec<[HeaderName; 2]> =
        headers.keys().filter(|name| is_removed(name.as_str())).cloned().collect();
    if removed.contains(&header::CONNECTION) {
        // Naming an identity header in Connection must not change who the caller is.
        removed.extend(connection_options(headers).filter(|name| !is_identity_header(name)));
    }
    for name in removed {
        headers.remove(name);
    }
}

fn connection_options(headers: &HeaderMap) -> impl Iterator<Item = HeaderName> {
    let values = headers.get_all(header::CONNECTION).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).filter_map(|name| name.trim().parse().ok())
}
