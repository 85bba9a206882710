//! The objects of a copy that one read's selectors match. No I/O.

use std::{ops::Range, sync::Arc, time::SystemTime};

use super::objects::{Sorted, position};
use crate::{
    api::{
        fields::FieldSelector,
        labels::Selector,
        request::{Resource, Verb},
    },
    replica::{options::Options, page::key, source::SourceObject},
    rewrite::{AgeColumns, Malformed},
};

/// The caller's selectors. The replica's own has been applied by the source.
#[derive(Clone, Default)]
pub struct Filter(Option<Arc<(Option<Selector>, FieldSelector)>>);

/// An iterator over the matching objects, as they were when it was made.
pub struct Selection {
    pub revision: u64,
    namespaces: std::vec::IntoIter<Sorted>,
    /// The namespace that is being read, and the positions that are left in it.
    current: Option<(Sorted, Range<usize>)>,
    filter: Filter,
    ages: AgeColumns,
}

impl Filter {
    /// `None` if only the source can evaluate or refuse the selectors.
    pub fn new(resource: &Resource, options: &Options, is_namespaced: bool) -> Option<Self> {
        let (labels, fields) = (options.label_selector.as_deref(), options.field_selector.as_deref());
        // A get ignores selectors. A server refuses these characters in a name.
        if resource.verb == Verb::Get {
            return (!resource.name.as_ref()?.contains(['%', '/'])).then(Self::default);
        }
        if labels.is_none() && fields.is_none() {
            return Some(Self::default());
        }
        let fields =
            FieldSelector::parse(fields.unwrap_or_default()).filter(|it| it.is_on_keys(is_namespaced))?;
        Some(Self(Some(Arc::new((labels.map(str::parse).transpose().ok()?, fields)))))
    }

    /// The positions in `objects` that can match.
    fn candidates(&self, objects: &Sorted) -> Range<usize> {
        match self.0.as_ref().and_then(|selectors| selectors.1.name()) {
            Some(name) => position(objects, name).map_or(0..0, |index| index..index + 1),
            None => 0..objects.len(),
        }
    }

    fn matches(&self, object: &SourceObject) -> Result<bool, Malformed> {
        let Some((labels, fields)) = self.0.as_deref() else { return Ok(true) };
        if !fields.matches(object.namespace().unwrap_or_default(), object.name(), |_| String::new()) {
            return Ok(false);
        }
        let Some(selector) = labels else { return Ok(true) };
        let labels = object.labels()?;
        Ok(selector.matches(|key| labels.get(key)))
    }
}

impl Selection {
    pub(super) fn new(revision: u64, namespaces: Vec<Sorted>, filter: Filter, ages: AgeColumns) -> Self {
        Self { revision, namespaces: namespaces.into_iter(), current: None, filter, ages }
    }

    /// Skips the objects up to and including the key `last`. Call it before the first object is taken.
    pub fn skip_up_to(&mut self, last: &str) {
        let is_skipped = |object: &Arc<SourceObject>| *key(object.namespace(), object.name()) <= *last;
        if let Some(objects) = self.namespaces.find(|objects| !objects.last().is_none_or(is_skipped)) {
            let Range { start, end } = self.filter.candidates(&objects);
            self.current = Some((objects.clone(), start.max(objects.partition_point(is_skipped))..end));
        }
    }
}

impl Iterator for Selection {
    type Item = Result<Arc<SourceObject>, Malformed>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some((objects, positions)) = &mut self.current {
                for object in positions.map(|index| &objects[index]) {
                    match self.filter.matches(object) {
                        Ok(false) => {}
                        outcome => return Some(outcome.and_then(|_| with_present_age(object, &self.ages))),
                    }
                }
            }
            let objects = self.namespaces.next()?;
            self.current = Some((objects.clone(), self.filter.candidates(&objects)));
        }
    }
}

pub fn with_present_age(
    object: &Arc<SourceObject>,
    ages: &AgeColumns,
) -> Result<Arc<SourceObject>, Malformed> {
    if ages.is_empty() {
        return Ok(object.clone());
    }
    Ok(Arc::new(object.with_template(ages.refresh(&object.template, SystemTime::now())?)))
}
