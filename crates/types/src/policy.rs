//! The egress policy: where a sandbox may connect to, which names it may resolve, and what happens on the way.

use std::collections::{BTreeMap, HashSet};
use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::{Destination, Targets};

/// E2B's guests use this resolver, so a program that allows it means that names should resolve.
const E2B_RESOLVER: Ipv4Addr = Ipv4Addr::new(8, 8, 8, 8);
const MAX_RESOLVED: usize = 1024;

/// A destination is reachable if it is allowed, or else if it is not denied.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub allow: Vec<Destination>,
    /// These name no port.
    pub deny: Vec<Destination>,
    /// The resolvers to ask in place of the host's, if a domain is allowed. With none, no name resolves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Vec<Ipv4Addr>>,
    /// The headers to set on HTTPS requests, by domain and then by name. A value may have placeholders for secrets.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<Destination, BTreeMap<String, Encrypted>>,
    /// All TCP connections go through it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub socks: Option<Box<SocksProxy>>,
}

/// Text that only the servers can read. A record has no secret in any other form, because it goes to the store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Encrypted(pub String);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SocksProxy {
    pub host: String,
    pub port: u16,
    pub username: Option<String>,
    pub password: Option<Encrypted>,
    pub tls: Option<SocksTls>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SocksTls {
    /// The name that its certificate must have, in place of its host.
    pub server_name: Option<String>,
    /// In PEM. These replace the system's roots.
    pub roots: Option<String>,
}

/// A policy as addresses, for the firewall.
#[derive(Clone, Default, PartialEq)]
pub struct Ranges {
    pub allowed: Targets,
    pub denied: Targets,
    /// Some names at these addresses may be reached and others not, so the proxy judges each connection.
    pub judged: Targets,
    /// Permitted connections to these pass through the proxy, which sets headers.
    pub with_headers: Targets,
    /// So do those to any address on the ports of HTTP and HTTPS, because a guest may know an address without a lookup.
    pub proxies_web: bool,
    /// So do all that use TCP.
    pub proxies_all: bool,
    /// Rules on domains work only if the sandbox's own resolver sees the answers.
    pub captures_dns: bool,
}

impl Ranges {
    /// Whether the firewall lets packets pass, as opposed to the proxy.
    pub fn permit(&self, target: SocketAddrV4) -> bool {
        self.allowed.contains(target) || !self.denied.contains(target)
    }
}

impl Policy {
    /// A DNS query can carry data out, so a policy that denies all addresses resolves only the names that it allows.
    pub fn may_resolve(&self, name: &str) -> bool {
        if let Some(servers) = self.resolvers() {
            return !servers.is_empty() && !self.denies(name);
        }
        let is_closed = Targets::of(&self.deny) == Targets::of(&[Destination::everywhere()])
            && !Targets::of(&self.allow).contains(SocketAddrV4::new(E2B_RESOLVER, 53));
        covers(&self.allow, name) || !(covers(&self.deny, name) || is_closed)
    }

    /// Whether an answer for `name` may contain a CNAME record that points to `alias`.
    pub fn may_follow(&self, name: &str, alias: &str) -> bool {
        covers(&self.allow, name) || !self.denies(alias)
    }

    pub fn resolvers(&self) -> Option<&[Ipv4Addr]> {
        self.dns_servers.as_deref().filter(|_| self.allow.iter().any(Destination::is_name))
    }

    fn denies(&self, name: &str) -> bool {
        covers(&self.deny, name) && !covers(&self.allow, name)
    }

    /// Whether an allowance or a header is for `name`.
    pub fn names(&self, name: &str) -> bool {
        covers(&self.allow, name) || self.headers_for(name).is_some()
    }

    pub fn has_domains(&self) -> bool {
        self.allow.iter().chain(&self.deny).any(Destination::is_name) || !self.headers.is_empty()
    }

    /// The domains to look up when the policy is set, because the guest may know their addresses without asking.
    pub fn domains_to_resolve(&self) -> impl Iterator<Item = &str> {
        let allowed = self.allow.iter().filter(|_| self.resolvers().is_some_and(<[_]>::is_empty));
        self.deny.iter().chain(allowed).filter_map(Destination::domain)
    }

    /// The key of [`Self::headers`] that applies: the name itself, or else the longest wildcard.
    pub fn headers_for(&self, name: &str) -> Option<&Destination> {
        self.headers
            .keys()
            .filter(|domain| domain.covers(name))
            .max_by_key(|domain| domain.matched_length(name))
    }

