//! Draining the body of a request whose handler did not read it, as happens with a refusal.
//!
//! hyper would close such a connection without notice. The client's next request on it would fail, and a reset
//! could lose the reply.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{CONNECTION, EXPECT, HeaderValue};
use hyper::service::Service;
use hyper::{Request, Response};
use tokio::sync::oneshot;
use tokio::time::timeout;

/// Past these, a new connection is cheaper than the rest of the body.
const MAX_DISCARD_BYTES: usize = 1 << 20;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

/// Calls `routes`, and then reads any body that they left unread. Failing that, the reply says `connection: close`.
pub(crate) async fn answer<S, B>(routes: S, request: Request<Incoming>) -> Result<Response<B>, S::Error>
where
    S: Service<Request<ReturnOnDrop>, Response = Response<B>>,
{
    // Reading would send `100 Continue`, and so ask the client for a body that nobody wants.
    let expects_continue = request.headers().contains_key(EXPECT);
    let (sender, mut returned) = oneshot::channel();
    let mut response = routes.call(request.map(|body| ReturnOnDrop(Some((body, sender))))).await?;
    if let Ok(rest) = returned.try_recv()
        && (expects_continue || !discard(rest).await)
    {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response)
}

/// Reads and drops the rest of a body. Returns whether it reached the end.
async fn discard(rest: Incoming) -> bool {
    rest.size_hint().lower() <= MAX_DISCARD_BYTES as u64
        && matches!(
            timeout(DISCARD_TIMEOUT, Limited::new(rest, MAX_DISCARD_BYTES).collect()).await,
            Ok(Ok(_))
        )
}

/// A body that is sent back through a channel if it is dropped before its end.
pub(crate) struct ReturnOnDrop(Option<(Incoming, oneshot::Sender<Incoming>)>);

impl Body for ReturnOnDrop {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some((body, _)) = &mut self.0 else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(context));
        if !matches!(frame, Some(Ok(_))) {
            self.0 = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}

impl Drop for ReturnOnDrop {
    fn drop(&mut self) {
        if let Some((body, sender)) = self.0.take().filter(|(body, _)| !body.is_end_stream()) {
            let _ = sender.send(body);
        }
    }
}
