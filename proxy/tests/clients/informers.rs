//! Real clients that each keep a cache of widgets.

use std::{
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use kube_client::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    config::{KubeConfigOptions, Kubeconfig},
};
use kube_runtime::{reflector, watcher};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::harness::{
    process::{Process, repository, tool, tool_path},
    *,
};

/// client-go waits up to a minute between attempts, and may need two.
const CONVERGE_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Dynamic,
    DynamicWatchList,
    Metadata,
    MetadataWatchList,
    RetryWatcher,
    /// Lists over and over, and never watches.
    Pager,
    Manager,
    Python,
    KubeRs,
    KubeRsWatchList,
    /// Watches over WebSocket, and keeps a cache of APIBindings too.
    Fabric8,
    /// Keeps no cache, and reports which of two candidates have held a Lease.
    Leader,
}

impl Kind {
    /// A JVM takes seconds to start, so fabric8 has a scenario of its own.
    pub const WITHOUT_JAVA: [Self; 10] = [
        Self::Dynamic,
        Self::DynamicWatchList,
        Self::Metadata,
        Self::MetadataWatchList,
        Self::RetryWatcher,
        Self::Pager,
        Self::Manager,
        Self::Python,
        Self::KubeRs,
        Self::KubeRsWatchList,
    ];

    pub fn uses_watch_list(self) -> bool {
        matches!(
            self,
            Self::DynamicWatchList | Self::MetadataWatchList | Self::Manager | Self::KubeRsWatchList
        )
    }
}

enum Running {
    Process(Process),
    Task { reports: watch::Receiver<Value>, _task: AbortOnDropHandle<()> },
}

pub struct Informers(Vec<(Kind, Running)>);

impl Informers {
    pub async fn start(kinds: &[Kind], kubeconfig: &Path, group: &str) -> Self {
        let mut informers = Vec::new();
        for &kind in kinds {
            let (mut command, argument) = match kind {
                Kind::Dynamic | Kind::DynamicWatchList => (tool("clients"), "dynamic".into()),
                Kind::Metadata | Kind::MetadataWatchList => (tool("clients"), "metadata".into()),
                Kind::RetryWatcher => (tool("clients"), "retry-watcher".into()),
                Kind::Leader => (tool("clients"), "leader".into()),
                Kind::Pager => (tool("clients"), "pager".into()),
                Kind::Manager => (tool("clients"), "manager".into()),
                Kind::Python => {
                    (tool("../python/bin/python"), repository().join("proxy/tests/clients/python/watch.py"))
                }
                Kind::Fabric8 => (java(), "Informer".into()),
                Kind::KubeRs | Kind::KubeRsWatchList => {
                    informers.push((kind, kube_rs(kind, kubeconfig, group).await));
                    continue;
                }
            };
            command.arg(argument).arg(group).env("KUBECONFIG", kubeconfig);
            command.env("KUBE_FEATURE_WatchListClient", kind.uses_watch_list().to_string());
            let log = kubeconfig.with_file_name(format!("{kind:?}.log"));
            informers.push((kind, Running::Process(Process::spawn(&mut command, log))));
        }
        Self(informers)
    }

    /// Waits until every cache equals what `truth` returns at that moment.
    pub async fn converge(&self, truth: impl AsyncFn() -> Value) {
        self.converge_on("cache", truth).await;
    }

