//! The latest things that happened in the guest, for the sandbox's log.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use aenv_guest_protocol::control::Remark;

use crate::{lock, since_epoch};

const MAX_REMARKS: usize = 500;
const MAX_MESSAGE: usize = 200;

#[derive(Clone, Default)]
pub(crate) struct Journal(Arc<Mutex<VecDeque<Remark>>>);

impl Journal {
    pub(crate) fn note(&self, message: &str) {
        self.add(message, false);
    }

    pub(crate) fn warn(&self, message: &str) {
        self.add(message, true);
    }

    pub(crate) fn remarks(&self) -> VecDeque<Remark> {
        lock(&self.0).clone()
    }

    fn add(&self, message: &str, is_warning: bool) {
        let mut remarks = lock(&self.0);
        if remarks.len() == MAX_REMARKS {
            remarks.pop_front();
        }
        let message = message[..message.floor_char_boundary(MAX_MESSAGE)].into();
        remarks.push_back(Remark { at: since_epoch(), is_warning, message });
    }
}