    /// Whether `target` may be reached whatever name a connection gives.
    pub fn admits_any_name(&self, target: SocketAddrV4) -> bool {
        let mut by_address = self.allowed_addresses();
        by_address
            .any(|(range, port)| range.contains(target.ip()) && port.is_none_or(|it| it == target.port()))
            || !self
                .deny
                .iter()
                .any(|rule| rule.is_name() || rule.range().is_some_and(|it| it.contains(target.ip())))
    }

    /// Judges a connection. `name` is its `Host` or its TLS server name, and `None` if it speaks another protocol.
    pub fn admits(&self, name: Option<&str>, target: SocketAddrV4, resolved: &Resolved) -> bool {
        let allows =
            |name: &str| self.allow.iter().any(|rule| rule.covers(name) && rule.has_port(target.port()));
        let names_there = || resolved.names_of(*target.ip());
        let is_allowed_there = names_there().any(allows);
        let is_denied_there = names_there().any(|name| covers(&self.deny, name));
        let is_open =
            !self.deny.iter().filter_map(Destination::range).any(|range| range.contains(target.ip()));
        self.admits_any_name(target)
            || match name {
                Some(name) if allows(name) => is_allowed_there || (is_open && !is_denied_there),
                Some(name) if covers(&self.deny, name) => false,
                Some(name) => is_open && (!is_denied_there || names_there().any(|known| known == name)),
                None => is_allowed_there || (is_open && !is_denied_there),
            }
    }

    /// Replaces each domain by the addresses that it has resolved to.
    pub fn ranges(&self, resolved: &Resolved) -> Ranges {
        let by_name = |rules: &[Destination]| {
            let each = |(name, address): &(String, Ipv4Addr)| {
                Vec::from_iter(
                    rules.iter().filter(|it| it.covers(name)).map(|it| ((*address).into(), it.port())),
                )
            };
            Vec::<(Ipv4Net, _)>::from_iter(resolved.0.iter().flat_map(each))
        };
        let [allowed_names, denied_names] = [by_name(&self.allow), by_name(&self.deny)];
        let denied_ranges = self.deny.iter().filter_map(Destination::range).map(|range| (range, None));
        let closed = Targets::from_iter(denied_ranges.clone());
        let denied = Targets::from_iter(denied_ranges.chain(denied_names));
        let open = Targets::from_iter(self.allowed_addresses());
        // A name that is not denied may share its address with one that is.
        let bystanders = resolved
            .0
            .iter()
            .filter(|(name, address)| !covers(&self.deny, name) && !closed.contains_host(*address));
        let judged = bystanders.map(|(_, address)| ((*address).into(), None)).chain(allowed_names.clone());
        let is_in_doubt =
            |(host, _): &(Ipv4Net, _)| denied.contains_host(host.addr()) && !open.contains_host(host.addr());
        Ranges {
            allowed: self.allowed_addresses().chain(allowed_names.clone()).collect(),
            judged: judged.filter(is_in_doubt).collect(),
            with_headers: by_name(&Vec::from_iter(self.headers.keys().cloned())).into_iter().collect(),
            proxies_web: self.deny.iter().any(Destination::is_name) || !self.headers.is_empty(),
            proxies_all: self.socks.is_some(),
            captures_dns: self.has_domains(),
            denied,
        }
    }

    fn allowed_addresses(&self) -> impl Iterator<Item = (Ipv4Net, Option<u16>)> {
        let resolvers = self.resolvers().into_iter().flatten().map(|server| ((*server).into(), None));
        self.allow.iter().filter_map(|rule| Some((rule.range()?, rule.port()))).chain(resolvers)
    }
}

fn covers(rules: &[Destination], name: &str) -> bool {
    rules.iter().any(|rule| rule.covers(name))
}

/// The addresses that names have resolved to. They never expire, because programs cache them longer than DNS allows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resolved(Vec<(String, Ipv4Addr)>);

impl Resolved {
    /// When the list is full, entries that no rule needs are dropped first, and those that a denial needs last.
    pub fn record(&mut self, name: &str, addresses: &[Ipv4Addr], policy: &Policy) {
        self.0.retain(|known| known.0 != name || !addresses.contains(&known.1));
        self.0.extend(addresses.iter().map(|address| (name.into(), *address)));
        if let Some(excess @ 1..) = self.0.len().checked_sub(MAX_RESOLVED) {
            self.0.sort_by_cached_key(|(name, _)| (policy.denies(name), policy.names(name)));
            self.0.drain(..excess);
        }
    }

