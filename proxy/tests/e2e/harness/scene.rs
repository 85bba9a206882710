//! A provider, a consumer and a proxy on real servers, isolated from other scenarios.

use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use super::{
    Client, Proxy,
    proxy::{Kubectl, Setup},
    servers::{self, Server},
    shards::{SECOND_SHARD, sharded},
    space::Space,
};

pub const READ: &[&str] = &["get", "list", "watch"];

/// Where provider and consumer are. On one shard they share a revision counter, which can hide a mix-up of the two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Topology {
    Kcp,
    /// One shard, where the proxy may read `/clusters/*`.
    Wildcard,
    PlainSource,
    PlainConsumer,
    /// Provider and consumer on two shards behind kcp-front-proxy.
    Sharded,
    /// Like `Sharded`, with `upstream.shards`.
    Indexed,
    /// Like `Indexed`, with `upstream.shards.route` and no front proxy.
    Routed,
}

impl Topology {
    fn is_sharded(self) -> bool {
        matches!(self, Self::Sharded | Self::Indexed | Self::Routed)
    }
}

pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(100);
    format!("{prefix}{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

#[derive(Clone)]
pub struct Upstreams {
    pub topology: Topology,
    pub kcp: Server,
    pub plain: Option<Server>,
}

impl Upstreams {
    pub async fn shared(topology: Topology) -> Self {
        let (kcp, plain) = match topology {
            Topology::Kcp | Topology::Wildcard => (servers::kcp().await, None),
            Topology::PlainSource | Topology::PlainConsumer => {
                (servers::kcp().await, Some(servers::plain().await))
            }
            Topology::Sharded | Topology::Indexed | Topology::Routed => (&sharded().await.front, None),
        };
        Self { topology, kcp: kcp.clone(), plain: plain.cloned() }
    }

    /// The shard that consumers go to; providers are on the root shard.
    pub fn far_shard(&self) -> &'static str {
        if self.topology.is_sharded() { SECOND_SHARD } else { "root" }
    }

    /// Creates a child workspace of root on `shard`.
    pub async fn workspace(&self, shard: &str, prefix: &str) -> Space {
        Space::on(&self.kcp, shard, "root", &unique(prefix), "universal").await
    }

    /// Unless the topology says otherwise, the proxy has no rights but those in `config/rbac.yaml`.
    pub async fn setup(&self, mut config: Value) -> Setup {
        config["upstream"] = json!({"kubeconfig": "kcp"});
        let (is_routed, is_indexed) = (self.topology == Topology::Routed, self.topology == Topology::Indexed);
        if is_indexed || is_routed {
            config["upstream"]["shards"] = json!({"kubeconfig": "shards", "route": is_routed});
        }
        if self.plain.is_some() {
            config["clusters"] = json!([{"path": "root:plain", "kubeconfig": "plain"}]);
        }
        let setup = Setup::new(config);
        let identity =
            |server: &Server, path, user| server.kubeconfig(path, json!({"token": format!("{user}-token")}));
        let user = if self.topology == Topology::Wildcard { "masters" } else { "vwproxy" };
        // Users' kubeconfigs usually end in a workspace, which the proxy has to drop.
        let kcp = if is_routed { &sharded().await.root } else { &self.kcp };
        setup.write("kcp", identity(kcp, "/clusters/root:elsewhere", user));
        if is_indexed || is_routed {
            setup.write("shards", identity(&sharded().await.root, "", "masters"));
        }
        if let Some(plain) = &self.plain {
            setup.write("plain", identity(plain, "", user));
        }
        setup
    }
}

/// The provider has the widget `shown` in the namespace `both`, and `secret` in `hidden`, which the consumer lacks.
pub struct Scene {
    pub upstreams: Upstreams,
    pub provider: Space,
    pub consumer: Space,
    pub group: String,
    pub both: String,
    pub hidden: String,
    pub proxy: Proxy,
    /// A client for the consumer through the proxy, as the admin.
    pub via: Client,
}

impl Scene {
    pub async fn new(topology: Topology) -> Self {
        Self::on(Upstreams::shared(topology).await).await
    }

    pub async fn on(upstreams: Upstreams) -> Self {
        let space = async |plain_in, shard, prefix| match &upstreams.plain {
            Some(plain) if upstreams.topology == plain_in => Space::plain(plain),
            _ => upstreams.workspace(shard, prefix).await,
        };
        let (provider, consumer) = tokio::join!(
            space(Topology::PlainSource, "root", "provider"),
            space(Topology::PlainConsumer, upstreams.far_shard(), "consumer"),
        );
        let (group, both, hidden) = (unique("g") + ".example.io", unique("both"), unique("hidden"));
        provider.add_type(&group, "Widget", "Namespaced").await;
        provider
            .grant("vwproxy", None, json!({"apiGroups": [group], "resources": ["*"], "verbs": READ}))
            .await;
        tokio::join!(
            provider.add_namespace(&both),
            provider.add_namespace(&hidden),
            consumer.add_namespace(&both)
        );

        let replica = json!({
            "name": "widgets", "group": group, "resource": "widgets",
            "source": {"workspace": provider.path}, "consumers": {"paths": [consumer.path]},
        });
        let proxy = upstreams.setup(json!({"replicas": [replica]})).await.start().await;
        let via = proxy.client().at(&consumer.path).user("admin");
        let scene = Self { upstreams, provider, consumer, group, both, hidden, proxy, via };
        scene.add_widget(&scene.both, "shown", json!({})).await;
        scene.add_widget(&scene.hidden, "secret", json!({})).await;
        scene
    }

    /// The URL of the widgets in all namespaces.
    pub fn all(&self) -> String {
        format!("/apis/{}/v1/widgets", self.group)
    }

    pub fn within(&self, namespace: &str) -> String {
        format!("/apis/{}/v1/namespaces/{namespace}/widgets", self.group)
    }

    pub fn watch_from(&self, version: &str) -> String {
        format!("{}?watch=1&resourceVersion={version}", self.all())
    }

    pub async fn add_widget(&self, namespace: &str, name: &str, mut metadata: Value) {
        metadata["name"] = name.into();
        let spec = json!({"colour": format!("{name}-red"), "size": 7});
        let widget = json!({"apiVersion": format!("{}/v1", self.group), "kind": "Widget", "metadata": metadata, "spec": spec});
        self.provider.admin.create(&self.within(namespace), widget).await;
    }

    pub async fn paint(&self, namespace: &str, name: &str, colour: &str) {
        self.provider
            .admin
            .patch(&format!("{}/{name}", self.within(namespace)), json!({"spec": {"colour": colour}}))
            .await;
    }

    /// Restarts the proxy with more keys on its replica; null removes one.
    pub async fn reconfigure(&mut self, keys: Value) {
        let replica = self.proxy.setup.config["replicas"][0].as_object_mut().unwrap();
        replica.extend(keys.as_object().unwrap().clone());
        replica.retain(|_, value| !value.is_null());
        self.proxy.restart().await;
    }

    /// Starts another proxy with the same config and no shared state.
    pub async fn second_instance(&self) -> (Proxy, Client) {
        let proxy = self.upstreams.setup(self.proxy.setup.config.clone()).await.start().await;
        let via = proxy.client().at(&self.consumer.path).user("admin");
        (proxy, via)
    }

    pub async fn kubectl(&self) -> Kubectl {
        self.proxy.kubectl(&self.consumer.path, "admin").await
    }
}
