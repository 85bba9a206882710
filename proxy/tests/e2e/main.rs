//! Scenarios against the real binary. Run them with `./test.sh`, which installs the servers.
//!
//! The `fake_*` modules use the scripted upstream. All others use real servers, in the topology that
//! the brackets in a trial's name give. `harness/tiers.rs` decides which trials need `--full`.

mod admission;
mod api_sets;
mod cel;
mod certificates;
mod chart;
mod classes;
#[path = "../clients/mod.rs"]
mod clients;
mod commands;
mod consumers;
mod copies;
mod differential;
mod fake_bodies;
mod fake_connections;
mod fake_lifecycle;
mod fake_limits;
mod fake_outages;
mod fake_paused;
mod fake_plugins;
mod fake_policies;
mod fake_reload;
mod fake_replication;
mod fake_scale;
mod fake_shards;
mod fake_sharing;
mod fake_stamping;
mod fake_telemetry;
mod fake_upgrade;
mod fake_virtual;
mod faults;
mod front_proxy;
mod gateway;
mod gitops;
mod harness;
mod identity;
mod imports;
mod keep;
mod kubeconfigs;
mod like_a_server;
mod merging;
mod openapi_v2;
mod policies;
mod providers;
mod reading;
mod replication;
mod routing;
mod share_guards;
mod shares;
mod shipping;
mod stamping;
mod system_bindings;
mod views;
mod watching;
mod websockets;
mod why;

use std::{
    process::ExitCode,
    sync::Mutex,
    time::{Duration, Instant},
};

use clients::{chaos, conformance};
use harness::process::{oldest_kubectl, tool_path};
use harness::tiers::OLDEST_KUBECTL;
use harness::{Scene, Topology::*, policies::AdmissionMode::*};
use libtest_mimic::{Arguments, Trial};

/// More than there are cores, because scenarios mostly wait for servers.
const THREADS: usize = 8;
const SLOWEST_SHOWN: usize = 10;

static DURATIONS: Mutex<Vec<(Duration, String)>> = Mutex::new(Vec::new());

