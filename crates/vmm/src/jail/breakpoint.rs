//! Stops Firecracker in the middle of loading a snapshot, when it has mapped the guest's memory and has not used it yet.
//!
//! Its API has no such step. But it creates the KVM machine just then, and seccomp can make that call wait for us.

#![expect(clippy::cast_possible_truncation, reason = "libc's constants are wider than the kernel's fields")]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, seccomp_data, sock_filter};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const KVM_CREATE_VM: u32 = 0xAE01;
const NOTIF_RECV: libc::Ioctl = 0xC050_2100_u32 as _;
const NOTIF_SEND: libc::Ioctl = 0xC018_2101_u32 as _;

/// Once this is dropped, the VMM's attempts to create a KVM machine fail.
pub(crate) struct Breakpoint(OwnedFd);

impl Breakpoint {
    /// Sets it for this thread and every process that it starts. This fails under a container runtime that listens to
    /// seccomp itself, because a process can have only one listener.
    pub(super) fn set() -> io::Result<Self> {
        let instruction = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
        let load = |offset: usize| instruction(BPF_LD | BPF_W | BPF_ABS, 0, offset as u32);
        let unless_equal_skip = |value, count| instruction(BPF_JMP | BPF_JEQ | BPF_K, count, value);
        let mut filter = [
            load(std::mem::offset_of!(seccomp_data, nr)),
            unless_equal_skip(libc::SYS_ioctl as u32, 3),
            load(std::mem::offset_of!(seccomp_data, args) + size_of::<u64>()),
            unless_equal_skip(KVM_CREATE_VM, 1),
            instruction(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_USER_NOTIF),
            instruction(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
        ];
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
        // SAFETY: the kernel only reads the program, which outlives the call.
        let listener = check(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) })?;
        // SAFETY: the call has just opened this descriptor.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(listener as RawFd) }))
    }

    /// Awaits `work` while the VMM stands at the breakpoint, and then lets it go on. This returns only on a failure.
    pub(crate) async fn run(self, work: impl Future<Output = io::Result<()>>) -> io::Error {
        let mut work = Some(work);
        let running = async {
            // SAFETY: an `OwnedFd` stays open and the same until it is dropped.
            let listener = unsafe { AsyncFd::register_with_interest(self.0, Interest::READABLE) }?;
            // A signal makes the VMM repeat its call.
            loop {
                let mut ready = listener.readable().await?;
                let Some(call) = receive(listener.get_ref())? else {
                    // Tokio never clears the readiness of a listener whose process has exited.
                    if ready.ready().is_read_closed() {
                        return std::future::pending().await;
                    }
                    ready.clear_ready();
                    continue;
                };
                if let Some(work) = work.take() {
                    work.await?;
                }
                let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
                let reply = libc::seccomp_notif_resp { id: call, val: 0, error: 0, flags };
                // SAFETY: the request reads one `seccomp_notif_resp`. It fails only if the call no longer waits.
                unsafe { libc::ioctl(listener.as_raw_fd(), NOTIF_SEND, &raw const reply) };
            }
        };
        let Err(error): io::Result<std::convert::Infallible> = running.await;
        error
    }
}

/// Returns the ID of a call that waits, if any does. The kernel would block otherwise, whatever the descriptor's flags.
fn receive(listener: &OwnedFd) -> io::Result<Option<u64>> {
    let mut polled = [PollFd::new(listener, PollFlags::IN)];
    poll(&mut polled, Some(&Timespec::default()))?;
    if !polled[0].revents().contains(PollFlags::IN) {
        return Ok(None);
    }
    // SAFETY: the structure is of plain integers, and the kernel wants it zeroed.
    let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
    // SAFETY: the request writes one `seccomp_notif`.
    match check(unsafe { libc::ioctl(listener.as_raw_fd(), NOTIF_RECV, &raw mut call) }.into()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        received => received.map(|_| Some(call.id)),
    }
}

fn check(returned: c_long) -> io::Result<c_long> {
    if returned < 0 { Err(io::Error::last_os_error()) } else { Ok(returned) }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    #[tokio::test]
    async fn the_call_goes_on_only_after_the_work() {
        static IS_DONE: AtomicBool = AtomicBool::new(false);
        let (send_breakpoint, breakpoint) = tokio::sync::oneshot::channel();
        let (send_seen, seen) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || {
            rustix::thread::set_no_new_privs(true).unwrap();
            let _ = send_breakpoint.send(Breakpoint::set().unwrap());
            // SAFETY: there is no such descriptor.
            let call = |request: u32| check(unsafe { libc::ioctl(-1, request as _, 0) }.into());
            let observe = |request| (call(request).unwrap_err().raw_os_error(), IS_DONE.load(SeqCst));
            send_seen.send([KVM_CREATE_VM + 1, KVM_CREATE_VM].map(observe)).unwrap();
        });
        let work = async {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            IS_DONE.store(true, SeqCst);
            Ok(())
        };
        // The breakpoint must also wait, and not spin, once its thread has ended.
        let seen = async {
            let seen = seen.await;
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            seen
        };
        tokio::select! {
            error = breakpoint.await.unwrap().run(work) => panic!("{error}"),
            seen = seen => assert_eq!(seen.unwrap(), [(Some(libc::EBADF), false), (Some(libc::EBADF), true)]),
        }
    }
}
