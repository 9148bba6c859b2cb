//! Completes the document that the handlers generate with what holds for all of them.

use serde_json::{Value, json};
use utoipa::PartialSchema;
use utoipa::openapi::OpenApi;

use crate::Error;

pub(crate) fn complete(generated: OpenApi) -> Value {
    let mut document = json!(generated);
    document["info"] = json!({
        "title": "aenv",
        "version": env!("CARGO_PKG_VERSION"),
        "description": "E2B's control plane, and aenv's own routes under /aenv/v1/.",
    });
    document["security"] = json!([{"key": []}]);
    document["components"]["securitySchemes"] =
        json!({"key": {"type": "apiKey", "in": "header", "name": "X-API-KEY"}});
    document["components"]["schemas"]["Error"] = json!(Error::schema());

    let refusal = json!({
        "description": "The cause, and its remedy",
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}},
    });
    for (path, methods) in document["paths"].as_object_mut().into_iter().flatten() {
        for operation in methods.as_object_mut().into_iter().flat_map(|methods| methods.values_mut()) {
            operation["responses"]["default"] = refusal.clone();
            add_implied(path, operation);
        }
    }
    document
}

/// Adds the parameters that `path` names and the handler does not describe, and the header of a list that has pages.
fn add_implied(path: &str, operation: &mut Value) {
    let declared = operation["parameters"].as_array().cloned().unwrap_or_default();
    let is_declared = |name: &str| declared.iter().any(|parameter| parameter["name"] == name);
    if is_declared("nextToken") {
        operation["responses"]["200"]["headers"]["X-Next-Token"] =
            json!({"schema": {"type": "string"}, "description": "Absent on the last page"});
    }
    let names = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    let describe = |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}});
    let implied = names.filter(|name| !is_declared(name)).map(describe);
    operation["parameters"] = implied.chain(declared.iter().cloned()).collect();
}
