//! The response to a list: from a copy, or from the source, whole or as a page.

use super::{Read, cannot_resume};
use crate::{
    api::{
        Body, Response, Status,
        body::{self, BoxError},
        json_response,
    },
    replica::{
        merge::NamespaceView,
        options::Start,
        page::{Page, PageFilter},
        present::{ListFilter, Versions},
    },
};

impl Read {
    pub async fn list(mut self: Box<Self>) -> Result<Response, Status> {
        let page = self.options.page.take().map(|page| *page);
        let is_later_page = page.as_ref().is_some_and(|page| page.after.is_some());
        let (view, exact) = match &self.options.start {
            Start::At(version) if self.versions.is_merged() => {
                let (mut view, cursor) = self.view_at(&version.clone()).await?;
                // The view may be a later one with the same namespaces, and all pages need the same version.
                view.namespaces.revision =
                    if is_later_page { cursor.namespaces } else { view.namespaces.revision };
                (view, Some(cursor.source))
            }
            Start::At(_) if self.versions == Versions::Digested || is_later_page => {
                return Err(cannot_resume("the source keeps no history"));
            }
            _ => (self.view.clone(), None),
        };
        // Later pages need a past revision. Without a history the list is sent whole, which the API allows.
        let has_history = self.versions.is_merged() && !self.origin.history.is_degraded();
        let page = page.filter(|_| has_history || is_later_page);

        if let Some(copy) = self.copy()
            && let Some(objects) =
                exact.map_or_else(|| Some(copy.select(&view)), |at| copy.select_past(&view, at))
        {
            let (form, annotations) = (self.form(), self.presenter.annotations());
            let list = copy.list(objects, view, page, self.options.format, form, annotations);
            return list.map(json_response).map_err(|malformed| self.status(malformed.into()));
        }
        let body = match page {
            Some(page) => Box::pin(self.stream_page(view, exact, page)).await?,
            None => self.stream_whole(view, exact).await?,
        };
        Ok(json_response(body))
    }

    async fn stream_whole(
        mut self: Box<Self>,
        view: NamespaceView,
        exact: Option<u64>,
    ) -> Result<Body, Status> {
        let reader = self.list_source(&view, exact).await;
        let mut reader = reader.map_err(|error| self.status(error))?;
        let mut filter = ListFilter::new(self.presenter.clone(), view, self.versions, exact);
        Ok(body::streamed(async move |writer| {
            while let Some(parts) = reader.next().await? {
                writer.send(filter.push(parts)?).await;
            }
            self.source_exists()?;
            writer.send(filter.finish()?).await;
            Ok::<_, BoxError>(())
        }))
    }

    async fn stream_page(
        mut self: Box<Self>,
        view: NamespaceView,
        exact: Option<u64>,
        page: Page,
    ) -> Result<Body, Status> {
        let mut filter = PageFilter::new(self.presenter.clone(), view.clone(), self.versions, exact, page);
        let mut reader = loop {
            match self.send_list(&view, filter.request(self.params())).await {
                Err(error) if error.code() == Some(400) && filter.give_up_own_token() => {}
                outcome => break outcome.map_err(|error| self.status(error))?,
            }
        };
        Ok(body::streamed(async move |writer| {
            loop {
                while let Some(parts) = reader.next().await? {
                    writer.send(filter.push(parts)?).await;
                }
                // It counts against `limits.sourceLists` until it is dropped.
                drop(reader);
                if !filter.end_response()? {
                    break;
                }
                reader = self.send_list(&view, filter.request(self.params())).await?;
            }
            self.source_exists()?;
            writer.send(filter.finish()?).await;
            Ok::<_, BoxError>(())
        }))
    }
}
