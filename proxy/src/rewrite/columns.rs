//! The columns of a Table whose rows the proxy writes, and the cells of each row.
//!
//! A server computes cells from the whole object. So for an object that `keep` has trimmed they are computed here,
//! which needs each column's JSONPath. A Table has that only in a column's default description.

use std::time::SystemTime;

use jsonpath_rust::JsonPath;
use serde_json::{Value, value::RawValue};

use super::{
    AgeColumns, Fields, Keep, Malformed, Template,
    ages::{DEFAULT_AGE, age},
    pruned,
};

const CUSTOM_COLUMN: &str = "Custom resource definition column (in JSONPath format): ";

pub struct Columns {
    /// The `columnDefinitions` that the client gets.
    pub definitions: Vec<u8>,
    columns: Vec<Column>,
    /// Among the source's columns.
    ages: AgeColumns,
}

struct Column {
    /// Its position in the source's rows.
    position: Option<usize>,
    /// `None` if the proxy cannot tell.
    shows: Option<Shows>,
    is_name: bool,
}

enum Shows {
    /// The value at these keys, and then at the rest of a JSONPath, as a cell of this OpenAPI type.
    Field { keys: Vec<String>, rest: String, r#type: String },
    /// The number of a ConfigMap's or a Secret's entries.
    EntryCount,
}

impl Columns {
    /// The source's columns, less those that show nothing of `keep`. If the consumer has `own` columns for the
    /// type, the client gets those. `resource` is the type's qualified name.
    pub fn new(
        resource: &str,
        source: &[u8],
        own: Option<&[u8]>,
        keep: Option<&Keep>,
    ) -> Result<Self, Malformed> {
        let parse = |raw| serde_json::from_slice::<Option<Vec<Value>>>(raw).map(Option::unwrap_or_default);
        let (of_source, mut shown) = (parse(source)?, parse(own.unwrap_or(source))?);
        if let (Some(keep), None) = (keep, own) {
            shown.retain(|it| Shows::of(resource, it).is_some_and(|shows| shows.is_kept(keep)));
        }
        let column = |definition: &Value| {
            let position = of_source.iter().position(|it| it["name"] == definition["name"]);
            let shows = position.and_then(|position| Shows::of(resource, &of_source[position]));
            Column { position, shows, is_name: definition["format"] == "name" }
        };
        Ok(Self {
            columns: shown.iter().map(column).collect(),
            definitions: serde_json::to_vec(&shown)?,
            ages: AgeColumns::of(source).unwrap_or_default(),
        })
    }

    /// The cells of one of the source's rows, as a JSON array.
    pub fn cells_of_row(&self, row: &Template) -> Result<String, Malformed> {
        let row = self.ages.refresh(row, SystemTime::now())?;
        let cells: Vec<&RawValue> =
            serde_json::from_str(Fields::from_bytes(row.as_bytes())?.get("cells")?.unwrap_or("[]"))?;
        let shown = self.columns.iter().map(|column| cells.get(column.position?));
        Ok(serde_json::to_string(&shown.collect::<Vec<_>>())?)
    }

    /// The cells that a server would compute from `object`.
    pub fn cells_of_object(&self, object: &[u8]) -> Result<String, Malformed> {
        let object = pruned(object)?;
        let cells = self.columns.iter().map(|column| column.shows.as_ref()?.cell(&object));
        Ok(cells.collect::<Value>().to_string())
    }

    /// Cells that are null but for the name.
    pub fn cells_of_name(&self, name: &str) -> String {
        self.columns.iter().map(|column| column.is_name.then_some(name)).collect::<Value>().to_string()
    }
}

impl Shows {
    fn of(resource: &str, definition: &Value) -> Option<Self> {
        let text = |key: &str| definition[key].as_str().unwrap_or_default();
        let (path, r#type) = match (resource, text("name")) {
            _ if text("format") == "name" => (".metadata.name", "string"),
            _ if text("description").starts_with(DEFAULT_AGE) => (".metadata.creationTimestamp", "date"),
            ("configmaps" | "secrets", "Data") => return Some(Self::EntryCount),
            ("secrets", "Type") => (".type", "string"),
            _ => (text("description").strip_prefix(CUSTOM_COLUMN)?, text("type")),
        };
        let (keys, rest) = path.split_at(path.find('[').unwrap_or(path.len()));
        // A backslash escapes a dot in a key.
        let keys = keys.replace("\\.", "\0");
        let keys = keys.split('.').skip(1).map(|key| key.replace('\0', ".")).collect();
        Some(Self::Field { keys, rest: rest.into(), r#type: r#type.into() })
    }

    fn is_kept(&self, keep: &Keep) -> bool {
        match self {
            Self::Field { keys, .. } => keep.covers(keys.iter().map(String::as_str)),
            Self::EntryCount => true,
        }
    }

    fn cell(&self, object: &Value) -> Option<Value> {
        let Self::Field { keys, rest, r#type } = self else {
            let entries = |key: &str| object[key].as_object().map_or(0, |entries| entries.len());
            return Some((entries("data") + entries("binaryData")).into());
        };
        let mut value = keys.iter().try_fold(object, |value, key| value.get(key))?;
        if !rest.is_empty() {
            value = value.query(&format!("${rest}")).ok()?.into_iter().next()?;
        }
        match (r#type.as_str(), value) {
            ("date", _) => Some(age(value.as_str()?, SystemTime::now()).into()),
            ("string", Value::String(_))
            | ("integer" | "number", Value::Number(_))
            | ("boolean", Value::Bool(_)) => Some(value.clone()),
            ("string", _) if !value.is_null() => Some(value.to_string().into()),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_trimmed_object_has_the_columns_whose_fields_are_kept() {
        let column = |name: &str, r#type: &str, path: &str| json!({"name": name, "type": r#type, "description": format!("{CUSTOM_COLUMN}{path}")});
        let source = json!([
            {"name": "Name", "type": "string", "format": "name"},
            column("Cost", "integer", ".spec.cost"),
            column("Price", "integer", ".spec.price"),
            column("Ready", "string", r#".status.conditions[?(@.type=="Ready")].status"#),
            column("Tier", "string", r".metadata.labels.example\.com/tier"),
            column("Zones", "string", ".spec.zones"),
            {"name": "Described", "type": "integer", "description": "It could be anything."},
        ]);
        let paths = json!([["spec", "price"], ["spec", "zones"], ["status"], ["metadata", "labels"]]);
        let keep = Keep::new(&serde_json::from_value::<Vec<Vec<String>>>(paths).unwrap());
        let columns =
            Columns::new("prices.example.com", source.to_string().as_bytes(), None, Some(&keep)).unwrap();
        let shown: Vec<Value> = serde_json::from_slice(&columns.definitions).unwrap();
        assert_eq!(
            shown.iter().map(|it| &it["name"]).collect::<Vec<_>>(),
            ["Name", "Price", "Ready", "Tier", "Zones"]
        );
        let object = json!({
            "metadata": {"name": "a", "labels": {"example.com/tier": "gold"}}, "spec": {"price": 3, "zones": ["x"]},
            "status": {"conditions": [{"type": "Old", "status": "False"}, {"type": "Ready", "status": "True"}]},
        });
        let cells = columns.cells_of_object(object.to_string().as_bytes()).unwrap();
        assert_eq!(cells, json!(["a", 3, "True", "gold", "[\"x\"]"]).to_string());
    }
}
