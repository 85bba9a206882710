//! Real servers, the real binary, and clients for both.

pub mod client;
pub mod fake;
pub mod judge;
pub mod oidc;
pub mod openssl;
pub mod pki;
pub mod policies;
pub mod process;
pub mod proxy;
pub mod relay;
pub mod replication;
pub mod scene;
pub mod servers;
pub mod shards;
pub mod sharing;
pub mod space;
#[path = "../support/store.rs"]
pub mod store;
pub mod tiers;
pub mod websocket;

use std::time::Duration;

pub use client::{Client, METADATA, METADATA_LIST, TABLE};
pub use proxy::Proxy;
pub use scene::{Scene, Topology};
pub use serde_json::{Value, json};

/// How long a scenario waits for a condition. Only a failing test waits this long, so it allows for a busy machine.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// Polls until the condition holds.
#[macro_export]
macro_rules! eventually {
    ($condition:expr) => {{
        let deadline = std::time::Instant::now() + $crate::harness::WAIT_TIMEOUT;
        while let false = $condition {
            assert!(std::time::Instant::now() < deadline, "never true: {}", stringify!($condition));
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    }};
}

pub async fn in_time<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(WAIT_TIMEOUT, work).await.unwrap_or_else(|_| panic!("timed out: {what}"))
}

/// The names in a list or Table, sorted.
pub fn names(list: &Value) -> Vec<String> {
    let entries =
        list.get("rows").unwrap_or(&list["items"]).as_array().unwrap_or_else(|| panic!("not a list: {list}"));
    let mut names: Vec<String> = entries.iter().map(name).collect();
    names.sort();
    names
}

/// The name of an object, a row, or a one-row Table.
pub fn name(object: &Value) -> String {
    let places = ["/metadata/name", "/cells/0", "/rows/0/cells/0"];
    places.iter().find_map(|place| object.pointer(place)?.as_str()).unwrap_or("-").to_owned()
}

pub fn version(object: &Value) -> String {
    object["metadata"]["resourceVersion"]
        .as_str()
        .unwrap_or_else(|| panic!("no version: {object}"))
        .to_owned()
}

/// `<status>` or `<status> <reason>` of a condition in an entry of `/status`; empty if it has none.
pub fn condition(entry: &Value, name: &str) -> String {
    let found =
        entry["conditions"].as_array().into_iter().flatten().find(|condition| condition["type"] == name);
    let parts = found.into_iter().flat_map(|found| ["status", "reason"].map(|key| found[key].as_str()));
    parts.flatten().collect::<Vec<_>>().join(" ")
}

pub fn path(object: &Value) -> Option<&str> {
    object["metadata"]["annotations"]["kcp.io/path"].as_str()
}

/// Asserts that the proxy spread these events over several seconds: under two thirds fall within any one second.
#[track_caller]
pub fn assert_spread(times: &[std::time::Instant]) {
    let within_a_second = |start: &std::time::Instant| {
        times.iter().filter(|time| *time >= start && **time < *start + Duration::from_secs(1)).count()
    };
    let most = times.iter().map(within_a_second).max().unwrap();
    assert!(most < times.len() * 2 / 3, "{most} of {} came within a second", times.len());
}

#[track_caller]
pub fn assert_has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "{wanted:?} is not in:\n{text}");
}

#[track_caller]
pub fn assert_lacks(text: &str, unwanted: &str) {
    assert!(!text.contains(unwanted), "{unwanted:?} is in:\n{text}");
}
