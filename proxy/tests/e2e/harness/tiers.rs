//! Decides which scenarios run: `./test.sh` runs each on one topology, and `./test.sh --full` on all.
//!
//! A trial is named `module::scenario [variant]`. The default tier takes the variant on `Kcp`, or else
//! the first that was registered, so a new scenario needs no entry here.

use std::collections::{BTreeMap, HashSet};

use libtest_mimic::{Arguments, Trial};

use super::{
    process::{oldest_kubectl, repository},
    servers::has_cached_resources,
};

/// Further variants for the default tier: two revision histories, two shards, and the webhook.
const ALSO_IN_DEFAULT: [&str; 7] = [
    "watching::a_watch_resumes_on_any_instance [PlainSource]",
    "watching::namespace_changes_become_events [PlainConsumer]",
    "watching::a_watch_resumes_on_any_instance [Routed]",
    "watching::namespace_changes_become_events [Indexed]",
    "reading::a_hidden_object_looks_missing [Sharded]",
    "routing::only_verified_paths_get_replicas [Routed]",
    "admission::rules_evaluate_every_form_of_write [Kcp, Webhook]",
];

/// Scenarios that wait for minutes, that need Java, or that keep both cores busy with hundreds of megabytes.
const FULL_ONLY: [&str; 16] = [
    "front_proxy::a_share_cannot_borrow_the_installers_kubeconfig",
    "front_proxy::informers_outlast_a_swap_in_both_directions",
    "front_proxy::every_caller_gets_the_same_answer",
    "share_guards::a_proxy_in_masters_lends_no_rights",
    "share_guards::a_provider_made_again_inherits_no_consumers",
    "shares::shares_past_the_limits_are_refused_alone_and_instances_agree",
    "share_guards::a_lost_shard_gives_503_and_spares_other_providers",
    "certificates::callers_are_verified_as_by_kcp",
    "fake_paused::paused_streams_end_nobodys_watch",
    "clients::chaos::no_client_diverges",
    "clients::chaos::no_client_diverges_with_a_copy",
    "clients::chaos::no_client_diverges_on_a_merged_type",
    "clients::conformance::fabric8_follows_every_change_over_websocket",
    "fake_connections::an_idle_watch_outlives_every_timeout",
    "fake_bodies::a_huge_list_streams_under_the_memory_cap",
    "fake_scale::a_huge_namespace_streams_into_a_watch",
];

/// The variant of a scenario that runs with `oldest_kubectl`.
pub const OLDEST_KUBECTL: &str = "[kubectl 1.31]";

pub fn is_full() -> bool {
    std::env::var("VWPROXY_TIER").is_ok_and(|tier| tier == "full")
}

/// Whether a scenario takes too long for the default tier. Every example starts its own servers.
fn is_full_only(scenario: &str) -> bool {
    FULL_ONLY.contains(&scenario) || scenario.starts_with("examples::") && scenario != "examples::quickstart"
}

/// Says why a trial cannot run with the programs that are installed.
fn missing_requirement(name: &str) -> Option<&'static str> {
    let needs_new_kcp = ["replication::", "gateway::certificate_users_pass_a_front_proxy"];
    let needs_helm = ["examples::pull-secret", "chart::"].iter().any(|start| name.starts_with(start));
    if needs_new_kcp.iter().any(|start| name.starts_with(start)) && !has_cached_resources() {
        Some(
            "this kcp has no CachedResources, and its front proxy no --requestheader-* (set KCP_BIN to 0.32)",
        )
    } else if name.ends_with(OLDEST_KUBECTL) && !oldest_kubectl().exists() {
        Some("kubectl 1.31 is not installed (./test.sh installs it if micromamba is on PATH)")
    } else if needs_helm && !repository().join(".tools/bin/helm").exists() {
        Some("Helm is not installed (./test.sh installs it if micromamba is on PATH)")
    } else {
        None
    }
}

fn default_tier(trials: &[Trial]) -> HashSet<String> {
    let mut variants: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for name in trials.iter().map(Trial::name).filter(|name| missing_requirement(name).is_none()) {
        variants.entry(name.split(" [").next().unwrap()).or_default().push(name);
    }
    variants.retain(|scenario, _| !is_full_only(scenario));
    for name in ALSO_IN_DEFAULT.into_iter().chain(FULL_ONLY) {
        let is_named = |trial: &Trial| trial.name() == name || trial.name().split(" [").next() == Some(name);
        assert!(trials.iter().any(is_named), "no trial is named {name:?}");
    }
    let chosen =
        variants.values().map(|names| *names.iter().find(|name| name.contains("[Kcp")).unwrap_or(&names[0]));
    chosen.chain(ALSO_IN_DEFAULT).map(str::to_owned).collect()
}

/// Marks the trials that will not run as ignored, and returns a text that says why they do not.
///
/// A filter on the command line selects from both tiers.
pub fn select(trials: Vec<Trial>, arguments: &Arguments) -> (Vec<Trial>, String) {
    let default = default_tier(&trials);
    let is_in_tier = |name: &str| is_full() || arguments.filter.is_some() || default.contains(name);
    let (mut impossible, mut left_to_full) = (BTreeMap::<_, String>::new(), 0);
    let mut selected = Vec::new();
    for trial in trials {
        let is_ignored = if arguments.is_filtered_out(&trial) {
            false
        } else if let Some(reason) = missing_requirement(trial.name()) {
            *impossible.entry(reason).or_default() += &format!("    {}\n", trial.name());
            true
        } else if !is_in_tier(trial.name()) {
            left_to_full += 1;
            true
        } else {
            false
        };
        selected.push(trial.with_ignored_flag(is_ignored));
    }
    let mut explanation: String =
        impossible.iter().map(|(reason, names)| format!("Not run, since {reason}:\n{names}")).collect();
    if left_to_full > 0 {
        explanation +=
            &format!("Not run in the default tier: {left_to_full} more, which `./test.sh --full` runs.\n");
    }
    (selected, explanation)
}
