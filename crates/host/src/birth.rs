//! Finding a process again, and learning how it ended, without being its parent.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::helper::{Process, unless_gone};

/// Fields of `/proc/PID/stat`, as its manual numbers them.
const STATE: usize = 3;
const START_TIME: usize = 22;
const EXIT_CODE: usize = 52;

/// Names one process for ever, unlike its number.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Birth {
    boot: String,
    pid: i32,
    tick: u64,
}

impl Process {
    pub fn birth(&self) -> io::Result<Birth> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let tick = field(&fs::read(self.proc_file("stat"))?, START_TIME).ok_or(ErrorKind::InvalidData)?;
        Ok(Birth { boot, pid: self.pid.as_raw_pid(), tick })
    }

    /// Unless it has been reaped.
    pub fn born(birth: &Birth) -> io::Result<Option<Self>> {
        let found = Self::open(Pid::from_raw(birth.pid).ok_or(ErrorKind::InvalidData)?)
            .and_then(|process| Ok((process.birth()? == *birth).then_some(process)));
        unless_gone(found).map(Option::flatten)
    }

    /// One whose whole environment is `name`, set to `value`. This reads all of `/proc`.
    pub fn marked(name: &str, value: &str) -> io::Result<Option<Self>> {
        let environment = format!("{name}={value}\0");
        let is_marked = |pid: &Pid| {
            fs::read(format!("/proc/{}/environ", pid.as_raw_pid()))
                .is_ok_and(|own| own == environment.as_bytes())
        };
        let pid_of = |entry: fs::DirEntry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        fs::read_dir("/proc")?
            .flatten()
            .filter_map(pid_of)
            .find(is_marked)
            .map_or(Ok(None), |pid| unless_gone(Self::open(pid)))
    }

    /// Of one that has exited. Once its parent has reaped it, only Linux 6.15 and later still know.
    pub(crate) fn status_of_stranger(&self) -> Option<ExitStatus> {
        /// `pidfd_info`
        #[repr(C)]
        #[derive(Default)]
        struct Info {
            mask: u64,
            others: [u32; 13],
            exit_code: i32,
        }
        const GET_INFO: libc::Ioctl = 0xC040_FF0B;
        const EXIT: u64 = 1 << 3;

        let stat = fs::read(self.proc_file("stat")).unwrap_or_default();
        if field(&stat, STATE) == Some('Z') {
            return field(&stat, EXIT_CODE).map(ExitStatus::from_raw);
        }
        let mut info = Info { mask: EXIT, ..Info::default() };
        // SAFETY: `info` has the layout and the size that the request states, and outlives the call.
        let is_answered = unsafe { libc::ioctl(self.handle.as_raw_fd(), GET_INFO, &raw mut info) } == 0;
        (is_answered && info.mask & EXIT != 0).then(|| ExitStatus::from_raw(info.exit_code))
    }
}

fn field<T: std::str::FromStr>(stat: &[u8], number: usize) -> Option<T> {
    // A process chooses its own name, which is the second.
    let rest = stat.rsplit(|byte| *byte == b')').next()?;
    str::from_utf8(rest).ok()?.split_whitespace().nth(number - STATE)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[tokio::test]
    async fn a_process_is_found_by_its_birth_or_its_mark_and_by_nothing_like_them() {
        let mark = std::process::id().to_string();
        let process =
            Process::spawn(Command::new("sleep").arg("600").env_clear().env("MARK", &mark)).unwrap();
        let birth = process.birth().unwrap();
        assert!(Process::born(&Birth { tick: birth.tick + 1, ..birth.clone() }).unwrap().is_none());
        assert!(Process::marked("MARK", &mark[1..]).unwrap().is_none());
        while Process::marked("MARK", &mark).unwrap().is_none() {}

        let again = Process::born(&birth).unwrap().unwrap();
        again.doom();
        drop(again.handle.readable().await);
        assert_eq!(again.status_of_stranger().and_then(|status| status.signal()), Some(libc::SIGKILL));
        assert_eq!(process.exited().await.and_then(|status| status.signal()), Some(libc::SIGKILL));
        assert!(Process::born(&birth).unwrap().is_none());
    }
}
