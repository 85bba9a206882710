//! The config file: its keys, how it is read, and what makes it wrong.

mod file;
mod pattern;
mod policies;
mod report;
mod shape;
mod tuning;
mod validate;
mod yaml;

use std::path::{Path, PathBuf};

pub use file::{
    BoundTo, Config, EndpointSlice, Mode, Namespaced, ReplicaSpec, TlsFiles, WorkspaceSelector, schema,
};
pub use pattern::{is_literal, matches};
pub use policies::{
    AdmissionRule, ApiPolicy, ClassReference, ClassesSpec, ExportReference, NamedExpression, Operation,
    Preset, SystemBinding, Validation, ValidationAction,
};
pub use report::Report;
pub use tuning::{AccessLog, Limits, Log, LogFormat, Quota, Timeouts};
pub use validate::why_unreachable;

/// The `limits` in effect, for what outlives a reload.
pub type LiveLimits = std::sync::Arc<arc_swap::ArcSwap<Limits>>;

/// Flags that replace the file's values.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub listen: Option<String>,
    pub admin: Option<String>,
    pub mode: Option<Mode>,
}

/// A config as read, with the place of each key so that later findings can point at it.
/// It may be served only while the report has no mistakes.
#[derive(Clone)]
pub struct Loaded {
    pub config: Config,
    pub report: Report,
}

/// Reads `bytes` as the file at `path`, and finds every mistake that needs no other file.
pub fn read(path: &Path, bytes: &[u8], overrides: &Overrides) -> Loaded {
    let mut report = Report::new(path);
    let value = yaml::parse(bytes, &mut report).map(|node| shape::conform(&node, &mut report));
    let mut config = Config::default();
    if let Some(value) = value {
        match serde_json::from_value(value) {
            Ok(read) => config = read,
            Err(error) => report.error("", error.to_string()),
        }
        config.resolve_paths(path.parent().unwrap_or(Path::new("")));
        overrides.apply(&mut config, &mut report);
        validate::validate(&config, &mut report);
    }
    Loaded { config, report }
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
            config.admin = Some(file::Admin { address: address.clone() });
            report.overridden("admin.address", "--admin");
        }
        config.mode = self.mode.unwrap_or(config.mode);
    }
}

#[cfg(test)]
mod tests;
