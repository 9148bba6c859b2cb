//! The DNS server at a guest's gateway. It asks the host's resolvers from the host's namespace, so those may be on
//! loopback or in a range that the guest cannot reach.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use aenv_guest_protocol::dns::{MAX_AT_ONCE, PORT, Server, Transport, UPSTREAM_TIMEOUT, exchange};
use aenv_guest_protocol::link::GATEWAY;
use aenv_net::RateLimiter;
use aenv_types::is_domain;
use futures_util::{StreamExt, stream};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use crate::filter::Filter;

const MAX_RECORDS: usize = 256;

struct Resolver {
    filter: Arc<Filter>,
    /// Limits the lookups of all guests together.
    lookups: Arc<RateLimiter>,
    /// Gives this guest only one place in the limiter's queue, so that guests take turns.
    turn: Mutex<()>,
}

/// Binds the sockets at once, and answers queries for as long as the future is polled.
pub(crate) fn serve(filter: Arc<Filter>, lookups: Arc<RateLimiter>) -> io::Result<impl Future<Output = ()>> {
    let address = SocketAddr::from((GATEWAY.address, PORT));
    let bind = || Ok((std::net::UdpSocket::bind(address)?, std::net::TcpListener::bind(address)?));
    let (udp, tcp) = filter.namespace.enter(bind)?;
    let server = Server::new(udp, tcp)?;
    let resolver = Resolver { filter, lookups, turn: Mutex::new(()) };
    Ok(async move { server.serve(|query, transport| answer(&resolver, query, transport)).await })
}

async fn answer(resolver: &Resolver, query: Vec<u8>, transport: Transport) -> Option<Vec<u8>> {
    let query = Packet::parse(&query).ok()?;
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
    let refusal = || {
        resolver.filter.refusals.note(&name);
        failure(RCODE::NameError)
    };
    if !is_plain {
        return failure(RCODE::NameError);
    } else if !resolver.filter.rules.borrow().policy.may_resolve(&name) {
        return refusal();
    }
    let turn = resolver.turn.lock().await;
    resolver.lookups.wait().await;
    drop(turn);
    let own = resolver.filter.rules.borrow().resolvers.clone();
    let servers = own.map_or_else(hosts_resolvers, |own| own.into_iter().map(IpAddr::from).collect());
    let Some(mut reply) = ask(servers, question.clone(), transport).await else {
        return failure(RCODE::ServerFailure);
    };
    let Answer { aliases, addresses } = Answer::read(&reply);
    match resolver.filter.learn(&name, &aliases, &addresses).await {
        Ok(true) => {}
        Ok(false) => return refusal(),
        Err(error) => {
            tracing::error!("cannot update the firewall for {name}: {error}");
            return failure(RCODE::ServerFailure);
        }
    }
    reply[..2].copy_from_slice(&query.id().to_be_bytes());
    Some(reply)
}

/// Looks up names that rules have. A name that does not resolve in time gets no addresses, or is left out.
pub(crate) async fn resolve_all(names: Vec<String>) -> Vec<(String, Vec<Ipv4Addr>)> {
    let lookups = stream::iter(names).map(resolve).buffer_unordered(MAX_AT_ONCE);
    lookups.take_until(sleep(3 * UPSTREAM_TIMEOUT)).collect().await
}

async fn resolve(name: String) -> (String, Vec<Ipv4Addr>) {
    let question = Question::new(Name::new_unchecked(&name), TYPE::A.into(), CLASS::IN.into(), false);
    let reply = ask(hosts_resolvers(), question, Transport::Udp).await;
    if reply.is_none() {
        tracing::warn!("no resolver answers for {name}, so a rule on it holds only for the name");
    }
    (name, Answer::read(&reply.unwrap_or_default()).addresses)
}

#[derive(Default)]
struct Answer {
    /// The targets of the CNAME records.
    aliases: Vec<String>,
    addresses: Vec<Ipv4Addr>,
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

/// Only the question is forwarded, never anything else that a guest put in its query.
async fn ask(servers: Vec<IpAddr>, question: Question<'_>, transport: Transport) -> Option<Vec<u8>> {
    // The query gets a fresh ID, so that a guest cannot help anyone to forge the answer.
    let mut id = [0; 2];
    getrandom::fill(&mut id).ok()?;
    let mut query = Packet::new_query(u16::from_be_bytes(id));
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(question);
    let query = query.build_bytes_vec().ok()?;

    for server in servers {
        if let Ok(Ok(reply)) = timeout(UPSTREAM_TIMEOUT, exchange(server, &query, transport)).await
            && reply.starts_with(&id)
            && matches!(simple_dns::header_buffer::rcode(&reply), Ok(RCODE::NoError | RCODE::NameError))
        {
            return Some(reply);
        }
    }
    None
}

/// The file is read each time, because DHCP and VPNs change it.
fn hosts_resolvers() -> Vec<IpAddr> {
    nameservers(&std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default())
}

/// Reads `resolv.conf` as the C library does: the first three servers count, and the default is this host.
fn nameservers(configuration: &str) -> Vec<IpAddr> {
    let address =
        |line: &str| line.trim().strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    let servers: Vec<_> = configuration.lines().filter_map(address).take(3).collect();
    if servers.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { servers }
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
