//! Every failure as the JSON that E2B's clients need: an empty body crashes them.

use aenv_control::is_outage;
use aenv_sandbox::Refusal;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::{Serialize, Serializer};
use utoipa::ToSchema;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Messages are cut to this length, because they may quote what the caller sent.
const MAX_MESSAGE: usize = 4096;

#[derive(Debug, Default, Serialize, ToSchema)]
pub(crate) struct Error {
    /// The HTTP status.
    #[serde(rename = "code", serialize_with = "as_number")]
    #[schema(value_type = u16)]
    status: StatusCode,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    error_code: Option<&'static str>,
    /// Why the sandbox ended, if it has.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'static str>,
    /// In seconds.
    #[serde(skip)]
    retry_after: Option<u8>,
    #[serde(skip)]
    is_misrouted: bool,
}

/// Marks the reply to a request that had no effect, and that should be routed again. It has the error's message.
#[derive(Clone)]
pub(crate) struct Misrouted(pub(crate) String);

fn as_number<S: Serializer>(status: &StatusCode, serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.serialize_u16(status.as_u16())
}

impl Error {
    pub(crate) fn new(status: StatusCode, message: impl ToString) -> Self {
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE));
        if status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!("{message}");
        }
        let retry_after = (status == StatusCode::TOO_MANY_REQUESTS).then_some(5);
        Self { status, message, retry_after, ..Self::default() }
    }

    /// Keeps only the status and the message.
    pub(crate) fn bare(self) -> Self {
        Self { error_code: None, reason: None, ..self }
    }

    pub(crate) fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub(crate) fn with_code(self, code: &'static str) -> Self {
        Self { error_code: Some(code), ..self }
    }

    /// Says which part of a request the error is about.
    pub(crate) fn about(self, part: &str) -> Self {
        Self { message: format!("{part}: {}", self.message), ..self }
    }

    pub(crate) fn retry_after(self, seconds: u8) -> Self {
        Self { retry_after: Some(seconds), ..self }
    }

    pub(crate) fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }

    pub(crate) fn status(&self) -> StatusCode {
        self.status
    }

    pub(crate) fn into_message(self) -> String {
        self.message
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        // Without `should-retry` the SDKs also retry a 502, even of a create.
        let wait = self.retry_after.map(|seconds| [("retry-after", seconds.to_string())]);
        let retry =
            if wait.is_some() || self.status == StatusCode::SERVICE_UNAVAILABLE { "true" } else { "false" };
        let mark = self.is_misrouted.then(|| Extension(Misrouted(self.message.clone())));
        (self.status, [("should-retry", retry)], wait, mark, Json(self)).into_response()
    }
}

impl From<aenv_control::Error> for Error {
    fn from(error: aenv_control::Error) -> Self {
        use aenv_control::Error::*;
        let (status, error_code) = match error {
            Sandbox(error) => return error.into(),
            Template(error) => return error.into(),
            Build(error) => return error.into(),
            Volume(error) => return error.into(),
            TooManySecrets(_) => (StatusCode::CONFLICT, Some("secret_limit_reached")),
            Invalid(_) => (StatusCode::BAD_REQUEST, None),
            NotAPeer => (StatusCode::UNAUTHORIZED, None),
            NotFound(_) => (StatusCode::NOT_FOUND, None),
            Conflict(_) => (StatusCode::CONFLICT, None),
            OutcomeUnknown => (StatusCode::CONFLICT, Some("idempotency_outcome_unknown")),
            IdempotencyMismatch => (StatusCode::UNPROCESSABLE_ENTITY, Some("idempotency_request_mismatch")),
            Declined(_) => (StatusCode::MISDIRECTED_REQUEST, None),
            NoRoom(_) => (StatusCode::TOO_MANY_REQUESTS, None),
            Unavailable(_) | Misrouted(_) => (StatusCode::SERVICE_UNAVAILABLE, None),
            Internal(_) | Lost(_) => (StatusCode::INTERNAL_SERVER_ERROR, None),
            Remote { status, .. } => (status, None),
        };
        Self { error_code, is_misrouted: error.is_misrouted(), ..Self::new(status, error) }
    }
}

