//! The log, on standard error.

use crate::config::LogFormat;

pub(crate) fn start(format: LogFormat) {
    // Reporting a failed log write would panic, and a closed terminal must not keep sandboxes from being paused.
    let log =
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    match format {
        LogFormat::Text => log.init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }
}
