//! Checks for `vwproxy check` that Shares can be found and reported on, and lists those that are not ready.

use futures_util::{StreamExt, stream};

use super::{GROUP, Shares, provider::Share};
use crate::{auth::Attributes, checker::Checker, sync::lock};

const KEY: &str = "shares.workspace";
const MAX_CHECKED: usize = 500;
const CONCURRENT_CHECKS: usize = 8;

impl Shares {
    pub async fn check(&self, checker: &mut Checker) {
        let before = checker.problems;
        let Some(workspace) = checker.workspace(&self.context.settings.workspace, KEY).await else { return };
        if workspace.backend.own.impersonates() {
            checker.problem(
                "upstream.kubeconfig",
                "its user has `as`, and Shares need to impersonate users of their own",
            );
        }
        checker.has_export(&workspace, GROUP, KEY).await;
        checker
            .needs(
                &workspace,
                KEY,
                Attributes::on("apis.kcp.io", "apiexportendpointslices"),
                &["list", "watch"],
            )
            .await;
        checker.needs(&workspace, KEY, Attributes::export_content(GROUP), &["list", "watch", "patch"]).await;
        if checker.problems > before {
            return checker.warn(
                KEY,
                format!("apply config/shares/ in {workspace}, with the proxy's user in its rbac.yaml"),
            );
        }
        self.index.started().await;
        if let Some(gap) = self.index.gap() {
            return checker.problem(KEY, gap);
        }

        // A provider's mistake is no mistake in the config, so it is only a warning.
        let (all, mut ready) = (self.all(), 0);
        let verdicts = stream::iter(all.iter().take(MAX_CHECKED))
            .map(|share| async move { (share, share.verdict().await) });
        for (share, verdict) in verdicts.buffered(CONCURRENT_CHECKS).collect::<Vec<_>>().await {
            let cause = match verdict {
                Ok(verdict) => {
                    verdict.and_then(|it| it.refusal().map(|it| format!("{}: {}", it.reason, it.message)))
                }
                Err(status) => Some(status.message),
            };
            let Some(cause) = cause else {
                ready += 1;
                self.check_spec(checker, share).await;
                continue;
            };
            let message =
                format!("the Share {} of {} is not ready: {cause}", share.id.name, self.path_of(share));
            checker.warn("shares", message.replace(char::is_control, " "));
        }
        let unchecked =
            all.len().checked_sub(MAX_CHECKED + 1).map(|it| format!(", and {} were not checked", it + 1));
        let endpoints = self.index.coverage.borrow().endpoints.len();
        checker.ok(format!(
            "Shares: {ready} of {} are ready{}; shards that are watched for them: {endpoints}",
            all.len(),
            unchecked.unwrap_or_default()
        ));
    }

    /// Warns of what a misspelt name would cause in a Share that is ready.
    async fn check_spec(&self, checker: &mut Checker, share: &Share) {
        let Ok(replica) = &share.replica else { return };
        let (spec, key) = (&replica.spec, format!("shares[{}/{}].spec", self.path_of(share), share.id.name));
        checker.expect_workspaces(&spec.consumers, &format!("{key}.consumers")).await;
        if let Some(keep) = &spec.keep {
            let fields = keep.iter().enumerate().map(|(index, path)| {
                (format!("{key}.keep[{index}]"), path.iter().map(String::as_str).collect())
            });
            checker
                .expect_fields(
                    std::slice::from_ref(&share.id.cluster),
                    &spec.group,
                    &[&spec.resource],
                    fields,
                )
                .await;
        }
        if lock(&share.size).is_some_and(|(bytes, _)| bytes == 0) {
            checker.warn(&key, "selects no object, so the Share shows nothing now");
        }
    }
}