impl From<aenv_types::InvalidLabel> for Error {
    fn from(error: aenv_types::InvalidLabel) -> Self {
        Self::invalid(error)
    }
}

impl From<aenv_sandbox::Error> for Error {
    fn from(error: aenv_sandbox::Error) -> Self {
        use aenv_sandbox::Error::*;
        let status = match error {
            NotFound(_) | Ended(..) | Interrupted(_) | Refused(_, Refusal::Paused) => StatusCode::NOT_FOUND,
            Refused(..) | Conflict(_) | StuckAgent => StatusCode::CONFLICT,
            Invalid(_) | Unusable(_) => StatusCode::BAD_REQUEST,
            BeyondQuota(_) => StatusCode::FORBIDDEN,
            Full | QuotaFull(_) | Busy(_) => StatusCode::TOO_MANY_REQUESTS,
            Closing | Draining | Elsewhere(_) | Unavailable(_) | StoreUnavailable(_) | Unresponsive(..) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Failed(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let reason = if let Ended(_, reason) = error { Some(reason.name()) } else { None };
        let error_code = match error {
            Unusable(_) => Some("unusable"),
            StuckAgent => Some("sandbox_snapshot_guest_agent_unresponsive"),
            _ => None,
        };
        Self { reason, error_code, is_misrouted: error.is_misrouted(), ..Self::new(status, error) }
    }
}

impl From<aenv_template::Error> for Error {
    fn from(error: aenv_template::Error) -> Self {
        use aenv_image::Error as Image;
        use aenv_template::Error as Template;
        let status = match error {
            // A registry that fails does not say that there is no such image.
            Template::Image(Image::Unavailable(_)) | Template::NotPulled(_, Image::Unavailable(_)) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Template::Image(Image::Registry(_)) | Template::NotPulled(_, Image::Registry(_)) => {
                StatusCode::BAD_GATEWAY
            }
            Template::NotFound(_)
            | Template::NotPulled(..)
            | Template::Image(Image::NotFound(_) | Image::Denied(_)) => StatusCode::NOT_FOUND,
            Template::InvalidName(_) | Template::Image(Image::Invalid(_) | Image::OverLimit(_)) => {
                StatusCode::BAD_REQUEST
            }
            Template::OverQuota(_) => StatusCode::FORBIDDEN,
            Template::DiskShortage(_) => StatusCode::INSUFFICIENT_STORAGE,
            Template::Stranded(..) => StatusCode::CONFLICT,
            Template::NotYetStored(..) => StatusCode::SERVICE_UNAVAILABLE,
            Template::Catalog(error) => return aenv_control::Error::from(error).into(),
            Template::Image(Image::Io(ref cause)) | Template::Io(ref cause) if is_outage(cause) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Template::Image(Image::Io(_)) | Template::Io(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl From<aenv_build::Error> for Error {
    fn from(error: aenv_build::Error) -> Self {
        use aenv_build::Error::*;
        let status = match error {
            Template(error) => return error.into(),
            NotFound(_) => StatusCode::NOT_FOUND,
            Invalid(_) => StatusCode::BAD_REQUEST,
            TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            NoSpace { .. } => StatusCode::INSUFFICIENT_STORAGE,
            TooMany | UploadsBusy => StatusCode::TOO_MANY_REQUESTS,
            Catalog(error) => return aenv_control::Error::from(error).into(),
            Io(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl From<aenv_volume::Error> for Error {
    fn from(error: aenv_volume::Error) -> Self {
        use aenv_volume::Error::*;
        let status = match &error {
            NotFound | Stale => StatusCode::NOT_FOUND,
            Exists | NotEmpty => StatusCode::CONFLICT,
            NotDirectory | IsDirectory | NameTooLong | Invalid(_) => StatusCode::BAD_REQUEST,
            AccessDenied | NotOwner => StatusCode::FORBIDDEN,
            OverQuota => StatusCode::INSUFFICIENT_STORAGE,
            Store(cause) if cause.kind() == std::io::ErrorKind::StorageFull => {
                StatusCode::INSUFFICIENT_STORAGE
            }
            _ if error.is_outage() => StatusCode::SERVICE_UNAVAILABLE,
            Catalog(_) | Store(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}
