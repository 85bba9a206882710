//! Builds one full page from as many of the source's pages as that takes. No I/O.

use bytes::Bytes;

use super::{MAX_REQUEST_LIMIT, Page, Starts, key, list_metadata};
use crate::{
    log::warn_once,
    metrics::METRICS,
    replica::{
        merge::NamespaceView,
        present::{LIST_FIELDS, Presenter, Versions, namespace_of},
        source::ListParams,
    },
    rewrite::{Edit, Fields, Item, ListMeta, ListPart, ListWriter, Malformed},
};

/// Where a request to the source begins.
#[derive(PartialEq)]
enum RequestStart {
    FirstObject,
    /// At the previous page's last object, by a token that the proxy has made. The format of tokens is no part
    /// of the API, so the response counts only if it does begin with that object.
    PreviousPage,
    /// At the source's own token.
    Token(String),
}

/// What has been read of the source's current response.
#[derive(Default)]
struct SourcePage {
    metadata: Option<Bytes>,
    /// Whether it has begun elsewhere than `RequestStart::PreviousPage` asked for.
    is_misplaced: bool,
}

pub struct PageFilter {
    presenter: Presenter,
    view: NamespaceView,
    versions: Versions,
    page: Page,
    /// The source's revision. On a first page, the first response gives it.
    revision: Option<u64>,
    start: RequestStart,
    request_limit: usize,
    response: SourcePage,
    is_first_response: bool,
    last_read: Option<String>,
    last_shown: Option<String>,
    shown: usize,
    /// Whether a visible object follows the page.
    has_more: bool,
    writer: ListWriter,
    /// The top-level fields that came after the items. `None` until the items have begun.
    closing_fields: Option<Vec<(String, Bytes)>>,
}

impl PageFilter {
    pub fn new(
        presenter: Presenter,
        view: NamespaceView,
        versions: Versions,
        exact: Option<u64>,
        page: Page,
    ) -> Self {
        Self {
            presenter,
            view,
            versions,
            revision: exact,
            start: if page.after.is_some() { RequestStart::PreviousPage } else { RequestStart::FirstObject },
            // One object more on each side: the previous page's last, and the next page's first.
            request_limit: page.limit.saturating_add(2).min(MAX_REQUEST_LIMIT),
            page,
            response: SourcePage::default(),
            is_first_response: true,
            last_read: None,
            last_shown: None,
            shown: 0,
            has_more: false,
            writer: ListWriter::default(),
            closing_fields: None,
        }
    }

    /// Turns a request for the whole list into the next request that this page needs.
    pub fn request<'a>(&self, list: ListParams<'a>) -> ListParams<'a> {
        let list = list.with("limit", self.request_limit);
        match (&self.start, self.revision, &self.page.after) {
            (RequestStart::Token(token), ..) => list.with("continue", token),
            (RequestStart::PreviousPage, Some(revision), Some(after)) => list.continuing_at(revision, after),
            (_, revision, _) => revision.into_iter().fold(list, ListParams::at),
        }
    }

    /// Falls back to reading the list from its first object, and skipping what earlier pages had.
    /// Returns false if the request had no token of the proxy's making.
    pub fn give_up_own_token(&mut self) -> bool {
        let had_token = self.start == RequestStart::PreviousPage;
        if had_token {
            warn_once(
                "a source has not taken vwproxy's continue token, so that page lists it from its start",
            );
            (self.start, self.request_limit) = (RequestStart::FirstObject, MAX_REQUEST_LIMIT);
        }
        had_token
    }

    pub fn push(&mut self, parts: Vec<ListPart>) -> Result<Vec<u8>, Malformed> {
        self.writer.reserve(&parts);
        for part in parts {
            match part {
                ListPart::Field(key, raw) if key == "metadata" => self.response.metadata = Some(raw),
                ListPart::Field(key, raw) if self.is_first_response && LIST_FIELDS.contains(&&*key) => {
                    match &mut self.closing_fields {
                        Some(fields) => fields.push((key, raw)),
                        None => self.writer.field(&key, &raw),
                    }
                }
                ListPart::Open(key) if self.closing_fields.is_none() => {
                    self.writer.open(&key);
                    self.closing_fields = Some(Vec::new());
                }
                ListPart::Item { raw, is_row, outline } if !self.response.is_misplaced => {
                    self.item(
                        &Item::parse_listed(&raw, is_row, &outline)?.ok_or(Malformed::Field("object"))?,
                    )?;
                }
                _ => {}
            }
        }
        Ok(self.writer.take())
    }

    fn item(&mut self, item: &Item<'_>) -> Result<(), Malformed> {
        let namespace = namespace_of(item, &self.view.scope)?;
        let (namespace, name) = (namespace.as_deref(), item.name()?);
        let key = Some(key(namespace, &name));
        if self.start == RequestStart::PreviousPage && self.last_read.is_none() && key != self.page.after {
            self.response.is_misplaced = true;
            return Ok(());
        }
        // Keys cannot divide a list that is not sorted, so it is sent whole while that is still possible.
        if key <= self.last_read {
            if self.has_more || self.page.after.is_some() {
                return Err(Malformed::Field("the order of a list"));
            }
            self.page.limit = usize::MAX;
        }
        if key > self.page.after {
            if !self.view.shows(namespace) {
                METRICS.hidden.inc();
            } else if self.shown == self.page.limit {
                self.has_more = true;
            } else {
                let mut version = String::with_capacity(64);
                self.versions.write(item, self.view.object_cursor(0, namespace), &mut version)?;
                self.presenter.write(item, &version, Edit::default(), self.writer.entry())?;
                self.shown += 1;
                self.last_shown.clone_from(&key);
            }
        }
        self.last_read = key;
        Ok(())
    }

    /// Call at the end of each response. Returns whether the page needs another request.
    pub fn end_response(&mut self) -> Result<bool, Malformed> {
        let metadata = std::mem::take(&mut self.response).metadata;
        let metadata = metadata.ok_or(Malformed::Field("a list's metadata"))?;
        self.is_first_response = false;
        if self.last_read.is_none() && self.give_up_own_token() {
            return Ok(true);
        }
        let revision = ListMeta::parse(&metadata)?.revision;
        if *self.revision.get_or_insert(revision) != revision {
            return Err(Malformed::Field("the resourceVersion of a page"));
        }
        let token = Fields::from_bytes(&metadata)?.text("continue")?.filter(|_| !self.has_more);
        let Some(next) = token.map(|token| RequestStart::Token(token.into_owned())) else { return Ok(false) };
        if next == self.start {
            return Err(Malformed::Field("a list's continue token"));
        }
        // Hidden objects have taken up the response, and more may follow.
        (self.start, self.request_limit) = (next, (4 * self.request_limit).min(MAX_REQUEST_LIMIT));
        Ok(true)
    }

    pub fn finish(mut self) -> Result<Vec<u8>, Malformed> {
        let (fields, revision) = self.closing_fields.zip(self.revision).ok_or(Malformed::Field("items"))?;
        self.writer.close();
        fields.iter().for_each(|(key, raw)| self.writer.field(key, raw));
        let last = self.last_shown.as_deref().filter(|_| self.has_more);
        self.writer.field("metadata", &list_metadata(self.view.cursor(revision), last, &Starts::NONE));
        Ok(self.writer.finish())
    }
}
