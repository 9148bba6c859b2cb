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
    for path in document["paths"].as_object_mut().into_iter().flat_map(|paths| paths.values_mut()) {
        for operation in path.as_object_mut().into_iter().flat_map(|methods| methods.values_mut()) {
            operation["responses"]["default"] = refusal.clone();
        }
    }
    document
}
