//! The kustomize bases, and the examples.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use tokio::sync::OnceCell;

use crate::{
    eventually,
    harness::{
        pki::Ca,
        process::{Output, oldest_kubectl, repository, run, tool_path},
        proxy::{Kubectl, Setup},
        scene::READ,
        space::Space,
        *,
    },
};

pub const EXAMPLES: [&str; 14] = [
    "quickstart",
    "front-proxy",
    "shares",
    "pull-secret",
    "ca-bundle",
    "tiers",
    "price-list",
    "provider-paths",
    "sidecar",
    "plain-clusters",
    "api-sets",
    "system-bindings",
    "admission",
    "classes",
];

/// Runs an example with this kubectl. Examples that run at the same time need different `slot`s, which choose their ports.
pub async fn example(slot: usize, name: &str, kubectl: PathBuf) {
    let programs = tempfile::TempDir::new().unwrap();
    std::os::unix::fs::symlink(kubectl, programs.path().join("kubectl")).unwrap();
    for name in ["kcp", "kube-apiserver", "etcd"] {
        std::os::unix::fs::symlink(tool_path(name), programs.path().join(name)).unwrap();
    }
    let mut command = Command::new("timeout");
    let script = repository().join(format!("examples/{name}/run.sh"));
    let path = format!("{}:{}", programs.path().display(), std::env::var("PATH").unwrap());
    command.arg("400").arg(script).arg("--once").env("PATH", path).env("VWPROXY_BIN", proxy::binary());
    // Above the ports that the other scenarios take.
    command.env("FIRST_PORT", (31_000 + 50 * slot).to_string());
    let output = tokio::task::spawn_blocking(move || command.output().unwrap()).await.unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains("$ kubectl"), "{stdout}{stderr}");
}

/// Runs shell commands after `examples/lib.sh`, in its work folder, which has a server's log.
async fn with_example_library(commands: &str) -> Output {
    let mut bash = Command::new("bash");
    let script = format!("source examples/lib.sh; cd \"$work\"; echo 'from the log' >server.log; {commands}");
    bash.current_dir(repository()).env("KUBECTL", tool_path("kubectl")).env("KUBECONFIG", "/dev/null");
    bash.args(["-c", &script]);
    run(bash).await
}

pub async fn an_example_stops_at_a_permanent_error() {
    for (command, cause) in [
        ("$KUBECTL label --local -f broken.yaml a=b", "error parsing broken.yaml"),
        ("$KUBECTL label --local -f missing.yaml a=b", "the path \"missing.yaml\" does not exist"),
        ("$KUBECTL version --no-such-flag", "unknown flag"),
        ("no-such-program", "command not found"),
    ] {
        let script = format!(
            "echo 'a: [' >broken.yaml; exec 3>&1; attempt() {{ echo attempt >&3; {command}; }}; retry it attempt"
        );
        let output = with_example_library(&script).await;
        assert_eq!((output.code, &*output.stdout), (1, "attempt\n"), "{}", output.stderr);
        let (logs, failure) = output.stderr.split_once("failed: an error ended the wait for it").unwrap();
        assert_has(logs, "from the log");
        assert_has(failure, cause);
    }
}

pub async fn an_example_says_what_it_waits_for() {
    // Each attempt moves the shell's clock on, so that the test does not wait for minutes.
    let attempt =
        "attempt() { SECONDS=$((SECONDS + 100)); echo 'Error from server (Forbidden)'; ((SECONDS > $1)); }";
    let passed = with_example_library(&format!("{attempt}; retry 'the workspace' attempt 250")).await;
    assert_eq!((passed.code, passed.stderr.lines().count()), (0, 2), "{}", passed.stderr);
    for line in passed.stderr.lines() {
        assert!(
            line.starts_with("Still waiting for the workspace") && line.ends_with("(Forbidden)"),
            "{line}"
        );
    }
    let timed_out =
        with_example_library(&format!("{attempt}; retry 'the workspace' attempt 9999")).await.failed();
    assert!(timed_out.ends_with("for the workspace:\nError from server (Forbidden)\n"), "{timed_out}");
}

async fn render_with(kubectl: &Path, folder: &Path) -> String {
    let mut kustomize = Command::new(kubectl);
    kustomize.arg("kustomize").arg(folder);
    let output = run(kustomize).await;
    assert_eq!(output.stderr, "");
    output.ok()
}

pub async fn render(folder: &Path) -> String {
    render_with(&tool_path("kubectl"), folder).await
}

pub async fn overlays_render_the_same() {
    assert_eq!(overlays(&oldest_kubectl()).await, overlays(&tool_path("kubectl")).await);
}

