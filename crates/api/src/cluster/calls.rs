//! The layers that take a control call to the node that should carry it out. On a single node they only pass a
//! call that has met a reload on to the new process.

use aenv_cluster::{Hop, Need};
use aenv_template::split_name;
use aenv_types::Id;
use axum::body::Bytes;
use axum::extract::Request;
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use serde_json::Value;

use super::{Journey, unreachable};
use crate::error::Misrouted;
use crate::extract::{SandboxId, Segment, read_body, without_mark};
use crate::{Caller, Result, reload};

/// What decides where a call goes.
enum Subject {
    Sandbox(Id),
    NewSandbox,
    Build(String),
    /// Under this name, or else the one in the body.
    NewBuild(Option<String>),
    Node(String),
}

pub(crate) async fn to_owner(
    caller: Caller,
    SandboxId(id): SandboxId,
    request: Request,
    next: Next,
) -> Result<Response> {
    route(Subject::Sandbox(id), caller, request, next).await
}

pub(crate) async fn to_new_home(caller: Caller, request: Request, next: Next) -> Result<Response> {
    route(Subject::NewSandbox, caller, request, next).await
}

pub(crate) async fn to_builder(
    caller: Caller,
    Segment(build): Segment,
    request: Request,
    next: Next,
) -> Result<Response> {
    route(Subject::Build(build), caller, request, next).await
}

pub(crate) async fn to_new_builder(caller: Caller, request: Request, next: Next) -> Result<Response> {
    route(Subject::NewBuild(None), caller, request, next).await
}

pub(crate) async fn to_templates_builder(
    caller: Caller,
    Segment((template, _build)): Segment<(String, String)>,
    request: Request,
    next: Next,
) -> Result<Response> {
    route(Subject::NewBuild(Some(template)), caller, request, next).await
}

pub(crate) async fn to_named_node(
    caller: Caller,
    Segment(node): Segment,
    request: Request,
    next: Next,
) -> Result<Response> {
    route(Subject::Node(node), caller, request, next).await
}

async fn route(subject: Subject, caller: Caller, request: Request, next: Next) -> Result<Response> {
    let journey = caller.routing().map(|routing| routing.journey(request.extensions()));
    if journey.is_none() && !matches!(subject, Subject::Sandbox(_)) {
        return Ok(next.run(request).await);
    }
    let (parts, body) = request.into_parts();
    let body = read_body(body).await?;
    let request = || Request::from_parts(parts.clone(), body.clone().into());
    let holder = Some(caller.holder().clone());
    loop {
        let last_word = if let Some(journey) = &journey
            && let Some(node) = journey.destination(&subject, &caller, &parts.method, &body).await?
        {
            match journey.pass_on(&node, Hop { holder: holder.clone(), ..Hop::default() }, request()).await? {
                Ok(response) => return Ok(response),
                Err(_) => Err(unreachable(&node)),
            }
        } else {
            match next.clone().run(request()).await {
                response if response.extensions().get::<Misrouted>().is_some() => Ok(response),
                response => return Ok(response),
            }
        };
        if let Some(successor) = caller.successor() {
            let mut request = request();
            request.extensions_mut().get_or_insert_default::<Hop>().holder = holder;
            return reload::forward(successor, request).await;
        }
        match &journey {
            Some(journey) if journey.wait().await => {}
            _ => return last_word,
        }
    }
}

impl Journey<'_> {
    /// What names nothing stays here, so that its handler refuses it as a single node's would.
    async fn destination(
        &self,
        subject: &Subject,
        caller: &Caller,
        method: &Method,
        body: &Bytes,
    ) -> Result<Option<Id>> {
        use aenv_catalog::Error::Unavailable;
        Ok(match subject {
            Subject::Sandbox(id) => match self.routing.sandboxes.get(id).await {
                Ok(sandbox) if sandbox.project == *caller.catalog.project() || caller.is_operator() => {
                    self.owner_of(&sandbox, method == Method::POST).await
                }
                Err(error @ aenv_sandbox::Error::Unavailable(_)) => return Err(error.into()),
                _ => None,
            },
            Subject::NewSandbox => {
                let name = field(body, "templateID");
                match caller.templates.find(&name).await {
                    // Elsewhere it would have to wait for the upload.
                    Ok(template) if template.staged_on.is_some() => {
                        self.place(Need { near: template.staged_on, ..Need::default() })
                    }
                    Ok(template) => self.place(self.routing.need_for(&template.snapshot).await),
                    Err(aenv_template::Error::Catalog(error @ Unavailable(_))) => return Err(error.into()),
                    // It may be an image. Creates of one name meet on one node, which pulls it once.
                    Err(_) => self.place(self.need_home(caller, &name)),
                }
            }
            Subject::Build(name) => {
                let build = caller.builds.find(name).await.ok().filter(|build| !build.progress.has_ended());
                self.routing.if_another(build.and_then(|build| build.node))
            }
            // Builds of one name meet on one node, where they share the steps that are under way.
            Subject::NewBuild(name) => {
                let name = name.clone().unwrap_or_else(|| field(body, "name")).to_ascii_lowercase();
                self.place(self.need_home(caller, split_name(name.trim()).0))
            }
            // By its name the next node might take another for the one that is meant.
            Subject::Node(_) if self.hop.count > 0 => None,
            Subject::Node(name) => self.routing.if_another(Some(self.routing.find_node(name).await?.id)),
        })
    }

    fn need_home(&self, caller: &Caller, name: &str) -> Need {
        let key = [caller.catalog.project().as_str(), name].map(str::as_bytes);
        Need { near: self.routing.cluster.home_of(&key), ..Need::default() }
    }
}

/// Its handler says what is wrong with a body that lacks it.
fn field(body: &Bytes, name: &str) -> String {
    let body: Value = serde_json::from_slice(without_mark(body)).unwrap_or_default();
    body[name].as_str().unwrap_or_default().into()
}
