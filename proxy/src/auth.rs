//! Who a caller is, and what its workspace allows it to do.

mod authenticator;
mod authorizer;
mod certificate;
mod client_certificate;
mod identity;
mod tokens;
mod trusted_proxy;
mod user;
mod whoami;

pub use authenticator::Authenticator;
pub use authorizer::{
    AccessReview, Attributes, Authorizer, impersonated_is_allowed, proxy_is_allowed, user_is_allowed,
};
pub use certificate::CertificateRequest;
pub use client_certificate::{ClientCertificate, REVERIFY_INTERVAL};
pub use identity::{
    Basis, Credential, IMPERSONATE_USER, Identity, TOKEN_PROTOCOL, is_identity_header, is_websocket,
    websocket_protocols,
};
pub use tokens::{Recipient, TokenContext};
pub use user::{GroupFilter, RelayedUser};
pub use whoami::{UserCache, own_user_info, user_info};
