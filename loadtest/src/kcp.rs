//! A real kcp, with the workspaces and the widget that the canned origin pretends to have.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::Method;
use serde_json::{Value, json};

use crate::{
    client::{Call, PATIENCE, Protocol},
    objects,
    peer::{Lab, retry},
    process::{Cores, Process, free_port},
};

const START: Duration = Duration::from_secs(300);

pub struct Kcp {
    pub port: u16,
    process: Process,
}

impl Kcp {
    pub async fn start(lab: &Lab) -> Result<Self> {
        let binary = lab.binaries.kcp.as_ref().context("this scenario needs --kcp")?;
        let port = free_port()?;
        // kcp neither queues nor throttles system:masters, but 0.26 cannot finish a workspace that they create.
        let token = &lab.token;
        lab.write(
            "tokens.csv",
            &format!("{token},driver,1,system:masters\n{token}-admin,admin,2,system:kcp:admin\n"),
        )?;
        // kcp's controllers trust the CA at the end of its chain.
        let chain =
            [std::fs::read_to_string(lab.path("tls.crt"))?, std::fs::read_to_string(lab.path("ca.crt"))?];
        lab.write("chain.crt", &chain.concat())?;
        let mut command = lab.command(binary);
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
        // Without it, old releases publish and dial the machine's outward address.
        let help = lab.command(binary).args(["start", "options"]).output()?;
        if String::from_utf8_lossy(&[help.stdout, help.stderr].concat()).contains("--external-hostname") {
            command.arg("--external-hostname=127.0.0.1");
        }
        let mut kcp = Self { port, process: Process::spawn(&mut command, Cores::All, lab.path("kcp.log"))? };

        for name in ["provider", "w0"] {
            let spec = json!({"type": {"name": "universal", "path": "root"}});
            let workspace = json!({"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "metadata": {"name": name}, "spec": spec});
            kcp.create(lab, "root/apis/tenancy.kcp.io/v1alpha1/workspaces", workspace).await?;
            kcp.create(
                lab,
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
        kcp.create(lab, "root:provider/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
            .await?;
        let mut widget = objects::widget("shown-0", 0);
        widget["metadata"] = json!({"name": "one"});
        kcp.create(lab, "root:provider/apis/example.io/v1/namespaces/shown-0/widgets", widget).await?;
        let config_map = json!({"metadata": {"name": "one"}, "data": {"text": "x".repeat(950)}});
        kcp.create(lab, "root:w0/api/v1/namespaces/shown-0/configmaps", config_map).await?;

        // Discovery lags behind, and the proxy would remember for some seconds that the type is missing.
        let server = lab.server(port)?;
        for path in ["example.io", "example.io/v1"] {
            let call = lab.call(&format!("/clusters/root:provider/apis/{path}"))?;
            let read =
                async || server.connect(Protocol::Http2).await?.json(Method::GET, &call, Value::Null).await;
            retry(&mut kcp.process, PATIENCE, read).await?;
        }
        Ok(kcp)
    }

    async fn create(&mut self, lab: &Lab, path: &str, object: Value) -> Result<()> {
        let server = lab.server(self.port)?;
        let call = Call::new(&format!("/clusters/{path}"), Some(&format!("{}-admin", lab.token)))?;
        let create = async || {
            let mut connection = server.connect(Protocol::Http2).await?;
            let code = connection.send(Method::POST, &call, object.to_string().into()).await?.status();
            ensure!(matches!(code.as_u16(), 201 | 409), "kcp answered {code}");
            Ok(())
        };
        retry(&mut self.process, START, create).await.with_context(|| format!("cannot create in {path}"))
    }
}