    /// The latest comes first.
    pub fn names_of(&self, address: Ipv4Addr) -> impl Iterator<Item = &str> {
        self.0.iter().rev().filter(move |known| known.1 == address).map(|known| known.0.as_str())
    }

    pub fn needed_by(&self, policy: &Policy) -> Self {
        let denied = self.0.iter().filter(|(name, _)| covers(&policy.deny, name));
        let denied = HashSet::<_>::from_iter(denied.map(|(_, address)| address));
        Self(
            self.0
                .iter()
                .filter(|(name, address)| policy.names(name) || denied.contains(address))
                .cloned()
                .collect(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARED: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

    fn policy(allow: &[&str], deny: &[&str]) -> Policy {
        let parse = |rules: &[&str]| rules.iter().map(|rule| rule.parse().unwrap()).collect();
        Policy { allow: parse(allow), deny: parse(deny), ..Policy::default() }
    }

    #[test]
    fn a_closed_sandbox_resolves_only_what_it_may_reach() {
        let closed = policy(&["*.good.test", "exact.test"], &["0.0.0.0/1", "128.0.0.0/1"]);
        let names = ["a.b.good.test", "exact.test", "good.test", "notgood.test", "a.exact.test"];
        assert_eq!(names.map(|name| closed.may_resolve(name)), [true, true, false, false, false]);
        assert!(policy(&["8.8.8.8"], &["0.0.0.0/0"]).may_resolve("any.test"));

        let open = policy(&["but.bad.test"], &["*.bad.test", "8.8.8.8"]);
        assert_eq!(
            ["a.bad.test", "but.bad.test", "any.test"].map(|name| open.may_resolve(name)),
            [false, true, true]
        );
    }

    #[test]
    fn no_flood_of_lookups_lifts_a_denial() {
        let (policy, mut resolved) = (policy(&["*.good.test"], &["*.test"]), Resolved::default());
        let bad = Ipv4Addr::new(192, 0, 2, 1);
        resolved.record("bad.test", &[bad], &policy);
        for number in 0..1100 {
            resolved.record("a.good.test", &[Ipv4Addr::from_bits(number)], &policy);
        }
        assert_eq!(resolved.0.len(), MAX_RESOLVED);
        assert!(!policy.ranges(&resolved).permit(SocketAddrV4::new(bad, 80)));
    }

    #[test]
    fn sites_that_share_an_address_are_judged_apart() {
        let names = [Some("good.test"), Some("bad.test"), Some("other.test"), None];
        for (allow, deny, port, expected) in [
            (&["good.test"][..], &["0.0.0.0/0"][..], 443, [true, false, false, true]),
            (&["good.test:443"], &["0.0.0.0/0"], 80, [false; 4]),
            (&[], &["bad.test"], 443, [true, false, false, false]),
            (&["192.0.2.1:443"], &["bad.test"], 443, [true; 4]),
            (&[], &["bad.test", "192.0.2.0/24"], 443, [false; 4]),
        ] {
            let (policy, mut resolved) = (policy(allow, deny), Resolved::default());
            ["good.test", "bad.test"].iter().for_each(|name| resolved.record(name, &[SHARED], &policy));
            let (resolved, target) = (resolved.needed_by(&policy), SocketAddrV4::new(SHARED, port));
            assert_eq!(names.map(|name| policy.admits(name, target, &resolved)), expected, "{policy:?}");

            let ranges = policy.ranges(&resolved);
            let by_firewall = (!ranges.judged.contains(target)).then(|| [ranges.permit(target); 4]);
            assert!(by_firewall.is_none_or(|verdicts| verdicts == expected), "{policy:?}");
        }
    }

    #[test]
    fn the_most_exact_domain_gives_the_headers() {
        let domains =
            ["*.test", "*.a.test", "b.a.test"].map(|domain| (domain.parse().unwrap(), BTreeMap::new()));
        let policy = Policy { headers: domains.into(), ..Policy::default() };
        let chosen = ["b.a.test", "c.b.a.test", "a.test", "test"]
            .map(|name| Some(policy.headers_for(name)?.to_string()));
        assert_eq!(
            chosen.each_ref().map(Option::as_deref),
            [Some("b.a.test"), Some("*.a.test"), Some("*.test"), None]
        );
    }
}
