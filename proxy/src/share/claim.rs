//! What a workspace has consented to, and which provider gets a type when several offer it. No I/O.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    provider::{Provider, Share},
    rule::{is_kcps_own, is_merged},
};
use crate::{
    api::names::is_dns_label,
    workspace::{Binding, Bindings},
};

/// The types that a request is about.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// A group and a resource.
    Type(&'a str, &'a str),
    /// What Shares add to the discovery of one group, or of all.
    Described(Option<&'a str>),
}

/// A Share whose export a workspace is bound to.
pub struct Claim {
    pub provider: Arc<Provider>,
    pub share: Arc<Share>,
    pub binding: Arc<Binding>,
}

/// Where a workspace lets a Share show.
#[derive(PartialEq)]
pub enum Consent {
    Everywhere,
    In(BTreeSet<String>),
    /// For ConfigMaps and Secrets, the binding lacks the annotation, or that names no namespace.
    NotAsked,
}

impl Consent {
    /// Parses the value of an annotation.
    fn of(asked: &str) -> Self {
        let names = asked.split(',').map(str::trim).filter(|name| is_dns_label(name));
        let names: BTreeSet<_> = names.map(str::to_owned).collect();
        match asked.trim() {
            "*" => Self::Everywhere,
            _ if names.is_empty() => Self::NotAsked,
            _ => Self::In(names),
        }
    }
}

/// Whether any binding asks for a Share in this namespace, or with `None`, in any.
pub fn asks_in(bindings: &Bindings, namespace: Option<&str>) -> bool {
    bindings.all_bound().flat_map(|binding| binding.asked_for()).any(|(_, asked)| match Consent::of(asked) {
        Consent::In(names) => namespace.is_none_or(|name| names.contains(name)),
        consent => consent == Consent::Everywhere,
    })
}

impl Wanted<'_> {
    pub fn is_merged(self) -> bool {
        matches!(self, Self::Type(group, _) if is_merged(group))
    }

    /// The workspace's bindings that could bring it such a Share.
    pub fn bindings(self, bindings: &Bindings) -> impl Iterator<Item = &Arc<Binding>> {
        let is_merged = self.is_merged();
        bindings.all_bound().filter(move |it| {
            !is_kcps_own(&it.export.name) && (!is_merged || it.asked_for().next().is_some())
        })
    }

    /// The provider's Shares of these types for the binding's export, whether they are valid or not.
    pub fn claims(self, provider: &Arc<Provider>, binding: &Arc<Binding>) -> Vec<Claim> {
        let is_wanted = |share: &&Arc<Share>| {
            let is_of_type = match self {
                Self::Type(group, resource) => share.resource == resource && share.group == group,
                Self::Described(group) => {
                    !is_merged(&share.group) && group.is_none_or(|it| it == share.group)
                }
            };
            is_of_type && share.export == binding.export.name
        };
        let claim = |share: &Arc<Share>| Claim {
            provider: provider.clone(),
            share: share.clone(),
            binding: binding.clone(),
        };
        provider.shares.load().iter().filter(is_wanted).map(claim).collect()
    }
}

impl Claim {
    pub fn consent(&self) -> Consent {
        if !is_merged(&self.share.group) {
            return Consent::Everywhere;
        }
        Consent::of(self.binding.asks_for(&self.share.id.name).unwrap_or_default())
    }

    /// Orders claims by when both the Share and the binding came to exist. No later edit changes that, so a provider
    /// cannot take a type from another. Neither can it by making a Share ready.
    pub fn precedence(&self) -> (&str, &str, &str) {
        let Share { id, created, .. } = &*self.share;
        (created.as_str().max(&*self.binding.created), &id.cluster, &id.name)
    }

    /// Whether this claim keeps those of later providers out.
    pub fn holds_the_type(&self) -> bool {
        self.provider.created.initialized() && !self.is_inherited()
    }

    /// Whether the binding was made for an earlier workspace at the provider's path. kcp points it at the new one.
    pub fn is_inherited(&self) -> bool {
        self.provider.created.get().is_some_and(|created| *self.binding.created < **created)
    }
}
