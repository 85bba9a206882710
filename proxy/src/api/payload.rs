//! Parses the body of a write request, so that it can be edited and given preconditions. No I/O.

use bytes::Bytes;
use http::StatusCode;
use serde_json::{Value, json};
use serde_saphyr::DuplicateKeyPolicy;

use super::{Status, protobuf};

const PROTOBUF_MAGIC: &[u8] = b"k8s\0";

/// A parsed request body. JSON and YAML are forwarded as newly written JSON, never as the original bytes, so
/// the server cannot read them differently from the proxy.
#[derive(Clone)]
pub enum Payload {
    /// A whole object, or DeleteOptions.
    Object(Value),
    Apply(Value),
    MergePatch(Value),
    StrategicPatch(Value),
    JsonPatch(Vec<Value>),
    Protobuf(Bytes),
}

/// The state that the stored object must have for a write to succeed.
pub struct Precondition<'a> {
    pub resource_version: &'a str,
    /// The UID makes the write fail if the object was deleted. Otherwise a write that can create, such as an
    /// apply, would succeed.
    pub uid: Option<&'a str>,
}

impl Payload {
    pub fn read(media_type: &str, body: Bytes) -> Result<Self, Status> {
        let object = || read_object(media_type, &body);
        Ok(match media_type {
            "" | "application/json" | "application/yaml" => Self::Object(object()?),
            "application/apply-patch+yaml" => Self::Apply(object()?),
            "application/merge-patch+json" => Self::MergePatch(object()?),
            "application/strategic-merge-patch+json" => Self::StrategicPatch(object()?),
            "application/json-patch+json" => {
                Self::JsonPatch(serde_json::from_slice(&body).map_err(|error| unreadable(&error))?)
            }
            "application/vnd.kubernetes.protobuf" => Self::Protobuf(body),
            _ => {
                let message =
                    format!("vwproxy's admission cannot read {media_type:.100}; send JSON, YAML or protobuf");
                return Err(Status::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
            }
        })
    }

    /// Serializes the body, and returns its media type and its bytes.
    pub fn write(&self) -> (&'static str, Bytes) {
        let (media_type, text) = match self {
            Self::Object(object) => ("application/json", object.to_string()),
            Self::Apply(object) => ("application/apply-patch+yaml", object.to_string()),
            Self::MergePatch(patch) => ("application/merge-patch+json", patch.to_string()),
            Self::StrategicPatch(patch) => ("application/strategic-merge-patch+json", patch.to_string()),
            Self::JsonPatch(operations) => ("application/json-patch+json", json!(operations).to_string()),
            Self::Protobuf(bytes) => return ("application/vnd.kubernetes.protobuf", bytes.clone()),
        };
        (media_type, text.into())
    }

    /// Adds the precondition to the body of an update or a patch.
    pub fn require(
        &mut self,
        Precondition { resource_version, uid }: &Precondition<'_>,
    ) -> Result<(), Status> {
        match self {
            Self::Object(it) | Self::Apply(it) | Self::MergePatch(it) | Self::StrategicPatch(it) => {
                set(it, &["metadata", "resourceVersion"], json!(resource_version));
                uid.inspect(|uid| set(it, &["metadata", "uid"], json!(uid)));
            }
            Self::JsonPatch(operations) => {
                operations.push(
                    json!({"op": "add", "path": "/metadata/resourceVersion", "value": resource_version}),
                );
            }
            Self::Protobuf(bytes) => {
                // Field 1 of every object is its ObjectMeta, in which 5 is the UID and 6 the resourceVersion.
                let uid = uid.map(|uid| protobuf::field(5, uid.as_bytes())).unwrap_or_default();
                *bytes =
                    append_field(bytes, 1, &[uid, protobuf::field(6, resource_version.as_bytes())].concat())?;
            }
        }
        Ok(())
    }

    /// Sets the resourceVersion precondition of DeleteOptions. Returns the one that the client had set, if
    /// any.
    pub fn require_for_deletion(&mut self, resource_version: &str) -> Result<Option<String>, Status> {
        match self {
            Self::Object(options) => {
                let before = options["preconditions"]["resourceVersion"].as_str().map(str::to_owned);
                set(options, &["preconditions", "resourceVersion"], json!(resource_version));
                Ok(before)
            }
            Self::Protobuf(bytes) => {
                let before = protobuf::all(inner_message(bytes)?, 2).and_then(|all| {
                    Some(
                        protobuf::all(&all.concat(), 2)?
                            .last()
                            .map(|version| String::from_utf8_lossy(version).into_owned()),
                    )
                });
                *bytes = append_field(bytes, 2, &protobuf::field(2, resource_version.as_bytes()))?;
                before.ok_or_else(|| unreadable(&"it is not protobuf"))
            }
            _ => Err(unreadable(&"a delete takes no patch")),
        }
    }
}

pub fn read_object(media_type: &str, body: &[u8]) -> Result<Value, Status> {
    let read = match serde_json::from_slice(body) {
        Err(_) if media_type.ends_with("yaml") => read_yaml(body, DuplicateKeyPolicy::LastWins),
        read => read.map_err(|error| unreadable(&error)),
    };
    Some(read?).filter(Value::is_object).ok_or_else(|| unreadable(&"it is not an object"))
}

/// Kubernetes reads YAML 1.1.
fn read_yaml(body: &[u8], duplicate_keys: DuplicateKeyPolicy) -> Result<Value, Status> {
    let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false, duplicate_keys: duplicate_keys };
    serde_saphyr::from_slice_with_options(body, options).map_err(|error| unreadable(&error))
}

