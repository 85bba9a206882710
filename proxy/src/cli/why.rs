//! `vwproxy why`: takes one read through the steps of a request, against the live servers, and prints each step.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use http::Method;

use super::print;
use crate::{
    api::{
        collection_path,
        names::{is_dns_label, is_workspace},
        qualified_resource,
        query::escape,
        request::{RequestInfo, Resource},
    },
    app::inputs::Inputs,
    auth::{Attributes, user_is_allowed},
    config::{Config, Loaded, Report},
    exchange::Services,
    pipeline::RuleSet,
    replica::{Explanation, Failure, Freshness, Replicas},
    share::{self, Role, Shares},
    workspace::{Destination, ResourceType, Workspace},
};

#[derive(clap::Args)]
pub struct WhyArgs {
    /// A workspace's path or logical cluster name
    workspace: String,
    /// Such as configmaps/ca-bundle or instancetypes.cloud.example.com
    #[arg(value_name = "RESOURCE[/NAME]")]
    resource: String,
    /// [default: all namespaces, or default for one object]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Also check this user's RBAC. The proxy's identity, or that of --kubeconfig, must be allowed to create SubjectAccessReviews
    #[arg(long = "as", value_name = "USER")]
    user: Option<String>,
    /// A group of that user. Can be repeated
    #[arg(long = "as-group", value_name = "GROUP", requires = "user")]
    groups: Vec<String>,
}

struct Inquiry<'a> {
    args: &'a WhyArgs,
    config: Config,
    report: Report,
    rules: RuleSet,
    services: Arc<Services>,
    replicas: Arc<Replicas>,
}

impl WhyArgs {
    pub async fn run(
        &self,
        Inputs { loaded: Loaded { mut config, report }, backends, .. }: Inputs,
    ) -> Result<()> {
        ensure!(
            is_workspace(&self.workspace),
            "{:?} is not a workspace's path such as root:team",
            self.workspace
        );
        if let Some(name) = self.namespace.as_ref().filter(|name| !is_dns_label(name)) {
            bail!("--namespace: {name:?} is not a namespace name");
        }
        // One read is not worth a copy.
        config.replicas.iter_mut().for_each(|replica| replica.cache = false);
        let (services, mut rules) = (Services::new(&config, backends), RuleSet::compile(&config, None)?);
        let replicas = Replicas::new(services.clone(), None);
        rules.shares = Shares::start(&config, &services, &replicas, Role::Command);
        let inquiry = Inquiry { args: self, config, report, rules, services, replicas };
        let (info, mut explanation) = (inquiry.request().await?, Explanation::default());
        let verdict = inquiry.explain(&info, &mut explanation).await;
        let line = |mark: &str, check: &str, text: &str| {
            format!("{mark:<6}{check:<11}{}\n", text.replace(char::is_control, " "))
        };
        let print = |text: &str| {
            print(&inquiry.rules.shares.iter().fold(text.to_owned(), |text, shares| shares.with_paths(text)))
        };
        let mut passed = format!("Request: {}\n", request_line(&info));
        passed.extend(explanation.passed.iter().map(|(check, text)| line("ok", check, text)));
        match verdict {
            Ok(seen) => print(&format!("{passed}\nVisible: {seen}\n")),
            Err(Failure { check, cause, fix }) => {
                print(&format!("{passed}{}\nFix: {fix}\n", line("FAIL", check, &cause)))?;
                bail!(
                    "{} is not visible in {}, as far as these checks can tell",
                    self.resource,
                    self.workspace
                )
            }
        }
    }
}

