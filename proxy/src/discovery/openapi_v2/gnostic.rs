//! Encodes an OpenAPI v2 document as the protobuf that kubectl and Helm read. No I/O.
//!
//! The field numbers are those of gnostic's `OpenAPIv2.proto`, for the parts of OpenAPI that API servers write.

use Type::{Any, Boolean, Double, Integer, Map, Message, OneOf, Repeated, Text, Wrapped};
use serde_json::Value;

use crate::api::protobuf::{double_field, field, integer_field};

/// How a JSON value becomes a field.
enum Type {
    Text,
    Boolean,
    Integer,
    Double,
    /// Any value, as YAML in a message.
    Any,
    /// An object, with each member's key, field number and type.
    Message(&'static [(&'static str, u64, &'static Self)]),
    /// An object with any keys, as a message that repeats this field with a name and a value.
    Map(u64, &'static Self),
    /// A field for each element of an array, or one for any other value.
    Repeated(&'static Self),
    /// A message whose only field, of this number, has the value.
    Wrapped(u64, &'static Self),
    OneOf(fn(&Value) -> &'static Self),
}

/// In a `Message`, this key stands for all members that start with it.
const EXTENSIONS: &str = "x-";

static TEXTS: Type = Repeated(&Text);
static SECURITY: Type = Repeated(&Map(1, &Wrapped(1, &TEXTS)));
static EXTERNAL_DOCS: Type = Message(&[("description", 1, &Text), ("url", 2, &Text)]);

#[rustfmt::skip]
static DOCUMENT: Type = Message(&[
    ("swagger", 1, &Text), ("info", 2, &Message(&[("title", 1, &Text), ("version", 2, &Text)])),
    ("paths", 8, &Map(2, &PATH_ITEM)), ("definitions", 9, &Map(1, &SCHEMA)), ("parameters", 10, &Map(1, &PARAMETER)),
    ("security", 12, &SECURITY), ("securityDefinitions", 13, &Map(1, &Wrapped(2, &API_KEY))), (EXTENSIONS, 16, &Any),
]);

static API_KEY: Type =
    Message(&[("type", 1, &Text), ("name", 2, &Text), ("in", 3, &Text), ("description", 4, &Text)]);

#[rustfmt::skip]
static PATH_ITEM: Type = Message(&[
    ("get", 2, &OPERATION), ("put", 3, &OPERATION), ("post", 4, &OPERATION), ("delete", 5, &OPERATION),
    ("options", 6, &OPERATION), ("head", 7, &OPERATION), ("patch", 8, &OPERATION), ("parameters", 9, &PARAMETERS),
    (EXTENSIONS, 10, &Any),
]);

#[rustfmt::skip]
static OPERATION: Type = Message(&[
    ("tags", 1, &TEXTS), ("summary", 2, &Text), ("description", 3, &Text), ("operationId", 5, &Text),
    ("produces", 6, &TEXTS), ("consumes", 7, &TEXTS), ("parameters", 8, &PARAMETERS),
    ("responses", 9, &Map(1, &Wrapped(1, &RESPONSE))), ("schemes", 10, &TEXTS), ("deprecated", 11, &Boolean),
    ("security", 12, &SECURITY), (EXTENSIONS, 13, &Any),
]);

static RESPONSE: Type = Message(&[("description", 1, &Text), ("schema", 2, &Wrapped(1, &SCHEMA))]);

static PARAMETERS: Type = Repeated(&OneOf(|parameter| {
    static OWN: Type = Wrapped(1, &PARAMETER);
    static REFERENCE: Type = Wrapped(2, &Message(&[("$ref", 1, &Text)]));
    if parameter.get("$ref").is_some() { &REFERENCE } else { &OWN }
}));

#[rustfmt::skip]
static PARAMETER: Type = OneOf(|parameter| {
    static BODY: Type = Wrapped(1, &Message(&[
        ("description", 1, &Text), ("name", 2, &Text), ("in", 3, &Text), ("required", 4, &Boolean), ("schema", 5, &SCHEMA),
    ]));
    static PATH: Type = Wrapped(2, &Wrapped(4, &Message(&[
        ("required", 1, &Boolean), ("in", 2, &Text), ("description", 3, &Text), ("name", 4, &Text), ("type", 5, &Text),
        ("format", 6, &Text), ("uniqueItems", 19, &Boolean),
    ])));
    static QUERY: Type = Wrapped(2, &Wrapped(3, &Message(&[
        ("required", 1, &Boolean), ("in", 2, &Text), ("description", 3, &Text), ("name", 4, &Text), ("type", 6, &Text),
        ("format", 7, &Text), ("items", 8, &Message(&[("type", 1, &Text)])), ("uniqueItems", 20, &Boolean),
    ])));
    match parameter["in"].as_str() {
        Some("body") => &BODY,
        Some("path") => &PATH,
        _ => &QUERY,
    }
});

#[rustfmt::skip]
static SCHEMA: Type = Message(&[
    ("$ref", 1, &Text), ("format", 2, &Text), ("title", 3, &Text), ("description", 4, &Text), ("default", 5, &Any),
    ("multipleOf", 6, &Double), ("maximum", 7, &Double), ("exclusiveMaximum", 8, &Boolean), ("minimum", 9, &Double),
    ("exclusiveMinimum", 10, &Boolean), ("maxLength", 11, &Integer), ("minLength", 12, &Integer), ("pattern", 13, &Text),
    ("maxItems", 14, &Integer), ("minItems", 15, &Integer), ("uniqueItems", 16, &Boolean), ("maxProperties", 17, &Integer),
    ("minProperties", 18, &Integer), ("required", 19, &TEXTS), ("enum", 20, &Repeated(&Any)),
    ("additionalProperties", 21, &ADDITIONAL_PROPERTIES), ("type", 22, &Wrapped(1, &TEXTS)),
    ("items", 23, &Wrapped(1, &Repeated(&SCHEMA))), ("allOf", 24, &Repeated(&SCHEMA)), ("properties", 25, &Map(1, &SCHEMA)),
    ("discriminator", 26, &Text), ("readOnly", 27, &Boolean), ("externalDocs", 29, &EXTERNAL_DOCS), ("example", 30, &Any),
    (EXTENSIONS, 31, &Any),
]);

static ADDITIONAL_PROPERTIES: Type = OneOf(|value| {
    static AS_SCHEMA: Type = Wrapped(1, &SCHEMA);
    if value.is_boolean() { &Wrapped(2, &Boolean) } else { &AS_SCHEMA }
});

pub fn encode(document: &Value) -> Vec<u8> {
    DOCUMENT.content(document)
}

impl Type {
    /// Encodes `value` as the field `number`.
    fn field(&self, number: u64, value: &Value) -> Vec<u8> {
        match (self, value) {
            (Boolean, _) => integer_field(number, (value == true).into()),
            (Integer, _) => integer_field(number, value.as_i64().unwrap_or_default()),
            (Double, _) => double_field(number, value.as_f64().unwrap_or_default()),
            (Repeated(element), Value::Array(values)) => {
                concat(values.iter().map(|it| element.field(number, it)))
            }
            (Repeated(element), _) => element.field(number, value),
            (OneOf(choose), _) => choose(value).field(number, value),
            _ => field(number, &self.content(value)),
        }
    }

    /// The bytes of a string or a message.
    fn content(&self, value: &Value) -> Vec<u8> {
        let members = || value.as_object().into_iter().flatten();
        match self {
            // JSON is YAML.
            Any => field(2, value.to_string().as_bytes()),
            Message(fields) => concat(fields.iter().filter_map(|&(key, number, kind)| match key {
                EXTENSIONS => {
                    let extensions = members().filter(|(name, _)| name.starts_with(EXTENSIONS));
                    Some(concat(extensions.map(|member| kind.named_field(number, member))))
                }
                _ => Some(kind.field(number, value.get(key)?)),
            })),
            Map(number, kind) => concat(members().map(|member| kind.named_field(*number, member))),
            Wrapped(number, kind) => kind.field(*number, value),
            _ => value.as_str().unwrap_or_default().into(),
        }
    }

    fn named_field(&self, number: u64, (name, value): (&String, &Value)) -> Vec<u8> {
        field(number, &[field(1, name.as_bytes()), self.field(2, value)].concat())
    }
}

fn concat(fields: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    fields.collect::<Vec<_>>().concat()
}
