//! The entries of replicas and virtual resources in `/status`, and each replica's metrics. Neither asks upstream.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use super::{
    Replica, Replicas, SourceError,
    copy::{Phase, Summary},
    source::History,
};
use crate::metrics::ReplicaSample;

impl Replicas {
    pub async fn describe(&self, replica: &Replica) -> Value {
        let copy = self.copies.summary(replica);
        let error = error_of(replica, &copy);
        let cache = json!({
            "state": format!("{:?}", copy.phase), "message": copy.message, "ageSeconds": copy.age.as_secs(),
            "objects": copy.objects, "bytes": copy.bytes,
            "hits": replica.observed.hits.load(Relaxed), "misses": replica.observed.misses.load(Relaxed),
        });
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
            "cache": replica.spec.cache.then_some(cache),
        })
    }

    pub fn sample(&self, replica: &Replica) -> ReplicaSample {
        let copy = self.copies.summary(replica);
        ReplicaSample {
            name: replica.spec.name.clone(),
            is_ready: error_of(replica, &copy).is_none(),
            is_cached: replica.spec.cache.then_some(matches!(copy.phase, Phase::Current | Phase::Stale)),
            objects: copy.objects,
            bytes: copy.bytes,
            age: copy.age,
            hits: replica.observed.hits.load(Relaxed),
            misses: replica.observed.misses.load(Relaxed),
        }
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
}

/// A copy's watch shows an outage, and its end, sooner than a probe does.
fn error_of(replica: &Replica, copy: &Summary) -> Option<SourceError> {
    match (copy.phase, replica.observed.probed()) {
        (Phase::Current, _) => None,
        (Phase::Stale, _) => copy.message.clone().map(SourceError::Unavailable),
        (_, Some(outcome)) => outcome.err(),
        (_, None) => Some(SourceError::Unavailable("it has not answered the first probe yet".into())),
    }
}

fn degraded(history: &History) -> Option<Value> {
    let message = "the source cannot list at a past revision, so a namespace change ends watches with 410";
    let condition = || json!({"type": "Degraded", "status": "True", "reason": "ExactListsUnsupported", "message": message});
    history.is_degraded().then(condition)
}
