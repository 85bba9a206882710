//! Who a caller is, and what its workspace allows it to do.

mod authenticator;
mod authorizer;
mod certificate;
mod identity;
mod users;

pub use authenticator::Authenticator;
pub use authorizer::{
    AccessReview, Attributes, Authorizer, impersonated_is_allowed, proxy_is_allowed, user_is_allowed,
};
pub use certificate::{ClientCa, ClientCertificate, REVERIFY_INTERVAL};
pub use identity::{
    Credential, IMPERSONATE_USER, Identity, TOKEN_PROTOCOL, is_identity_header, is_websocket,
    websocket_protocols,
};
pub use users::{UserCache, own_user_info, user_info};
