//! The policies. Each is one module with one type that implements `exchange::Policy`, and is listed in `RuleSet`.

pub mod admission;
pub mod api_sets;
pub mod system_bindings;