impl Inquiry<'_> {
    /// The get or the list that kubectl would send.
    async fn request(&self) -> Result<RequestInfo> {
        let WhyArgs { workspace, resource, namespace, .. } = self.args;
        let (written, name) =
            resource.split_once('/').map_or((&**resource, None), |(it, name)| (it, Some(name)));
        ensure!(
            name.is_none_or(|it| !it.is_empty() && !it.contains('/')),
            "{resource:?} is not RESOURCE or RESOURCE/NAME"
        );
        let (group, plural, served) = self.find_type(&written.to_lowercase()).await?;
        let is_namespaced = served.as_ref().is_none_or(|served| served.namespaced);
        let namespace = namespace.as_deref().or(name.map(|_| "default")).filter(|_| is_namespaced);
        let version = served.as_ref().map_or("v1", |served| &served.versions[0].name);
        let name = name.map(|name| format!("/{}", escape(name))).unwrap_or_default();
        let url =
            format!("/clusters/{workspace}{}{name}", collection_path(&group, version, namespace, &plural));
        Ok(RequestInfo::parse(&Method::GET, &url.parse()?)?)
    }

    /// Takes a replica's type by any name that kubectl takes, and any other type by its plural and its group.
    async fn find_type(&self, written: &str) -> Result<(String, String, Option<Arc<ResourceType>>)> {
        let (name, group) =
            written.split_once('.').map_or((written, None), |(name, group)| (name, Some(group)));
        let mut found = BTreeMap::new();
        let mut replicas = self.rules.replicas.all.clone();
        if let Some(shares) = &self.rules.shares {
            replicas.extend(shares.known_replicas(&self.args.workspace, name).await);
        }
        for replica in replicas.iter().filter(|it| group.is_none_or(|group| group == it.spec.group)) {
            let source = self.replicas.sources.info(replica, Freshness::Cached).await.ok();
            let served = source.map(|source| source.served.clone());
            if replica.spec.resource == name
                || served.as_ref().is_some_and(|it| it.versions[0].is_called(name))
            {
                let known =
                    found.entry((replica.spec.group.clone(), replica.spec.resource.clone())).or_insert(None);
                *known = known.take().or(served);
            }
        }
        let names: Vec<_> =
            found.keys().map(|(group, resource)| qualified_resource(group, resource)).collect();
        ensure!(names.len() < 2, "{written} could be {}; name one with its group", names.join(" or "));
        if let Some(((group, resource), served)) = found.pop_first() {
            return Ok((group, resource, served));
        }
        is_dns_label(name)
            .then_some(())
            .with_context(|| format!("{written:?} is not a resource such as configmaps"))?;
        let (group, workspaces) = (group.unwrap_or_default(), &self.services.workspaces);
        let served = match workspaces.resolve(&self.args.workspace).await {
            Ok(workspace) => {
                workspaces.served_types.find(&workspace, group, name, Freshness::Cached).await.ok()
            }
            Err(_) => None,
        };
        Ok((group.to_owned(), name.to_owned(), served.and_then(|(served, _)| served)))
    }

    /// Returns what the workspace sees.
    async fn explain(&self, info: &RequestInfo, explanation: &mut Explanation) -> Result<String, Failure> {
        let refused = |status| Failure::new("path", status, "check the workspace's path");
        let (resource, to) = (info.resource(), Destination::of(&self.config, info, None).map_err(refused)?);
        let resource = resource
            .ok_or_else(|| Failure::new("path", "the URL names no resource", "check the resource's name"))?;
        let consumer = self.services.workspaces.resolve(&self.args.workspace).await;
        let fix = "check the spelling, and that config/rbac.yaml is applied on the workspace's shard";
        let consumer = consumer.map_err(|error| Failure::new("path", error, fix))?;
        // Where Secrets cannot be shared, that is the answer for a Share of them.
        let shared = match self.rules.shares.as_ref().filter(|_| share::may_apply(true, info, &to)) {
            Some(shares) => shares.explain(&consumer, resource, &self.rules.replicas, explanation).await?,
            None => None,
        };
        let replicas = shared.as_ref().unwrap_or(&self.rules.replicas);
        let matches = self.replicas.explain_match(replicas, &consumer, resource, explanation).await?;
        self.explain_policies(info, &to, explanation).await?;
        self.explain_rbac(&consumer, resource, Attributes::of(resource, &info.query), explanation).await?;
        match matches {
            Some(matches) => self.replicas.explain_read(matches, resource, explanation).await,
            None => {
                Ok("the workspace serves the type itself, and vwproxy passes its objects unchanged".into())
            }
        }
    }

    async fn explain_policies(
        &self,
        info: &RequestInfo,
        to: &Destination,
        explanation: &mut Explanation,
    ) -> Result<(), Failure> {
        for policy in self.rules.policies.iter().filter(|policy| policy.may_apply(info, to)) {
            for rule in policy.explain(Some((info, to))).into_iter().filter(|rule| rule.refusal.is_some()) {
                let applies = match rule.workspaces {
                    Some(selector) => selector.restricts(to, &self.services.workspaces).await,
                    None => Ok(true),
                };
                if applies.map_err(|status| Failure::new("policy", status, "run vwproxy check"))? {
                    let fix = format!("take the workspace or the type out of {}", rule.key);
                    return Err(Failure::new("policy", self.report.describe(&rule.key, rule.effect), fix));
                }
            }
        }
        explanation.pass("policy", "no API set hides the type");
        Ok(())
    }

    async fn explain_rbac(
        &self,
        consumer: &Workspace,
        resource: &Resource,
        attributes: Attributes,
        explanation: &mut Explanation,
    ) -> Result<(), Failure> {
        let Some(user) = &self.args.user else {
            explanation.pass("rbac", "not checked; name a user with --as");
            return Ok(());
        };
        let groups = [&self.args.groups[..], &["system:authenticated".into()]].concat();
        let (verb, Resource { group, resource, .. }) = (attributes.verb, resource);
        let is_allowed = async |attributes: &Attributes| {
            user_is_allowed(consumer, user, &groups, attributes).await.map_err(|error| {
                let fix = "give --kubeconfig an identity that may create subjectaccessreviews there, or leave --as out";
                Failure::new("rbac", format!("cannot ask {consumer} about {user}: {error}"), fix)
            })
        };
        if !is_allowed(&Attributes::workspace_access()).await? {
            let fix = format!("in {consumer}, bind {user} to the ClusterRole system:kcp:workspace:access");
            return Err(Failure::new("rbac", format!("{user} may not enter the workspace"), fix));
        }
        let action = format!("{verb} {}", qualified_resource(group, resource));
        if !is_allowed(&attributes).await? {
            let rule =
                format!("{{apiGroups: [{group:?}], resources: [{resource}], verbs: [get, list, watch]}}");
            let fix = format!(
                "in {consumer}, bind {user} to a role with {rule}; or name the user's groups with --as-group"
            );
            return Err(Failure::new("rbac", format!("{user} may not {action}"), fix));
        }
        explanation.pass("rbac", format!("{user} may {action}"));
        Ok(())
    }
}

/// Says what the defaults have made of the arguments.
fn request_line(info: &RequestInfo) -> String {
    let Some(Resource { verb, group, resource, namespace, .. }) = info.resource() else {
        return String::new();
    };
    let within = namespace.as_ref().map(|name| format!(" in the namespace {name}")).unwrap_or_default();
    format!("{} {}{within}", verb.as_str(), qualified_resource(group, resource))
}
