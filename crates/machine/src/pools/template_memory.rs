//! The template memory cache. For a template that has no memory but is started often, it keeps a capture of a VM that
//! has mounted it. The template's sandboxes then skip the mount, and share the pages that the mount wrote.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use aenv_sync::lock;
use aenv_types::{Id, ManifestId, Shape, Snapshot};
use tokio::sync::Notify;

/// A template gets its memory after this many starts within a lifetime.
const MIN_STARTS: u32 = 3;
pub(crate) const LIFETIME: Duration = Duration::from_secs(3600);
const MAX_TRACKED: usize = 4096;

#[derive(Default)]
pub(crate) struct TemplateMemory {
    entries: Mutex<HashMap<(Id, Shape), Entry>>,
    /// The templates whose memory is still to be captured.
    due: Mutex<Vec<(Id, Snapshot)>>,
    has_due: Notify,
}

struct Entry {
    since: Instant,
    starts: u32,
    mounted: Option<(ManifestId, Snapshot)>,
}

impl TemplateMemory {
    /// The capture to start from in place of the template.
    pub(crate) fn find(&self, key: &Id, shape: Shape) -> Option<(ManifestId, Snapshot)> {
        let entries = lock(&self.entries);
        entries.get(&(key.clone(), shape)).filter(|entry| entry.since.elapsed() < LIFETIME)?.mounted.clone()
    }

    /// Counts a start that had to mount `template`. Its memory becomes due once in each lifetime.
    pub(crate) fn count_start(&self, key: Id, template: Snapshot) {
        let mut entries = lock(&self.entries);
        // Most templates are started once, and must not crowd out the others.
        let is_crowded = entries.len() >= MAX_TRACKED;
        entries.retain(|_, it| it.since.elapsed() < LIFETIME && (!is_crowded || it.starts >= MIN_STARTS));
        let new = Entry { since: Instant::now(), starts: 0, mounted: None };
        let entry = entries.entry((key.clone(), template.shape)).or_insert(new);
        entry.starts += 1;
        if entry.starts == MIN_STARTS {
            lock(&self.due).push((key, template));
            self.has_due.notify_one();
        }
    }

    pub(crate) async fn take_due(&self) -> Vec<(Id, Snapshot)> {
        self.has_due.notified().await;
        std::mem::take(&mut lock(&self.due))
    }

    pub(crate) fn insert(&self, key: Id, manifest: ManifestId, mounted: Snapshot) {
        let mut entries = lock(&self.entries);
        entries.entry((key, mounted.shape)).and_modify(|entry| entry.mounted = Some((manifest, mounted)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_becomes_due_once_however_many_others_pass() {
        let (cache, hot) = (TemplateMemory::default(), Id::random());
        let becomes_due = |key: &Id| {
            cache.count_start(key.clone(), Snapshot::default());
            lock(&cache.due).pop().is_some()
        };
        assert_eq!([(); 4].map(|()| becomes_due(&hot)), [false, false, true, false]);
        assert!((0..MAX_TRACKED).all(|_| !becomes_due(&Id::random())));
        assert!(lock(&cache.entries).len() < MAX_TRACKED);
        assert_eq!([(); 4].map(|()| becomes_due(&hot)), [false; 4]);
    }
}