/// Whether the body repeats a key, which its `Payload` no longer shows.
pub fn may_repeat_a_key(media_type: &str, body: &[u8]) -> bool {
    match serde_json::from_slice::<Value>(body) {
        Ok(value) => count_keys(body) != count_keys(value.to_string().as_bytes()),
        Err(_) => media_type.ends_with("yaml") && read_yaml(body, DuplicateKeyPolicy::Error).is_err(),
    }
}

/// In valid JSON, each colon outside a string follows a key.
fn count_keys(json: &[u8]) -> usize {
    let (mut in_string, mut is_escaped) = (false, false);
    let follows_key = |byte: &&u8| {
        in_string ^= **byte == b'"' && !is_escaped;
        is_escaped = **byte == b'\\' && !is_escaped;
        **byte == b':' && !in_string
    };
    json.iter().filter(follows_key).count()
}

/// Sets the field at `path`. A parent that is missing or is not an object is replaced with an object.
pub fn set<K: AsRef<str>>(root: &mut Value, path: &[K], value: Value) {
    *path.iter().fold(root, |parent, key| {
        if !parent.is_object() {
            *parent = json!({});
        }
        &mut parent[key.as_ref()]
    }) = value;
}

/// Returns the encoded object inside the `runtime.Unknown` that wraps a Kubernetes protobuf body.
fn inner_message(bytes: &[u8]) -> Result<&[u8], Status> {
    let found = bytes.strip_prefix(PROTOBUF_MAGIC).and_then(|envelope| protobuf::all(envelope, 2));
    let message = found.map(|all| all.last().copied().unwrap_or_default());
    // A truncated message is rejected, since its last field would absorb the bytes that `append_field` appends.
    message
        .filter(|message| protobuf::fields(message).is_some())
        .ok_or_else(|| unreadable(&"it is not protobuf"))
}

/// Appends the message `body` to the object as field `number`. A protobuf parser merges it into the
/// existing field of that number.
fn append_field(bytes: &[u8], number: u64, body: &[u8]) -> Result<Bytes, Status> {
    let message = [inner_message(bytes)?, &protobuf::field(number, body)].concat();
    let envelope = protobuf::fields(&bytes[PROTOBUF_MAGIC.len()..]).unwrap_or_default();
    let others: Vec<&[u8]> =
        envelope.iter().filter(|field| field.number != 2).map(|field| field.raw).collect();
    Ok([PROTOBUF_MAGIC, &others.concat(), &protobuf::field(2, &message)].concat().into())
}

fn unreadable(reason: &dyn std::fmt::Display) -> Status {
    Status::bad_request(format!(
        "vwproxy's admission cannot read the request's body: {:.300}",
        reason.to_string()
    ))
}
