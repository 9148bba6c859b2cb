//! How much of a process's output has left the guest.
//!
//! A client that reconnects does not say what it has received. A successful write proves nothing either: after a pause
//! or a restart of the server, the first writes still succeed. So this counts what the host's TCP has acknowledged.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use libc::{IPPROTO_TCP, TCP_INFO};

use crate::os::check;

/// Indexes into `tcp_info`, read as an array of `u64`. `tcpi_last_data_recv` is the upper half of its word.
const LAST_DATA_RECEIVED: usize = 6;
const BYTES_ACKED: usize = 15;

/// A duplicate of a connection's socket, which can be queried even after the connection has failed.
#[derive(Clone, Default)]
pub(crate) struct Socket(Option<Arc<OwnedFd>>);

impl Socket {
    pub(crate) fn of(socket: &impl AsFd) -> Self {
        Self(socket.as_fd().try_clone_to_owned().ok().map(Arc::new))
    }

    /// How long ago data last arrived, or a little less, because the kernel counts that in ticks.
    pub(crate) fn silence(&self) -> Duration {
        const LONGEST_TICK: Duration = Duration::from_millis(10);
        let millis = self.info().map_or(0, |info| info[LAST_DATA_RECEIVED] >> 32);
        Duration::from_millis(millis).saturating_sub(LONGEST_TICK)
    }

    /// Returns how many bytes have been acknowledged, and how many have been written.
    fn counts(&self) -> Option<(u64, u64)> {
        let acknowledged = self.info()?[BYTES_ACKED];
        let mut queued = 0u32;
        // SAFETY: the call writes one `int` to `queued`.
        check(unsafe { libc::ioctl(self.0.as_ref()?.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) }).ok()?;
        Some((acknowledged, acknowledged + u64::from(queued)))
    }

    fn info(&self) -> Option<[u64; BYTES_ACKED + 1]> {
        let socket = self.0.as_ref()?.as_raw_fd();
        let mut info = [0u64; BYTES_ACKED + 1];
        let mut length = size_of_val(&info).try_into().ok()?;
        let buffer = info.as_mut_ptr().cast();
        // SAFETY: the call writes at most `length` bytes to `info`.
        check(unsafe { libc::getsockopt(socket, IPPROTO_TCP, TCP_INFO, buffer, &raw mut length) }).ok()?;
        Some(info)
    }
}

/// Maps acknowledged TCP bytes to offsets in the output, for a connection that carries one response.
pub(super) struct Acks {
    socket: Socket,
    /// The size of the response's head. It can be worked out whenever all of the body so far has been written.
    head: u64,
    body: u64,
    /// Where each chunk ends in the body, and in the output.
    unconfirmed: VecDeque<(u64, u64)>,
    confirmed: u64,
}

impl Acks {
    pub(super) fn new(socket: Socket, offset: u64) -> Self {
        Self { socket, head: 0, body: 0, unconfirmed: VecDeque::new(), confirmed: offset }
    }

    /// Records that a chunk of `length` bytes, which takes the output up to `offset`, is about to be written.
    pub(super) fn note(&mut self, length: usize, offset: u64) {
        self.confirmed();
        // Chunked encoding adds the length in hex and two line ends.
        self.body += (format!("{length:x}").len() + length + 4) as u64;
        self.unconfirmed.push_back((self.body, offset));
    }

    /// The offset up to which the output has arrived.
    pub(super) fn confirmed(&mut self) -> u64 {
        let (acknowledged, written) = self.socket.counts().unwrap_or((u64::MAX, 0));
        self.head = self.head.max(written.saturating_sub(self.body));
        while let Some((_, offset)) =
            self.unconfirmed.pop_front_if(|(end, _)| self.head + *end <= acknowledged)
        {
            self.confirmed = offset;
        }
        self.confirmed
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn what_is_written_to_a_peer_that_has_gone_has_not_arrived() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut host = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut guest, _) = listener.accept().unwrap();
        let mut acks = Acks::new(Socket::of(&guest), 0);

        acks.note(1, 1);
        guest.write_all(b"a head that is longer than a chunk\r\n1\r\na\r\n").unwrap();
        assert!(host.read(&mut [0; 100]).unwrap() > 0);
        drop(host);
        assert_eq!(guest.read(&mut [0]).unwrap(), 0);
        acks.note(1, 2);
        guest.write_all(b"1\r\nb\r\n").unwrap();
        assert_eq!(acks.confirmed(), 1);
    }
}