    /// The same for another key of the clients' reports.
    pub async fn converge_on(&self, key: &str, truth: impl AsyncFn() -> Value) {
        let deadline = Instant::now() + CONVERGE_TIMEOUT;
        loop {
            let expected = truth().await;
            let Some((kind, running)) = self.0.iter().find(|(_, running)| running.report()[key] != expected)
            else {
                return;
            };
            assert!(
                Instant::now() < deadline,
                "{kind:?} has {}, not {expected}\n{}",
                running.report(),
                running.error_output()
            );
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    #[track_caller]
    pub fn assert_only_websockets(&self) {
        for (kind, running) in &self.0 {
            assert_eq!(running.report()["plainWatches"], 0, "{kind:?}\n{}", running.error_output());
        }
    }

    /// How many lists and streaming lists each watching client has made after its first.
    pub fn relists(&self) -> Vec<(Kind, u64)> {
        let watching = self.0.iter().filter(|(kind, _)| *kind != Kind::Pager);
        let relists = watching.map(|(kind, running)| {
            let report = running.report();
            let [lists, watch_lists] = ["lists", "watchLists"].map(|key| report[key].as_u64().unwrap());
            assert_eq!(watch_lists > 0, kind.uses_watch_list(), "{kind:?} has {report}");
            (*kind, lists + watch_lists - 1)
        });
        relists.collect()
    }

    #[track_caller]
    pub fn assert_relists(&self, expected: u64) {
        for (kind, relists) in self.relists() {
            let (_, running) = self.0.iter().find(|(other, _)| *other == kind).unwrap();
            assert_eq!(relists, expected, "relists of {kind:?}\n{}", running.error_output());
        }
    }
}

impl Running {
    fn report(&self) -> Value {
        match self {
            Self::Process(process) => {
                let log = process.log();
                let mut reports = log.lines().rev().filter(|line| line.starts_with("{\"cache\""));
                reports.find_map(|line| serde_json::from_str(line).ok()).unwrap_or_default()
            }
            Self::Task { reports, .. } => reports.borrow().clone(),
        }
    }

    fn error_output(&self) -> String {
        let Self::Process(process) = self else { return String::new() };
        process.log().lines().filter(|line| !line.starts_with("{\"cache\"")).collect::<Vec<_>>().join("\n")
    }
}

/// The default tier needs no Java, so `./test.sh FILTER` does not install this client.
pub async fn install_java() {
    let mut install = Command::new(repository().join("proxy/tests/clients/install.sh"));
    let status = tokio::task::spawn_blocking(move || install.arg("java").status());
    assert!(status.await.unwrap().unwrap().success(), "cannot install the Java client");
}

fn java() -> Command {
    let (mut java, folder) = (Command::new("java"), tool_path("../java"));
    // On a busy machine, a new JVM can need more than the default 10 s for its first handshake.
    java.arg("-Dkubernetes.connection.timeout=60000");
    // With the first two flags, a short-lived JVM takes less CPU time.
    java.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx128m", "-cp"]);
    java.arg(format!("{0}:{0}/lib/*", folder.display()));
    java
}

async fn kube_rs(kind: Kind, kubeconfig: &Path, group: &str) -> Running {
    let kubeconfig = Kubeconfig::read_from(kubeconfig).unwrap();
    let config =
        kube_client::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await.unwrap();
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", "Widget"));
    let api = Api::<DynamicObject>::all_with(config.try_into().unwrap(), &resource);
    let (options, counter) = match kind.uses_watch_list() {
        true => (watcher::Config::default().streaming_lists(), "watchLists"),
        false => (watcher::Config::default(), "lists"),
    };
    let writer = reflector::store::Writer::new(resource);
    let store = writer.as_reader();
    let (report, reports) = watch::channel(json!({"lists": 0, "watchLists": 0}));
    let informer = reflector(writer, watcher(api, options)).for_each(move |event| {
        report.send_modify(|report| {
            let listed = u64::from(matches!(event, Ok(watcher::Event::InitDone)));
            report[counter] = (report[counter].as_u64().unwrap() + listed).into();
            let entry = |widget: &DynamicObject| {
                let colour = widget.labels().get("colour").cloned().unwrap_or_default();
                (format!("{}/{}", widget.namespace().unwrap(), widget.name_any()), colour)
            };
            report["cache"] = store.state().iter().map(|widget| entry(widget)).collect();
        });
        tokio::time::sleep(Duration::from_millis(if event.is_err() { 200 } else { 0 }))
    });
    Running::Task { reports, _task: AbortOnDropHandle::new(tokio::spawn(informer)) }
}

/// What the caches should hold, worked out without the proxy.
pub async fn truth(s: &Scene, query: &str) -> Value {
    let namespaces = s.consumer.admin.names("/api/v1/namespaces").await;
    let widgets = s.provider.admin.read(&format!("{}{query}", s.all())).await;
    let mut widgets = widgets["items"].as_array().unwrap().clone();
    widgets.retain(|widget| namespaces.iter().any(|name| widget["metadata"]["namespace"] == *name));
    if s.proxy.setup.config["replicas"][0]["merge"] == true {
        widgets.extend_from_slice(s.consumer.admin.read(&s.all()).await["items"].as_array().unwrap());
    }
    let entries = widgets.iter().map(|widget| {
        let (namespace, colour) = (&widget["metadata"]["namespace"], &widget["metadata"]["labels"]["colour"]);
        (format!("{}/{}", namespace.as_str().unwrap(), name(widget)), colour.as_str().unwrap_or_default())
    });
    entries.collect()
}
