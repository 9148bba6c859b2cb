//! Reads a request as Docker does, and sends it to the node that has its container.

use std::collections::HashMap;
use std::str::FromStr;

use aenv_api_types::docker::values;
use aenv_control::containers::{self, Container};
use aenv_control::{Reply, Target, dispatch_stream};
use axum::extract::{FromRequestParts, RawPathParams, Request, State};
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::execs;
use crate::dispatch::run_at;
use crate::extract::{Buffered, parse_json};
use crate::{Caller, Error, Result};

/// The parameters of a request's query and of its path. An empty value counts as none.
pub(super) struct Parameters {
    query: Vec<(String, String)>,
    path: HashMap<String, String>,
}

impl<S: Send + Sync> FromRequestParts<S> for Parameters {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = RawPathParams::from_request_parts(parts, state).await.map_err(Error::invalid)?;
        let query = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes()).into_owned();
        Ok(Self {
            query: query.filter(|(_, value)| !value.is_empty()).collect(),
            path: path.iter().map(|(name, value)| (name.into(), value.into())).collect(),
        })
    }
}

impl Parameters {
    pub(super) fn segment(&self, name: &str) -> &str {
        self.path.get(name).map_or("", String::as_str)
    }

    pub(super) fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.query.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        self.text(name).is_some_and(values::flag)
    }

    pub(super) fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let wrong =
            |text| Error::invalid(format!("{name} is {text:?}: give a whole number within its range"));
        self.text(name).map(|text| text.parse().map_err(|_| wrong(text))).transpose()
    }

    /// Zero counts as none.
    pub(super) fn time(&self, name: &str) -> Result<Option<Timestamp>> {
        Ok(self
            .text(name)
            .map(values::time)
            .transpose()
            .map_err(Error::invalid)?
            .filter(|time| !time.is_zero()))
    }

    pub(super) fn check_platform(&self) -> Result<()> {
        match self.text("platform").map(str::to_lowercase).as_deref() {
            None | Some("linux" | "amd64" | "linux/amd64" | "linux/x86_64" | "linux/amd64/v1") => Ok(()),
            Some(other) => {
                Err(Error::invalid(format!("aenv does not support the platform {other}: use linux/amd64")))
            }
        }
    }

    /// The name or ID of the container that the request is about.
    fn container(&self) -> &str {
        match (self.path.get("name"), self.path.get("exec")) {
            (Some(name), _) => name,
            (_, Some(exec)) => execs::container_of(exec),
            _ => self.text("container").unwrap_or_default(),
        }
    }
}

/// Docker's clients write `null` for whatever they leave out, so the result has none.
pub(super) fn parse_object(body: &[u8]) -> Result<Value> {
    fn drop_nulls(value: &mut Value) {
        match value {
            Value::Object(fields) => fields.retain(|_, field| {
                drop_nulls(field);
                !field.is_null()
            }),
            Value::Array(items) => items.iter_mut().for_each(drop_nulls),
            _ => {}
        }
    }
    let mut object = Value::Object(parse_json(body)?);
    drop_nulls(&mut object);
    Ok(object)
}

pub(super) fn typed<T: DeserializeOwned>(value: &Value) -> Result<T> {
    serde_path_to_error::deserialize(value)
        .map_err(|error| Error::invalid(format!("the request's JSON is wrong: {error}")))
}

/// The container that the request is about.
pub(super) struct Named(pub(super) Container);

impl<S: Send + Sync> FromRequestParts<S> for Named {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let caller = Caller::from_request_parts(parts, state).await?;
        let parameters = Parameters::from_request_parts(parts, state).await?;
        match (containers::find(&caller, parameters.container()).await, parameters.path.get("exec")) {
            (Err(aenv_control::Error::NotFound(_)), Some(exec)) => {
                Err(not_found(format!("No such exec instance: {exec}")))
            }
            (found, _) => Ok(Self(found?)),
        }
    }
}

pub(super) fn not_found(message: String) -> Error {
    aenv_control::Error::NotFound(message).into()
}

pub(super) fn conflict(message: String) -> Error {
    aenv_control::Error::Conflict(message).into()
}

/// Where a request goes if its container's sandbox is paused, and so has no owner.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Owner {
    /// To a node that has room to resume it.
    ToWake,
    AsItIs,
}

pub(super) async fn to_owner(
    State(owner): State<Owner>,
    caller: Caller,
    parameters: Parameters,
    Buffered(call): Buffered,
    next: Next,
) -> Result<Response> {
    let target = Target::Container { name: parameters.container().into(), may_wake: owner == Owner::ToWake };
    run_at(&caller, &target, &call, next).await
}

/// Like [`to_owner`], for a body of any size.
pub(super) async fn upload_to_owner(
    caller: Caller,
    parameters: Parameters,
    request: Request,
    next: Next,
) -> Result<Response> {
    let target = Target::Container { name: parameters.container().into(), may_wake: true };
    Ok(match dispatch_stream(&caller, &target, request).await? {
        Reply::Done(request) => next.run(request).await,
        Reply::Answered(response) => response,
    })
}
