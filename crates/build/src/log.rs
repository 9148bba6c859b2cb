//! A build's log lines and progress, on their way to the catalog.

use aenv_catalog::{Build, Catalog, Line, Progress};
use jiff::Timestamp;
use tokio::sync::mpsc;

const BATCH: usize = 500;

/// Writing to a log never waits. The queue stays small because each step's output is limited.
#[derive(Clone)]
pub struct Log(mpsc::UnboundedSender<Entry>);

pub(crate) struct LogWriter(mpsc::UnboundedReceiver<Entry>);

enum Entry {
    Line(Line),
    Place(String),
}

pub(crate) fn open() -> (Log, LogWriter) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (Log(sender), LogWriter(receiver))
}

impl Log {
    pub fn say(&self, text: impl Into<String>) {
        let _ = self.0.send(Entry::Line(Line { at: Timestamp::now(), text: text.into() }));
    }

    /// Records that the build has reached `place`, which a failure will name.
    pub(crate) fn enter(&self, place: &str) {
        let _ = self.0.send(Entry::Place(place.into()));
    }
}

impl LogWriter {
    /// Writes entries to the catalog until the last [`Log`] is dropped.
    pub(crate) async fn write_to(mut self, catalog: &Catalog, build: &mut Build) {
        let mut entries = Vec::new();
        while self.0.recv_many(&mut entries, BATCH).await > 0 {
            let mut lines = Vec::new();
            for entry in entries.drain(..) {
                match entry {
                    Entry::Line(line) => lines.push(line),
                    Entry::Place(place) => build.progress = Progress::Building { place },
                }
            }
            build.updated_at = Timestamp::now();
            if let Err(error) =
                catalog.extend_log(&build.id, &lines).await.and(catalog.put_build(build).await)
            {
                tracing::error!("a part of the log of the build {} is lost: {error}", build.id);
            }
        }
    }
}
