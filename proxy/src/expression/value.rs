//! The interpreter's values: the kinds that vwproxy adds, and a view of any value for use in `match`.

use std::{any::Any, cmp::Ordering, collections::HashMap, sync::Arc};

use cel::{
    ExecutionError,
    common::{
        traits::{Comparer, Zeroer},
        types::{
            CelBool, CelBytes, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelOptional,
            CelString, CelType, CelUInt, DURATION_TYPE, DYN_TYPE, Kind, TIMESTAMP_TYPE, Type,
        },
        value::{StaticVal, Val},
    },
};
use serde_json::Value as Json;

use super::{pattern::Pattern, quantity::Quantity, timestamp::Timestamp};

/// About what one value takes in a list, apart from its contents.
pub const VALUE_BYTES: usize = 48;
static QUANTITY_TYPE: Type = Type::simple_type(Kind::Opaque, "kubernetes.Quantity");

pub type Boxed = Box<dyn Val>;
/// The result of each entry of a rule's `variables`.
pub type Variables = HashMap<String, Arc<Result<Boxed, ExecutionError>>>;

/// A value of a kind that the `cel` crate lacks. Its own durations and timestamps need a time-zone database.
#[derive(Clone, Debug)]
pub enum Custom {
    /// In nanoseconds.
    Duration(i64),
    Timestamp(Timestamp),
    Quantity(Quantity),
    Pattern(Arc<Pattern>),
    Variables(Variables),
}

#[derive(Clone, Copy)]
pub enum Variant<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Uint(u64),
    Double(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
    List(&'a [Box<dyn Val + 'a>]),
    Map(&'a CelMap<'a>),
    Optional(Option<&'a dyn Val>),
    Type(&'a str),
    Duration(i64),
    Timestamp(Timestamp),
    Quantity(&'a Quantity),
    Pattern(&'a Pattern),
    Other,
}

impl<'a> Variant<'a> {
    pub fn of(value: &'a dyn Val) -> Self {
        let view = match value.get_type().kind() {
            Kind::NullType => Some(Self::Null),
            Kind::Boolean => value.downcast_ref::<CelBool>().map(|it| Self::Bool(*it.inner())),
            Kind::Int => value.downcast_ref::<CelInt>().map(|it| Self::Int(*it.inner())),
            Kind::UInt => value.downcast_ref::<CelUInt>().map(|it| Self::Uint(*it.inner())),
            Kind::Double => value.downcast_ref::<CelDouble>().map(|it| Self::Double(*it.inner())),
            Kind::String => value.downcast_ref::<CelString>().map(|it| Self::Text(it.inner())),
            Kind::Bytes => value.downcast_ref::<CelBytes>().map(|it| Self::Bytes(it.inner())),
            Kind::List => value.downcast_ref::<CelList>().map(|it| Self::List(it.inner())),
            Kind::Map => value.downcast_ref::<CelMap>().map(Self::Map),
            Kind::Type => value.downcast_ref::<CelType>().map(|it| Self::Type(it.name())),
            _ => match value.downcast_ref::<Custom>() {
                Some(Custom::Duration(nanos)) => Some(Self::Duration(*nanos)),
                Some(Custom::Timestamp(timestamp)) => Some(Self::Timestamp(*timestamp)),
                Some(Custom::Quantity(quantity)) => Some(Self::Quantity(quantity)),
                Some(Custom::Pattern(pattern)) => Some(Self::Pattern(pattern)),
                _ => value.downcast_ref::<CelOptional>().map(|it| Self::Optional(it.option())),
            },
        };
        view.unwrap_or(Self::Other)
    }
}

/// Converts directly: through serde, positive integers would become `uint`, and `replicas + 1` an error.
pub fn from_json(json: &Json) -> Boxed {
    match json {
        Json::Null => Box::new(CelNull),
        Json::Bool(value) => boolean(*value),
        Json::Number(number) => {
            number.as_i64().map_or_else(|| double(number.as_f64().unwrap_or(f64::NAN)), int)
        }
        Json::String(value) => text(value.clone()),
        Json::Array(items) => Box::new(CelList::from(items.iter().map(from_json).collect::<Vec<_>>())),
        Json::Object(fields) => {
            let entries = fields.iter().map(|(key, value)| (CelMapKey::from(key.clone()), from_json(value)));
            Box::new(CelMap::from(entries.collect::<HashMap<_, _>>()))
        }
    }
}

pub fn boolean(value: bool) -> Boxed {
    Box::new(CelBool::from(value))
}

pub fn int(value: i64) -> Boxed {
    Box::new(CelInt::from(value))
}

pub fn double(value: f64) -> Boxed {
    Box::new(CelDouble::from(value))
}

pub fn text(value: String) -> Boxed {
    Box::new(CelString::from(value))
}

/// About how many bytes a copy of the value takes.
pub fn size(value: &dyn Val) -> usize {
    VALUE_BYTES
        + match Variant::of(value) {
            Variant::Text(text) => text.len(),
            Variant::Bytes(bytes) => bytes.len(),
            Variant::List(items) => items.iter().map(|item| size(item.as_ref())).sum(),
            Variant::Map(map) => {
                map.iter().map(|(key, value)| size(key.inner()) + size(value.as_ref())).sum()
            }
            Variant::Optional(inner) => inner.map_or(0, size),
            _ => 0,
        }
}

impl StaticVal for Custom {}

impl Val for Custom {
    fn get_type(&self) -> &Type {
        match self {
            Self::Duration(_) => &DURATION_TYPE,
            Self::Timestamp(_) => &TIMESTAMP_TYPE,
            Self::Quantity(_) => &QUANTITY_TYPE,
            Self::Pattern(_) | Self::Variables(_) => &DYN_TYPE,
        }
    }

    fn cel_type() -> &'static Type {
        &DYN_TYPE
    }

    fn as_comparer(&self) -> Option<&dyn Comparer> {
        Some(self)
    }

    fn as_zeroer(&self) -> Option<&dyn Zeroer> {
        Some(self)
    }

    fn equals(&self, other: &dyn Val) -> bool {
        match (self, Variant::of(other)) {
            (Self::Quantity(own), Variant::Quantity(other)) => own.compare(other).is_eq(),
            _ => self.compare(other) == Ok(Ordering::Equal),
        }
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v>
    where
        Self: 'v,
    {
        Box::new(self.clone())
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

impl Comparer for Custom {
    fn compare(&self, other: &dyn Val) -> Result<Ordering, ExecutionError> {
        match (self, Variant::of(other)) {
            (Self::Duration(own), Variant::Duration(other)) => Ok(own.cmp(&other)),
            (Self::Timestamp(own), Variant::Timestamp(other)) => Ok(own.nanos().cmp(&other.nanos())),
            _ => {
                let types = [self.get_type(), other.get_type()].map(|it| it.name().to_owned());
                Err(ExecutionError::no_such_overload("compare", types.into()))
            }
        }
    }
}

impl Zeroer for Custom {
    fn is_zero_value(&self) -> bool {
        match self {
            Self::Duration(nanos) => *nanos == 0,
            Self::Timestamp(timestamp) => timestamp.is_earliest(),
            _ => false,
        }
    }
}
