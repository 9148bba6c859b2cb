//! The commands in one guest whose results the host has yet to record.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_guest_protocol::environment::Variables;
use aenv_guest_protocol::redact;
use aenv_sync::lock;

const MAX_OPEN: usize = 2000;
/// A guest may not know a command for this long, because its request is still on the way.
const START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct OpenCommands(Mutex<State>);

#[derive(Default)]
struct State {
    open: HashMap<String, Open>,
    /// There may be more, which another VM or process has started.
    is_incomplete: bool,
    /// Those whose values the record must not show.
    variables: Arc<Variables>,
    /// When the last kill for memory that has been recorded was, by the guest's clock.
    last_oom_kill: Option<Duration>,
}

struct Open {
    /// Until when the guest need not know it.
    starts_by: Instant,
    /// The length of its output at the last report.
    output_bytes: u64,
}

impl OpenCommands {
    pub fn add(&self, id: &str) {
        self.insert(id.into(), Instant::now() + START_TIMEOUT);
    }

    fn insert(&self, id: String, starts_by: Instant) {
        let open = &mut lock(&self.0).open;
        if open.len() < MAX_OPEN {
            open.entry(id).or_insert(Open { starts_by, output_bytes: 0 });
        }
    }

    /// Returns whether it was open.
    pub fn close(&self, id: &str) -> bool {
        lock(&self.0).open.remove(id).is_some()
    }

    /// Returns whether the command is open, and has written more since the last call.
    pub fn note_output(&self, id: &str, bytes: u64) -> bool {
        lock(&self.0)
            .open
            .get_mut(id)
            .is_some_and(|open| std::mem::replace(&mut open.output_bytes, bytes) != bytes)
    }

    /// For a command that the guest did not know when it was asked.
    pub fn note_unknown(&self, id: &str) {
        let open = &mut lock(&self.0).open;
        if open.get(id).is_some_and(|open| open.starts_by <= Instant::now()) {
            open.remove(id);
        }
    }

    pub fn ids(&self) -> Vec<String> {
        lock(&self.0).open.keys().cloned().collect()
    }

    pub fn may_have_any(&self) -> bool {
        let state = lock(&self.0);
        state.is_incomplete || !state.open.is_empty()
    }

    pub fn is_incomplete(&self) -> bool {
        lock(&self.0).is_incomplete
    }

    pub fn set_incomplete(&self) {
        lock(&self.0).is_incomplete = true;
    }

    /// Adds all that were started elsewhere.
    pub fn complete(&self, ids: Vec<String>) {
        ids.into_iter().for_each(|id| self.insert(id, Instant::now()));
        lock(&self.0).is_incomplete = false;
    }

    pub fn variables(&self) -> Arc<Variables> {
        lock(&self.0).variables.clone()
    }

    pub fn add_variables(&self, more: &Variables) {
        redact::include(Arc::make_mut(&mut lock(&self.0).variables), more);
    }

    /// Returns whether this is news.
    pub fn note_last_oom_kill(&self, at: Duration) -> bool {
        lock(&self.0).last_oom_kill.replace(at) != Some(at)
    }
}
