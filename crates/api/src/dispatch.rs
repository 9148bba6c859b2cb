//! The layer that tells `control` what a request acts on, so that the handler runs on the node that has it.

use aenv_control::{Call, Target, dispatch, parse_sandbox_id};
use axum::body::Body;
use axum::extract::State;
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use serde_json::Value;

use crate::error::Misrouted;
use crate::extract::{Buffered, Segment, without_bom};
use crate::{Caller, Result};

/// Where a route's requests go. The name or ID is the first parameter in the path.
#[derive(Clone, Copy)]
pub(crate) enum To {
    SandboxOwner,
    Builder,
    /// If the path has no parameter, the name is the body's `name`.
    NewBuilder,
    Node,
}

pub(crate) async fn route(
    State(to): State<To>,
    caller: Caller,
    Segment(parameters): Segment<Vec<String>>,
    Buffered(call): Buffered,
    next: Next,
) -> Result<Response> {
    let name = parameters.into_iter().next().unwrap_or_else(|| {
        // If the body has no name either, the handler says so.
        let body: Value = serde_json::from_slice(without_bom(call.body())).unwrap_or_default();
        body["name"].as_str().unwrap_or_default().into()
    });
    let may_wake = call.method() == Method::POST;
    let target = match to {
        To::SandboxOwner => Target::Sandbox { id: parse_sandbox_id(&name)?, may_wake },
        To::Builder => Target::Build(name),
        To::NewBuilder => Target::NewBuild(name),
        To::Node => Target::Node(name),
    };
    run_at(&caller, &target, &call, next).await
}

/// Runs the route's handler if `target` is on this node, and otherwise forwards the request.
pub(crate) async fn run_at(caller: &Caller, target: &Target, call: &Call, next: Next) -> Result<Response> {
    let handle = || async {
        let mut response = next.clone().run(call.clone().map(Body::from)).await;
        match response.extensions_mut().remove() {
            Some(Misrouted(message)) => Err(aenv_control::Error::Misrouted(message)),
            None => Ok(response),
        }
    };
    Ok(dispatch(caller, target, call, handle).await?.respond(|response| response))
}
