//! What a build says of itself, on its way to the catalog.

use aenv_catalog::{Build, Catalog, Line, Progress};
use jiff::Timestamp;
use tokio::sync::mpsc;

const BATCH: usize = 500;

/// Writing never waits. What a step may print is limited, and so this is too.
#[derive(Clone)]
pub struct Log(mpsc::UnboundedSender<Note>);

pub(crate) struct Notes(mpsc::UnboundedReceiver<Note>);

enum Note {
    Line(Line),
    Place(String),
}

pub(crate) fn open() -> (Log, Notes) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (Log(sender), Notes(receiver))
}

impl Log {
    pub fn say(&self, text: impl Into<String>) {
        let _ = self.0.send(Note::Line(Line { at: Timestamp::now(), text: text.into() }));
    }

    /// A failure from now on is that of `place`.
    pub(crate) fn enter(&self, place: &str) {
        let _ = self.0.send(Note::Place(place.into()));
    }
}

impl Notes {
    /// Until the last [`Log`] is dropped.
    pub(crate) async fn keep(mut self, catalog: &Catalog, build: &mut Build) {
        let mut notes = Vec::new();
        while self.0.recv_many(&mut notes, BATCH).await > 0 {
            let mut lines = Vec::new();
            for note in notes.drain(..) {
                match note {
                    Note::Line(line) => lines.push(line),
                    Note::Place(place) => build.progress = Progress::Building { place },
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
