//! Who a caller is, and what its own workspace lets it do.

mod caller;
mod certificate;
mod door;
mod names;
mod review;

pub use caller::{Caller, is_identity_header};
pub use certificate::{ClientCa, Presented, VERDICT_LIFETIME};
pub use door::Door;
pub use names::{Names, user_info, who_is};
pub use review::{Attributes, Review, Reviews, allowed};
