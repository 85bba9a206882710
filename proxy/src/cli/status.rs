//! `vwproxy status`: a running proxy's `/status`, as tables.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::{Args, ValueEnum};
use http::{Request, Uri, header::HOST};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;

use crate::server::admin::DEFAULT_ADDRESS;

/// The timeout for `/status`. It is long because a proxy that has just started waits for its first probes.
const TIMEOUT: Duration = Duration::from_secs(45);
const MAX_BYTES: usize = 256 << 20;
const MAX_ROWS: usize = 20;

#[derive(Args)]
pub struct StatusArgs {
    /// The proxy's admin port
    #[arg(long, value_name = "URL", default_value_t = format!("http://{DEFAULT_ADDRESS}"))]
    admin: String,
    #[arg(short, long, value_enum, default_value_t = Output::Table)]
    output: Output,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Table,
    Json,
}

impl StatusArgs {
    pub async fn render(&self) -> Result<String> {
        let admin = &self.admin;
        let written = if admin.contains("://") { admin.clone() } else { format!("http://{admin}") };
        let url = written.parse::<Uri>().ok().filter(|url| url.scheme_str() == Some("http"));
        let url = url.with_context(|| {
            format!("--admin: {admin:?} is not a URL of plain HTTP, such as http://{DEFAULT_ADDRESS}")
        })?;
        let status = tokio::time::timeout(TIMEOUT, fetch(&url)).await.unwrap_or_else(|late| Err(late.into()));
        let status = status.with_context(|| {
            format!("no status from {admin}; is vwproxy running, with this as its admin.address?")
        })?;
        Ok(match self.output {
            Output::Json => format!("{status:#}\n"),
            Output::Table => tables(&status),
        })
    }
}

async fn fetch(url: &Uri) -> Result<Value> {
    let authority = url.authority().context("the URL has no host")?;
    let tcp =
        TcpStream::connect((authority.host().trim_matches(['[', ']']), url.port_u16().unwrap_or(80))).await?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(tcp)).await?;
    tokio::spawn(connection);
    let base = url.path().trim_end_matches('/').trim_end_matches("/status");
    let request = Request::get(format!("{base}/status")).header(HOST, authority.as_str());
    let response = sender.send_request(request.body(Empty::<Bytes>::new())?).await?;
    ensure!(response.status().is_success(), "it answered {}", response.status());
    let body =
        Limited::new(response.into_body(), MAX_BYTES).collect().await.map_err(anyhow::Error::from_boxed)?;
    let status: Value = serde_json::from_slice(&body.to_bytes()).unwrap_or_default();
    ensure!(status["upstreams"].is_array(), "the answer is not vwproxy's status");
    Ok(status)
}

