//! A bounded log of events in the guest, which the host shows in the sandbox's log.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use aenv_guest_protocol::control::LogEntry;
use aenv_sync::lock;

use crate::os::since_epoch;

const MAX_ENTRIES: usize = 500;
const MAX_MESSAGE: usize = 200;

#[derive(Clone, Default)]
pub(crate) struct Journal(Arc<Mutex<VecDeque<LogEntry>>>);

impl Journal {
    pub(crate) fn info(&self, message: &str) {
        self.add(message, false);
    }

    pub(crate) fn warn(&self, message: &str) {
        self.add(message, true);
    }

    pub(crate) fn entries(&self) -> VecDeque<LogEntry> {
        lock(&self.0).clone()
    }

    fn add(&self, message: &str, is_warning: bool) {
        let mut entries = lock(&self.0);
        if entries.len() == MAX_ENTRIES {
            entries.pop_front();
        }
        let message = message[..message.floor_char_boundary(MAX_MESSAGE)].into();
        entries.push_back(LogEntry { at: since_epoch(), is_warning, message });
    }
}
