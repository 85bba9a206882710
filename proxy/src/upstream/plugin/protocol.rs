//! The `ExecCredential` that a plugin gets, and the one that it prints. No I/O. No error quotes the plugin's
//! output, which may hold a credential.

use std::{sync::Arc, time::SystemTime};

use anyhow::{Context, Result, bail, ensure};
use http::HeaderValue;
use rustls::sign::CertifiedKey;
use serde_json::{Value, json};
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::{tls, upstream::bearer};

const KIND: &str = "ExecCredential";

/// What one run of a plugin has returned.
pub struct Issued {
    pub token: Option<HeaderValue>,
    pub certificate: Option<Arc<CertifiedKey>>,
    pub expires: Option<SystemTime>,
}

/// The value of `KUBERNETES_EXEC_INFO`.
pub fn request(api_version: Option<&str>, cluster: Option<&Value>, is_interactive: bool) -> String {
    let mut spec = json!({"interactive": is_interactive});
    if let Some(cluster) = cluster {
        spec["cluster"] = cluster.clone();
    }
    json!({"kind": KIND, "apiVersion": api_version, "spec": spec}).to_string()
}

/// Reads a plugin's output, which client-go takes as JSON or as YAML.
pub fn response(api_version: Option<&str>, output: &[u8]) -> Result<Issued> {
    let parsed = serde_json::from_slice(output).ok().or_else(|| serde_saphyr::from_slice(output).ok());
    let is_credential = |it: &Value| it.is_object() && (it["kind"].is_null() || it["kind"] == KIND);
    let response = parsed.filter(is_credential).context("its output is not an ExecCredential")?;
    if let Some(wanted) = api_version {
        ensure!(response["apiVersion"] == wanted, "its output's apiVersion is not {wanted}");
    }
    ensure!(response["status"].is_object(), "its output has no status");
    let field = |key: &str| match &response["status"][key] {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text.as_str()).filter(|text| !text.is_empty())),
        _ => bail!("its status.{key} is not a string"),
    };
    let token = field("token")?.map(bearer).transpose()?;
    let certificate = match (field("clientCertificateData")?, field("clientKeyData")?) {
        (Some(chain), Some(key)) => Some(tls::key_pair(chain.as_bytes(), key.as_bytes())?),
        (None, None) => None,
        _ => bail!("it returned only one of a certificate and its key"),
    };
    ensure!(token.is_some() || certificate.is_some(), "it returned neither a token nor a certificate");
    let expires = field("expirationTimestamp")?.map(|text| OffsetDateTime::parse(text, &Rfc3339).ok());
    let expires = expires.map(|time| time.context("its expirationTimestamp is not an RFC 3339 time"));
    // Go's zero time, which is in the year 1, means that the credential does not expire.
    let expires = expires.transpose()?.filter(|time| time.year() > 1).map(SystemTime::from);
    Ok(Issued { token, certificate, expires })
}
