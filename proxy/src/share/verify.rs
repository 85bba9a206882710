//! Checks one Share against its provider's workspace: the export, its user's rights, its type and its size.
//!
//! An error means that there is no verdict, as in an outage. A refusal is one that every instance would find too.

use std::{sync::Arc, time::Duration};

use http::HeaderValue;
use tokio::time::{Instant, timeout};

use super::{
    context::Context,
    provider::{Provider, Share},
    status::{Refusal, TOO_LARGE, Verdict},
};
use crate::{
    api::query::escape,
    auth::{Attributes, impersonated_is_allowed, own_user_info, proxy_is_allowed},
    replica::{Freshness, Replica, SourceError, user_of},
    sync::lock,
    upstream::Error,
    workspace::{LOGICAL_CLUSTERS, LookupError, Workspace},
};

const MEASURE_TIMEOUT: Duration = Duration::from_secs(20);
/// How old sizes may be: if they contradict the stored status or a copy, and if the provider is only near or over its limit.
const CONTRADICTING_SIZE_AGE: Duration = Duration::from_secs(2);
const CROWDED_SIZE_AGE: Duration = Duration::from_secs(40);
/// A get is cut from a list, so it needs no right of its own.
const VERBS: [&str; 2] = ["list", "watch"];

pub struct Verifier<'a> {
    pub context: &'a Context,
    pub provider: &'a Provider,
    pub share: &'a Arc<Share>,
    /// Whether a watch has just been refused or its copy dropped, as it is when it does not fit.
    pub has_lost_source: bool,
}

