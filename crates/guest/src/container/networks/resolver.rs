//! The DNS server that a service has on its loopback, as under Docker. It knows the services that share a network with
//! that one, and passes other questions on.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4, TcpListener, UdpSocket};
use std::sync::Arc;

use aenv_guest_protocol::container::Spec;
use aenv_guest_protocol::dns::{PORT, Server, Transport, UPSTREAM_TIMEOUT, exchange};
use aenv_guest_protocol::link::GATEWAY;
use simple_dns::rdata::{PTR, RData};
use simple_dns::{CLASS, Name, Packet, PacketFlag, RCODE, ResourceRecord};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{Networks, nat};
use crate::error::Context;

/// Configurations name this address, so it must be Docker's.
pub(in crate::container) const RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);
const TTL: u32 = 600;
const TCP: u8 = 6;
const UDP: u8 = 17;

struct Resolver {
    networks: Arc<Networks>,
    key: String,
    links: BTreeMap<String, String>,
    /// A service that has no way out has none, or DNS would be one.
    upstreams: Vec<IpAddr>,
}

/// Listens in the calling thread's namespace, and asks the upstreams from the agent's.
pub(super) fn start(
    networks: Arc<Networks>,
    spec: &Spec,
    has_way_out: bool,
) -> io::Result<AbortOnDropHandle<()>> {
    // Port 53 stays free, because the service may be a DNS server itself.
    let (udp, tcp) = (UdpSocket::bind((RESOLVER, 0))?, TcpListener::bind((RESOLVER, 0))?);
    let ports = [(UDP, udp.local_addr()?.port()), (TCP, tcp.local_addr()?.port())];
    nat::redirect(SocketAddrV4::new(RESOLVER, PORT), ports)
        .context("redirect DNS (the kernel needs CONFIG_NFT_NAT)")?;
    let server = Server::new(udp, tcp)?;
    let mut upstreams = Vec::from_iter(spec.dns.servers.iter().filter_map(|server| server.parse().ok()));
    upstreams.extend(upstreams.is_empty().then_some(IpAddr::V4(GATEWAY.address)));
    upstreams.retain(|_| has_way_out);
    let links = spec.service.iter().flat_map(|service| service.links.clone()).collect();
    let resolver = Resolver { networks, key: spec.key.clone(), links, upstreams };
    let serving = async move { server.serve(|query, transport| resolver.answer(query, transport)).await };
    Ok(AbortOnDropHandle::new(tokio::spawn(serving)))
}

impl Resolver {
    async fn answer(&self, bytes: Vec<u8>, transport: Transport) -> Option<Vec<u8>> {
        let query = Packet::parse(&bytes).ok()?;
        let [question] = &query.questions[..] else { return None };
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());
        if let Some(records) = self.look_up(&question.qname.to_string()) {
            let wanted = records.into_iter().filter(|data| question.qtype == data.type_code().into());
            reply
                .answers
                .extend(wanted.map(|data| ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL, data)));
            return reply.build_bytes_vec_compressed().ok();
        }
        for upstream in &self.upstreams {
            if let Ok(Ok(answer)) =
                timeout(2 * UPSTREAM_TIMEOUT, exchange(*upstream, &bytes, transport)).await
            {
                return Some(answer);
            }
        }
        *reply.rcode_mut() = RCODE::ServerFailure;
        reply.build_bytes_vec().ok()
    }

    /// The first network that knows the name answers, so a neighbour on several networks has one address.
    fn look_up(&self, name: &str) -> Option<Vec<RData<'static>>> {
        let name = self.links.get(name).map_or(name, String::as_str);
        self.networks.neighbours(&self.key).into_iter().find_map(|(network, neighbours)| {
            let mut records = Vec::new();
            for (names, address) in neighbours {
                let in_full = |own: &String| format!("{own}.{network}");
                let [a, b, c, d] = address.octets();
                if names
                    .iter()
                    .any(|own| name.eq_ignore_ascii_case(own) || name.eq_ignore_ascii_case(&in_full(own)))
                {
                    records.push(RData::A(address.into()));
                } else if name.eq_ignore_ascii_case(&format!("{d}.{c}.{b}.{a}.in-addr.arpa")) {
                    records.push(RData::PTR(PTR(Name::new_unchecked(&in_full(names.first()?)).into_owned())));
                }
            }
            Some(records).filter(|records| !records.is_empty())
        })
    }
}
