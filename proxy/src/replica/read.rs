//! One authorized read of a replica or a virtual resource, and the response to a get.

mod events;
mod list;
mod open;
mod source;

use std::sync::Arc;

use futures_util::future::OptionFuture;
pub use open::{event_writer, scope};

use super::{
    Cursor, Replica,
    copy::Lease,
    merge::NamespaceView,
    options::Options,
    present::{Presenter, Versions},
    source::{Origin, SourceInfo},
};
use crate::{
    api::{
        Response, Status,
        body::{self, Pieces},
        json_response,
        labels::Selector,
        request::Resource,
        snapshot::Snapshot,
    },
    rewrite::{Edit, EventWriter, Item, Malformed},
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
    pub view: NamespaceView,
    /// `Presenter::annotations`, once a template has needed them.
    annotations: Vec<u8>,
    consumer_state: Follower,
    binding: Option<Box<BindingWatch>>,
}

pub struct Rerouted {
    pub replica: Arc<Replica>,
    pub source: Arc<SourceInfo>,
    objects: ReadFrom,
}

enum ReadFrom {
    /// With the tracker that shows whether the source's workspace exists.
    Source(Box<Follower>),
    /// A copy follows its source's workspace itself.
    Copy(Lease),
}

impl Read {
    pub async fn get(mut self: Box<Self>) -> Result<Response, Status> {
        let found = match self.view.shows(self.resource.namespace.as_deref()) {
            true if self.copy().is_some() => self.get_from_copy().map_err(Error::from),
            true => {
                let shared = self.rerouted.as_ref().map(|rerouted| &*rerouted.source.reads);
                let raw = Box::pin(self.origin.get(self.params(), shared)).await;
                raw.and_then(|raw| raw.map_or(Ok(None), |raw| self.present(&raw)))
            }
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

    fn get_from_copy(&mut self) -> Result<Option<Vec<u8>>, Malformed> {
        let Resource { namespace, name, .. } = &self.resource;
        let found =
            self.copy().map(|copy| copy.get(namespace.as_deref(), name.as_deref().unwrap_or_default()));
        let Some(object) = found.transpose()?.flatten() else { return Ok(None) };
        let (mut version, mut out) =
            (String::with_capacity(64), Pieces::from(Vec::with_capacity(object.template.len() + 256)));
        self.view.object_cursor(object.revision, object.namespace()).write(&mut version);
        self.learn_columns_from_copy();
        self.events.begin_table(&version, &mut out.buffer);
        self.write_template(&object.template, self.form(), &version, &mut out);
        self.events.end_table(&mut out.buffer);
        out.push(b"\n");
        Ok(Some(out.into_vec()))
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
        self.events.begin_table(&version, &mut out);
        self.presenter.write(&item, &version, Edit::default(), &mut out)?;
        self.events.end_table(&mut out);
        out.push(b'\n');
        Ok(Some(out))
    }

    /// Reconstructs the view that the client had at `resource_version`. Fails with 410 if that is not possible.
    pub async fn view_at(&mut self, resource_version: &str) -> Result<(NamespaceView, Cursor), Status> {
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

    /// The copy that answers this read.
    pub fn copy(&self) -> Option<&Lease> {
        match &self.rerouted.as_ref()?.objects {
            ReadFrom::Copy(copy) => Some(copy),
            ReadFrom::Source(_) => None,
        }
    }

    /// False only for a replica of a cluster-scoped type.
    pub fn is_namespaced(&self) -> bool {
        self.rerouted.as_ref().is_none_or(|it| it.source.served.namespaced)
    }

    /// The warning for a response from a copy whose source is unreachable.
    pub fn staleness(&self) -> Option<String> {
        let (name, age) = (&self.rerouted.as_ref()?.replica.spec.name, self.copy()?.age?.as_secs());
        Some(format!("replica {name:?}: its source cannot be read now, so this is its state of {age} s ago"))
    }

    pub fn selector(&self) -> Option<&Selector> {
        self.rerouted.as_ref()?.replica.reads.selector.as_ref()
    }

    /// Fails if the source's workspace was deleted, for which kcp would send an empty list.
    pub fn source_exists(&mut self) -> Result<(), TrackerError> {
        self.rerouted
            .as_mut()
            .and_then(Rerouted::tracker)
            .map_or(Ok(()), |tracker| tracker.current().map(drop))
    }

    pub fn namespaces(&mut self) -> Result<Snapshot, TrackerError> {
        self.source_exists()?;
        self.consumer_state.current()
    }

    /// False once the APIBinding that gave the consumer this type is gone. True if the read depends on no binding.
    pub fn is_bound(&mut self) -> Result<bool, TrackerError> {
        self.binding.as_deref_mut().map_or(Ok(true), BindingWatch::is_bound)
    }

    /// Returns when `namespaces` or `is_bound` may have a new result.
    pub fn changed(&mut self) -> impl Future<Output = ()> + use<> {
        let consumer = self.consumer_state.changed();
        // Boxed, so that an idle watch keeps no room for what it does not follow.
        let source = self.rerouted.as_mut().and_then(Rerouted::tracker).map(|it| Box::pin(it.changed()));
        let binding = self.binding.as_ref().map(|watch| Box::pin(watch.bindings.changed()));
        async move {
            tokio::select! {
                biased;
                () = consumer => {}
                Some(()) = OptionFuture::from(source) => {}
                Some(()) = OptionFuture::from(binding) => {}
            }
        }
    }
}

impl Rerouted {
    fn tracker(&mut self) -> Option<&mut Follower> {
        match &mut self.objects {
            ReadFrom::Source(tracker) => Some(tracker),
            ReadFrom::Copy(_) => None,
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
