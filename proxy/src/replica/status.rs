//! The entries of replicas and virtual resources in `/status`.

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Freshness, Replica, ReplicaMatch, Replicas, SourceError, source::History};
use crate::api::collection_path;

impl Replicas {
    pub async fn describe(&self, replica: &Replica) -> Value {
        let error = self.try_source(replica).await.err();
        // A condition can be evaluated only if all before it are true.
        let (failed_step, reason) = match &error {
            Some(SourceError::Unavailable(_)) => (0, "SourceUnavailable"),
            Some(SourceError::TypeNotFound(_)) => (1, "ResourceNotFound"),
            Some(SourceError::NotClusterScoped(_)) => (2, "ResourceNotClusterScoped"),
            Some(SourceError::NotNamespaced(_)) => (2, "ResourceNotNamespaced"),
            None => (usize::MAX, ""),
        };
        let condition = |name: &str, step: usize| match &error {
            Some(_) if step > failed_step => json!({"type": name, "status": "Unknown"}),
            Some(error) if step == failed_step => {
                json!({"type": name, "status": "False", "reason": reason, "message": error.to_string()})
            }
            _ => json!({"type": name, "status": "True"}),
        };
        let steps = [("Ready", failed_step), ("SourceReachable", 0), ("TypeFound", 1), ("Valid", 2)];
        let degraded = degraded(&self.sources.state(replica).await.history);
        json!({
            "name": replica.spec.name,
            "resource": replica.resource(),
            "source": replica.spec.source.to_string(),
            "conditions": steps.into_iter().map(|(name, step)| condition(name, step)).chain(degraded).collect::<Value>(),
            "conflicts": self.own_types.conflicts(replica),
        })
    }

    pub fn describe_virtual_resources(&self) -> Value {
        let mut seen = self.virtuals.seen();
        seen.sort_by(|((_, a), _), ((_, b), _)| a.cmp(b));
        let describe = seen.into_iter().map(|((export, resource), seen)| {
            let mut conditions = vec![match seen.unconfirmed {
                None => json!({"type": "Confirmed", "status": "True"}),
                Some(why) => {
                    json!({"type": "Confirmed", "status": "False", "reason": "Guessed", "message": why})
                }
            }];
            conditions.extend(degraded(&seen.history));
            let export = export.map(|export| format!("{}:{}", export.cluster, export.name));
            json!({"resource": resource, "export": export, "conditions": conditions})
        });
        describe.collect()
    }

    /// Checks that the source serves the type, and that the proxy can read its objects.
    async fn try_source(&self, replica: &Replica) -> Result<(), SourceError> {
        let (spec, source) = (&replica.spec, self.sources.info(replica, Freshness::Cached).await?);
        if source.endpoints.is_some() {
            if let Some(consumer) = self.sources.last_consumers.get(&replica.view_key)
                && let Ok(ReplicaMatch::Yes(mut binding)) = self.match_in(replica, &consumer).await
            {
                self.sources.origin(replica, &source, &consumer, binding.as_mut()).await?;
            }
            return source.check_content_right(replica).await;
        }
        let namespace = spec.namespaces.iter().flatten().next().map(String::as_str);
        let path = collection_path(&spec.group, &source.served.versions[0].name, namespace, &spec.resource);
        match source
            .workspace
            .backend
            .own
            .get_json::<IgnoredAny>(&source.workspace.url(&(path + "?limit=1")))
            .await
        {
            // A 404 means that the type is gone, which discovery will soon show too.
            Err(error) if error.code() != Some(404) => Err(SourceError::unavailable(error)),
            _ => Ok(()),
        }
    }
}

fn degraded(history: &History) -> Option<Value> {
    let message = "the source cannot list at a past revision, so a namespace change ends watches with 410";
    let condition = || json!({"type": "Degraded", "status": "True", "reason": "ExactListsUnsupported", "message": message});
    history.is_degraded().then(condition)
}
