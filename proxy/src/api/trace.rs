//! The IDs that link a request to its lines in the proxy's log and in the servers' audit logs.

use std::sync::OnceLock;

use http::{HeaderMap, HeaderName, HeaderValue};

pub const AUDIT_ID: HeaderName = HeaderName::from_static("audit-id");
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

/// A request's trace IDs. Malformed ones are dropped, since they are sent to sources under the proxy's identity.
pub struct Trace {
    audit_id: OnceLock<HeaderValue>,
    pub parent: Option<HeaderValue>,
    /// The name of the replica that served the request.
    pub replica: OnceLock<String>,
}

impl Trace {
    pub fn of(headers: &HeaderMap) -> Self {
        // Copied, since a header's bytes keep the connection's whole buffer alive.
        let valid = |name, is_valid: fn(&[u8]) -> bool| {
            HeaderValue::from_bytes(Some(headers.get(name)?.as_bytes()).filter(|id| is_valid(id))?).ok()
        };
        Self {
            audit_id: valid(AUDIT_ID, is_id).map(OnceLock::from).unwrap_or_default(),
            parent: valid(TRACEPARENT, is_traceparent),
            replica: OnceLock::new(),
        }
    }

    /// The caller's `Audit-ID`, or a random UUID.
    pub fn audit_id(&self) -> &HeaderValue {
        self.audit_id.get_or_init(|| {
            let (mut uuid, mut bits) = (*b"xxxxxxxx-xxxx-4xxx-8xxx-xxxxxxxxxxxx", fastrand::u128(..));
            for digit in uuid.iter_mut().filter(|digit| **digit == b'x') {
                (*digit, bits) = (b"0123456789abcdef"[bits as usize % 16], bits >> 4);
            }
            HeaderValue::from_bytes(&uuid).expect("hex is ASCII")
        })
    }

    /// The route for metrics. Only after it is planned does a request turn out to read a Share.
    pub fn route_or(&self, planned: &'static str) -> &'static str {
        if self.replica.get().is_some() { "replica" } else { planned }
    }

    pub fn headers(&self) -> HeaderMap {
        // The capacity leaves room for the headers that a read adds.
        let mut headers = HeaderMap::with_capacity(6);
        headers.entry(AUDIT_ID).or_insert(self.audit_id().clone()).set_sensitive(true);
        self.parent.as_ref().map(|parent| headers.insert(TRACEPARENT, parent.clone()));
        headers
    }
}

fn is_id(id: &[u8]) -> bool {
    (1..=64).contains(&id.len())
        && id.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte))
}

fn is_traceparent(id: &[u8]) -> bool {
    let parts = || id.split(|byte| *byte == b'-');
    parts().map(<[u8]>::len).eq([2, 32, 16, 2]) && parts().flatten().all(u8::is_ascii_hexdigit)
}
