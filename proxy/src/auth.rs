//! Who a caller is, and what its own workspace lets it do.

mod caller;
mod review;

pub use caller::{Caller, Door, is_identity_header};
pub use review::{Attributes, Review, Reviews, allowed};
