//! Reading what `hawser status --json` prints.

use serde_json::Value;

/// A link's part of a status; null if there is no such link.
pub fn link<'a>(status: &'a Value, name: &str) -> &'a Value {
    status["links"].as_array().into_iter().flatten().find(|link| link["name"] == name).unwrap_or(&Value::Null)
}

pub fn warning_codes(status: &Value) -> Vec<&str> {
    status["warnings"].as_array().into_iter().flatten().filter_map(|warning| warning["code"].as_str()).collect()
}

pub fn has_warning(status: &Value, code: &str) -> bool {
    warning_codes(status).contains(&code)
}
