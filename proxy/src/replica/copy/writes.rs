//! Decides whether a copy shows the writes that went to its source through this instance. No I/O.
//!
//! The copy's revision cannot tell: a write that changes nothing, or an object that is not selected, sends
//! the copy no event. So the next read lists the metadata of what was written, and the copy has to agree.

use super::objects::Objects;

/// Beyond this many entries, one for all objects replaces them.
const MAX_ENTRIES: usize = 16;

/// The objects that a write may have changed. `None` stands for any.
#[derive(Clone, Default, PartialEq)]
pub struct Scope {
    pub namespace: Option<String>,
    pub name: Option<String>,
}

/// What a list of one scope has shown.
pub struct Listed {
    pub scope: Scope,
    pub revision: u64,
    /// The highest revision of an object in the list.
    pub newest: u64,
    pub count: usize,
}

#[derive(Default)]
pub struct Writes {
    /// The number of writes so far.
    pub count: u64,
    /// The writes that no list has covered yet, each with its number.
    unlisted: Vec<(u64, Scope)>,
    /// The lists whose revision the copy has not reached.
    listed: Vec<Listed>,
}

impl Scope {
    fn union(self, other: &Self) -> Self {
        let name =
            self.name.filter(|it| self.namespace == other.namespace && other.name.as_ref() == Some(it));
        Self { name, namespace: self.namespace.filter(|it| other.namespace.as_ref() == Some(it)) }
    }
}

impl Writes {
    pub fn add(&mut self, mut scope: Scope) {
        if self.unlisted.len() >= MAX_ENTRIES {
            scope = self.unlisted.drain(..).fold(scope, |scope, (_, other)| scope.union(&other));
        }
        self.count += 1;
        self.unlisted.push((self.count, scope));
    }

    /// What to list, if any of the first `count` writes is not covered yet.
    pub fn to_list(&self, count: u64) -> Option<Scope> {
        let (_, first) = self.unlisted.first().filter(|(number, _)| *number <= count)?;
        let scope = self.unlisted.iter().fold(first.clone(), |scope, (_, other)| scope.union(other));
        Some(if self.listed.len() >= MAX_ENTRIES { Scope::default() } else { scope })
    }

    /// Records a list that began after the first `count` writes.
    pub fn cover(&mut self, count: u64, listed: Listed) {
        self.unlisted.retain(|(number, _)| *number > count);
        self.listed.retain(|earlier| listed.scope.clone().union(&earlier.scope) != listed.scope);
        self.listed.push(listed);
    }

    pub fn forget_up_to(&mut self, revision: u64) {
        self.listed.retain(|listed| listed.revision > revision);
    }

    pub fn has_unlisted(&self) -> bool {
        !self.unlisted.is_empty()
    }

    /// A copy that has passed a list's newest object has all of that list's objects. If it has no more
    /// objects than the list, it has also seen every deletion.
    pub fn are_shown_by(&self, objects: &Objects) -> bool {
        self.listed.iter().all(|Listed { scope, revision, newest, count }| {
            objects.revision >= *revision
                || objects.revision >= *newest
                    && objects.count_of(scope.namespace.as_deref(), scope.name.as_deref()) == *count
        })
    }
}
