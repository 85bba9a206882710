//! The config file. Each feature's module has its keys and their validation.
//!
//! Doc comments on keys become the descriptions in the JSON Schema.

mod admission;
mod api_policies;
mod authentication;
mod classes;
mod conflicts;
mod field;
mod front_proxy;
mod limits;
mod listeners;
mod log;
mod mappings;
mod pattern;
mod replicas;
mod report;
mod selector;
mod setting;
mod shape;
mod shares;
mod system_bindings;
#[cfg(test)]
mod tests;
mod timeouts;
mod upstreams;
mod yaml;

use std::path::{Path, PathBuf};

use schemars::{JsonSchema, generate::SchemaSettings};
use serde::Deserialize;

pub use self::{
    admission::{
        AdmissionRule, AdmissionSpec, NamedExpression, Operation, Preset, Validation, ValidationAction,
    },
    api_policies::ApiPolicy,
    authentication::{Authentication, Oidc, OtherTokens, ServiceAccounts, TokenWebhook, TrustedProxy},
    classes::{ClassReference, ClassesSpec},
    front_proxy::FrontProxyFlags,
    limits::{Limits, LiveLimits, Quota},
    listeners::TlsFiles,
    log::{AccessLog, Log, LogFormat},
    mappings::Mapping,
    pattern::{is_literal, matches},
    replicas::{EndpointSlice, Namespaced, ReplicaSpec, SourceSpec},
    report::Report,
    selector::{BoundTo, WorkspaceSelector},
    shares::{ShareId, SharesSpec},
    system_bindings::{ExportReference, SystemBinding},
    timeouts::Timeouts,
    yaml::deserialize as deserialize_yaml,
};
use crate::api::names::is_rooted;

/// Configuration of vwproxy. Relative paths start at this file's folder.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
#[schemars(title = "vwproxy ProxyConfig")]
pub struct Config {
    #[schemars(extend("enum" = ["vwproxy/v1"]), transform = without_default)]
    api_version: Option<String>,
    #[schemars(extend("enum" = ["ProxyConfig"]), transform = without_default)]
    kind: Option<String>,
    /// gateway (default): callers send their own credentials. sidecar: one local application runs as one user.
    pub mode: Mode,
    /// The folder for the generated CA, the serving certificate and a sidecar's kubeconfig. Default: .vwproxy
    #[schemars(transform = without_default)]
    pub state_dir: PathBuf,
    pub listen: listeners::Listen,
    pub admin: Option<listeners::Admin>,
    pub authentication: Authentication,
    pub upstream: Option<upstreams::Upstream>,
    pub sidecar: Option<upstreams::Sidecar>,
    /// Plain Kubernetes clusters, each served as a workspace.
    pub clusters: Vec<upstreams::Cluster>,
    /// The workspace of requests whose path does not start with /clusters/.
    #[schemars(transform = without_default)]
    pub default_workspace: Option<String>,
    pub mappings: Vec<Mapping>,
    pub mounts: Option<mappings::Mounts>,
    /// Leave the URLs of virtual workspaces as kcp publishes them, so that providers dial the shards and not the proxy.
    pub keep_endpoints: bool,
    pub replicas: Vec<ReplicaSpec>,
    pub shares: Option<SharesSpec>,
    pub api_policies: Vec<ApiPolicy>,
    pub system_bindings: Vec<SystemBinding>,
    pub admission: AdmissionSpec,
    pub classes: Vec<ClassesSpec>,
    pub limits: Limits,
    pub timeouts: Timeouts,
    pub log: Log,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Gateway,
    Sidecar,
}

/// Command-line flags that replace the file's values.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub listen: Option<String>,
    pub admin: Option<String>,
    pub mode: Option<Mode>,
    /// What the flags of kcp-front-proxy add.
    pub settings: Vec<setting::Setting>,
}

/// A config and its errors. It may be served only if the report is clean.
#[derive(Clone)]
pub struct Loaded {
    pub config: Config,
    pub report: Report,
}

/// Parses `bytes` as the file at `path`, and reports every error that can be found without other files.
pub fn read(path: &Path, bytes: &[u8], overrides: &Overrides) -> Loaded {
    let mut report = Report::new(path);
    let Some(mut value) =
        yaml::parse(bytes, &mut report).map(|it| shape::conform(&it, &schema(), &mut report))
    else {
        return Loaded { config: Config::default(), report };
    };
    setting::add_to(&mut value, &overrides.settings, &mut report);
    let mut config = serde_json::from_value(value).unwrap_or_else(|error| {
        report.error("", error);
        Config::default()
    });
    config.resolve_paths(path.parent().unwrap_or(Path::new("")));
    overrides.apply(&mut config, &mut report);
    field::with_root(&config, &mut report, |root| {
        upstreams::validate(&config, root);
        listeners::validate(&config, root);
        authentication::validate(&config, root);
        mappings::validate(&config, root);
        api_policies::validate(&config.api_policies, &root.get("apiPolicies"));
        system_bindings::validate(&config.system_bindings, &root.get("systemBindings"));
        admission::validate(&config.admission.rules, &root.get("admission.rules"));
        classes::validate(&config.classes, &root.get("classes"));
        replicas::validate(&config.replicas, &root.get("replicas"));
        shares::validate(config.shares.as_ref(), &root.get("shares"));
    });
    Loaded { config, report }
}

