//! Helpers for policy tests, with admission inline or as a webhook.

use serde_json::{Value, json};

use super::{
    Client, Scene, Topology,
    process::{free_port, repository},
    proxy::Kubectl,
    scene::unique,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AdmissionMode {
    Inline,
    Webhook,
    Both,
}

impl Scene {
    /// Sets these top-level config keys, and waits for the reload.
    pub async fn set_policies(&mut self, keys: Value) {
        for (key, value) in keys.as_object().unwrap() {
            self.proxy.setup.config[key] = value.clone();
        }
        self.proxy.reload().await;
    }

    /// A selector for the consumer alone.
    pub fn here(&self) -> Value {
        json!({"paths": [self.consumer.path]})
    }

    /// Gives the consumer the type `Claim`, from an export if it is in kcp. Returns its group.
    pub async fn add_claims(&self) -> String {
        let group = unique("claims") + ".example.io";
        if self.upstreams.topology == Topology::PlainConsumer {
            self.consumer.add_type(&group, "Claim", "Namespaced").await;
        } else {
            self.provider.export(&[self.provider.add_schema(&group, "Claim", "Namespaced").await]).await;
            self.consumer.bind(&self.provider).await;
            crate::eventually!(
                self.consumer.admin.get(&format!("/apis/{group}/v1")).await.text().contains("claims")
            );
        }
        group
    }

    /// Grants the proxy the rules of `config/system-bindings.yaml`, in the provider and the consumer only.
    pub async fn allow_system_bindings(&self) {
        let text = std::fs::read_to_string(repository().join("config/system-bindings.yaml")).unwrap();
        let role: Value = serde_saphyr::from_str(text.split("\n---").next().unwrap()).unwrap();
        for mut rule in role["rules"].as_array().unwrap().clone() {
            rule.get_mut("resourceNames").into_iter().for_each(|names| *names = json!(["catalog"]));
            let space = if rule["resources"][0] == "apibindings" { &self.consumer } else { &self.provider };
            space.grant("vwproxy", None, rule).await;
        }
    }

    /// kubectl as the admin, bypassing the proxy.
    pub fn direct(&self, workspace: &str) -> Kubectl {
        let (user, file) = (json!({"token": "admin-token"}), unique("direct"));
        let kubeconfig = match &self.upstreams.plain {
            Some(plain) if workspace == "root:plain" => plain.kubeconfig("", user),
            _ => self.upstreams.kcp.kubeconfig(&format!("/clusters/{workspace}"), user),
        };
        self.proxy.setup.write(&file, kubeconfig);
        Kubectl(self.proxy.setup.path(&file))
    }

    /// Writes a manifest file, and returns kubectl's `-f` flag for it.
    pub fn manifest(&self, content: impl ToString) -> String {
        let name = unique("manifest") + ".yaml";
        self.proxy.setup.write(&name, content.to_string());
        format!("-f {}", self.proxy.setup.path(&name).display())
    }

    /// Registers the webhook unless admission is inline only. Returns a kubectl and a client for that mode.
    pub async fn use_admission_mode(&mut self, mode: AdmissionMode) -> (Kubectl, Client) {
        if mode != AdmissionMode::Inline {
            self.proxy.setup.config["admission"]["webhook"] =
                json!({"address": format!("127.0.0.1:{}", free_port())});
            self.proxy.restart().await;
            let (flag, home) = match self.upstreams.topology {
                Topology::PlainConsumer => ("--cluster root:plain", &self.consumer),
                _ => ("", &self.provider),
            };
            let printed = self.proxy.setup.run(&format!("webhook --config proxy.json {flag}")).await.ok();
            // Tests share the plain cluster, so the webhook configuration needs a unique name.
            let own = printed.replace("name: vwproxy\n", &format!("name: {}\n", unique("vwproxy")));
            self.direct(&home.path).ok(&format!("apply {}", self.manifest(own))).await;
        }
        match mode {
            AdmissionMode::Webhook => (self.direct(&self.consumer.path), self.consumer.admin.clone()),
            _ => (self.kubectl().await, self.via.clone()),
        }
    }
}

/// The field of each cause of a 422.
#[track_caller]
pub fn causes(reply: &super::client::Reply) -> Vec<String> {
    reply.status(422);
    let status = reply.json();
    assert_eq!(status["reason"], "Invalid");
    status["details"]["causes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|cause| cause["field"].as_str().unwrap().to_owned())
        .collect()
}
