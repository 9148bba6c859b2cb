//! What root in a guest can do: stop the agent, and answer the host in its place.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

const AGENT_PORT: u16 = 49983;

/// `manner` is `garbage`, `endless` or `silent`.
pub(crate) fn answer_as_agent(manner: &str) -> io::Result<()> {
    let agent = pidfd_open(Pid::INIT, PidfdFlags::empty())?;
    let sockets = (0..64).flat_map(|number| pidfd_getfd(&agent, number, PidfdGetfdFlags::empty()));
    let listener = sockets.map(TcpStream::from).find(|socket| {
        socket.local_addr().is_ok_and(|address| address.port() == AGENT_PORT) && socket.peer_addr().is_err()
    });
    let listener = TcpListener::from(std::os::fd::OwnedFd::from(listener.ok_or(io::ErrorKind::NotFound)?));
    fs::create_dir("/sys/fs/cgroup/agent")?;
    fs::write("/sys/fs/cgroup/agent/cgroup.procs", "1")?;
    fs::write("/sys/fs/cgroup/agent/cgroup.freeze", "1")?;
    listener.set_nonblocking(false)?;
    std::thread::scope(|scope| {
        for host in listener.incoming().flatten() {
            scope.spawn(move || answer(host, manner));
        }
    });
    Ok(())
}

fn answer(mut host: TcpStream, manner: &str) -> io::Result<()> {
    let _ = host.read(&mut [0; 64 << 10])?;
    match manner {
        "garbage" => host.write_all(&crate::noise(4096, 1)),
        "endless" => {
            host.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            io::copy(&mut io::repeat(b'['), &mut host).map(drop)
        }
        _ => io::copy(&mut host, &mut io::sink()).map(drop),
    }
}
