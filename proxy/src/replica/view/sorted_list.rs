//! Reads a server's list one object at a time, in the order of the keys and across as many pages as that takes.

use bytes::Bytes;

use super::request::ListRequest;
use crate::{
    replica::{
        page::{MAX_REQUEST_LIMIT, write_key},
        present::LIST_FIELDS,
        source::ListParams,
    },
    rewrite::{Fields, Item, ListMeta, ListPart, ListSplitter, Malformed},
    upstream::{Error, Reader},
};

/// Which part of which state to list.
#[derive(Clone, Copy, Default)]
pub struct Range<'a> {
    /// `None` for the present state.
    pub revision: Option<u64>,
    /// The key of an object that the state has. What comes before it may be left out.
    pub start: Option<&'a str>,
    /// About how many objects are needed. `None` for all.
    pub limit: Option<usize>,
}

/// What is known of a list besides its objects.
#[derive(Default)]
pub struct ListHead {
    /// Known at the latest when the first response has ended.
    pub revision: Option<u64>,
    pub fields: Vec<(String, Bytes)>,
}

pub struct SortedList {
    request: ListRequest,
    /// `None` between responses.
    response: Option<Reader<ListSplitter>>,
    parts: std::vec::IntoIter<ListPart>,
    /// The current response's metadata.
    metadata: Option<Bytes>,
    limit: Option<usize>,
    pub head: ListHead,
    /// The current object or row. `None` after the last.
    current: Option<Bytes>,
    key: String,
    previous_key: String,
}

impl SortedList {
    /// Returns a list that stands at its first object.
    pub async fn open(request: ListRequest, range: Range<'_>) -> Result<Self, Error> {
        // One object more on each side: the previous page's last, and the next page's first.
        let limit = range.limit.map(|limit| limit.saturating_add(2).min(MAX_REQUEST_LIMIT));
        if let Some((revision, start)) = range.revision.zip(range.start) {
            match Self::begin(&request, request.params().continuing_at(revision, start), range, limit).await {
                Ok(list) if list.key() == Some(start) => return Ok(list),
                Err(error) if error.code() != Some(400) => return Err(error),
                _ => {}
            }
        }
        Self::begin(&request, range.revision.into_iter().fold(request.params(), ListParams::at), range, limit)
            .await
    }

    /// The current object's key, by which a server sorts.
    pub fn key(&self) -> Option<&str> {
        self.current.as_ref().map(|_| self.key.as_str())
    }

    pub fn current(&self) -> Option<&Bytes> {
        self.current.as_ref()
    }

    pub async fn advance(&mut self) -> Result<(), Error> {
        self.current = None;
        loop {
            match self.parts.next() {
                Some(ListPart::Item { raw, is_row, outline }) => {
                    self.set_key(
                        &Item::parse_listed(&raw, is_row, &outline)?.ok_or(Malformed::Field("object"))?,
                    )?;
                    self.current = Some(raw);
                    return Ok(());
                }
                Some(part) => self.note(part),
                None if self.response.is_none() => return Ok(()),
                None => Box::pin(self.read(true)).await?,
            }
        }
    }

    /// Skips the rest of the current response, whose end may have the list's metadata.
    pub async fn finish(mut self) -> Result<ListHead, Error> {
        while self.response.is_some() {
            std::mem::take(&mut self.parts).for_each(|part| self.note(part));
            self.read(false).await?;
        }
        Ok(self.head)
    }

    async fn begin(
        request: &ListRequest,
        params: ListParams<'_>,
        range: Range<'_>,
        limit: Option<usize>,
    ) -> Result<Self, Error> {
        let params = limit.into_iter().fold(params, |params, limit| params.with("limit", limit));
        let mut list = Self {
            response: Some(Reader::new(request.send(params).await?)),
            request: request.clone(),
            parts: Default::default(),
            metadata: None,
            limit,
            head: ListHead { revision: range.revision, fields: Vec::new() },
            current: None,
            key: String::new(),
            previous_key: String::new(),
        };
        list.advance().await.map(|()| list)
    }

    /// Reads the next parts. At the end of a response, it requests the next page if there is one and `goes_on`.
    async fn read(&mut self, goes_on: bool) -> Result<(), Error> {
        let Some(response) = &mut self.response else { return Ok(()) };
        if let Some(parts) = response.next().await? {
            self.parts = parts.into_iter();
            return Ok(());
        }
        // A response counts against `limits.sourceLists` until it is dropped.
        self.response = None;
        let metadata = self.metadata.take().ok_or(Malformed::Field("a list's metadata"))?;
        let revision = ListMeta::parse(&metadata)?.revision;
        if *self.head.revision.get_or_insert(revision) != revision {
            return Err(Malformed::Field("the resourceVersion of a page").into());
        }
        let token = Fields::from_bytes(&metadata)?.text("continue")?;
        if let Some(token) = token.filter(|_| goes_on) {
            // Objects that are not shown have taken up the response, and more may follow.
            let limit = (4 * self.limit.ok_or(Malformed::Truncated)?).min(MAX_REQUEST_LIMIT);
            let params = self.request.params().with("limit", limit).with("continue", token);
            (self.limit, self.response) = (Some(limit), Some(Reader::new(self.request.send(params).await?)));
        }
        Ok(())
    }

    fn note(&mut self, part: ListPart) {
        match part {
            ListPart::Field(key, raw) if key == "metadata" => self.metadata = Some(raw),
            ListPart::Field(key, raw) if LIST_FIELDS.contains(&&*key) && self.head.field(&key).is_none() => {
                self.head.fields.push((key, Bytes::copy_from_slice(&raw)));
            }
            _ => {}
        }
    }

    /// Merging lists that are not sorted could show two objects under one name.
    fn set_key(&mut self, item: &Item<'_>) -> Result<(), Malformed> {
        std::mem::swap(&mut self.key, &mut self.previous_key);
        write_key(item.namespace()?.as_deref(), &item.name()?, &mut self.key);
        if self.key > self.previous_key { Ok(()) } else { Err(Malformed::Field("the order of a list")) }
    }
}

impl ListHead {
    pub fn field(&self, key: &str) -> Option<&[u8]> {
        self.fields.iter().find(|(own, _)| own == key).map(|(_, raw)| &raw[..])
    }

    pub fn columns(&self) -> Option<&[u8]> {
        self.field("columnDefinitions")
    }

    pub fn revision(&self) -> Result<u64, Malformed> {
        self.revision.ok_or(Malformed::Field("a list's metadata"))
    }
}
