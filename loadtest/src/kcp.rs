//! Starts a real kcp, and creates the workspaces and the widgets that the fake kcp also serves.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::Method;
use serde_json::{Value, json};

use crate::{
    client::{Protocol, RequestSpec, STEP_TIMEOUT},
    objects,
    peer::{TestEnv, retry},
    process::{Cores, Process, free_port},
};

const STARTUP_TIMEOUT: Duration = Duration::from_secs(300);
/// The widgets in the provider.
pub const LISTED: usize = 300;

pub struct Kcp {
    pub port: u16,
    process: Process,
}

impl Kcp {
    pub async fn start(env: &TestEnv) -> Result<Self> {
        let binary = env.binaries.kcp.as_ref().context("this scenario needs --kcp")?;
        let port = free_port()?;
        // The driver is in system:masters, which kcp neither queues nor throttles. A second user creates the
        // workspaces, since in kcp 0.26 a workspace created by system:masters never becomes ready.
        let token = &env.token;
        env.write(
            "tokens.csv",
            &format!("{token},driver,1,system:masters\n{token}-admin,admin,2,system:kcp:admin\n"),
        )?;
        // kcp's own controllers take their CA from the end of the serving certificate's chain.
        let chain =
            [std::fs::read_to_string(env.path("tls.crt"))?, std::fs::read_to_string(env.path("ca.crt"))?];
        env.write("chain.crt", &chain.concat())?;
        let mut command = env.command(binary);
        command.args([
            "start",
            "--root-directory=kcp",
            "--bind-address=127.0.0.1",
            "--token-auth-file=tokens.csv",
        ]);
        command.args(["--tls-cert-file=chain.crt", "--tls-private-key-file=tls.key"]);
        command.args([
            format!("--secure-port={port}"),
            format!("--embedded-etcd-client-port={}", free_port()?),
            format!("--embedded-etcd-peer-port={}", free_port()?),
        ]);
        // Without this flag, old releases advertise and dial the machine's external address.
        let help = env.command(binary).args(["start", "options"]).output()?;
        if String::from_utf8_lossy(&[help.stdout, help.stderr].concat()).contains("--external-hostname") {
            command.arg("--external-hostname=127.0.0.1");
        }
        let mut kcp = Self { port, process: Process::spawn(&mut command, Cores::All, env.path("kcp.log"))? };

        for name in ["provider", "w0"] {
            let spec = json!({"type": {"name": "universal", "path": "root"}});
            let workspace = json!({"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "metadata": {"name": name}, "spec": spec});
            kcp.create(env, "root/apis/tenancy.kcp.io/v1alpha1/workspaces", workspace).await?;
            kcp.create(
                env,
                &format!("root:{name}/api/v1/namespaces"),
                json!({"metadata": {"name": "shown-0"}}),
            )
            .await?;
        }
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let spec = json!({
            "group": "example.io", "scope": "Namespaced", "names": {"kind": "Widget", "plural": "widgets"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        });
        let definition = json!({"metadata": {"name": "widgets.example.io"}, "spec": spec});
        kcp.create(env, "root:provider/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
            .await?;
        for index in 0..LISTED {
            let mut widget = objects::widget("shown-0", index);
            widget["metadata"] = json!({"name": if index == 0 { "one".into() } else { format!("w{index}") }});
            kcp.create(env, "root:provider/apis/example.io/v1/namespaces/shown-0/widgets", widget).await?;
        }
        let config_map = json!({"metadata": {"name": "one"}, "data": {"text": "x".repeat(950)}});
        kcp.create(env, "root:w0/api/v1/namespaces/shown-0/configmaps", config_map).await?;

        // Waits until discovery lists the type. Otherwise the proxy could cache for some seconds that it is
        // missing.
        let server = env.server(port)?;
        for path in ["example.io", "example.io/v1"] {
            let request = env.request(&format!("/clusters/root:provider/apis/{path}"))?;
            retry(&mut kcp.process, STEP_TIMEOUT, async || server.get_json(&request).await).await?;
        }
        Ok(kcp)
    }

    async fn create(&mut self, env: &TestEnv, path: &str, object: Value) -> Result<()> {
        let server = env.server(self.port)?;
        let request = RequestSpec::new(&format!("/clusters/{path}"), Some(&format!("{}-admin", env.token)))?;
        let create = async || {
            let mut connection = server.connect(Protocol::Http2).await?;
            let code = connection.send(Method::POST, &request, object.to_string().into()).await?.status();
            ensure!(matches!(code.as_u16(), 201 | 409), "kcp answered {code}");
            Ok(())
        };
        retry(&mut self.process, STARTUP_TIMEOUT, create)
            .await
            .with_context(|| format!("cannot create in {path}"))
    }
}