fn main() -> ExitCode {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let mut trials = Vec::new();
    macro_rules! trial {
        ($name:expr, $scenario:expr) => {{
            let (runtime, name) = (runtime.handle().clone(), String::from($name));
            trials.push(Trial::test(name.clone(), move || {
                let started = Instant::now();
                runtime.block_on(Box::pin($scenario));
                DURATIONS.lock().unwrap().push((started.elapsed(), name));
                Ok(())
            }));
        }};
    }
    macro_rules! alone {
        ($module:ident: $($name:ident),+ $(,)?) => {
            $(trial!(concat!(stringify!($module), "::", stringify!($name)), $module::$name());)+
        };
    }
    macro_rules! staged {
        ($topologies:expr, $module:ident: $($name:ident),+ $(,)?) => {
            for topology in $topologies {$(
                let name = format!("{}::{} [{topology:?}]", stringify!($module), stringify!($name));
                trial!(name, async move { $module::$name(Scene::new(topology).await).await });
            )+}
        };
    }
    macro_rules! on {
        ($topologies:expr, $module:ident: $($name:ident),+ $(,)?) => {
            for topology in $topologies {$(
                trial!(format!("{}::{} [{topology:?}]", stringify!($module), stringify!($name)), $module::$name(topology));
            )+}
        };
    }
    macro_rules! with_admission_modes {
        ($stages:expr, $module:ident: $name:ident) => {
            for (topology, mode) in $stages {
                let name = format!("{}::{} [{topology:?}, {mode:?}]", stringify!($module), stringify!($name));
                trial!(name, async move { $module::$name(Scene::new(topology).await, mode).await });
            }
        };
    }
    let everywhere = [Kcp, PlainSource, PlainConsumer];

    // The slowest first, so that they overlap with the rest.
    trial!("clients::chaos::no_client_diverges", chaos::no_client_diverges(false, false));
    trial!("clients::chaos::no_client_diverges_with_a_copy", chaos::no_client_diverges(true, false));
    trial!("clients::chaos::no_client_diverges_on_a_merged_type", chaos::no_client_diverges(false, true));
    trial!(
        "clients::conformance::fabric8_follows_every_change_over_websocket",
        conformance::fabric8_follows_every_change_over_websocket()
    );
    alone!(front_proxy: every_caller_gets_the_same_answer);
    alone!(fake_scale: a_stalled_reader_is_cut_off_alone, unread_watches_are_bounded_together);
    alone!(fake_connections: an_idle_watch_outlives_every_timeout);
    staged!([Kcp], faults: no_fault_shows_hangs_or_leaks);
    alone!(fake_connections: pings_find_a_connection_that_has_stopped);
    alone!(fake_outages: a_stale_tracker_fails_closed, a_source_that_keeps_failing_ends_the_watch);
    staged!([Kcp, PlainSource], watching: the_sources_bookmarks_move_the_cursor);
    for topology in [Kcp, Indexed] {
        let name = format!("clients::conformance::every_client_follows_every_change [{topology:?}]");
        trial!(name, async move {
            conformance::every_client_follows_every_change(Scene::new(topology).await).await
        });
    }
    alone!(share_guards: a_lost_shard_gives_503_and_spares_other_providers);
    on!([Sharded], share_guards: a_proxy_in_masters_lends_no_rights, a_provider_made_again_inherits_no_consumers);
    on!([Sharded], shares: shares_past_the_limits_are_refused_alone_and_instances_agree);
    on!([Sharded, Routed], shares: three_users_go_from_nothing_to_kubectl_get);
    on!([Sharded, Indexed], share_guards:
        a_share_reaches_only_the_bound_and_takes_no_type_away,
        configmaps_and_secrets_show_only_where_they_are_asked_for,
        the_first_request_after_a_start_finds_the_share,
    );
    on!([Kcp], shares: the_schema_refuses_mistakes_at_write_time, check_names_what_shares_lack);
    on!([Sharded, Indexed, Routed], providers: a_controller_sees_every_shards_consumers);
    on!([Kcp, Sharded, Routed], providers: published_urls_start_with_their_shards, a_shard_written_back_keeps_its_url);
    on!([Wildcard, Sharded, Routed], providers: paths_follow_the_life_of_a_workspace);
    staged!([Wildcard, Sharded, Indexed, Routed], consumers: a_binding_gives_and_takes_the_replica, only_a_verified_type_counts);
    staged!([Kcp, PlainSource], consumers: conditions_follow_the_type);
    staged!([Kcp], consumers: a_binding_leaves_a_consumers_own_type_alone);
    staged!([Kcp], consumers: a_workspace_that_keeps_the_proxy_out_has_its_own_apis);
    staged!([Indexed], consumers: deep_objects_break_no_lookup);
    staged!([Kcp], differential: every_read_equals_a_real_servers, every_read_of_a_copy_equals_a_real_servers);
    staged!([Kcp, PlainSource], copies: a_copy_answers_as_its_source_does);
    staged!([Kcp], copies: a_copy_follows_its_type_and_the_proxys_rights);
    staged!([PlainSource], copies: kubectl_reads_a_stale_copy_with_a_warning);
    staged!([Kcp, Wildcard, Indexed], copies: watches_on_crds_reveal_conflicts_and_type_changes);
    staged!([Wildcard, Sharded, Indexed, Routed], watching: namespace_changes_become_events, a_watch_resumes_on_any_instance);
    staged!([Wildcard, Sharded, Indexed, Routed], reading: a_hidden_object_looks_missing);
    staged!([Sharded, Routed], routing: only_verified_paths_get_replicas);
    staged!([Routed], reading: kubectl_treats_a_replica_as_native, no_url_form_shows_a_hidden_object);
    staged!([Routed], gateway:
        each_request_reaches_its_shard,
        certificate_users_are_relayed,
        the_logs_say_who_read_what,
        check_warns_of_ways_around_the_proxy,
    );
    staged!([Sharded, Routed], gateway: tokens_are_the_servers_to_check, a_user_certificate_cannot_relay);
    alone!(front_proxy:
        it_starts_as_each_installer_starts_it,
        check_tries_each_backend_and_warns_of_masters,
        a_config_file_adds_replicas_and_policies,
        a_share_cannot_borrow_the_installers_kubeconfig,
        informers_outlast_a_swap_in_both_directions,
        an_issuers_keys_rotate_and_outlast_its_outage,
        a_webhook_is_asked_once_for_each_token,
        no_other_server_gets_a_token,
        a_mounts_url_only_selects_among_known_servers,
        streams_of_a_mount_stay_open_while_they_are_silent,
    );
    staged!([Routed], front_proxy: shards_review_tokens_for_a_gateway);
    staged!([Sharded], gateway: certificate_users_pass_a_front_proxy_that_trusts_the_pair);
    alone!(replication: a_quiet_provider_outlasts_compaction, kcps_own_routing_is_filtered_in_place, the_example_serves_plans);
    staged!([Kcp], replication: the_preset_validates_real_cached_resources);
    staged!([Kcp, Sharded, Routed], replication: a_slice_leads_to_the_replicas);
    staged!(everywhere, reading:
        kubectl_treats_a_replica_as_native,
        a_hidden_object_looks_missing,
        every_format_is_filtered_or_refused,
        no_url_form_shows_a_hidden_object,
        long_lists_are_whole,
        pages_are_one_snapshot_on_any_instance,
    );
    staged!(everywhere, watching:
        namespace_changes_become_events,
        a_watch_resumes_on_any_instance,
        initial_events_end_once,
        tables_stay_tables,
    );
    staged!(everywhere, merging: own_objects_and_replicas_show_together);
    staged!([Kcp, PlainConsumer], merging: own_objects_behave_as_without_the_proxy, a_leader_is_elected_beside_replicas);
    staged!([PlainSource], merging: own_objects_outlast_the_source);
    staged!([Kcp], merging: a_merged_list_has_only_what_the_caller_may_read);
    staged!([Kcp, PlainSource], views: one_namespace_shows_in_all, replicas_add_up_and_labels_choose_consumers);
    staged!([Kcp, PlainSource], keep: a_field_that_is_left_out_leaves_no_trace);
    staged!([Kcp], why: each_cause_is_named_with_its_fix, no_fix_shares_an_object_with_more_tenants, check_warns_of_replicas_that_mislead);
    staged!(everywhere, websockets: a_replica_is_watched_over_a_websocket);
    staged!([Kcp, Routed], websockets: kcps_own_types_are_rewritten_over_a_websocket);
    staged!(everywhere, openapi_v2: kubectl_finds_a_replica_in_openapi_v2);
    staged!([Kcp, PlainConsumer], openapi_v2: the_protobuf_equals_a_real_servers);
    staged!([Kcp], gitops: no_tool_claims_a_replica, kubectl_prunes_no_replica);
    staged!([Kcp, PlainSource], like_a_server: a_deprecated_version_warns);
    staged!([PlainConsumer], like_a_server: an_anonymous_caller_reads_what_rbac_allows);
    staged!([Kcp], like_a_server:
        a_namespace_is_in_itself,
        the_servers_own_paths_work_under_a_default_workspace,
        field_validation_sees_repeated_keys,
    );
    alone!(fake_policies: openapi_v2_is_read_once_and_authorized_each_time);
    staged!(everywhere, routing:
        selectors_only_narrow,
        core_types_share_named_namespaces_or_shadow,
        a_consumers_own_type_wins,
        cluster_scoped_types_are_routed,
    );
    staged!(everywhere, identity: the_consumers_rbac_decides);
    staged!([PlainConsumer], identity: writes_apply_once_beside_bad_tokens, exec_attach_and_port_forward_reach_the_node);
    staged!([Kcp, PlainConsumer], routing: redirects_stay_in_the_workspace);
    staged!([Kcp], routing: only_verified_paths_get_replicas, the_workspace_may_be_implied);
    staged!([Kcp], identity: a_sidecar_runs_as_its_user);
    staged!([Kcp], commands: check_names_what_is_missing, check_names_each_missing_rule, check_finds_what_a_policy_misspells);
    staged!([Kcp], shipping: the_gateway_runs_as_shipped, the_sidecar_runs_as_shipped);
    staged!([Kcp], chart: the_gateway_runs_as_rendered);
    staged!([Kcp, PlainConsumer], api_sets: a_hidden_api_is_gone_from_discovery_and_openapi);
    staged!([Kcp], api_sets: no_url_form_reaches_a_hidden_api, sets_follow_the_verified_type);
    staged!([Kcp, Routed], system_bindings: the_first_create_binds_and_open_watches_see_it);
    staged!([Kcp], system_bindings: concurrent_first_writes_make_one_binding);
    with_admission_modes!([(Kcp, Inline), (Kcp, Webhook), (PlainConsumer, Inline), (PlainConsumer, Webhook)], admission: rules_evaluate_every_form_of_write);
    with_admission_modes!([(Kcp, Inline), (PlainConsumer, Webhook)], admission: the_presets_refuse_what_can_never_work);
    staged!([Kcp, PlainConsumer], admission: a_write_requires_the_version_that_was_checked);
    staged!([Kcp], admission: no_url_form_or_missing_right_bypasses_a_rule);
    with_admission_modes!([(Kcp, Inline), (Kcp, Webhook), (Kcp, Both), (PlainConsumer, Webhook)], classes: a_claim_gets_its_class_and_keeps_it);
    with_admission_modes!([(Kcp, Inline), (Kcp, Webhook)], classes: a_composition_ref_is_filled_too);
    staged!([Kcp], classes: one_manifest_fits_each_workspace_and_ambiguity_is_an_error);
    alone!(fake_policies: the_webhook_port_serves_reviews_and_nothing_else, requests_that_no_policy_matches_cost_no_lookup, one_tenants_slow_expressions_hold_up_no_other_tenant);
    staged!([Kcp], policies:
        a_type_counts_under_every_spelling_of_its_workspace,
        rules_apply_to_a_provider_as_to_a_tenant,
        refusals_name_their_rule,
        invalid_options_beside_a_cursor_get_the_sources_refusal,
    );
    staged!([Kcp, Sharded, Routed], policies: a_misspelt_workspace_or_a_bad_credential_gets_kcps_own_refusal);
    staged!([Kcp, PlainConsumer], policies: constrained_impersonation_covers_the_read_itself);
    with_admission_modes!([(Kcp, Webhook), (Kcp, Inline)], policies: a_rule_on_scale_decides_by_the_scale);
    alone!(policies: admit_prints_each_rules_verdict);
    alone!(imports: imports_go_downward);
    alone!(cel: expressions_mean_what_they_mean_in_kubernetes);
    alone!(shipping: the_api_server_accepts_the_manifests);
    alone!(chart: the_defaults_equal_the_base, values_take_effect, bad_values_are_refused, helm_and_the_api_server_accept_it);
    alone!(stamping: every_response_is_stamped, mixed_streams_are_stamped_per_object, false_paths_are_removed);
    alone!(commands:
        a_kubeconfig_alone_is_enough,
        errors_exit_with_1,
        route_explains_a_request,
        completions_work_in_bash,
        shipped_files_are_current,
        state_is_kept_and_own_pairs_are_used,
    );
    alone!(fake_bodies:
        a_refusal_does_not_reset_a_stream_whose_body_is_late,
        events_arrive_whole_and_at_once,
        gzip_members_arrive_one_by_one,
        a_huge_list_streams_under_the_memory_cap,
        broken_bodies_are_aborted,
        untouched_requests_pass_byte_for_byte,
        bad_requests_get_a_status,
    );
    alone!(fake_connections:
        watches_leave_nothing_behind,
        watches_do_not_block_requests,
        upgrades_pass,
        credentials_go_only_where_they_belong,
        writes_survive_goaway,
        a_bad_token_never_shares_a_connection_with_a_working_one,
        unread_responses_hold_up_nobody_else,
        large_headers_get_their_own_connection,
        a_relay_is_trusted_by_what_its_server_makes_of_it,
    );
    alone!(certificates:
        callers_are_verified_as_by_kcp,
        servers_are_verified_as_by_kubectl,
        keys_load_as_in_kubectl,
        what_plain_openssl_makes_serves_and_authenticates,
    );
    alone!(kubeconfigs: keys_mean_what_they_mean_to_kubectl, files_load_as_in_kubectl, plugins_run_as_in_kubectl);
    alone!(fake_plugins:
        a_hung_plugin_blocks_no_start_reload_or_shutdown,
        a_new_plugin_replaces_a_credential_only_once_it_answers,
        a_token_is_used_until_it_is_refused_or_expires,
        a_certificate_is_sent_and_renewed_with_its_token,
    );
    alone!(fake_paused: paused_streams_end_nobodys_watch, logs_and_proxied_streams_share_no_connection);
    alone!(fake_reload:
        only_watches_whose_rules_changed_end,
        a_broken_file_keeps_the_last_good_one,
        certificates_and_tokens_rotate_under_load,
    );
    alone!(fake_limits:
        open_requests_are_limited_per_caller_and_workspace,
        rates_are_limited_per_caller_and_workspace,
        made_up_tokens_and_workspaces_neither_flood_nor_hurt,
        one_controller_watches_fifty_types_in_every_workspace,
        only_failures_count_against_the_unproven,
        concurrent_source_lists_are_limited,
        relists_are_spread_over_time,
    );
    alone!(fake_lifecycle:
        idle_peers_time_out_but_watches_do_not,
        sigterm_finishes_requests_and_ends_watches_between_events,
        a_shutdown_spreads_watches_and_has_a_deadline,
    );
    alone!(fake_telemetry: metrics_count_what_happens, status_and_metrics_ask_upstream_nothing, only_well_formed_ids_reach_a_source, large_rewritten_responses_can_be_gzipped);
    alone!(fake_outages:
        a_stuck_namespace_watch_is_replaced,
        a_broken_source_watch_is_resumed,
        a_compacted_position_is_caught_up,
        a_workspace_counts_only_while_it_exists,
        idle_trackers_are_dropped,
        a_source_outage_spares_other_apis,
        an_upstream_outage_is_explained,
        failed_reviews_keep_watches_open,
        a_source_without_exact_lists_is_degraded,
        discovery_survives_slow_and_failing_parts,
    );
    alone!(fake_sharing:
        callers_share_one_watch_and_get_only_their_own,
        a_late_joiner_catches_up_and_attaches,
        a_slow_reader_holds_up_nobody_and_loses_nothing,
        a_namespaces_list_is_shared_while_it_is_small,
        each_table_watch_gets_the_columns_once,
    );
    alone!(fake_upgrade: a_released_cursor_still_resumes);
    alone!(fake_stamping: slow_paths_are_repaired, hanging_lookups_do_not_add_up, too_many_to_repair_means_a_relist);
    alone!(fake_scale:
        a_huge_namespace_streams_into_a_watch,
        a_quiet_provider_outlasts_compaction,
        thousands_of_clusters_share_their_lookups,
        a_flood_of_lookups_is_bounded,
    );
    alone!(fake_shards: an_open_wildcard_replaces_watches_per_workspace, each_shard_has_one_watch_per_type, only_shards_are_dialled, a_silent_shard_holds_up_no_lookup_on_another);
    alone!(fake_virtual:
        the_first_request_after_a_binding_is_filtered,
        stored_types_pass_and_denied_callers_start_nothing,
        a_source_with_history_gives_events,
        a_writable_resource_keeps_its_versions_and_subresources,
        watches_without_history_stay_correct,
        informers_converge_on_a_source_without_history,
        a_guess_filters_and_leaves_versions_alone,
        a_proxy_without_rights_still_passes_ordinary_types,
        a_type_that_was_cleared_is_checked_again_after_any_binding_changes,
        outages_elsewhere_spare_what_kcp_still_serves,
        ordinary_reads_do_not_crowd_out_replicas,
    );
    alone!(fake_replication: every_release_is_found_by_discovery, a_slice_cannot_choose_where_the_proxy_goes, a_lost_provider_spares_those_who_never_bound_it);

    // The examples come last, because their own servers would slow down the scenarios that assert on timing.
    for (index, name) in shipping::EXAMPLES.into_iter().enumerate() {
        trial!(
            format!("examples::{name} {OLDEST_KUBECTL}"),
            shipping::example(2 * index, name, oldest_kubectl())
        );
        trial!(format!("examples::{name}"), shipping::example(2 * index + 1, name, tool_path("kubectl")));
    }
    trial!(
        format!("shipping::overlays_render_the_same {OLDEST_KUBECTL}"),
        shipping::overlays_render_the_same()
    );
    alone!(shipping: an_example_stops_at_a_permanent_error, an_example_says_what_it_waits_for);

    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(THREADS);
    let (trials, not_run) = harness::tiers::select(trials, &arguments);
    let conclusion = libtest_mimic::run(&arguments, trials);
    harness::servers::stop_all();
    if arguments.list {
        return conclusion.exit_code();
    }
    print_slowest();
    print!("{not_run}");
    if conclusion.num_passed + conclusion.num_failed == 0 {
        eprintln!("No scenario ran. `./test.sh --list` prints their names.");
        return ExitCode::FAILURE;
    }
    conclusion.exit_code()
}

fn print_slowest() {
    let mut durations = DURATIONS.lock().unwrap();
    durations.sort();
    if durations.len() > SLOWEST_SHOWN {
        println!("The slowest scenarios, including their waits for servers to start:");
        for (duration, name) in durations.iter().rev().take(SLOWEST_SHOWN) {
            println!("{:>6} s  {name}", duration.as_secs());
        }
    }
}
