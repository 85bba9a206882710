//! The source's objects that a view may show, in the order of a list: from a copy if that can answer, else from the source.

use std::sync::Arc;

use super::{
    ViewRead,
    held::HeldObjects,
    request::ListRequest,
    sorted_list::{ListHead, Range, SortedList},
};
use crate::{
    api::{Status, names::is_label_value},
    replica::{
        copy::Selection,
        present::check_scope,
        source::{CommonEdits, SourceObject},
    },
    rewrite::Item,
};

pub enum SourceList {
    Copy(Selection, ListHead),
    Server(Box<SortedList>, CommonEdits),
}

impl SourceList {
    /// Lists one namespace of the source, or all. `after` is the key up to which no object is needed.
    pub async fn open(
        read: &ViewRead,
        namespace: Option<&str>,
        range: Range<'_>,
        after: Option<&str>,
    ) -> Result<Self, Status> {
        let source = &read.source;
        if let Some(copy) = source.copy()
            && let Some(mut objects) = copy.select_namespace(namespace, range.revision)
        {
            after.inspect(|after| objects.skip_up_to(after));
            let head = ListHead { revision: Some(objects.revision), fields: copy.fields() };
            return Ok(Self::Copy(objects, head));
        }
        let mut request = ListRequest::of_source(source);
        request.resource.namespace = namespace.map(str::to_owned);
        // Spares the source other consumers' objects. The watch cannot do the same, since all consumers share it.
        if let [only] = &read.projection.replicas[..]
            && let (Some(key), Some(selector)) = (&only.spec.consumer_label, &mut request.label_selector)
            && is_label_value(&read.projection.cluster)
        {
            *selector += &format!(",{key}={}", read.projection.cluster);
        }
        let list = Box::pin(SortedList::open(request, range)).await.map_err(|error| source.status(error))?;
        Ok(Self::Server(Box::new(list), source.edits(source.options.format)))
    }

    pub async fn next(&mut self, read: &ViewRead) -> Result<Option<Arc<SourceObject>>, Status> {
        let scope = &read.source.view.scope;
        loop {
            let object = match self {
                Self::Copy(objects, _) => objects.next().transpose()?,
                Self::Server(list, edits) => {
                    let parse = |raw| edits.object(&Item::parse(raw, read.options.format.is_table())?);
                    let object = list.current().map(|raw| parse(raw)).transpose()?;
                    list.advance().await.map_err(|error| read.source.status(error))?;
                    object.map(Arc::new)
                }
            };
            let Some(object) = object else { return Ok(None) };
            check_scope(object.namespace(), scope)?;
            if read.projection.may_show(&object, scope)? {
                return Ok(Some(object));
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    pub fn head(&self) -> &ListHead {
        match self {
            Self::Copy(_, head) => head,
            Self::Server(list, _) => &list.head,
        }
    }

    pub async fn finish(self, read: &ViewRead) -> Result<ListHead, Status> {
        match self {
            Self::Copy(_, head) => Ok(head),
            Self::Server(list, _) => list.finish().await.map_err(|error| read.source.status(error)),
        }
    }

    /// Adds the objects of one namespace, or of all, to `held`.
    pub async fn hold(
        read: &ViewRead,
        namespace: Option<&str>,
        revision: Option<u64>,
        held: &mut HeldObjects,
    ) -> Result<ListHead, Status> {
        let mut list = Self::open(read, namespace, Range { revision, ..Range::default() }, None).await?;
        while let Some(object) = list.next(read).await? {
            held.insert(object)?;
        }
        list.finish(read).await
    }
}
