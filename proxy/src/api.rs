//! Types and helpers for the Kubernetes API: requests, media types, selectors and `Status`.

pub mod accept;
pub mod body;
pub mod ending;
pub mod fields;
pub mod labels;
pub mod names;
pub mod payload;
pub mod protobuf;
pub mod query;
mod remote_user;
pub mod request;
pub mod schema;
pub mod snapshot;
pub mod status;
pub mod trace;

pub use body::Body;
pub use remote_user::{REMOTE_EXTRA, REMOTE_GROUP, REMOTE_USER, UserHeaders};
pub use status::Status;

pub type Request = http::Request<Body>;
pub type Response = http::Response<Body>;

/// The annotation that holds an object's logical cluster name.
pub const CLUSTER_ANNOTATION: &str = "kcp.io/cluster";
/// The annotation that holds a workspace's path.
pub const PATH_ANNOTATION: &str = "kcp.io/path";

pub fn bearer_token(headers: &http::HeaderMap) -> Option<&[u8]> {
    token_in(headers.get(http::header::AUTHORIZATION)?)
}

/// Extracts the bearer token from an `Authorization` header, as the API server does.
pub fn token_in(authorization: &http::HeaderValue) -> Option<&[u8]> {
    let (scheme, rest) = authorization.as_bytes().split_at_checked(7)?;
    let token = &rest[..memchr::memchr(b' ', rest).unwrap_or(rest.len())];
    (scheme.eq_ignore_ascii_case(b"bearer ") && !token.is_empty()).then_some(token)
}

/// Marks a response whose body the proxy has written.
#[derive(Clone, Copy)]
pub struct Rewritten;

pub fn json_response(body: Body) -> Response {
    let mut response = Response::new(body);
    response.extensions_mut().insert(Rewritten);
    let headers = response.headers_mut();
    headers.insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static("application/json"));
    headers.insert(http::header::CACHE_CONTROL, http::HeaderValue::from_static("no-cache, private"));
    response
}

/// Adds a warning, which kubectl prints.
pub fn warn(headers: &mut http::HeaderMap, text: &str) {
    let text = text.replace(char::is_control, " ").replace('\\', "\\\\").replace('"', "\\\"");
    headers.extend(format!("299 - \"{text}\"").try_into().map(|value| (http::header::WARNING, value)));
}

/// `/api/v1` or `/apis/<group>/<version>`.
pub fn group_version_path(group: &str, version: &str) -> String {
    match group {
        "" => format!("/api/{}", query::escape(version)),
        _ => format!("/apis/{}/{}", query::escape(group), query::escape(version)),
    }
}

/// The escaped path of a resource's collection, in `namespace` or across all namespaces.
pub fn collection_path(group: &str, version: &str, namespace: Option<&str>, resource: &str) -> String {
    let start: &[&str] = if group.is_empty() { &["api", version] } else { &["apis", group, version] };
    let within = namespace.into_iter().flat_map(|name| ["namespaces", name]);
    let mut path = String::with_capacity(160);
    for segment in start.iter().copied().chain(within).chain([resource]) {
        path.push('/');
        path.extend(query::escape(segment));
    }
    path
}

pub fn api_version(group: &str, version: &str) -> String {
    match group {
        "" => version.to_owned(),
        _ => [group, "/", version].concat(),
    }
}

/// `widgets.example.io`, as the API server names a resource in its messages.
pub fn qualified_resource(group: &str, resource: &str) -> String {
    match group {
        "" => resource.to_owned(),
        _ => format!("{resource}.{group}"),
    }
}
