//! Looks up the workspace paths for the APIBindings in one response.

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::{Instant, timeout_at};

use crate::{
    api::{CLUSTER_ANNOTATION, names::is_workspace},
    rewrite::{Item, Malformed},
    workspace::Workspaces,
};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// After this many timeouts, a response skips waiting for lookups during `NO_WAIT_PERIOD`. Otherwise
/// a long list would wait once for each chunk, until the server closed it.
const MAX_TIMEOUTS: u32 = 3;
const NO_WAIT_PERIOD: Duration = Duration::from_secs(60);

pub struct Paths {
    workspaces: Arc<Workspaces>,
    /// The workspace in the URL. It overrides an object's `kcp.io/cluster`, which the client controls in a dry run.
    single: Option<String>,
    /// The verified paths for the objects that are being written.
    found: HashMap<String, String>,
    /// The workspaces whose lookup has timed out.
    slow: HashSet<String>,
    timeouts: u32,
    last_timeout: Instant,
}

impl Paths {
    pub fn new(workspaces: Arc<Workspaces>, single: Option<String>) -> Self {
        Self {
            workspaces,
            single,
            found: HashMap::new(),
            slow: HashSet::new(),
            timeouts: 0,
            last_timeout: Instant::now(),
        }
    }

    pub fn workspace_of<'a>(&'a self, item: &Item<'a>) -> Result<Option<Cow<'a, str>>, Malformed> {
        match &self.single {
            Some(workspace) => Ok(Some(workspace.into())),
            None => Ok(item.annotation(CLUSTER_ANNOTATION)?.filter(|name| is_workspace(name))),
        }
    }

    pub fn of(&self, item: &Item<'_>) -> Result<Option<&str>, Malformed> {
        Ok(self.workspace_of(item)?.and_then(|workspace| self.found.get(&*workspace)).map(String::as_str))
    }

    pub fn knows(&self, workspace: &str) -> bool {
        self.found.contains_key(workspace)
    }

    /// Looks up the paths of these objects, so that `of` returns them.
    pub async fn look_up<'a>(
        &mut self,
        items: impl IntoIterator<Item = &'a Item<'a>>,
    ) -> Result<(), Malformed> {
        let mut workspaces = HashSet::new();
        for item in items {
            workspaces.extend(self.workspace_of(item)?.map(Cow::into_owned));
        }
        self.look_up_workspaces(workspaces).await;
        Ok(())
    }

    pub async fn look_up_workspaces(&mut self, wanted: HashSet<String>) {
        self.found.retain(|workspace, _| wanted.contains(workspace));
        let mut lookups = Vec::new();
        for name_or_path in wanted {
            if self.knows(&name_or_path) {
                continue;
            }
            if name_or_path == "root" || name_or_path.starts_with("system:") {
                self.found.insert(name_or_path.clone(), name_or_path);
            } else if let Some(workspace) = self.workspaces.last_verified(&name_or_path) {
                self.found.extend(workspace.path.clone().map(|path| (name_or_path, path)));
            } else if let Some(lookup) = self.workspaces.resolve_in_bulk(&name_or_path) {
                lookups.push((name_or_path, lookup));
            } else {
                self.workspaces.note_unverified(&name_or_path, "too many other lookups were waiting".into());
            }
        }

        if self.last_timeout.elapsed() > NO_WAIT_PERIOD {
            (self.timeouts, self.slow) = (0, HashSet::new());
        }
        lookups.retain(|(name_or_path, _)| self.timeouts < MAX_TIMEOUTS && !self.slow.contains(name_or_path));
        let (deadline, slow_before) = (Instant::now() + LOOKUP_TIMEOUT, self.slow.len());
        for (name_or_path, lookup) in lookups {
            match timeout_at(deadline, lookup).await {
                Ok(Ok(Some(workspace))) => {
                    self.found.extend(workspace.path.clone().map(|path| (name_or_path, path)))
                }
                Ok(_recorded_by_the_lookup) => {}
                Err(_) => {
                    self.workspaces.note_unverified(
                        &name_or_path,
                        format!("its lookup took more than {LOOKUP_TIMEOUT:?}"),
                    );
                    self.slow.insert(name_or_path);
                }
            }
        }
        if self.slow.len() > slow_before {
            (self.timeouts, self.last_timeout) = (self.timeouts + 1, Instant::now());
        }
    }
}