/// Explains why no configured server can have a workspace at `pattern`. `fits_kcp` says whether kcp could.
pub fn why_unreachable(config: &Config, pattern: &str, fits_kcp: bool) -> Option<String> {
    field::Servers::of(config).why_unreachable(pattern, fits_kcp)
}

pub fn schema() -> serde_json::Value {
    let mut settings = SchemaSettings::draft07();
    settings.inline_subschemas = true;
    settings.into_generator().into_root_schema_for::<Config>().to_value()
}

fn without_default(schema: &mut schemars::Schema) {
    schema.remove("default");
}

impl Config {
    pub fn request_header(&self) -> Option<&upstreams::RequestHeader> {
        self.upstream.as_ref()?.request_header.as_ref()
    }

    pub fn sends_only_workspaces(&self) -> bool {
        self.upstream.as_ref().is_some_and(|upstream| upstream.only_workspaces)
    }

    pub fn routes_to_shards(&self) -> bool {
        self.upstream.iter().flat_map(|upstream| &upstream.shards).any(|shards| shards.route)
    }

    /// Whether `workspace` is a full path, so that selectors can be matched against it without a lookup.
    pub fn is_path(&self, workspace: &str) -> bool {
        is_rooted(workspace) || self.clusters.iter().any(|cluster| cluster.path == workspace)
    }

    /// The selector of each replica and policy. `None` selects all workspaces.
    pub fn selectors(&self) -> impl Iterator<Item = Option<&WorkspaceSelector>> {
        let required = (self.replicas.iter().map(|it| &it.consumers))
            .chain(self.api_policies.iter().map(|it| &it.workspaces))
            .chain(self.system_bindings.iter().map(|it| &it.workspaces))
            .chain(self.classes.iter().map(|it| &it.workspaces));
        required.map(Some).chain(self.admission.rules.iter().map(|it| it.workspaces.as_ref()))
    }

    /// The first key in which `new` differs and that a running process cannot change.
    pub fn needs_restart(&self, new: &Self) -> Option<&'static str> {
        let differences = [
            ("mode", self.mode != new.mode),
            ("stateDir", self.state_dir != new.state_dir),
            ("listen.address", self.listen.address != new.listen.address),
            ("admin.address", self.admin != new.admin),
            ("admission.webhook.address", self.admission.webhook != new.admission.webhook),
        ];
        differences.into_iter().find_map(|(key, differs)| differs.then_some(key))
    }

    fn resolve_paths(&mut self, folder: &Path) {
        if self.state_dir.as_os_str().is_empty() {
            self.state_dir = ".vwproxy".into();
        }
        let mut paths = vec![&mut self.state_dir];
        if let Some(upstream) = &mut self.upstream {
            paths.push(&mut upstream.kubeconfig);
            paths.extend(&mut upstream.callers.ca_file);
            paths.extend(upstream.shards.iter_mut().map(|shards| &mut shards.kubeconfig));
            if let Some(pair) = &mut upstream.request_header {
                paths.extend([&mut pair.cert_file, &mut pair.key_file]);
            }
        }
        paths.extend(&mut self.listen.client_ca_file);
        paths.extend(self.authentication.paths());
        paths.extend(self.mappings.iter_mut().flat_map(Mapping::paths));
        paths.extend(self.mounts.iter_mut().flat_map(|mounts| &mut mounts.ca_file));
        paths.extend(self.sidecar.iter_mut().map(|sidecar| &mut sidecar.kubeconfig));
        paths.extend(self.clusters.iter_mut().map(|cluster| &mut cluster.kubeconfig));
        if let Some(tls) = &mut self.listen.tls {
            paths.extend([&mut tls.cert_file, &mut tls.key_file]);
            paths.extend(&mut tls.ca_file);
        }
        for path in paths {
            *path = folder.join(&*path);
        }
    }
}

impl Overrides {
    fn apply(&self, config: &mut Config, report: &mut Report) {
        if let Some(kubeconfig) = &self.kubeconfig {
            config.upstream.get_or_insert_default().kubeconfig = kubeconfig.clone();
            report.overridden("upstream.kubeconfig", "--kubeconfig");
        }
        if let Some(context) = &self.context {
            report.overridden("upstream.context", "--context");
            match &mut config.upstream {
                Some(upstream) => upstream.context = Some(context.clone()),
                None => report.error("upstream.context", "needs an upstream or --kubeconfig"),
            }
        }
        if let Some(address) = &self.listen {
            config.listen.address = address.clone();
            report.overridden("listen.address", "--listen");
        }
        if let Some(address) = &self.admin {
            config.admin = Some(listeners::Admin { address: address.clone() });
            report.overridden("admin.address", "--admin");
        }
        config.mode = self.mode.unwrap_or(config.mode);
    }
}
