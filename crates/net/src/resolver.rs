//! The DNS server at a guest's gateway. It asks the host's resolvers from the host's namespace, so those may be on
//! loopback or in a range that the guest cannot reach.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use aenv_guest_protocol::link::GATEWAY;
use aenv_types::is_domain;
use futures_util::{StreamExt, stream};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::timeout;

use crate::egress::Filter;

const PORT: u16 = 53;
pub(crate) const MAX_AT_ONCE: usize = 32;
/// For each of the host's resolvers.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(3);
const IDLE_CONNECTION: Duration = Duration::from_secs(30);
/// The parser follows any number of compression pointers, so a long message could keep it busy.
const MAX_QUERY: usize = 512;
const MAX_RECORDS: usize = 256;

#[derive(Clone, Copy)]
enum Transport {
    Udp,
    Tcp,
}

/// Listens at once, and answers for as long as the future is polled.
pub(crate) fn serve(filter: Arc<Filter>) -> io::Result<impl Future<Output = ()>> {
    let address = SocketAddr::from((GATEWAY.address, PORT));
    let (udp, tcp) = filter
        .namespace
        .enter(|| Ok((std::net::UdpSocket::bind(address)?, std::net::TcpListener::bind(address)?)))?;
    udp.set_nonblocking(true)?;
    tcp.set_nonblocking(true)?;
    let (udp, tcp) = (UdpSocket::from_std(udp)?, TcpListener::from_std(tcp)?);
    Ok(async move {
        tokio::join!(serve_datagrams(&filter, &udp), serve_streams(&filter, &tcp));
    })
}

async fn serve_datagrams(filter: &Filter, socket: &UdpSocket) {
    let queries = stream::repeat(()).then(|()| async {
        let mut query = Vec::with_capacity(MAX_QUERY);
        socket.recv_buf_from(&mut query).await.map(|(_, asker)| (query, asker))
    });
    let reply = |received: io::Result<(Vec<u8>, SocketAddr)>| async move {
        if let Ok((query, asker)) = received
            && let Some(answer) = answer(filter, &query, Transport::Udp).await
        {
            let _ = socket.send_to(&answer, asker).await;
        }
    };
    queries.for_each_concurrent(MAX_AT_ONCE, reply).await;
}

async fn serve_streams(filter: &Filter, listener: &TcpListener) {
    let converse = |accepted: io::Result<(TcpStream, SocketAddr)>| async move {
        let Ok((mut stream, _)) = accepted else { return tokio::time::sleep(TIMEOUT).await };
        // A socket that waited for a stopped guest's goodbye would keep the namespace.
        let _ = stream.set_zero_linger();
        while let Ok(Ok(query)) = timeout(IDLE_CONNECTION, read_message(&mut stream)).await
            && let Some(answer) = answer(filter, &query, Transport::Tcp).await
            && write_message(&mut stream, &answer).await.is_ok()
        {}
    };
    stream::repeat(()).then(|()| listener.accept()).for_each_concurrent(MAX_AT_ONCE, converse).await;
}

async fn answer(filter: &Filter, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
    let query = Packet::parse(&query[..query.len().min(MAX_QUERY)]).ok()?;
    let [question] = &query.questions[..] else { return None };
    let failure = |code| {
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());
        *reply.rcode_mut() = code;
        reply.build_bytes_vec().ok()
    };
    let name = question.qname.to_string().to_ascii_lowercase();
    // A dot within a label would make a name look like another's subdomain.
    let is_plain = is_domain(&name) && name.split('.').count() == question.qname.get_labels().len();
    if !is_plain || !filter.resolves(&name).await {
        return failure(RCODE::NameError);
    }
    filter.wait_to_look_up().await;
    let Some(mut reply) = ask_host(question.clone(), transport).await else {
        return failure(RCODE::ServerFailure);
    };
    match filter.learn(&name, &Answer::read(&reply)).await {
        Ok(true) => {}
        Ok(false) => return failure(RCODE::NameError),
        Err(error) => {
            tracing::error!("cannot open the way to {name}: {error}");
            return failure(RCODE::ServerFailure);
        }
    }
    reply[..2].copy_from_slice(&query.id().to_be_bytes());
    Some(reply)
}

/// Nothing, if the name does not resolve.
pub(crate) async fn addresses_of(name: &str) -> Vec<Ipv4Addr> {
    let question = Question::new(Name::new_unchecked(name), TYPE::A.into(), CLASS::IN.into(), false);
    let reply = ask_host(question, Transport::Udp).await;
    if reply.is_none() {
        tracing::warn!("no resolver answers for {name}, so a rule that denies it holds only for the name");
    }
    Answer::read(&reply.unwrap_or_default()).addresses
}

#[derive(Default)]
pub(crate) struct Answer {
    /// The names that the one asked for led through.
    pub(crate) aliases: Vec<String>,
    pub(crate) addresses: Vec<Ipv4Addr>,
}

impl Answer {
    fn read(reply: &[u8]) -> Self {
        let mut answer = Self::default();
        for record in Packet::parse(reply).iter().flat_map(|reply| &reply.answers).take(MAX_RECORDS) {
            match &record.rdata {
                RData::A(record) => answer.addresses.push(record.address.into()),
                RData::CNAME(alias) => answer.aliases.push(alias.to_string().to_ascii_lowercase()),
                _ => {}
            }
        }
        answer
    }
}

/// Only the question leaves: whatever else a guest put in its query stays here.
async fn ask_host(question: Question<'_>, transport: Transport) -> Option<Vec<u8>> {
    // The ID is ours, so that a guest cannot help anyone to forge the answer.
    let mut id = [0; 2];
    rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty()).ok()?;
    let mut query = Packet::new_query(u16::from_be_bytes(id));
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(question);
    let query = query.build_bytes_vec().ok()?;

    // Read each time, because DHCP and VPNs change it.
    for server in nameservers(&std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default()) {
        if let Ok(Ok(reply)) = timeout(TIMEOUT, exchange((server, PORT).into(), &query, transport)).await
            && reply.starts_with(&id)
            && matches!(simple_dns::header_buffer::rcode(&reply), Ok(RCODE::NoError | RCODE::NameError))
        {
            return Some(reply);
        }
    }
    None
}

/// As the C library reads them: the first three, or else this host.
fn nameservers(configuration: &str) -> Vec<IpAddr> {
    let address =
        |line: &str| line.trim().strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    let servers: Vec<_> = configuration.lines().filter_map(address).take(3).collect();
    if servers.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { servers }
}

async fn exchange(server: SocketAddr, query: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
    match transport {
        Transport::Udp => {
            let any: IpAddr =
                if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            let (socket, mut reply) = (UdpSocket::bind((any, 0)).await?, Vec::with_capacity(4096));
            socket.connect(server).await?;
            socket.send(query).await?;
            socket.recv_buf(&mut reply).await.map(|_| reply)
        }
        Transport::Tcp => {
            let mut stream = TcpStream::connect(server).await?;
            write_message(&mut stream, query).await?;
            read_message(&mut stream).await
        }
    }
}

async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_resolvers_are_read_as_people_write_them() {
        let servers = nameservers(
            "# nameserver 192.0.2.9\r\nsearch a\r\n nameserver\t127.0.0.53 # stub\r\nnameserver ::1",
        );
        assert_eq!(servers.iter().map(IpAddr::to_string).collect::<Vec<_>>(), ["127.0.0.53", "::1"]);
        assert_eq!(nameservers(""), [Ipv4Addr::LOCALHOST]);
    }
}
