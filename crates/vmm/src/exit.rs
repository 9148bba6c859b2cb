//! Why a VMM exited unexpectedly.

use std::process::ExitStatus;

/// Each variant holds the evidence, such as a line from the guest's console.
#[derive(Debug, PartialEq)]
pub enum Exit {
    /// The guest's kernel panicked, rebooted or powered off.
    GuestCrash(String),
    GuestOutOfMemory(String),
    /// The VMM failed, or was killed.
    Failure(String),
}

const PANIC: &str = "Kernel panic - not syncing: ";
const MAX_QUOTE: usize = 200;

impl Exit {
    /// A guest controls its console, so the console's text can only ever put the blame on the guest.
    pub(crate) fn of(status: Option<ExitStatus>, console: &str) -> Self {
        let last_line_with = |words: &str| {
            let line = console[console.rfind(words)?..].lines().next()?;
            Some(line.chars().filter(|letter| !letter.is_control()).take(MAX_QUOTE).collect::<String>())
        };
        let is_out_of_memory =
            |line: &str| line.contains("deadlocked on memory") || line.contains("Out of memory");
        match (status, last_line_with(PANIC).or_else(|| last_line_with("reboot: "))) {
            (Some(status), _) if !status.success() => Self::Failure(format!("its VMM ended with {status}")),
            (_, Some(line)) if is_out_of_memory(&line) => Self::GuestOutOfMemory(line),
            (_, Some(line)) => Self::GuestCrash(line),
            (Some(_), None) => Self::GuestCrash("the guest reset its machine".into()),
            (None, None) => Self::Failure("its VMM ended".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_failure_of_the_vmm_is_never_the_guests() {
        let [clean, killed] = [0, libc::SIGKILL].map(|raw| Some(ExitStatus::from_raw(raw)));
        let starved = format!("{PANIC}System is deadlocked on memory");
        let console =
            format!("Out of memory: Killed process 7\r\n[ 1.5] {starved}\r\n[ 1.6] Call Trace:\r\n");
        for status in [clean, None] {
            assert_eq!(Exit::of(status, &console), Exit::GuestOutOfMemory(starved.clone()));
            let later = format!("{console}{PANIC}sysrq\u{1B}");
            assert_eq!(Exit::of(status, &later), Exit::GuestCrash(format!("{PANIC}sysrq")));
        }
        assert!(matches!(Exit::of(killed, &console), Exit::Failure(_)));
        assert!(matches!(Exit::of(None, ""), Exit::Failure(_)));
        assert!(matches!(Exit::of(clean, ""), Exit::GuestCrash(_)));
    }
}
