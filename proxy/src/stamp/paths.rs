//! The paths that one response needs.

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

const PATIENCE: Duration = Duration::from_secs(2);
/// After this many waits have run out, a response stops waiting for `IMPATIENCE`. Else a long
/// list would wait once per chunk, until the server gave up on it.
const MAX_LATE_WAITS: u32 = 3;
const IMPATIENCE: Duration = Duration::from_secs(60);

pub struct Paths {
    workspaces: Arc<Workspaces>,
    /// The URL's workspace. It beats an object's own word, which a dry run echoes from the client.
    single: Option<String>,
    /// The verified paths for the objects at hand.
    found: HashMap<String, String>,
    /// Workspaces that have used up their wait.
    slow: HashSet<String>,
    late_waits: u32,
    last_late: Instant,
}

impl Paths {
    pub fn new(workspaces: Arc<Workspaces>, single: Option<String>) -> Self {
        Self {
            workspaces,
            single,
            found: HashMap::new(),
            slow: HashSet::new(),
            late_waits: 0,
            last_late: Instant::now(),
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

    /// Makes `of` answer for these objects.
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
            } else if let Some(workspace) = self.workspaces.once_verified(&name_or_path) {
                self.found.extend(workspace.path.clone().map(|path| (name_or_path, path)));
            } else if let Some(lookup) = self.workspaces.resolve_in_bulk(&name_or_path) {
                lookups.push((name_or_path, lookup));
            } else {
                self.workspaces.explain(&name_or_path, "too many other lookups were waiting".into());
            }
        }

        if self.last_late.elapsed() > IMPATIENCE {
            (self.late_waits, self.slow) = (0, HashSet::new());
        }
        lookups.retain(|(name_or_path, _)| {
            self.late_waits < MAX_LATE_WAITS && !self.slow.contains(name_or_path)
        });
        let (deadline, slow_before) = (Instant::now() + PATIENCE, self.slow.len());
        for (name_or_path, lookup) in lookups {
            match timeout_at(deadline, lookup).await {
                Ok(Ok(Some(workspace))) => {
                    self.found.extend(workspace.path.clone().map(|path| (name_or_path, path)))
                }
                Ok(_explained_by_the_lookup) => {}
                Err(_) => {
                    self.workspaces.explain(&name_or_path, format!("its lookup took more than {PATIENCE:?}"));
                    self.slow.insert(name_or_path);
                }
            }
        }
        if self.slow.len() > slow_before {
            (self.late_waits, self.last_late) = (self.late_waits + 1, Instant::now());
        }
    }
}
