//! The server's side of the Connect protocol.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::time::Duration;

use aenv_guest_protocol::archive::Chunks;
use aenv_guest_protocol::connect::{self, Code, Decoder, End, Frame, STREAM_CONTENT_TYPE};
use aenv_guest_protocol::results::Results;
use axum::Json;
use axum::body::{Body, BodyDataStream, Bytes};
use axum::extract::{FromRequest, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub(crate) struct Error(pub(crate) connect::Error);

impl Error {
    pub(crate) fn new(code: Code, message: impl ToString) -> Self {
        Self(connect::Error { code, message: message.to_string() })
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    pub(crate) fn status(&self) -> StatusCode {
        match self.0.code {
            Code::AlreadyExists => StatusCode::CONFLICT,
            Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            Code::FailedPrecondition | Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::ResourceExhausted => StatusCode::INSUFFICIENT_STORAGE,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use ErrorKind::*;
        let code = match error.kind() {
            NotFound => Code::NotFound,
            PermissionDenied | ReadOnlyFilesystem => Code::PermissionDenied,
            StorageFull | QuotaExceeded => Code::ResourceExhausted,
            AlreadyExists | DirectoryNotEmpty | InvalidFilename | InvalidInput | IsADirectory
            | NotADirectory => Code::InvalidArgument,
            _ => Code::Internal,
        };
        Self::new(code, error)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.status(), Json(self.0)).into_response()
    }
}

/// The reply of a call that returns nothing.
#[derive(Serialize)]
pub(crate) struct Empty {}

/// A unary call's request.
pub(crate) struct Unary<T>(pub(crate) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Unary<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let bytes = Bytes::from_request(request, state).await.map_err(Error::invalid)?;
        serde_json::from_slice(&bytes).map(Self).map_err(Error::invalid)
    }
}

/// A streaming call's requests.
pub(crate) struct Incoming {
    body: BodyDataStream,
    decoder: Decoder,
}

impl Incoming {
    pub(crate) fn new(body: Body) -> Self {
        Self { body: body.into_data_stream(), decoder: Decoder::default() }
    }

    pub(crate) async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            match self.decoder.take().map_err(Error::invalid)? {
                Some(Frame::Message(message)) => return Ok(Some(message)),
                Some(Frame::End(_)) => return Ok(None),
                None => match self.body.next().await {
                    Some(bytes) => self.decoder.feed(&bytes.map_err(Error::invalid)?),
                    None => return Ok(None),
                },
            }
        }
    }

    /// The one request of a call that streams only its replies.
    pub(crate) async fn only<T: DeserializeOwned>(body: Body) -> Result<T> {
        let mut incoming = Self::new(body);
        let request = incoming.next().await?.ok_or_else(|| Error::invalid("the request is empty"))?;
        // Unread bytes would turn the connection's close into a reset, which can overtake the last replies.
        while let Some(Ok(_)) = incoming.body.next().await {}
        Ok(request)
    }
}

/// A streaming call's response. It is 200 whatever happens: a failure travels in the last frame.
pub(crate) fn outgoing<T: Serialize + Send + 'static>(
    replies: Result<impl Stream<Item = Result<T>> + Send + 'static>,
) -> Response {
    outgoing_with(replies, || None)
}

/// Like [`outgoing`], with `results` in the last frame.
pub(crate) fn outgoing_with<T: Serialize + Send + 'static>(
    replies: Result<impl Stream<Item = Result<T>> + Send + 'static>,
    results: impl FnOnce() -> Option<Results> + Send + 'static,
) -> Response {
    let replies = match replies {
        Ok(replies) => replies.boxed(),
        Err(error) => stream::iter([Err(error)]).boxed(),
    };
    let frames = stream::unfold(Some((replies, results)), async |state| {
        let (mut replies, results) = state?;
        Some(match replies.next().await.transpose() {
            Ok(Some(message)) => (Frame::Message(message).encode(), Some((replies, results))),
            last => {
                let end = End { error: last.err().map(|error| error.0), results: results() };
                (Frame::<()>::End(end).encode(), None)
            }
        })
    });
    ([(CONTENT_TYPE, STREAM_CONTENT_TYPE)], Body::from_stream(frames.map(Ok::<_, Infallible>)))
        .into_response()
}

/// How long a stream may be silent.
pub(crate) fn keepalive_interval(headers: &HeaderMap) -> Duration {
    Duration::from_secs(number(headers, "keepalive-ping-interval").unwrap_or(50))
}

pub(crate) fn number(headers: &HeaderMap, name: &str) -> Option<u64> {
    headers.get(name)?.to_str().ok()?.parse().ok().filter(|number| *number > 0)
}

/// Runs `work` on a request's body, and drains the body even if `work` fails, so that the client gets the error.
pub(crate) async fn consume<F: Future>(body: Body, work: impl FnOnce(Chunks) -> F) -> F::Output {
    let mut body = body.into_data_stream();
    let (sender, chunks) = tokio::sync::mpsc::channel(1);
    let receive = async move {
        while let Some(chunk) = body.next().await {
            let _ = sender.send(chunk.map(Some).map_err(io::Error::other)).await;
        }
        let _ = sender.send(Ok(None)).await;
    };
    // If the connection breaks, this future is dropped while a thread may still read. It must get an error, not EOF.
    let chunks = stream::try_unfold(chunks, async |mut chunks| {
        let broken = || Err(io::Error::new(io::ErrorKind::ConnectionAborted, "the upload broke off"));
        io::Result::Ok(chunks.recv().await.unwrap_or_else(broken)?.map(|chunk| (chunk, chunks)))
    });
    tokio::join!(receive, work(chunks.fuse().boxed())).1
}
