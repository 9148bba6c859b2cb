//! Every control request gets an ID, which is in its reply and in what its handler logs, on whichever node.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use aenv_control::Hop;
use aenv_sync::lock;
use aenv_types::random_hex;
use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::Response;
use tracing::Instrument;

use crate::{Error, Result};

const HEADER: &str = "x-request-id";
const MAX_ID: usize = 64;

/// How many requests have been answered with each status.
#[derive(Default)]
pub(crate) struct Requests(Mutex<BTreeMap<u16, u64>>);

impl Requests {
    pub(crate) fn by_status(&self) -> BTreeMap<u16, u64> {
        lock(&self.0).clone()
    }
}

pub(crate) async fn trace(
    State(requests): State<Arc<Requests>>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let is_plain = |id: &&str| {
        (1..=MAX_ID).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    let given = request.headers().get(HEADER).and_then(|id| id.to_str().ok()).filter(is_plain);
    let id = given.map_or_else(|| random_hex(8), Into::into);
    let span = tracing::info_span!("request", id = %id);
    let header = HeaderValue::try_from(&id).map_err(Error::internal)?;
    request.headers_mut().insert(HEADER, header.clone());

    let method = request.method().clone();
    // The query is not logged, because it may hold a signature.
    let path = request.uri().path().to_owned();
    let began = Instant::now();
    let is_from_a_client = request.extensions().get::<Hop>().is_none();
    let mut response = next.run(request).instrument(span.clone()).await;
    let status = response.status();
    if is_from_a_client {
        *lock(&requests.0).entry(status.as_u16()).or_default() += 1;
    }
    // Reads are mostly polls, and would drown the rest.
    if !method.is_safe() || status.is_server_error() {
        let path = &path[..path.floor_char_boundary(256)];
        let ms = began.elapsed().as_secs_f64() * 1000.0;
        tracing::info!(parent: &span, %method, path, status = status.as_u16(), ms = ms.round(), "answered");
    }
    response.headers_mut().insert(HEADER, header);
    Ok(response)
}
