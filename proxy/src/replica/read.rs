//! One authorized read of a replica or a virtual resource, and the responses to gets and lists.

mod open;
mod source;

use std::sync::Arc;

use futures_util::future::OptionFuture;

use super::{
    Cursor, Replica,
    merge::View,
    options::{Options, Start},
    present::{ListFilter, Presenter, Versions},
    source::{Origin, SourceInfo},
};
use crate::{
    api::{
        Response, Status,
        body::{self, BoxError},
        json_response,
        labels::Selector,
        request::Resource,
        snapshot::Snapshot,
    },
    rewrite::{Edit, EventWriter, Item},
    upstream::Error,
    workspace::{BindingWatch, Follower, TrackerError, Workspace},
};

pub struct Read {
    /// `None` for a virtual resource that is read in place.
    pub rerouted: Option<Rerouted>,
    pub consumer: Arc<Workspace>,
    pub origin: Origin,
    pub versions: Versions,
    pub resource: Resource,
    pub options: Options,
    pub presenter: Presenter,
    pub events: EventWriter,
    /// What the caller may see at the time of the request.
    pub view: View,
    consumer_state: Follower,
    binding: Option<BindingWatch>,
}

pub struct Rerouted {
    pub replica: Arc<Replica>,
    pub source: Arc<SourceInfo>,
    source_state: Follower,
}

impl Read {
    pub async fn get(mut self: Box<Self>) -> Result<Response, Status> {
        let found = match self.view.shows(self.resource.namespace.as_deref()) {
            true => self
                .origin
                .get(self.params())
                .await
                .and_then(|raw| raw.map_or(Ok(None), |raw| self.present(&raw))),
            false => Ok(None),
        };
        let Resource { group, resource, name, .. } = &self.resource;
        match found {
            Ok(Some(object)) => Ok(json_response(body::full(object))),
            // Missing, hidden and unselected objects all get the same response.
            Ok(None) => Err(Status::object_not_found(group, resource, name.as_deref().unwrap_or_default())),
            Err(error) => Err(self.status(error)),
        }
    }

    fn present(&mut self, raw: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        let item = Item::parse(self.events.unwrap_table(raw)?, self.events.is_table())?;
        let namespace = item.namespace()?;
        if let Some(selector) = self.selector() {
            let labels = item.labels()?;
            if !selector.matches(|key| labels[key].as_str()) {
                return Ok(None);
            }
        }
        if !self.view.shows(namespace.as_deref()) {
            return Ok(None);
        }
        let (mut version, mut out) = (String::with_capacity(64), Vec::with_capacity(raw.len() + 256));
        self.versions.write(&item, self.view.object_cursor(0, namespace.as_deref()), &mut version)?;
        self.presenter.write(&item, &version, Edit::default(), &mut out)?;
        if self.events.is_table() {
            self.events.wrap_table(&std::mem::take(&mut out), &version, &mut out);
        }
        out.push(b'\n');
        Ok(Some(out))
    }

    pub async fn list(mut self: Box<Self>) -> Result<Response, Status> {
        let (view, exact) = match (&self.options.start, self.versions) {
            (Start::At(version), Versions::Merged) => {
                let (view, cursor) = self.view_at(&version.clone()).await?;
                (view, Some(cursor.source))
            }
            (Start::At(_), Versions::Digested) => return Err(cannot_resume("the source keeps no history")),
            _ => (self.view.clone(), None),
        };
        let reader = self.list_source(exact).await;
        let mut reader = reader.map_err(|error| self.status(error))?;
        let mut filter = ListFilter::new(self.presenter.clone(), view, self.versions, exact);
        Ok(json_response(body::streamed(async move |writer| {
            while let Some(parts) = reader.next().await? {
                writer.send(filter.push(parts)?).await?;
            }
            self.source_exists()?;
            writer.send(filter.finish()?).await?;
            Ok::<_, BoxError>(())
        })))
    }

    /// Reconstructs the view that the client had at `resource_version`. Fails with 410 if that is not possible.
    pub async fn view_at(&mut self, resource_version: &str) -> Result<(View, Cursor), Status> {
        let cursor = resumable(resource_version)?;
        // The cursor may come from another instance that has seen newer namespaces, so refresh them.
        if cursor.namespaces > self.view.namespaces.revision {
            self.view.namespaces = self.consumer_state.refresh().await?;
        }
        if cursor.namespaces > self.view.namespaces.revision {
            return Err(cannot_resume("it is ahead of this workspace"));
        }
        if self.view.can_resume(cursor) {
            return Ok((self.view.clone(), cursor));
        }
        let then =
            if cursor.namespaces == 0 { None } else { self.consumer_state.at(cursor.namespaces).await? };
        let view = then.map(|namespaces| self.view.with(namespaces)).filter(|view| view.can_resume(cursor));
        Ok((
            view.ok_or_else(|| cannot_resume("the namespaces or the replica's config have changed since"))?,
            cursor,
        ))
    }

    pub fn selector(&self) -> Option<&Selector> {
        self.rerouted.as_ref()?.replica.selector.as_ref()
    }

    /// Fails if the source's workspace was deleted, for which kcp would send an empty list.
    pub fn source_exists(&mut self) -> Result<(), TrackerError> {
        self.rerouted.as_mut().map_or(Ok(()), |rerouted| rerouted.source_state.current().map(drop))
    }

    pub fn namespaces(&mut self) -> Result<Snapshot, TrackerError> {
        self.source_exists()?;
        self.consumer_state.current()
    }

    /// False once the APIBinding that gave the consumer this type is gone. True if the read depends on no binding.
    pub fn is_bound(&mut self) -> Result<bool, TrackerError> {
        self.binding.as_mut().map_or(Ok(true), BindingWatch::is_bound)
    }

    /// Returns when `namespaces` or `is_bound` may have a new result.
    pub async fn changed(&mut self) {
        let Self { consumer_state, rerouted, binding, .. } = self;
        tokio::select! {
            biased;
            () = consumer_state.changed() => {}
            Some(()) = OptionFuture::from(rerouted.as_mut().map(|rerouted| rerouted.source_state.changed())) => {}
            Some(()) = OptionFuture::from(binding.as_mut().map(|watch| watch.bindings.changed())) => {}
        }
    }
}

pub fn resumable(resource_version: &str) -> Result<Cursor, Status> {
    match Cursor::parse(resource_version) {
        None => Err(cannot_resume("vwproxy did not issue it")),
        Some(cursor) if cursor.interim => Err(cannot_resume("it is from the middle of a batch of events")),
        Some(cursor) => Ok(cursor),
    }
}

pub fn cannot_resume(why: &str) -> Status {
    Status::expired(format!("cannot resume from this resourceVersion: {why}; list again"))
}