fn tables(status: &Value) -> String {
    let entries = |key: &str| status[key].as_array().cloned().unwrap_or_default();
    let server =
        |entry: &Value| cells([&entry["name"], &entry["server"], &entry["reachable"], &entry["message"]]);
    let (mut tracked, mut unverified) = (entries("trackedWorkspaces"), entries("unverifiedWorkspaces"));
    // Disconnected workspaces come first, since the table may be cut short.
    tracked.sort_by_key(|entry| (entry["disconnected"].is_null(), text(&entry["path"])));
    unverified.sort_by_key(|entry| text(&entry["name"]));
    let errors = status["config"]["errors"].as_array().cloned().unwrap_or_default();
    let workspace = |entry: &Value| {
        let shown = if entry["path"].is_null() { "name" } else { "path" };
        cells([shown, "name", "index", "namespaces", "bindings", "disconnected"].map(|key| &entry[key]))
    };
    let mut cached = entries("replicas");
    cached.retain(|entry| entry["cache"].is_object());
    let mut shares = status["shares"]["items"].as_array().cloned().unwrap_or_default();
    shares.sort_by_key(|entry| entry["message"].is_null());
    let sections = [
        table("NOT-RELOADED", errors.iter().map(|error| cells([error])), MAX_ROWS),
        table("UPSTREAM SERVER REACHABLE MESSAGE", entries("upstreams").iter().map(server), usize::MAX),
        table("SHARD SERVER REACHABLE MESSAGE", entries("shards").iter().map(server), usize::MAX),
        table(
            "REPLICA RESOURCE SOURCE READY REACHABLE FOUND VALID DEGRADED MESSAGE",
            entries("replicas").iter().map(|entry| {
                conditions(
                    entry,
                    &["name", "resource", "source"],
                    &["Ready", "SourceReachable", "TypeFound", "Valid"],
                )
            }),
            usize::MAX,
        ),
        table(
            "CACHE STATE OBJECTS BYTES AGE-SECONDS HITS MISSES MESSAGE",
            cached.iter().map(|entry| {
                let keys = ["state", "objects", "bytes", "ageSeconds", "hits", "misses", "message"];
                cells([&entry["name"]].into_iter().chain(keys.map(|key| &entry["cache"][key])))
            }),
            usize::MAX,
        ),
        table(
            "SHARES-UNKNOWN",
            status["shares"]["message"].as_str().map(|it| cells([&it.into()])).into_iter(),
            MAX_ROWS,
        ),
        table(
            "SHARE WORKSPACE RESOURCE EXPORT STATE HITS MISSES MESSAGE",
            shares.iter().map(|entry| {
                cells(
                    ["name", "workspace", "resource", "export", "state", "hits", "misses", "message"]
                        .map(|key| &entry[key]),
                )
            }),
            MAX_ROWS,
        ),
        table(
            "POLICY NAME WORKSPACES DENIED WARNED EFFECT",
            entries("policies").iter().map(|entry| {
                cells(["key", "name", "workspaces", "denied", "warned", "effect"].map(|key| &entry[key]))
            }),
            usize::MAX,
        ),
        table(
            "VIRTUAL-RESOURCE EXPORT CONFIRMED DEGRADED MESSAGE",
            entries("virtualResources")
                .iter()
                .map(|entry| conditions(entry, &["resource", "export"], &["Confirmed"])),
            MAX_ROWS,
        ),
        table(
            "WORKSPACE CLUSTER INDEX NAMESPACES BINDINGS DISCONNECTED",
            tracked.iter().map(workspace),
            MAX_ROWS,
        ),
        table(
            "UNVERIFIED REASON",
            unverified.iter().map(|entry| cells([&entry["name"], &entry["reason"]])),
            MAX_ROWS,
        ),
    ];
    let totals = format!(
        "Tracked workspaces: {}. Open watches: {}. Config generation: {}.\n",
        tracked.len(),
        text(&status["openWatches"]),
        text(&status["config"]["generation"])
    );
    sections.into_iter().flatten().chain([totals]).collect::<Vec<_>>().join("\n")
}

/// Builds a table row: the values of `fields`, the status of each condition in `names`, Degraded, and a message.
fn conditions(entry: &Value, fields: &[&str], names: &[&str]) -> Vec<String> {
    let all = entry["conditions"].as_array().map(Vec::as_slice).unwrap_or_default();
    let status = |name: &str| {
        all.iter().find(|condition| condition["type"] == name).map(|found| text(&found["status"]))
    };
    let explained = all.iter().find(|condition| condition["message"].is_string());
    let mut message: Vec<String> = explained
        .map(|found| format!("{}: {}", text(&found["reason"]), text(&found["message"])))
        .into_iter()
        .collect();
    let conflicts: Vec<String> = entry["conflicts"].as_array().into_iter().flatten().map(text).collect();
    if let Some(first) = conflicts.first() {
        let others =
            if conflicts.len() > 1 { format!(" and {} more", conflicts.len() - 1) } else { String::new() };
        message.push(format!("the consumer's own type wins in {first}{others}; set namespaces or shadow"));
    }
    let mut row = cells(fields.iter().map(|key| &entry[key]));
    row.extend(names.iter().map(|name| status(name).unwrap_or("-".into())));
    row.push(status("Degraded").unwrap_or("False".into()));
    row.push(if message.is_empty() { "-".into() } else { message.join("; ") });
    row
}

fn cells<'a>(values: impl IntoIterator<Item = &'a Value>) -> Vec<String> {
    values.into_iter().map(text).collect()
}

/// Formats a cell. Replaces control characters, since text from tenants and servers could hold terminal escapes.
fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Bool(value) => if *value { "True" } else { "False" }.into(),
        Value::String(text) => text.replace(char::is_control, " "),
        other => other.to_string(),
    }
}

/// Renders a table of at most `limit` rows, or `None` if there are no rows.
fn table(header: &str, rows: impl ExactSizeIterator<Item = Vec<String>>, limit: usize) -> Option<String> {
    let left_out = rows.len().saturating_sub(limit);
    let header: Vec<String> = header.split(' ').map(str::to_owned).collect();
    let rows: Vec<Vec<String>> = std::iter::once(header).chain(rows.take(limit)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let padded: String = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:width$}   ", width = *width.min(&200)))
            .collect();
        padded.trim_end().to_owned() + "\n"
    };
    let more = (left_out > 0).then(|| format!("and {left_out} more; -o json has all\n"));
    (rows.len() > 1).then(|| rows.iter().map(line).chain(more).collect())
}