/// Renders each base with the overlay that `docs/deployment.md` gives for it.
async fn overlays(kubectl: &Path) -> Vec<String> {
    let manual = std::fs::read_to_string(repository().join("docs/deployment.md")).unwrap();
    let blocks = manual.split("```yaml\n").filter_map(|rest| rest.split("```").next());
    let mut rendered = Vec::new();
    for overlay in blocks.filter(|block| block.contains("kind: Kustomization")) {
        let (dir, config) = (tempfile::TempDir::new().unwrap(), repository().join("config"));
        let own = dir.path().join("deploy");
        std::fs::create_dir(&own).unwrap();
        std::os::unix::fs::symlink(&config, dir.path().join("config")).unwrap();
        std::fs::write(own.join("kustomization.yaml"), overlay).unwrap();
        std::fs::copy(config.join("gateway/config.yaml"), own.join("config.yaml")).unwrap();
        std::fs::copy(config.join("sidecar/app.yaml"), own.join("app.yaml")).unwrap();
        rendered.push(render_with(kubectl, &own).await);
    }
    assert_eq!(rendered.len(), 2);
    rendered
}

/// Makes the namespace `vwproxy`, at the `restricted` Pod Security level, and the custom types in the manifests.
async fn prepare_cluster() {
    let cluster = Space::plain(servers::plain().await);
    // These CRDs have no schema, so the server validates only the objects' names and metadata.
    for (group, kind) in [
        ("cert-manager.io", "Issuer"),
        ("cert-manager.io", "Certificate"),
        ("monitoring.coreos.com", "ServiceMonitor"),
    ] {
        cluster.add_type(group, kind, "Namespaced").await;
    }
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted", "pod-security.kubernetes.io/warn": "restricted"});
    cluster
        .admin
        .create("/api/v1/namespaces", json!({"metadata": {"name": "vwproxy", "labels": labels}}))
        .await;
}

/// Has kube-apiserver validate manifests strictly, and returns the names of the objects or else the errors.
pub async fn validate(manifests: &str) -> Result<String, String> {
    static PREPARED: OnceCell<()> = OnceCell::const_new();
    PREPARED.get_or_init(prepare_cluster).await;
    let setup = Setup::new(json!({}));
    setup.write("plain", servers::plain().await.kubeconfig("", json!({"token": "admin-token"})));
    setup.write("rendered.yaml", manifests);
    let file = setup.path("rendered.yaml");
    let apply = format!("apply -n vwproxy --dry-run=server --validate=strict -o name -f {}", file.display());
    let output = Kubectl(setup.path("plain")).run(&apply).await;
    // For a Deployment, Pod Security only warns.
    if output.stderr.is_empty() { Ok(output.ok()) } else { Err(output.stderr) }
}

pub async fn the_api_server_accepts_the_manifests() {
    let config = repository().join("config");
    let bases = [render(&config.join("gateway")).await, render(&config.join("sidecar")).await];
    for rendered in bases.iter().chain(&overlays(&tool_path("kubectl")).await) {
        assert_has(&validate(rendered).await.unwrap(), "deployment.apps/");
    }
    assert_has(&validate(&render(&config.join("webhook")).await).await.unwrap(), "service/vwproxy-webhook");
    assert_has(&validate(&bases[0].replace("periodSeconds", "period")).await.unwrap_err(), "unknown field");
}

/// A rendered Deployment's pod, with its volumes written into a folder as a kubelet would mount them.
pub struct Pod {
    setup: Setup,
    spec: Value,
    /// The container that runs vwproxy.
    pub container: Value,
    config: Value,
}

impl Pod {
    async fn mount(base: &str, secrets: Value) -> Self {
        Self::from_manifests(&render(&repository().join("config").join(base)).await, &secrets)
    }

    pub fn from_manifests(manifests: &str, secrets: &Value) -> Self {
        let objects: Vec<Value> = serde_saphyr::from_multiple(manifests).unwrap();
        let of_kind = |kind: &str| objects.iter().find(|object| object["kind"] == kind).unwrap();
        let (setup, spec, map) = (
            Setup::new(json!({})),
            of_kind("Deployment")["spec"]["template"]["spec"].clone(),
            of_kind("ConfigMap"),
        );
        let container = spec.get("initContainers").unwrap_or(&spec["containers"])[0].clone();
        for mount in container["volumeMounts"].as_array().unwrap() {
            let volume = spec["volumes"]
                .as_array()
                .unwrap()
                .iter()
                .find(|volume| volume["name"] == mount["name"])
                .unwrap();
            let files = match volume["secret"]["secretName"].as_str() {
                Some(secret) => &secrets[secret],
                None if volume["configMap"]["name"] == map["metadata"]["name"] => &map["data"],
                None => &volume["emptyDir"].as_object().map(|_| json!({})).unwrap(),
            };
            let folder = setup.path(&mount["mountPath"].as_str().unwrap()[1..]);
            std::fs::create_dir_all(&folder).unwrap();
            for (name, content) in files.as_object().unwrap() {
                std::fs::write(folder.join(name), content.as_str().unwrap()).unwrap();
            }
        }
        let config = serde_saphyr::from_str(map["data"]["config.yaml"].as_str().unwrap()).unwrap();
        Self { setup, spec, container, config }
    }

