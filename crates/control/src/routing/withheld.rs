//! A request's body, kept back until the next node asks for it with `100 Continue`.
//!
//! A body that streams can be sent only once. As long as none of it has gone, the request can still go to another node.

use std::future::pending;
use std::sync::{Arc, Mutex};

use aenv_sync::lock;
use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::header::EXPECT;
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode};
use futures_util::{FutureExt, StreamExt};
use http_body_util::{BodyStream, StreamBody};
use tokio::sync::oneshot;

enum State {
    Empty,
    Waiting(Body, oneshot::Sender<Body>),
    Sent,
}

pub(super) struct Withheld {
    head: Parts,
    body: Arc<Mutex<State>>,
}

impl Withheld {
    /// Also returns the request to send in its place.
    pub(super) fn new(request: Request) -> (Self, Request) {
        let (head, body) = request.into_parts();
        if body.is_end_stream() {
            let request = Request::from_parts(head.clone(), body);
            return (Self { head, body: Arc::new(State::Empty.into()) }, request);
        }
        let (sender, receiver) = oneshot::channel();
        let state = Arc::new(Mutex::new(State::Waiting(body, sender)));
        // A body that is never released must not fail, because that would break off the response too.
        let frames = async {
            match receiver.await {
                Ok(body) => BodyStream::new(body),
                Err(_) => pending().await,
            }
        };
        let mut request =
            Request::from_parts(head.clone(), Body::new(StreamBody::new(frames.flatten_stream().boxed())));
        request.headers_mut().insert(EXPECT, HeaderValue::from_static("100-continue"));
        let body = state.clone();
        hyper::ext::on_informational(&mut request, move |response| {
            if response.status() == StatusCode::CONTINUE {
                release(&state);
            }
        });
        (Self { head, body }, request)
    }

    /// For a node that has begun its response, and may still read the body.
    pub(super) fn release(self) {
        release(&self.body);
    }

    /// Returns the request as it came, unless its body has been sent.
    pub(super) fn take_back(self) -> Option<Request> {
        let body = match std::mem::replace(&mut *lock(&self.body), State::Sent) {
            State::Empty => Body::empty(),
            State::Waiting(body, _) => body,
            State::Sent => return None,
        };
        Some(Request::from_parts(self.head, body))
    }
}

fn release(state: &Mutex<State>) {
    if let State::Waiting(body, sender) = std::mem::replace(&mut *lock(state), State::Sent) {
        let _ = sender.send(body);
    }
}
