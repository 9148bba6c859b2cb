//! Notices that the thread behind a FUSE request has been killed.
//!
//! The kernel lets such a thread go only once its request is answered. It does send one interrupt, but for any signal,
//! and a VMM signals its own threads all the time.

use std::io::ErrorKind;
use std::time::Duration;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
pub(crate) struct Requester {
    /// Zero if the thread is outside this PID namespace, or if the request came through ublk.
    pub(crate) thread: u32,
    /// The thread reads into the page cache, perhaps as read-ahead. If that fails, whoever needs the page asks again.
    pub(crate) fills_cache: bool,
}

impl Requester {
    /// Returns once the thread's request can be failed without affecting a running VM.
    pub(crate) async fn gone(self) {
        let Self { thread: thread @ 1.., fills_cache } = self else { return std::future::pending().await };
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let is_gone = match std::fs::read_to_string(format!("/proc/{thread}/status")) {
                // KVM reads a guest's pages in kernel threads, which its VMM's exit waits for. The vCPU faults again.
                Ok(status) => is_killed(&status) || (fills_cache && field(&status, "Kthread:") == Some("1")),
                Err(error) => fills_cache && error.kind() == ErrorKind::NotFound,
            };
            if is_gone {
                return;
            }
        }
    }
}

fn is_killed(status: &str) -> bool {
    let masks = ["SigPnd:", "ShdPnd:"].map(|name| u64::from_str_radix(field(status, name)?, 16).ok());
    masks.into_iter().flatten().any(|mask| mask & 1 << (libc::SIGKILL - 1) != 0)
}

fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pending_kill_counts() {
        assert!(!is_killed(&std::fs::read_to_string("/proc/thread-self/status").unwrap()));
        assert!(!is_killed(
            "SigPnd:\t0000000000000200\nShdPnd:\t0000000000004000\nSigBlk:\t0000000000000100\n"
        ));
        assert!(is_killed("SigPnd:\t0000000000000100\nShdPnd:\t0000000000000000\n"));
        assert!(is_killed("SigPnd:\t0000000000000000\nShdPnd:\t0000000000000100\n"));
    }
}
