//! Which of a source's objects are read, and kept in a copy, for one replica or for several that add up. No I/O.

use std::collections::BTreeSet;

use crate::{api::labels::Selector, config::ReplicaSpec, rewrite::is_tracking_label};

#[derive(Clone, Debug)]
pub struct Reads {
    /// The selector that the source applies.
    pub selector: Option<Selector>,
    /// The only namespaces that are read, each by itself, since the proxy's rights may be limited to them.
    pub namespaces: Option<Vec<String>>,
    /// True for a view that has to select or trim an object before its bookkeeping is dropped.
    pub keep_bookkeeping: bool,
}

impl Reads {
    /// `specs` are of one type and one source, and there is at least one.
    pub fn of(specs: &[&ReplicaSpec]) -> Result<Self, String> {
        let is_view = specs.len() > 1 || specs[0].is_view();
        let selectors: Vec<_> = specs.iter().map(|spec| selector_of(spec)).collect::<Result<_, _>>()?;
        let selects_by_bookkeeping =
            selectors.iter().flatten().flat_map(Selector::keys).any(is_tracking_label);
        Ok(Self {
            selector: match &selectors[..] {
                [only] => only.clone(),
                several => common_terms(several),
            },
            namespaces: if is_view { namespaces_of_view(specs) } else { specs[0].namespaces.clone() },
            keep_bookkeeping: specs.iter().any(|spec| spec.keep_bookkeeping || spec.keep.is_some())
                || is_view && selects_by_bookkeeping,
        })
    }
}

/// Matches the objects that the replica shows to any consumer.
fn selector_of(spec: &ReplicaSpec) -> Result<Option<Selector>, String> {
    let terms: Vec<&str> =
        spec.label_selector.iter().chain(&spec.consumer_label).map(String::as_str).collect();
    (!terms.is_empty()).then(|| terms.join(",").parse()).transpose()
}

/// A selector cannot say "or", so the source applies only the terms that all of these have.
fn common_terms(selectors: &[Option<Selector>]) -> Option<Selector> {
    let mut terms: Vec<&str> = selectors[0].as_ref()?.terms().collect();
    for selector in &selectors[1..] {
        terms.retain(|term| selector.iter().flat_map(Selector::terms).any(|other| other == *term));
    }
    terms.join(",").parse().ok()
}

fn namespaces_of_view(specs: &[&ReplicaSpec]) -> Option<Vec<String>> {
    let mut names = BTreeSet::new();
    for spec in specs {
        names.extend(spec.from_namespace.as_ref().map(std::slice::from_ref).or(spec.namespaces.as_deref())?);
    }
    // A request has one watch on the source. If it can need two namespaces, that has to be a watch of all.
    let may_need_several =
        specs.iter().any(|spec| spec.merge || spec.from_namespace.is_some() || spec.share.is_some());
    (names.len() == 1 || !may_need_several).then(|| names.into_iter().cloned().collect())
}