impl Verifier<'_> {
    pub async fn verify(&self) -> Result<Verdict, Error> {
        // Even a Share that is not accepted needs this, since its claim depends on its workspace's age.
        let (workspace, replica) = match (self.workspace().await, self.share.accepted(&self.context.settings))
        {
            (Err(error), _) if error.code() != Some(403) => return Err(error),
            (_, Err(refusal)) => return Ok(Verdict::refused(refusal)),
            (Ok(workspace), Ok(replica)) => (workspace, replica),
            (Err(_), _) => {
                let message = "vwproxy may not enter this workspace; if the workspace requires groups, its user needs them";
                let refusal = Some(Err(Refusal::new("Forbidden", message)));
                return Ok(Verdict { export: refusal.clone(), source: refusal, ..Verdict::default() });
            }
        };
        let export = self.find_export(&workspace).await?;
        // The right comes before the type, so that a refusal reveals nothing.
        let rights = self.check_rights(&workspace, replica).await?;
        let reads_everywhere = rights == Ok(true);
        let mut source = match rights {
            Ok(_) => self.check_type(replica).await?,
            Err(refusal) => Err(refusal),
        };
        let mut not_accepted = None;
        if source.is_ok() {
            match self.fits().await {
                Ok(fits) => not_accepted = (!fits).then(|| self.too_large()),
                Err(error) => source = Err(self.list_failed(replica, error)?),
            }
        }
        if source.is_err() {
            lock(&self.share.size).take();
        }
        Ok(Verdict { not_accepted, export: Some(export), source: Some(source), reads_everywhere })
    }

    async fn workspace(&self) -> Result<Arc<Workspace>, Error> {
        let workspaces = &self.context.services.workspaces;
        let workspace = workspaces.resolve(&self.provider.cluster).await.map_err(|error| match error {
            LookupError::Forbidden(_) => Error::refused(http::StatusCode::FORBIDDEN, error.to_string()),
            _ => Error::Broken(error.to_string()),
        })?;
        let read_created = || async {
            // Writes name the provider by its path, and this lets them find its copies.
            if let Ok(path) = &workspace.path {
                drop(workspaces.resolve(path).await);
            }
            let cluster = workspace
                .backend
                .own
                .get_object(&workspace.url(&format!("{LOGICAL_CLUSTERS}/cluster")))
                .await?;
            let created = cluster["metadata"]["creationTimestamp"].as_str();
            created
                .map(str::to_owned)
                .ok_or(Error::Broken("its LogicalCluster has no creationTimestamp".into()))
        };
        self.provider.created.get_or_try_init(read_created).await?;
        Ok(workspace)
    }

    async fn find_export(&self, workspace: &Workspace) -> Result<Result<(), Refusal>, Error> {
        let name = &self.share.export;
        let url = workspace.url(&format!("/apis/apis.kcp.io/v1alpha1/apiexports/{}", escape(name)));
        let Err(error) = workspace.backend.own.get_object(&url).await else { return Ok(Ok(())) };
        Ok(Err(match error.code() {
            Some(404) => Refusal::new(
                "NotFound",
                format!(
                    "this workspace has no APIExport {name:?}; create it, with an empty spec if it exports no type"
                ),
            ),
            Some(403) => Refusal::new(
                "Forbidden",
                "vwproxy may not get APIExports here; ask its operator to apply config/rbac.yaml",
            ),
            _ => return Err(error),
        }))
    }

    /// Returns whether the Share's user may read all namespaces, if it may read what the Share needs.
    async fn check_rights(
        &self,
        workspace: &Workspace,
        replica: &Replica,
    ) -> Result<Result<bool, Refusal>, Error> {
        let user = user_of(&self.share.id, workspace).map_err(|error| Error::Broken(error.to_string()))?;
        let namespace = replica.reads.namespaces.iter().flatten().next();
        let (group, resource, name) = (&replica.spec.group, &replica.spec.resource, self.share.id.user());
        let mut read =
            format!("{{apiGroups: [{group:?}], resources: [{resource}], verbs: [{}]}}", VERBS.join(", "));
        read.extend(namespace.map(|name| format!(", which may be in a Role in the namespace {name}")));

        match may_read(workspace, &user, replica, "").await {
            Ok(true) => return Ok(Ok(true)),
            Ok(false) => {}
            Err(error) if error.code() == Some(403) => {
                let access = "{nonResourceURLs: [/], verbs: [access]}, which takes a ClusterRole";
                let mut fix = format!(
                    "in this workspace, grant the user {name} the RBAC rule {access}, and the rule {read}"
                );
                fix.extend(self.missing_impersonation(workspace).await?);
                return Ok(Err(Refusal::new("Forbidden", fix)));
            }
            Err(error) => return Err(error),
        }
        if let Some(namespace) = namespace
            && may_read(workspace, &user, replica, namespace).await?
        {
            return Ok(Ok(false));
        }
        Ok(Err(Refusal::new(
            "Forbidden",
            format!("in this workspace, grant the user {name} the RBAC rule {read}"),
        )))
    }

    async fn missing_impersonation(&self, workspace: &Workspace) -> Result<Option<String>, Error> {
        let name = self.share.id.user();
        let impersonate =
            Attributes { verb: "impersonate", name: name.clone(), ..Attributes::on("", "users") };
        match proxy_is_allowed(&workspace.backend, &workspace.name, &impersonate).await {
            Ok(true) => return Ok(None),
            Err(error) if error.code() != Some(403) => return Err(error),
            _ => {}
        }
        let ask = || async { Ok::<_, Error>(own_user_info(workspace).await?.username.unwrap_or_default()) };
        let proxy = self.context.own_user.get_or_try_init(ask).await?;
        let rule = format!(
            "{{apiGroups: [\"\"], resources: [users], resourceNames: [{name:?}], verbs: [impersonate]}}"
        );
        Ok(Some(format!("; and grant the user {proxy} the rule {rule}")))
    }

    async fn check_type(&self, replica: &Replica) -> Result<Result<(), Refusal>, Error> {
        let name = replica.resource();
        let freshness = if self.has_lost_source { Freshness::Now } else { Freshness::Cached };
        let refusal = match self.context.replicas.sources.info(replica, freshness).await {
            Ok(source) if source.served.versions[0].is_writable() => return Ok(Ok(())),
            // Such as a CachedResource, whose objects belong to the workspace that exports it.
            Ok(_) => Refusal::new(
                "TypeNotStored",
                format!(
                    "{name} is read-only here, so its objects are another workspace's; share them from there"
                ),
            ),
            Err(SourceError::Unavailable(cause)) => return Err(Error::Broken(cause)),
            Err(SourceError::TypeNotFound(_)) => Refusal::new(
                "TypeNotServed",
                format!(
                    "this workspace does not serve {name}; install its CRD, or create a Share with the right group and plural"
                ),
            ),
            Err(_) => Refusal::new(
                "NotNamespaced",
                format!("{name} is cluster-scoped; remove namespaces and fromNamespace"),
            ),
        };
        Ok(Err(refusal))
    }

    /// Measuring lists the objects. So that is done once, and again only if the result may have changed.
    async fn fits(&self) -> Result<bool, Error> {
        let Self { context, provider, share, has_lost_source } = self;
        let limit = context.settings.bytes_per_provider();
        self.measure(share, Duration::MAX).await?;
        let (fits, usage) = (
            provider.has_room_for(share, limit),
            context.replicas.copies.usage_of_provider(&provider.cluster),
        );
        let max_age = match fits {
            _ if fits == share.object.load().status.is_too_large => CONTRADICTING_SIZE_AGE,
            true if usage.is_full && *has_lost_source => CONTRADICTING_SIZE_AGE,
            true if !share.is_in_use() || !usage.is_full && usage.bytes <= limit => return Ok(true),
            // The further a provider is over its limit, the more seldom its objects are listed.
            _ => CROWDED_SIZE_AGE * (provider.measured_bytes() / limit).max(1) as u32,
        };
        self.measure(share, max_age).await?;
        if lock(&share.size).is_some_and(|(bytes, _)| bytes <= limit) {
            for older in provider.up_to(share).iter().filter(|older| !Arc::ptr_eq(older, share)) {
                // A Share that cannot be read must not hold up the others.
                drop(self.measure(older, max_age).await);
            }
        }
        Ok(provider.has_room_for(share, limit))
    }

    async fn measure(&self, share: &Share, max_age: Duration) -> Result<(), Error> {
        let is_recent = lock(&share.size).is_some_and(|(_, at)| at.elapsed() < max_age);
        let (false, Ok(replica)) = (is_recent, share.accepted(&self.context.settings)) else { return Ok(()) };
        let measuring = self.context.replicas.measure(replica, self.context.settings.bytes_per_provider());
        let outcome = timeout(MEASURE_TIMEOUT, measuring).await;
        let outcome = outcome.unwrap_or_else(|_| {
            Err(Error::Broken(format!("its objects were not listed within {MEASURE_TIMEOUT:?}")))
        });
        match &outcome {
            Ok(bytes) => *lock(&share.size) = Some((*bytes, Instant::now())),
            Err(error) if !error.is_temporary() => *lock(&share.size) = None,
            Err(_) => {}
        }
        outcome.map(drop)
    }

    /// A list can fail for good, as with a broken conversion webhook. For a Share that is ready, that counts as an outage.
    fn list_failed(&self, replica: &Replica, error: Error) -> Result<Refusal, Error> {
        let object = self.share.object.load();
        if error.code() != Some(500) || object.status.ready_at == Some(object.generation) {
            return Err(error);
        }
        let message = format!(
            "a list of the objects fails; to see why, run kubectl get {} -A here",
            replica.resource()
        );
        Ok(Refusal::new("ListFailed", message))
    }

    fn too_large(&self) -> Refusal {
        let limit = self.context.settings.megabytes_per_provider;
        let message = format!(
            "its objects and those of this workspace's older Shares exceed {limit} MiB, before keep is applied; \
             select fewer, or ask vwproxy's operator to raise limits.shareMegabytes"
        );
        Refusal::new(TOO_LARGE, message)
    }
}

/// An empty `namespace` stands for all.
async fn may_read(
    workspace: &Workspace,
    user: &HeaderValue,
    replica: &Replica,
    namespace: &str,
) -> Result<bool, Error> {
    for verb in VERBS {
        let read = Attributes {
            verb,
            namespace: namespace.to_owned(),
            ..Attributes::on(&replica.spec.group, &replica.spec.resource)
        };
        if !impersonated_is_allowed(workspace, user, &read).await? {
            return Ok(false);
        }
    }
    Ok(true)
}
