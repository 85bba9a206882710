//! The refusal of all requests to a replica other than reads. No I/O.

use http::StatusCode;

use super::Replica;
use crate::api::{
    Status,
    request::{Resource, Verb},
};

/// `about` says what the type is, for the error message.
pub fn refuse_all_but_reads(about: impl Fn() -> String, resource: &Resource) -> Result<(), Status> {
    let refusal = if resource.ambiguous {
        Status::bad_request("the path has an empty, . or .. segment")
    } else if !resource.verb.is_read() {
        let message = format!(
            "{} is not supported: {}; change it in its source workspace",
            resource.verb.as_str(),
            about()
        );
        Status::new(StatusCode::METHOD_NOT_ALLOWED, message)
    } else if resource
        .subresource
        .as_deref()
        .is_some_and(|name| name != "status" || resource.verb != Verb::Get)
    {
        // As a server answers for a subresource that a type lacks.
        let name = resource.name.as_deref().unwrap_or_default();
        return Err(Status::object_not_found(&resource.group, &resource.resource, name));
    } else {
        return Ok(());
    };
    Err(refusal.about(&resource.group, &resource.resource, None))
}

impl Replica {
    pub fn about(&self) -> String {
        format!("{} is the read-only replica {:?}", self.resource(), self.spec.name)
    }

    /// For a replica with `merge`, beside which other objects of the type can be written.
    pub(super) fn about_object(&self, Resource { name, .. }: &Resource) -> String {
        let name = name.as_deref().unwrap_or_default();
        format!("{} {name:?} is from the read-only replica {:?}", self.resource(), self.spec.name)
    }
}
