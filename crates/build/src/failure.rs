//! Tells a build's own failures from the server's transient ones, after which the build tries again.

use std::error::Error as StdError;

use aenv_store::is_outage;

use crate::Error;

/// A step's failure. It can be cloned for each of the builds that share the step.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Failure {
    message: String,
    is_transient: bool,
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self { message: format!("{error:#}"), is_transient: is_transient(&error) }
    }
}

/// Whether the store or the catalog was out of reach, or the server had no room for the moment.
pub(crate) fn is_transient(error: &anyhow::Error) -> bool {
    error.chain().any(is_transient_cause)
}

/// An `#[error(transparent)]` variant leaves its inner error out of the chain, so this looks inside those.
fn is_transient_cause(cause: &(dyn StdError + 'static)) -> bool {
    use aenv_machine::Error as Machine;
    use aenv_template::Error as Template;
    if let Some(error) = cause.downcast_ref::<Error>() {
        match error {
            Error::Template(inner) => is_transient_cause(inner),
            Error::Catalog(inner) => is_transient_cause(inner),
            other => matches!(other, Error::UploadsBusy),
        }
    } else if let Some(error) = cause.downcast_ref::<Template>() {
        match error {
            Template::Io(inner) | Template::Image(aenv_image::Error::Io(inner)) => is_outage(inner),
            Template::Catalog(inner) => is_transient_cause(inner),
            other => matches!(other, Template::NotYetStored(..)),
        }
    } else if let Some(error) = cause.downcast_ref::<Machine>() {
        match error {
            Machine::Failed(inner) => is_transient(inner),
            other => matches!(other, Machine::Unavailable(_) | Machine::StoreUnavailable(_)),
        }
    } else {
        matches!(cause.downcast_ref(), Some(aenv_catalog::Error::Unavailable(_)))
            || matches!(cause.downcast_ref(), Some(Failure { is_transient: true, .. }))
            || cause.downcast_ref().is_some_and(is_outage)
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use super::*;

    #[test]
    fn an_outage_is_recognised_through_every_wrapper() {
        for (kind, passes) in [(ErrorKind::NotConnected, true), (ErrorKind::NotFound, false)] {
            let of_step = anyhow::Error::from(Error::Template(aenv_template::Error::Io(kind.into())));
            let of_build = anyhow::Error::from(Failure::from(of_step)).context("RUN make");
            assert_eq!(is_transient(&of_build), passes);
        }
    }
}
