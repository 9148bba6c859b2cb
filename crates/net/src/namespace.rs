//! A network namespace for each VM.
//!
//! A namespace has no name and no mount. It lives while its VMM or a descriptor holds it, so none can be left behind.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use aenv_guest_protocol::link::{GATEWAY, GUEST, Interface};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use tokio::net::{TcpSocket, TcpStream};

/// The tap's name in every namespace. Snapshots hold it.
pub const TAP: &str = "tap0";

/// Far above those that accounts and containers get.
const FIRST_USER: u32 = 0x7000_0000;

pub struct Namespace {
    pub(crate) handle: File,
}

impl Namespace {
    /// A new namespace with nothing in it but the gateway's end of the link.
    pub fn create() -> io::Result<Self> {
        let _home = ReturnHome::from_here()?;
        // SAFETY: unsharing is unsound only for the descriptor table, and this leaves that shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        // Guests have no IPv6, so no rule needs a twin. A kernel without it lacks the file.
        let _ = std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
        // Or the kernel would not forward what matches a socket here, as a guest's answer to `conntrack::cut` does.
        std::fs::write("/proc/sys/net/ipv4/ip_early_demux", "0")?;
        let namespace = Self::current()?;
        Interface::create_tap(TAP, namespace.user()?)?.connect(GATEWAY, GUEST)?;
        Ok(namespace)
    }

    /// The namespace at `path`, such as `/proc/PID/ns/net`.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { handle: File::open(path)? })
    }

    /// Runs `work` inside. The sockets and processes that it makes stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _home = ReturnHome::from_here()?;
        self.move_thread_in()?;
        work()
    }

    pub async fn connect_to_guest(&self, port: u16) -> io::Result<TcpStream> {
        let socket = self.enter(TcpSocket::new_v4)?;
        // Closing resets. A socket that waited for a stopped guest's goodbye would keep the namespace for minutes.
        socket.set_zero_linger()?;
        socket.set_nodelay(true)?;
        socket.connect((GUEST.address, port).into()).await
    }

    pub(crate) fn current() -> io::Result<Self> {
        Self::open(Path::new("/proc/thread-self/ns/net"))
    }

    /// The user for its VMM. It comes from the namespace's own number, so no other on the host has it, whichever its server.
    pub fn user(&self) -> io::Result<u32> {
        Ok(FIRST_USER + (self.handle.metadata()?.ino() % (1 << 28)) as u32)
    }

    /// For good.
    pub fn move_thread_in(&self) -> io::Result<()> {
        Ok(rustix::thread::move_into_link_name_space(self.handle.as_fd(), Some(LinkNameSpaceType::Network))?)
    }
}

/// Brings the thread back when dropped, even in a panic.
struct ReturnHome(Namespace);

impl ReturnHome {
    fn from_here() -> io::Result<Self> {
        Namespace::current().map(Self)
    }
}

impl Drop for ReturnHome {
    fn drop(&mut self) {
        if let Err(error) = self.0.move_thread_in() {
            // The thread would go on to open the server's sockets within a guest's reach.
            eprintln!("a thread cannot leave a sandbox's network namespace: {error}");
            std::process::abort();
        }
    }
}
