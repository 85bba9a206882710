//! Scenarios against the real binary. Run them with `./test.sh`, which installs the servers.
//!
//! The names say what each ran on: `[Kcp]`, `[PlainSource]` and `[PlainConsumer]` are real
//! servers; `fake_*` modules use the scripted upstream.

mod commands;
mod fake_bodies;
mod fake_connections;
mod fake_outages;
mod fake_stamping;
mod harness;
mod identity;
mod reading;
mod routing;
mod stamping;
mod watching;

use std::process::ExitCode;

use harness::{Scene, Topology};
use libtest_mimic::{Arguments, Trial};

/// Scenarios mostly wait for servers.
const THREADS: usize = 8;

fn main() -> ExitCode {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let mut trials = Vec::new();
    macro_rules! trial {
        ($name:expr, $scenario:expr) => {{
            let runtime = runtime.handle().clone();
            trials.push(Trial::test($name, move || {
                runtime.block_on(Box::pin($scenario));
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
    let everywhere = [Topology::Kcp, Topology::PlainSource, Topology::PlainConsumer];

    // The slowest first, so that they overlap with the rest.
    alone!(fake_connections: an_idle_watch_outlives_every_timeout);
    alone!(fake_outages: a_stale_tracker_fails_closed, a_source_that_keeps_failing_ends_the_watch);
    staged!([Topology::Kcp, Topology::PlainSource], watching: the_sources_bookmarks_move_the_cursor);
    staged!(everywhere, reading:
        kubectl_treats_a_replica_as_native,
        a_hidden_object_looks_missing,
        every_format_is_filtered_or_refused,
        no_spelling_shows_a_hidden_object,
        long_lists_are_whole,
    );
    staged!(everywhere, watching:
        namespace_changes_become_events,
        a_watch_resumes_on_any_instance,
        initial_events_end_once,
        tables_stay_tables,
        an_informer_converges,
    );
    staged!(everywhere, routing:
        selectors_only_narrow,
        core_types_share_named_namespaces_or_shadow,
        a_consumers_own_type_wins,
        cluster_scoped_types_are_routed,
    );
    staged!(everywhere, identity: the_consumers_rbac_decides);
    staged!([Topology::PlainConsumer], identity: writes_apply_once_beside_bad_tokens);
    staged!([Topology::Kcp, Topology::PlainConsumer], routing: redirects_stay_in_the_workspace);
    staged!([Topology::Kcp], routing: only_verified_paths_get_replicas, the_workspace_may_be_implied);
    staged!([Topology::Kcp], identity: a_sidecar_runs_as_its_user);
    staged!([Topology::Kcp], commands: check_names_what_is_missing);
    alone!(stamping: every_answer_is_stamped, mixed_streams_are_stamped_per_object, false_paths_are_removed);
    alone!(commands:
        a_kubeconfig_alone_is_enough,
        mistakes_exit_with_1,
        shipped_files_are_current,
        state_is_kept_and_own_pairs_are_used,
    );
    alone!(fake_bodies:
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
        upgrades_pass_or_are_refused,
        credentials_go_only_where_they_belong,
        shutdown_ends_watches_between_events,
    );
    alone!(fake_outages:
        a_stuck_namespace_watch_is_replaced,
        a_broken_source_watch_is_resumed,
        a_compacted_position_is_caught_up,
        a_workspace_counts_only_while_it_exists,
        idle_trackers_are_dropped,
        a_source_outage_spares_other_apis,
        an_upstream_outage_is_explained,
        unanswered_reviews_spare_open_watches,
        a_source_without_exact_lists_is_degraded,
        discovery_survives_slow_and_failing_parts,
    );
    alone!(fake_stamping: slow_paths_are_repaired, hanging_lookups_do_not_add_up, too_many_to_repair_means_a_relist);

    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(THREADS);
    let conclusion = libtest_mimic::run(&arguments, trials);
    harness::servers::stop_all();
    conclusion.exit_code()
}
