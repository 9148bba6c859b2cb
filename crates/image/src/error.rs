//! Why an image could not be found, read or converted.

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub enum Error {
    /// The image or its name is wrong, so trying again will not help.
    Invalid(String),
    OverLimit(String),
    NotFound(String),
    /// The registry wants other credentials. Many registries also answer this way for an image that does not exist.
    Denied(String),
    /// The registry cannot be reached or is overloaded, so a later attempt may succeed.
    Unavailable(String),
    /// The registry failed in a way that will last.
    Registry(String),
    /// This host failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        let mut causes = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
        // The query of a redirect's URL may contain a signature, which must not reach a log.
        if let Some(query) = error.url().and_then(reqwest::Url::query) {
            causes = causes.replace(&format!("?{query}"), "");
        }
        if aenv_tls::is_rejection(&error) {
            let host = error.url().map_or("HOST", reqwest::Url::authority);
            return Self::Registry(format!(
                "TLS with the registry failed: {causes}; put its authority in /etc/docker/certs.d/{host}/ca.crt, or \
                 list it in --insecure-registry"
            ));
        }
        Self::Unavailable(format!("cannot reach the registry: {causes}; check the address, or try again"))
    }
}

impl Error {
    pub(crate) fn damaged(what: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("damaged archive: {what}; export or build the image again"))
    }
}

/// Quotes a path from a tar for an error message.
#[cfg(feature = "store")]
pub(crate) fn shown(path: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&path[..path.len().min(300)]))
}
