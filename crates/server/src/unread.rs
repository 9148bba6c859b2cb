//! A request's body that its handler left unread, as a refusal does.
//!
//! hyper closes such a connection unannounced, so the client's next request on it fails, and a reset may lose the reply.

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
const MAX_BYTES: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(2);

/// Has `routes` answer. What they dropped of the body is then read, or else the reply says that the connection ends.
pub(crate) async fn answer<S, B>(routes: S, request: Request<Incoming>) -> Result<Response<B>, S::Error>
where
    S: Service<Request<Lent>, Response = Response<B>>,
{
    // Reading would ask such a client for a body that nobody wants.
    let is_held_back = request.headers().contains_key(EXPECT);
    let (lender, mut returned) = oneshot::channel();
    let mut response = routes.call(request.map(|body| Lent(Some((body, lender))))).await?;
    if let Ok(rest) = returned.try_recv()
        && (is_held_back || !discard(rest).await)
    {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response)
}

/// Whether it reached the end.
async fn discard(rest: Incoming) -> bool {
    rest.size_hint().lower() <= MAX_BYTES as u64
        && matches!(timeout(TIMEOUT, Limited::new(rest, MAX_BYTES).collect()).await, Ok(Ok(_)))
}

/// A body that goes back to its lender if it is dropped before its end.
pub(crate) struct Lent(Option<(Incoming, oneshot::Sender<Incoming>)>);

impl Body for Lent {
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

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some((body, lender)) = self.0.take().filter(|(body, _)| !body.is_end_stream()) {
            let _ = lender.send(body);
        }
    }
}
