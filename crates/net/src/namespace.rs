//! A network namespace for each VM.
//!
//! A namespace has no name and no mount. It lives only while a VMM or a descriptor holds it, so it cannot leak.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use aenv_guest_protocol::link::{GATEWAY, GUEST, Interface};
use aenv_guest_protocol::netlink::{Netlink, link};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

/// The tap's name in every namespace. Snapshots hold it.
pub const TAP: &str = "tap0";

/// The first user ID for VMMs. It is far above the IDs that accounts and containers get.
const FIRST_USER: u32 = 0x7000_0000;

pub struct Namespace(File);

impl Namespace {
    /// A new namespace with nothing in it but the gateway's end of the link.
    pub fn create() -> io::Result<Self> {
        let _restore = Restore(Self::current()?);
        // SAFETY: unsharing is unsound only for the descriptor table, and this leaves that shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        // Guests have no IPv6, so the rules need cover only IPv4. A kernel without IPv6 lacks this file.
        let _ = std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
        // With early demux, the guest's answer to `reset_connections` would match a socket here and not be forwarded.
        std::fs::write("/proc/sys/net/ipv4/ip_early_demux", "0")?;
        let namespace = Self::current()?;
        Interface::create_tap(TAP, namespace.user()?)?.connect(GATEWAY, GUEST)?;
        Ok(namespace)
    }

    /// The namespace at `path`, such as `/proc/PID/ns/net`.
    pub fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    /// Runs `work` inside the namespace. The sockets and processes that it creates stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _restore = Restore(Self::current()?);
        self.move_thread_in()?;
        work()
    }

    pub async fn connect_to_guest(&self, port: u16) -> io::Result<TcpStream> {
        let socket = self.enter(TcpSocket::new_v4)?;
        // Close with a reset. A socket that waited for a stopped guest's FIN would keep the namespace for minutes.
        socket.set_zero_linger()?;
        socket.set_nodelay(true)?;
        socket.connect((GUEST.address, port).into()).await
    }

    /// Listens for the guest, at its gateway's address.
    pub fn listen(&self, port: u16) -> io::Result<TcpListener> {
        let socket = self.enter(TcpSocket::new_v4)?;
        socket.set_reuseaddr(true)?;
        socket.bind((GATEWAY.address, port).into())?;
        socket.listen(1024)
    }

    /// Whether a VMM has the tap open.
    pub fn has_guest(&self) -> bool {
        self.enter(Netlink::route).and_then(|netlink| link::has_carrier(&netlink, TAP)).unwrap_or(false)
    }

    pub(crate) fn current() -> io::Result<Self> {
        Self::open(Path::new("/proc/thread-self/ns/net"))
    }

    /// The user ID for the namespace's VMM. It derives from the inode number, so it is unique on the host.
    pub fn user(&self) -> io::Result<u32> {
        Ok(FIRST_USER + (self.0.metadata()?.ino() % (1 << 28)) as u32)
    }

    /// Moves the calling thread into the namespace, and leaves it there.
    pub fn move_thread_in(&self) -> io::Result<()> {
        Ok(rustix::thread::move_into_link_name_space(self.as_fd(), Some(LinkNameSpaceType::Network))?)
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Moves the thread back to its original namespace when dropped, even in a panic.
struct Restore(Namespace);

impl Drop for Restore {
    fn drop(&mut self) {
        if let Err(error) = self.0.move_thread_in() {
            // The thread would go on to open the server's sockets within a guest's reach.
            eprintln!("a thread cannot leave a sandbox's network namespace: {error}");
            std::process::abort();
        }
    }
}
