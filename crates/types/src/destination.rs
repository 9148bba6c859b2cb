//! What an egress rule names: an address, a range or a domain, on one port or on all.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::str::FromStr;

use derive_more::Display;
use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

/// It can only be made by parsing, so no user's text reaches the firewall.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Destination {
    kind: Kind,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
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
        Self { kind: Kind::Range(Ipv4Net::default().into()), port: None }
    }

    pub fn is_ipv6(&self) -> bool {
        matches!(self.kind, Kind::Address(IpAddr::V6(_)) | Kind::Range(IpNet::V6(_)))
    }

    /// Whether it is a domain or a wildcard.
    pub fn is_name(&self) -> bool {
        matches!(self.kind, Kind::Domain(_) | Kind::Subdomains(_))
    }

    pub fn port(&self) -> Option<u16> {
        self.port
    }

    pub fn range(&self) -> Option<Ipv4Net> {
        match self.kind {
            Kind::Address(IpAddr::V4(address)) => Some(address.into()),
            Kind::Range(IpNet::V4(range)) => Some(range.trunc()),
            _ => None,
        }
    }

    /// Its name, unless it is a wildcard.
    pub fn domain(&self) -> Option<&str> {
        if let Kind::Domain(domain) = &self.kind { Some(domain) } else { None }
    }

    /// How many characters of `name` it spells out, if it covers that name.
    pub fn matched_length(&self, name: &str) -> Option<usize> {
        match &self.kind {
            Kind::Domain(domain) if name == domain => Some(domain.len()),
            Kind::Subdomains(suffix) if name.ends_with(suffix) => Some(suffix.len()),
            _ => None,
        }
    }

    pub(crate) fn covers(&self, name: &str) -> bool {
        self.matched_length(name).is_some()
    }

    pub(crate) fn has_port(&self, port: u16) -> bool {
        self.port.is_none_or(|own| own == port)
    }
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || {
            format!(
                "{text:.300?} is no destination: write 192.0.2.1, 192.0.2.0/24, example.com, *.example.com or \
                 example.com:443, with no scheme or path"
            )
        };
        let tidy = text.trim().to_ascii_lowercase();
        // An IPv6 address has more than one colon.
        let (host, port) = match tidy.split_once(':').filter(|(_, port)| !port.contains(':')) {
            Some((host, port)) => {
                (host, Some(port.parse().ok().filter(|port| *port > 0).ok_or_else(malformed)?))
            }
            None => (&tidy[..], None),
        };
        let name = host.strip_suffix('.').unwrap_or(host);
        let kind = match (host.parse(), host.parse(), name.strip_prefix("*.")) {
            (Ok(address), ..) => Kind::Address(address),
            (_, Ok(range), _) => Kind::Range(range),
            (.., Some(parent)) if is_domain(parent) => Kind::Subdomains(format!(".{parent}")),
            (.., None) if is_domain(name) => Kind::Domain(name.into()),
            _ => return Err(malformed()),
        };
        Ok(Self { kind, port })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.kind)?;
        self.port.map_or(Ok(()), |port| write!(formatter, ":{port}"))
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

/// Ranges of addresses, by the port that they are limited to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Targets(Vec<(Option<u16>, Vec<Ipv4Net>)>);

impl Targets {
    /// Leaves the domains out.
    pub fn of(rules: &[Destination]) -> Self {
        rules.iter().filter_map(|rule| Some((rule.range()?, rule.port))).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn by_port(&self) -> &[(Option<u16>, Vec<Ipv4Net>)] {
        &self.0
    }

    pub fn contains(&self, target: SocketAddrV4) -> bool {
        let mut on_port = self.0.iter().filter(|(port, _)| port.is_none_or(|port| port == target.port()));
        on_port.any(|(_, ranges)| ranges.iter().any(|range| range.contains(target.ip())))
    }

    /// Whether it has the address on every port.
    pub(crate) fn contains_host(&self, address: Ipv4Addr) -> bool {
        self.contains(SocketAddrV4::new(address, 0))
    }
}

impl FromIterator<(Ipv4Net, Option<u16>)> for Targets {
    fn from_iter<I: IntoIterator<Item = (Ipv4Net, Option<u16>)>>(targets: I) -> Self {
        let mut by_port = BTreeMap::<_, Vec<_>>::new();
        targets.into_iter().for_each(|(range, port)| by_port.entry(port).or_default().push(range));
        Self(by_port.into_iter().map(|(port, ranges)| (port, Ipv4Net::aggregate(&ranges))).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_destinations_parse() {
        for (text, tidy) in [
            (" Example.COM. ", "example.com"),
            ("*.A_b.c:443", "*.a_b.c:443"),
            ("10.0.0.0/8:80", "10.0.0.0/8:80"),
            ("::/0", "::/0"),
        ] {
            assert_eq!(text.parse::<Destination>().unwrap().to_string(), tidy);
        }
        for text in [
            "",
            "*",
            "a.*.b",
            "1.2.3",
            "1.2.3.4/33",
            "a:0",
            "a:65536",
            "a:",
            ":80",
            "http://a",
            "a b",
            "a }; flush ruleset",
            "a..b",
        ] {
            assert!(text.parse::<Destination>().is_err(), "{text}");
        }
    }
}
