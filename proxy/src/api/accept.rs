//! Content negotiation for the responses that the proxy rewrites, which must be JSON.

use http::{HeaderMap, HeaderValue, StatusCode, header};

use super::{Status, request::Verb};

/// How a response represents objects: in full, as PartialObjectMetadata, or as a Table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Object,
    Metadata { version: &'static str },
    Table { version: &'static str },
}

impl Format {
    /// Returns the JSON format that the client prefers for a request with this verb, or a 406.
    pub fn negotiate(headers: &HeaderMap, verb: Verb) -> Result<Self, Status> {
        // A fast path for the values that client-go sends, which need no parsing.
        if headers
            .get(header::ACCEPT)
            .is_some_and(|accept| accept == "application/json, */*" || accept == "application/json")
        {
            return Ok(Self::Object);
        }
        let format = json_ranges(headers).iter().find_map(|range| Self::of(range, verb));
        format.ok_or_else(not_acceptable)
    }

    fn of(range: &str, verb: Verb) -> Option<Self> {
        let Some(kind) = parameter(range, "as") else {
            return Some(Self::Object);
        };
        let version = ["v1", "v1beta1"].into_iter().find(|v| parameter(range, "v") == Some(v))?;
        let formats = [Self::Table { version }, Self::Metadata { version }];
        let format = formats.into_iter().find(|format| format.kind(verb) == Some(kind))?;
        (parameter(range, "g") == Some("meta.k8s.io")).then_some(format)
    }

    pub fn is_table(self) -> bool {
        matches!(self, Self::Table { .. })
    }

    fn kind(self, verb: Verb) -> Option<&'static str> {
        match (self, verb) {
            (Self::Object, _) => None,
            (Self::Table { .. }, _) => Some("Table"),
            (Self::Metadata { .. }, Verb::List | Verb::DeleteCollection) => Some("PartialObjectMetadataList"),
            (Self::Metadata { .. }, _) => Some("PartialObjectMetadata"),
        }
    }

    /// Returns the `Accept` value that asks for exactly this format.
    pub fn accept(self, verb: Verb) -> HeaderValue {
        let range = match (self, self.kind(verb)) {
            (Self::Metadata { version } | Self::Table { version }, Some(kind)) => {
                format!("application/json;as={kind};g=meta.k8s.io;v={version}")
            }
            _ => return HeaderValue::from_static("application/json"),
        };
        HeaderValue::try_from(range).expect("built from ASCII constants")
    }
}

/// Returns the client's `Accept` with only its JSON media ranges, or a 406 if it has none.
pub fn json_only(headers: &HeaderMap) -> Result<HeaderValue, Status> {
    let ranges = json_ranges(headers).join(",");
    HeaderValue::try_from(ranges).ok().filter(|value| !value.is_empty()).ok_or_else(not_acceptable)
}

/// Returns the media ranges in `Accept` that allow JSON, the most preferred first.
fn json_ranges(headers: &HeaderMap) -> Vec<&str> {
    let accept = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok());
    let accept = accept.filter(|value| !value.trim().is_empty()).unwrap_or("application/json");
    let quality = |range| parameter(range, "q").and_then(|q| q.parse().ok()).unwrap_or(1.0_f32);
    let mut ranges: Vec<&str> = accept.split(',').map(str::trim).collect();
    ranges.retain(|range| quality(range) > 0.0);
    ranges.sort_by(|a, b| quality(b).total_cmp(&quality(a)));
    let as_json = |range| match str::split(range, ';').next()?.trim() {
        "*/*" | "application/*" => Some("application/json"),
        media => media.eq_ignore_ascii_case("application/json").then_some(range),
    };
    ranges.into_iter().filter_map(as_json).collect()
}

fn parameter<'a>(range: &'a str, name: &str) -> Option<&'a str> {
    let mut parameters = range.split(';').skip(1).filter_map(|parameter| parameter.split_once('='));
    parameters.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

fn not_acceptable() -> Status {
    let message = "vwproxy rewrites this answer and can send it as JSON only: add application/json to Accept";
    Status::new(StatusCode::NOT_ACCEPTABLE, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn negotiate(accept: &str, verb: Verb) -> Option<Format> {
        let headers = HeaderMap::from_iter([(header::ACCEPT, accept.parse().unwrap())]);
        Format::negotiate(&headers, verb).ok()
    }

    #[test]
    fn picks_the_best_json_range() {
        let meta = ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
        let informer =
            format!("application/vnd.kubernetes.protobuf{meta},application/json{meta},application/json");
        assert_eq!(negotiate(&informer, Verb::Watch), Some(Format::Metadata { version: "v1" }));
        assert_eq!(negotiate(&informer, Verb::List), Some(Format::Object));
        let table = "application/json;q=0.5, application/json; as=Table; v=v1beta1; g=meta.k8s.io";
        assert_eq!(negotiate(table, Verb::Get), Some(Format::Table { version: "v1beta1" }));
        for accept in ["", "*/*", "application/yaml, */*;q=0.1"] {
            assert_eq!(negotiate(accept, Verb::List), Some(Format::Object), "{accept}");
        }
        for accept in ["application/cbor", "application/json;q=0", "application/json;as=Other"] {
            assert_eq!(negotiate(accept, Verb::List), None, "{accept}");
        }
    }
}
