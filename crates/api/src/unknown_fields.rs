//! Refuses the fields and parameters that our own routes do not know, because a mistyped option would be ignored.
//! The OpenAPI document says which ones each route has.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequest, MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use serde_json::Value;

use crate::extract::{Buffered, without_bom};
use crate::{Error, Result};

/// A name that is less like any known one gets no suggestion.
const MIN_SIMILARITY: f64 = 0.55;

pub(crate) async fn refuse(
    State(document): State<Arc<Value>>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let path = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str);
    let operation = &document["paths"][path][request.method().as_str().to_ascii_lowercase()];
    if !path.starts_with("/aenv/") || operation.is_null() {
        return Ok(next.run(request).await);
    }
    let parameters = operation["parameters"].as_array().into_iter().flatten();
    let known =
        Vec::from_iter(parameters.filter(|it| it["in"] == "query").filter_map(|it| it["name"].as_str()));
    let mut given = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
    if let Some((name, _)) = given.find(|(name, _)| !known.contains(&&**name)) {
        return Err(unknown("parameter", &name, &known));
    }
    if let schema @ Value::Object(_) = &operation["requestBody"]["content"]["application/json"]["schema"] {
        let Buffered(call) = Buffered::from_request(request, &()).await?;
        // If this is no JSON, the handler says why.
        check(&serde_json::from_slice(without_bom(call.body())).unwrap_or_default(), schema, &document)?;
        request = call.map(Body::from);
    }
    Ok(next.run(request).await)
}

fn check(value: &Value, schema: &Value, document: &Value) -> Result<()> {
    let parts = parts_of(schema, document);
    let part = |name: &str| parts.iter().find_map(|part| part.get(name));
    match (value, part("items"), part("additionalProperties").filter(|it| it.is_object())) {
        (Value::Array(items), Some(schema), _) => items.iter().try_for_each(|it| check(it, schema, document)),
        (Value::Object(map), _, Some(schema)) => map.values().try_for_each(|it| check(it, schema, document)),
        (Value::Object(fields), ..) if part("properties").is_some() => {
            let known = parts.iter().filter_map(|part| part["properties"].as_object()).flatten();
            let known: BTreeMap<_, _> = known.map(|(name, schema)| (name.as_str(), schema)).collect();
            fields.iter().try_for_each(|(name, value)| match known.get(name.as_str()) {
                Some(schema) => check(value, schema, document),
                None => Err(unknown("field", name, &Vec::from_iter(known.keys().copied()))),
            })
        }
        _ => Ok(()),
    }
}

/// The schema, and all that it refers to or is made of.
fn parts_of<'a>(schema: &'a Value, document: &'a Value) -> Vec<&'a Value> {
    let referred = schema["$ref"].as_str().and_then(|path| document.pointer(path.strip_prefix('#')?));
    let combined =
        ["allOf", "oneOf", "anyOf"].into_iter().filter_map(|name| schema[name].as_array()).flatten();
    referred.into_iter().chain(combined).flat_map(|part| parts_of(part, document)).chain([schema]).collect()
}

/// The one of `known` that is most like `name`, with how alike they are, from 0 to 1.
pub(crate) fn nearest<'a>(name: &str, known: &[&'a str]) -> Option<(&'a str, f64)> {
    let name = name[..name.floor_char_boundary(100)].to_ascii_lowercase();
    let similarity = |own: &str| strsim::normalized_damerau_levenshtein(&name, &own.to_ascii_lowercase());
    known.iter().map(|own| (*own, similarity(own))).max_by(|one, other| one.1.total_cmp(&other.1))
}

/// `what` says what kind of name it is.
pub(crate) fn unknown(what: &str, name: &str, known: &[&str]) -> Error {
    let remedy = match nearest(name, known) {
        Some((own, similarity)) if similarity >= MIN_SIMILARITY => format!("did you mean {own:?}?"),
        Some(_) => format!("use one of {}", known.join(", ")),
        None => "leave it out".into(),
    };
    Error::invalid(format!("the {what} {:?} is unknown: {remedy}", &name[..name.floor_char_boundary(100)]))
}
