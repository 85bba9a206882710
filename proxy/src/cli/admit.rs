//! `vwproxy admit`: runs the admission rules on a manifest. It opens no connection.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::print;
use crate::{
    api::{
        names::is_workspace,
        qualified_resource,
        request::{Resource, Verb},
    },
    config::{Config, Operation},
    files::Files,
    policy::admission::{
        Admission,
        offline::{OfflineWrite, Outcome},
    },
    workspace::Destination,
};

#[derive(clap::Args)]
pub struct AdmitArgs {
    /// The objects to write, in YAML or JSON; - is standard input
    #[arg(short, long, value_name = "OBJECT")]
    filename: PathBuf,
    /// The stored objects. An object that is found here is updated, and any other is created
    #[arg(long, value_name = "OBJECT")]
    old: Option<PathBuf>,
    /// Delete the objects instead
    #[arg(long, conflicts_with = "old")]
    delete: bool,
    /// The resource, as in instances or instances/status [default: the plural of the kind]
    #[arg(long, value_name = "NAME")]
    resource: Option<String>,
    /// The namespace of objects that name none
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// The workspace's path, such as root:team
    #[arg(long, value_name = "PATH")]
    workspace: Option<String>,
    /// The workspace's type, such as root:universal
    #[arg(long, value_name = "TYPE")]
    workspace_type: Option<String>,
    /// The workspace's logical cluster name
    #[arg(long, value_name = "NAME")]
    workspace_name: Option<String>,
    /// The user in request.userInfo
    #[arg(long = "as", value_name = "USER")]
    user: Option<String>,
    /// A group of that user; can be repeated
    #[arg(long = "as-group", value_name = "GROUP", requires = "user")]
    groups: Vec<String>,
}

impl AdmitArgs {
    /// Prints each rule's verdict on each object, and fails if any is denied.
    pub fn run(&self, config: &Config) -> Result<()> {
        if let Some(path) =
            self.workspace.as_ref().filter(|path| !is_workspace(path) || !config.is_path(path))
        {
            bail!("--workspace: {path:?} is not a path such as root:team");
        }
        let admission = Admission::compile(config, None).map_err(anyhow::Error::msg)?;
        let (objects, to) =
            (self.read(&self.filename)?, &Destination::named(config, self.workspace.as_deref()));
        let stored = self.old.as_deref().map_or(Ok(Vec::new()), |path| self.read(path))?;
        let id = |it: &Value| {
            [&it["kind"], &it["metadata"]["namespace"], &it["metadata"]["name"]].map(Value::clone)
        };
        if let Some(unused) = stored.iter().find(|old| objects.iter().all(|object| id(object) != id(old))) {
            bail!("--old: no object in --filename has the kind, namespace and name {}", json!(id(unused)));
        }
        let known =
            [("path", &self.workspace), ("type", &self.workspace_type), ("name", &self.workspace_name)];
        let workspace: &Value =
            &known.into_iter().filter_map(|(key, value)| Some((key, value.clone()?))).collect();
        let groups: Vec<&str> =
            self.groups.iter().map(String::as_str).chain(["system:authenticated"]).collect();
        let user = json!(self.user.as_ref().map(|name| json!({"username": name, "groups": groups})));

        let (total, mut denied) = (objects.len(), 0);
        for object in objects {
            let resource = &self.resource_of(&object);
            let (operation, object, old) = match stored.iter().find(|old| id(old) == id(&object)) {
                _ if self.delete => (Operation::Delete, Value::Null, object),
                Some(old) => (Operation::Update, object, old.clone()),
                None => (Operation::Create, object, Value::Null),
            };
            let write = OfflineWrite { operation, resource, to, object, old, user: user.clone(), workspace };
            let verdicts = admission.admit_offline(write)?;
            let is_denied = verdicts.iter().any(|verdict| verdict.outcome == Outcome::Denied);
            denied += usize::from(is_denied);
            let name = resource.namespace.iter().chain(&resource.name).cloned().collect::<Vec<_>>().join("/");
            let (operation, what) = (
                format!("{operation:?}").to_uppercase(),
                qualified_resource(&resource.group, &resource.resource),
            );
            let mut lines =
                vec![format!("{operation} {what} {name}: {}", if is_denied { "denied" } else { "admitted" })];
            for verdict in verdicts {
                let outcome = format!("{:?}", verdict.outcome).to_lowercase();
                lines.push(format!("  {outcome:<8} {}", verdict.rule));
                lines.extend(verdict.messages.iter().map(|message| format!("{:11}{message}", "")));
            }
            print(&lines.iter().map(|line| line.replace(char::is_control, " ") + "\n").collect::<String>())?;
        }
        ensure!(denied == 0, "{denied} of {total} denied");
        Ok(())
    }

    /// Reads every document of a file, and the items of a `List`.
    fn read(&self, path: &Path) -> Result<Vec<Value>> {
        let bytes =
            Files::default().read(if path == Path::new("-") { Path::new("/dev/stdin") } else { path })?;
        let ((text, ..), file) = (encoding_rs::UTF_8.decode(&bytes), path.display());
        // Kubernetes reads YAML 1.1.
        let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false };
        let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(&text, options)
            .with_context(|| format!("cannot read {file}"))?;
        let items =
            |it: Value| it["items"].as_array().filter(|_| it["kind"] == "List").cloned().unwrap_or(vec![it]);
        let mut objects: Vec<Value> =
            documents.into_iter().filter(|it| !it.is_null()).flat_map(items).collect();
        ensure!(!objects.is_empty(), "{file} holds no object");
        for (number, object) in (1..).zip(&mut objects) {
            let is_valid = object["apiVersion"].is_string()
                && object["kind"].is_string()
                && object["metadata"].is_object();
            ensure!(is_valid, "object {number} in {file} needs apiVersion, kind and metadata");
            if let Some(namespace) =
                self.namespace.as_deref().filter(|_| object["metadata"]["namespace"].is_null())
            {
                object["metadata"]["namespace"] = namespace.into();
            }
        }
        Ok(objects)
    }

    fn resource_of(&self, object: &Value) -> Resource {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let [api_version, kind] = ["apiVersion", "kind"].map(|key| object[key].as_str().unwrap_or_default());
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let named = self.resource.clone().unwrap_or_else(|| plural(&kind.to_lowercase()));
        let (resource, subresource) =
            named.split_once('/').map_or((&*named, None), |(a, b)| (a, Some(b.into())));
        Resource {
            verb: Verb::Create,
            group: group.into(),
            version: version.into(),
            namespace: text(&object["metadata"]["namespace"]),
            resource: resource.into(),
            name: text(&object["metadata"]["name"]).or(text(&object["metadata"]["generateName"])),
            subresource,
            ambiguous: false,
        }
    }
}

/// The usual English plural. Only a server's discovery knows the real one.
fn plural(kind: &str) -> String {
    match kind.strip_suffix('y').filter(|stem| !stem.ends_with(['a', 'e', 'o', 'u'])) {
        _ if kind == "endpoints" => kind.into(),
        Some(stem) => format!("{stem}ies"),
        None if ["s", "x", "ch", "sh"].iter().any(|end| kind.ends_with(end)) => format!("{kind}es"),
        None => format!("{kind}s"),
    }
}