    /// Starts the container's command on loopback, with `replica` added to its config.
    async fn start(mut self, replica: &Value) -> Proxy {
        self.config["replicas"] = json!([replica]);
        if let Some(folder) = self.config["stateDir"].as_str() {
            self.config["stateDir"] = self.setup.path(&folder[1..]).to_str().into();
        }
        self.setup.write(&self.container["args"][2].as_str().unwrap()[1..], self.config.to_string());
        self.start_as_mounted().await
    }

    /// Checks the mounted config, and starts the container's command on loopback.
    pub async fn start_as_mounted(self) -> Proxy {
        let args: Vec<&str> = self.container["args"]
            .as_array()
            .unwrap()
            .iter()
            .map(|arg| arg.as_str().unwrap().trim_start_matches('/'))
            .collect();
        let args = format!(
            "{} --listen 127.0.0.1:{} --admin 127.0.0.1:{}",
            args.join(" "),
            self.setup.port,
            self.setup.admin
        );
        assert_lacks(&self.setup.run(&args.replacen("serve", "check", 1)).await.ok(), "RBAC");
        self.setup.start_with(&args).await
    }
}

pub async fn the_gateway_runs_as_shipped(s: Scene) {
    let ca = Ca::new("cert-manager");
    let serving = ca.server("127.0.0.1");
    let secrets = json!({
        "vwproxy-tls": {"tls.crt": serving.certificate, "tls.key": serving.key, "ca.crt": ca.pem},
        "vwproxy-upstream": {"kubeconfig": s.proxy.setup.read("kcp")},
    });
    let pod = Pod::mount("gateway", secrets).await;
    let container = pod.container.clone();
    for (index, key) in ["listen", "admin"].into_iter().enumerate() {
        assert_eq!(pod.config[key]["address"], format!(":{}", container["ports"][index]["containerPort"]));
    }
    let proxy = pod.start(&s.proxy.setup.config["replicas"][0]).await;
    assert_gateway_serves(&s, &proxy, &container, &ca).await;
}

/// Asserts that a pod's gateway passes its container's probes, and serves the scene's replica under `ca`.
pub async fn assert_gateway_serves(s: &Scene, proxy: &Proxy, container: &Value, ca: &Ca) {
    for probe in ["readinessProbe", "livenessProbe"] {
        eventually!(proxy.admin(container[probe]["httpGet"]["path"].as_str().unwrap()).await.0 == 200);
    }
    let via = Client::new(proxy.setup.port, &ca.pem).at(&s.consumer.path).user("admin");
    assert_eq!(via.names(&s.all()).await, ["shown"]);
    assert!(!proxy.setup.path("etc/vwproxy/config/.vwproxy").exists(), "its root is read-only");
    assert!(proxy.process.log().lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
}

pub async fn the_sidecar_runs_as_shipped(s: Scene) {
    s.consumer
        .grant("alice", None, json!({"apiGroups": [s.group], "resources": ["widgets"], "verbs": READ}))
        .await;
    let app = s
        .upstreams
        .kcp
        .kubeconfig(&format!("/clusters/{}", s.consumer.path), json!({"token": "alice-token"}));
    let pod = Pod::mount(
        "sidecar",
        json!({"vwproxy-upstream": {"kubeconfig": s.proxy.setup.read("kcp"), "app.kubeconfig": app}}),
    )
    .await;
    let (app, probe) = (pod.spec["containers"][0].clone(), &pod.container["startupProbe"]["exec"]["command"]);
    assert_eq!(*probe, json!(["/vwproxy", "status", "--admin", pod.config["admin"]["address"]]));
    assert!(pod.container["volumeMounts"].as_array().unwrap().contains(&app["volumeMounts"][0]));
    let proxy = pod.start(&s.proxy.setup.config["replicas"][0]).await;
    proxy.status_table().await;
    assert_eq!(app["env"][0]["name"], "KUBECONFIG");
    let kubectl = Kubectl(proxy.setup.path(&app["env"][0]["value"].as_str().unwrap()[1..]));
    assert_eq!(
        kubectl.ok(&format!("get widgets.{} -A -o name", s.group)).await,
        format!("widget.{}/shown\n", s.group)
    );
}
