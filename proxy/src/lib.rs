//! A virtual workspace proxy for kcp. The command is the product; `docs/architecture.md` has the map.

mod admission;
mod api;
mod api_sets;
mod auth;
#[cfg(feature = "bench")]
#[doc(hidden)]
pub mod bench;
mod cache;
mod call;
mod catalog;
mod cli;
mod config;
mod digest;
mod discovery;
mod endpoints;
mod expression;
mod files;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod log;
mod metrics;
mod rate;
mod replica;
mod rewrite;
mod route;
mod server;
mod socket;
mod stamp;
mod sync;
mod system_bindings;
mod upstream;
mod workspace;

pub use cli::main;

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(20_261_225);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
