//! Layers that tell `control` what a request acts on, so that the handler runs on the node that has it.

use aenv_control::{Call, Target, dispatch};
use axum::body::Body;
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use serde_json::Value;

use crate::error::Misrouted;
use crate::extract::{Buffered, SandboxPath, Segment, without_bom};
use crate::{Caller, Result};

pub(crate) async fn to_owner(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Buffered(call): Buffered,
    next: Next,
) -> Result<Response> {
    run(&caller, Target::Sandbox { id, may_wake: call.method() == Method::POST }, call, next).await
}

pub(crate) async fn to_builder(
    caller: Caller,
    Segment(build): Segment,
    Buffered(call): Buffered,
    next: Next,
) -> Result<Response> {
    run(&caller, Target::Build(build), call, next).await
}

/// For a build whose name is in the body. If the name is missing, the handler says so.
pub(crate) async fn to_new_builder(caller: Caller, Buffered(call): Buffered, next: Next) -> Result<Response> {
    let body: Value = serde_json::from_slice(without_bom(call.body())).unwrap_or_default();
    run(&caller, Target::NewBuild(body["name"].as_str().unwrap_or_default().into()), call, next).await
}

/// For a build whose name is in the path.
pub(crate) async fn to_templates_builder(
    caller: Caller,
    Segment((template, _build)): Segment<(String, String)>,
    Buffered(call): Buffered,
    next: Next,
) -> Result<Response> {
    run(&caller, Target::NewBuild(template), call, next).await
}

pub(crate) async fn to_named_node(
    caller: Caller,
    Segment(node): Segment,
    Buffered(call): Buffered,
    next: Next,
) -> Result<Response> {
    run(&caller, Target::Node(node), call, next).await
}

async fn run(caller: &Caller, target: Target, call: Call, next: Next) -> Result<Response> {
    let handle = || async {
        let mut response = next.clone().run(call.clone().map(Body::from)).await;
        match response.extensions_mut().remove() {
            Some(Misrouted(message)) => Err(aenv_control::Error::Misrouted(message)),
            None => Ok(response),
        }
    };
    Ok(dispatch(caller, &target, &call, handle).await?.respond(|response| response))
}
