//! The requests for the consumer's own objects in a view with `merge`. They are made as the caller.

use std::sync::Arc;

use super::{projection::Projection, request::ListRequest};
use crate::{
    api::{Status, accept::Format, query::name_selector, request::Resource, trace::Trace},
    auth::Identity,
    replica::{
        options::{IncludeObject, Options},
        source::Origin,
    },
    upstream::Error,
    workspace::Workspace,
};

pub struct OwnRequests {
    /// What the caller has asked for.
    pub selected: ListRequest,
    /// The names of all own objects, since one that the caller's selectors leave out still hides a replica.
    /// `None` if `selected` has every object that could hide one.
    pub all: Option<ListRequest>,
}

impl OwnRequests {
    pub fn new(
        consumer: &Workspace,
        caller: &Identity,
        trace: Arc<Trace>,
        resource: &Resource,
        options: &Options,
        projection: &Projection,
    ) -> Self {
        let mut origin = Origin::workspace(consumer, Some(caller.clone()), Arc::default());
        origin.trace = Some(trace);
        let selected = ListRequest {
            origin,
            resource: resource.clone(),
            label_selector: options.label_selector.clone(),
            field_selector: options.field_selector.clone(),
            format: options.format,
            include_object: options.include_object == IncludeObject::Object,
            source: None,
        };
        let leaves_some_out = projection.labels.is_some() || !projection.fields.is_on_keys(true);
        let all = leaves_some_out.then(|| ListRequest {
            label_selector: None,
            // The caller's rights may be limited to this name.
            field_selector: projection.name().map(name_selector),
            ..selected.for_names()
        });
        Self { selected, all }
    }
}

impl ListRequest {
    /// The same request, for no more than the objects' metadata.
    pub fn for_names(&self) -> Self {
        Self { format: Format::Metadata { version: "v1" }, include_object: false, ..self.clone() }
    }
}

/// The caller's error for a failure of one of these requests.
pub fn failure(error: Error) -> Status {
    let retry_after = error.retry_after();
    match error.code() {
        Some(429) => Status::too_many(Status::from(error).message).not_before(retry_after),
        _ => error.into(),
    }
}

/// Turns the 404 of a consumer that lacks the type into `None`.
pub fn if_served<T>(outcome: Result<T, Error>) -> Result<Option<T>, Status> {
    match outcome {
        Err(error) if error.code() == Some(404) => Ok(None),
        outcome => outcome.map(Some).map_err(failure),
    }
}
