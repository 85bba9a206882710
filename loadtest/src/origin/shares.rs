//! The Shares of the fake kcp. All are of widgets, each for an export of its own. Every consumer is bound to the first
//! export of `provider`, and nobody to those of the other providers, `p1`, `p2` and so on.

use bytes::Bytes;
use serde_json::{Value, json};
use tokio::sync::broadcast;

use crate::objects::FIRST_REVISION;

pub struct Shares {
    pub providers: usize,
    pub per_provider: usize,
    /// The fake kcp's own URL.
    pub server: String,
    pub events: broadcast::Sender<Bytes>,
}

impl Shares {
    pub fn all(&self) -> Vec<Value> {
        let clusters = std::iter::once("provider".to_owned())
            .chain((1..self.providers).map(|index| format!("p{index}")));
        clusters
            .flat_map(|cluster| (0..self.per_provider).map(move |index| share(&cluster, index, 1)))
            .collect()
    }

    pub fn slice(&self) -> Value {
        let url = format!("{}/services/apiexport/shares/sharing.vwproxy.io", self.server);
        json!({"metadata": {"name": "vwproxy"}, "status": {"endpoints": [{"url": url}]}})
    }

    /// Changes the last Share of `provider`.
    pub fn edit(&self) {
        let object = share("provider", self.per_provider - 1, 2);
        drop(self.events.send(format!("{}\n", json!({"type": "MODIFIED", "object": object})).into()));
    }
}

pub fn binding(cluster: &str) -> Value {
    json!({
        "metadata": {"name": "catalog", "annotations": {"kcp.io/cluster": cluster}, "creationTimestamp": "2", "resourceVersion": "1"},
        "spec": {"reference": {"export": {"name": "export0"}}},
        "status": {"phase": "Bound", "apiExportClusterName": "provider"},
    })
}

/// A Share with the status that a proxy has written earlier.
fn share(cluster: &str, index: usize, generation: u64) -> Value {
    let conditions = ["Accepted", "ExportFound", "SourceReadable", "Ready"]
        .map(|name| json!({"type": name, "status": "True", "reason": name, "message": "", "observedGeneration": generation}));
    let keep = (generation > 1).then_some([["spec"]]);
    json!({
        "metadata": {
            "name": format!("share{index}"), "uid": format!("{cluster}-{index}"), "annotations": {"kcp.io/cluster": cluster},
            "creationTimestamp": "2", "generation": generation, "resourceVersion": (FIRST_REVISION + generation - 1).to_string(),
        },
        "spec": {"group": "example.io", "resource": "widgets", "export": format!("export{index}"), "all": true, "keep": keep},
        "status": {"observedGeneration": generation, "conditions": conditions},
    })
}
