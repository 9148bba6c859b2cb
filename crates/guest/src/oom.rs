//! Notices kills by the OOM killer, which a client could not tell from any other SIGKILL.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, Mutex};

use aenv_guest_protocol::results::{MAX_OOM_KILLS, OomKill};
use aenv_sync::lock;

use crate::journal::Journal;
use crate::os::{field, read_text, since_epoch};

#[derive(Clone)]
pub(crate) struct OomKills {
    /// The kernel's count at the last check, and the latest kills.
    state: Arc<Mutex<(u64, Vec<OomKill>)>>,
    kernel_log: Arc<Option<File>>,
    journal: Journal,
}

impl OomKills {
    pub(crate) fn new(journal: Journal) -> Self {
        Self {
            state: Arc::default(),
            kernel_log: File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK)
                .open("/dev/kmsg")
                .ok()
                .into(),
            journal,
        }
    }

    pub(crate) fn check(&self) {
        let (known, latest) = &mut *lock(&self.state);
        let count = field(&read_text("/proc/vmstat"), "oom_kill").saturating_sub(*known);
        if count > 0 {
            self.journal
                .warn(&format!("out of memory: the kernel killed {count} of the sandbox's processes"));
            *known += count;
            latest.drain(..latest.len().saturating_sub(MAX_OOM_KILLS - 1));
            latest.push(OomKill { at: since_epoch(), count });
        }
    }

    pub(crate) fn latest(&self) -> Vec<OomKill> {
        // Every command's end comes here, and a check takes far longer than this test.
        if self.has_kernel_logged() {
            self.check();
        }
        lock(&self.state).1.clone()
    }

    /// Says whether it has done so since the last call. It logs every kill.
    fn has_kernel_logged(&self) -> bool {
        let Some(mut log) = self.kernel_log.as_ref().as_ref() else { return true };
        let has_news = !log.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        if has_news {
            let _ = log.seek(SeekFrom::End(0));
        }
        has_news
    }
}
