//! The egress policy: where a sandbox may connect to, and which names it may resolve.

use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use derive_more::Display;
use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

/// E2B's guests use this resolver, so a program that allows it means that names should resolve.
const E2B_RESOLVER: Ipv4Addr = Ipv4Addr::new(8, 8, 8, 8);
const MAX_RESOLVED: usize = 1024;

/// An address, range or domain in a rule. It can only be made by parsing, so no user's text reaches the firewall.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Display)]
#[serde(try_from = "String", into = "String")]
pub struct Destination(Kind);

#[derive(Clone, Debug, PartialEq, Display)]
enum Kind {
    Address(IpAddr),
    Range(IpNet),
    Domain(String),
    /// `*.example.com`, stored as `.example.com`. It matches subdomains at any depth, but not `example.com`.
    #[display("*{_0}")]
    Subdomains(String),
}

impl Destination {
    pub fn everywhere() -> Self {
        Self(Kind::Range(Ipv4Net::default().into()))
    }

    pub fn is_ipv6(&self) -> bool {
        matches!(self.0, Kind::Address(IpAddr::V6(_)) | Kind::Range(IpNet::V6(_)))
    }

    pub fn range(&self) -> Option<Ipv4Net> {
        match self.0 {
            Kind::Address(IpAddr::V4(address)) => Some(address.into()),
            Kind::Range(IpNet::V4(range)) => Some(range.trunc()),
            _ => None,
        }
    }

    fn covers(&self, name: &str) -> bool {
        match &self.0 {
            Kind::Domain(domain) => name == domain,
            Kind::Subdomains(suffix) => name.ends_with(suffix),
            Kind::Address(_) | Kind::Range(_) => false,
        }
    }
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let tidy = text.trim().to_ascii_lowercase();
        let name = tidy.strip_suffix('.').unwrap_or(&tidy);
        Ok(Self(match (tidy.parse(), tidy.parse(), name.strip_prefix("*.")) {
            (Ok(address), ..) => Kind::Address(address),
            (_, Ok(range), _) => Kind::Range(range),
            (.., Some(parent)) if is_domain(parent) => Kind::Subdomains(format!(".{parent}")),
            (.., None) if is_domain(name) => Kind::Domain(name.into()),
            _ => {
                return Err(format!(
                    "{text:.300?} is no destination: write 192.0.2.1, 192.0.2.0/24, example.com or *.example.com, \
                     with no scheme or port"
                ));
            }
        }))
    }
}

pub fn is_domain(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..64).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    // A last label of digits is a mistyped address.
    let is_numeric =
        name.rsplit('.').next().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit()));
    name.len() < 254 && name.split('.').all(is_label) && !is_numeric
}

impl TryFrom<String> for Destination {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Destination> for String {
    fn from(destination: Destination) -> Self {
        destination.to_string()
    }
}

/// A destination is reachable if it is allowed, or else if it is not denied.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub allow: Vec<Destination>,
    pub deny: Vec<Destination>,
}

impl Policy {
    /// A DNS query can carry data out, so a policy that denies all addresses resolves only the names that it allows.
    pub fn may_resolve(&self, name: &str) -> bool {
        let ranges = self.ranges(&Resolved::default());
        let is_closed = ranges.denied == [Ipv4Net::default()] && !ranges.permit(E2B_RESOLVER);
        covers(&self.allow, name) || !(covers(&self.deny, name) || is_closed)
    }

    /// Whether an answer for `name` may contain a CNAME record that points to `alias`.
    pub fn may_follow(&self, name: &str, alias: &str) -> bool {
        covers(&self.allow, name) || !self.denies(alias)
    }

    fn denies(&self, name: &str) -> bool {
        covers(&self.deny, name) && !covers(&self.allow, name)
    }

    pub fn has_domains(&self) -> bool {
        let mut rules = self.allow.iter().chain(&self.deny);
        rules.any(|rule| matches!(rule.0, Kind::Domain(_) | Kind::Subdomains(_)))
    }

    pub fn denied_domains(&self) -> impl Iterator<Item = &str> {
        self.deny.iter().filter_map(|rule| match &rule.0 {
            Kind::Domain(domain) => Some(domain.as_str()),
            _ => None,
        })
    }

    /// The policy as address ranges, with each domain replaced by the addresses that it has resolved to.
    pub fn ranges(&self, resolved: &Resolved) -> Ranges {
        let ranges = |rules: &[Destination]| {
            let covered = resolved.0.iter().filter(|(name, _)| covers(rules, name));
            let named = covered.map(|(_, address)| (*address).into());
            Ipv4Net::aggregate(&rules.iter().filter_map(Destination::range).chain(named).collect())
        };
        Ranges { allowed: ranges(&self.allow), denied: ranges(&self.deny) }
    }
}

fn covers(rules: &[Destination], name: &str) -> bool {
    rules.iter().any(|rule| rule.covers(name))
}

#[derive(Clone, PartialEq)]
pub struct Ranges {
    pub allowed: Vec<Ipv4Net>,
    pub denied: Vec<Ipv4Net>,
}

impl Ranges {
    pub fn permit(&self, address: Ipv4Addr) -> bool {
        let holds = |ranges: &[Ipv4Net]| ranges.iter().any(|range| range.contains(&address));
        holds(&self.allowed) || !holds(&self.denied)
    }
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
            self.0.sort_by_cached_key(|(name, _)| (policy.denies(name), covers(&policy.allow, name)));
            self.0.drain(..excess);
        }
    }

    pub fn needed_by(&self, policy: &Policy) -> Self {
        let is_needed = |name| covers(&policy.allow, name) || covers(&policy.deny, name);
        Self(self.0.iter().filter(|(name, _)| is_needed(name)).cloned().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(allow: &[&str], deny: &[&str]) -> Policy {
        let parse = |rules: &[&str]| rules.iter().map(|rule| rule.parse().unwrap()).collect();
        Policy { allow: parse(allow), deny: parse(deny) }
    }

    #[test]
    fn only_destinations_parse() {
        for (text, tidy) in [(" Example.COM. ", "example.com"), ("*.A_b.c", "*.a_b.c"), ("::/0", "::/0")] {
            assert_eq!(text.parse::<Destination>().unwrap().to_string(), tidy);
        }
        for text in
            ["", "*", "a.*.b", "1.2.3", "1.2.3.4/33", "a:80", "http://a", "a b", "a }; flush ruleset", "a..b"]
        {
            assert!(text.parse::<Destination>().is_err(), "{text}");
        }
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
        assert!(!policy.ranges(&resolved).permit(bad));
    }
}
