//! Which of a replica's copies holds the objects for a read. No I/O.

use std::borrow::Cow;

use crate::{
    api::{accept::Format, names::is_built_in, request::Resource},
    replica::{
        Replica,
        options::{IncludeObject, Options},
    },
};

/// The built-in types whose Tables depend on the time in the Age column alone. A Pod's restarts, for
/// example, are printed as `3 (5m ago)`.
const WITH_PLAIN_TABLES: [&str; 2] = ["configmaps", "secrets"];

#[derive(PartialEq)]
pub struct Variant<'a> {
    pub version: Cow<'a, str>,
    /// Set for a replica that reads only some namespaces, since the proxy's rights may be limited to those.
    pub namespace: Option<Cow<'a, str>>,
    /// `Object` or `Table`. Metadata is cut from whole objects.
    pub format: Format,
    /// Whether each row of a Table has the whole object.
    pub include_object: bool,
}

impl<'a> Variant<'a> {
    /// `None` for a read that only the source can answer.
    pub fn for_read(replica: &Replica, resource: &'a Resource, options: &Options) -> Option<Self> {
        let is_table = options.format.is_table();
        let needs_source = options.invalid.is_some()
            || resource.subresource.is_some()
            || is_table && is_built_in(&resource.group) && !WITH_PLAIN_TABLES.contains(&&*resource.resource);
        (replica.spec.cache && !needs_source).then(|| Self {
            version: resource.version.as_str().into(),
            namespace: resource
                .namespace
                .as_deref()
                .filter(|_| replica.reads.namespaces.is_some())
                .map(Cow::from),
            format: if is_table { options.format } else { Format::Object },
            include_object: options.include_object == IncludeObject::Object,
        })
    }

    pub fn into_owned(self) -> Variant<'static> {
        let Self { version, namespace, format, include_object } = self;
        let namespace = namespace.map(|name| name.into_owned().into());
        Variant { version: version.into_owned().into(), namespace, format, include_object }
    }
}
