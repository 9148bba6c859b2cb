//! Running an operation on the node that has its sandbox, its build, or the name that it gives.

use std::collections::BTreeSet;

use aenv_cluster::Need;
use aenv_template::split_name;
use aenv_types::{NodeId, SandboxId};
use axum::extract::Request;

use crate::containers::{Guest, find, find_row, sandbox_of_groups};
use crate::create::need_of;
use crate::routing::router::Route;
use crate::{Call, Error, ProjectControl, Reply, Result};

/// What an operation acts on.
pub enum Target {
    /// If the operation may wake a sandbox that has no owner, it goes to a node that has room for that.
    Sandbox { id: SandboxId, may_wake: bool },
    /// A container, by its name or ID.
    Container { name: String, may_wake: bool },
    /// A container that is about to be created, by the names of its groups and of its template.
    NewContainer { groups: BTreeSet<String>, template: String },
    /// A build that was started, by its ID or name.
    Build(String),
    /// A build that is about to start, by the name of its template.
    NewBuild(String),
    /// A node, by its ID or name. This is only for the operator.
    Node(String),
}

/// Runs `operation` if `target` is on this node, and otherwise forwards `call` to the node that has it.
pub async fn dispatch<T, F: Future<Output = Result<T>>>(
    project: &ProjectControl,
    target: &Target,
    call: &Call,
    operation: impl Fn() -> F,
) -> Result<Reply<T>> {
    let route = project.route(call);
    let attempt = || async {
        match remote_node(project, &route, target).await? {
            Some(node) => route.forward(&node, call).await,
            None => operation().await.map(Reply::Done),
        }
    };
    route.retry(call, attempt).await
}

/// Like [`dispatch`], for a request whose body streams. If `target` is on this node, the request is given back.
pub async fn dispatch_stream(
    project: &ProjectControl,
    target: &Target,
    mut request: Request,
) -> Result<Reply<Request>> {
    let route = project.control.router.route(request.extensions(), Some(project.holder().clone()));
    loop {
        let error = match remote_node(project, &route, target).await? {
            Some(node) => match route.send(&node, None, request).await? {
                Ok(response) => return Ok(Reply::Answered(response)),
                Err(unsent) => {
                    request = *unsent;
                    Error::unreachable(&node)
                }
            },
            None => match wake(project, target).await {
                Err(error) if error.is_misrouted() => error,
                _ => return Ok(Reply::Done(request)),
            },
        };
        if !route.back_off().await {
            return Err(error);
        }
    }
}

/// A body that streams cannot be sent twice. So this finds out, before any of it is read, whether a container is moving.
async fn wake(project: &ProjectControl, target: &Target) -> Result<()> {
    let Target::Container { name, may_wake: true } = target else { return Ok(()) };
    Guest::of(project, &find(project, name).await?).await.map(drop)
}

/// A sandbox or a build that does not exist counts as local, so that the operation refuses it as on a single node.
async fn remote_node(project: &ProjectControl, route: &Route<'_>, target: &Target) -> Result<Option<NodeId>> {
    if !route.has_peers() {
        return Ok(None);
    }
    let control = &project.control;
    Ok(match target {
        Target::Sandbox { id, may_wake } => match control.sandboxes.get(id).await {
            Ok(sandbox) if sandbox.project == *project.records.project() || project.is_operator() => {
                route.node_for(&sandbox, *may_wake).await
            }
            Err(error @ aenv_sandbox::Error::Unavailable(_)) => return Err(error.into()),
            _ => None,
        },
        Target::Container { name, may_wake } => match find_row(project, name).await.map(|row| row.sandbox) {
            Ok(Some(sandbox)) => route.node_for(&sandbox, *may_wake).await,
            Ok(None) | Err(Error::NotFound(_)) => None,
            Err(error) => return Err(error),
        },
        Target::NewContainer { groups, template } => match sandbox_of_groups(project, groups).await? {
            Some(sandbox) => route.node_for(&sandbox, true).await,
            None => route.place(need_of(project, template).await?),
        },
        Target::Build(name) => {
            let build = project.builds.find(name).await.ok().filter(|build| !build.progress.has_ended());
            control.router.if_remote(build.and_then(|build| build.node))
        }
        // Builds of one name go to the same node, where they share their in-flight steps.
        Target::NewBuild(name) => {
            let name = name.trim().to_ascii_lowercase();
            route.place(Need::preferring(project.home_of(split_name(&name).0)))
        }
        // Only the first node resolves the name, because a name such as `self` means another node to the next one.
        Target::Node(_) if route.was_forwarded() => None,
        Target::Node(name) => control.router.if_remote(Some(control.nodes()?.find(name).await?.id)),
    })
}
