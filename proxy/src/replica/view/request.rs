//! A list of the source or of the consumer, as a value that can be sent again for each page.

use std::sync::Arc;

use crate::{
    api::{accept::Format, query::Query, request::Resource},
    replica::{
        read::Read,
        source::{ListParams, Origin, SourceInfo},
    },
    upstream::{Chunks, Error},
};

#[derive(Clone)]
pub struct ListRequest {
    pub origin: Origin,
    /// With the namespace to list.
    pub resource: Resource,
    pub label_selector: Option<String>,
    pub field_selector: Option<String>,
    pub format: Format,
    pub include_object: bool,
    /// For a list of a source: that source, and the name of the consumer whose share of `limits.sourceLists` it takes.
    pub source: Option<(Arc<SourceInfo>, String)>,
}

impl ListRequest {
    pub fn of_source(read: &Read) -> Self {
        let ListParams { label_selector, field_selector, format, include_object, .. } = read.params();
        Self {
            origin: read.origin.clone(),
            resource: read.resource.clone(),
            label_selector,
            field_selector: field_selector.map(str::to_owned),
            format,
            include_object,
            source: read.rerouted.as_ref().map(|it| (it.source.clone(), read.consumer.name.clone())),
        }
    }

    pub fn params(&self) -> ListParams<'_> {
        ListParams {
            resource: &self.resource,
            namespace: self.resource.namespace.as_deref(),
            label_selector: self.label_selector.clone(),
            field_selector: self.field_selector.as_deref(),
            format: self.format,
            include_object: self.include_object,
            options: Query::default(),
        }
    }

    pub async fn send(&self, params: ListParams<'_>) -> Result<Chunks, Error> {
        let Some((source, consumer)) = &self.source else { return self.origin.list(&params).await };
        let request = || source.lists.run(consumer, self.origin.list(&params));
        self.origin.share(Some(&source.reads), &params.target(), self.format, request).await
    }
}
