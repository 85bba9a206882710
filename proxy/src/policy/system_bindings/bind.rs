//! Creates the APIBinding, with the proxy's identity.

use std::time::Duration;

use http::HeaderMap;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::{
    api::Status, config::ExportReference, digest, metrics::METRICS, upstream::Error, workspace::Workspace,
};

const BINDINGS: &str = "/apis/apis.kcp.io/v1alpha1/apibindings";
/// How long to wait for the phase `Bound`. An export's first binding on a shard takes about five seconds.
const BIND_TIMEOUT: Duration = Duration::from_secs(30);

/// Creates an APIBinding to the export unless the workspace has one, and waits until it is bound.
pub async fn bind(workspace: &Workspace, export: &ExportReference) -> Result<(), Status> {
    let ExportReference { workspace: path, name } = export;
    let failed = |why: &dyn std::fmt::Display| {
        Status::unavailable(format!("vwproxy cannot bind the APIExport {name} of {path}: {why}"))
    };
    let (client, url, started) = (&workspace.backend.own, workspace.url(BINDINGS), Instant::now());
    // All instances derive the same name, so concurrent creates result in one APIBinding.
    let own_name = format!(
        "{}-{:08x}",
        format!("{name:.50}").trim_end_matches(['.', '-']),
        digest::short([path, name]) as u32
    );
    let reference = json!({"export": {"path": path, "name": name}});
    loop {
        let list = client.get_object(&url).await.map_err(|error| failed(&error))?;
        let all = || list["items"].as_array().into_iter().flatten();
        let why = match all().find(|binding| binding["spec"]["reference"] == reference) {
            Some(binding) if binding["metadata"]["deletionTimestamp"].is_string() => {
                "its APIBinding is being deleted".into()
            }
            Some(binding) if binding["status"]["phase"] == "Bound" => return Ok(()),
            Some(binding) => format!("its APIBinding is not bound yet{}", failed_conditions(binding)),
            None if all().any(|binding| binding["metadata"]["name"] == own_name) => {
                return Err(failed(&format!("the APIBinding {own_name} is for another export; delete it")));
            }
            None => {
                // No permissionClaims are set, since accepting one is the tenant's decision.
                let binding = json!({
                    "apiVersion": "apis.kcp.io/v1alpha1", "kind": "APIBinding",
                    "metadata": {"name": own_name, "labels": {"app.kubernetes.io/managed-by": "vwproxy"}},
                    "spec": {"reference": reference},
                });
                match client.post_json::<IgnoredAny>(&url, HeaderMap::new(), &binding).await {
                    Ok(_) => {
                        METRICS.system_bindings.inc();
                        tracing::info!(%workspace, binding = own_name, "made a system binding");
                    }
                    Err(Error::Refused { code: http::StatusCode::CONFLICT, .. }) => {}
                    Err(error) => return Err(failed(&error)),
                }
                "its APIBinding has not appeared".into()
            }
        };
        if started.elapsed() > BIND_TIMEOUT {
            return Err(failed(&why));
        }
        sleep((started.elapsed() / 4).clamp(Duration::from_millis(50), Duration::from_millis(500))).await;
    }
}

fn failed_conditions(binding: &Value) -> String {
    let conditions = binding["status"]["conditions"].as_array().into_iter().flatten();
    conditions
        .filter(|it| it["status"] == "False")
        .filter_map(|it| Some(format!("; {:.300}", it["message"].as_str()?)))
        .collect()
}
