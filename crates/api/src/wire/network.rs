//! Network options. One that aenv lacks or does not know is refused, because ignoring it could leave a way open.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use aenv_control::NetworkRequest;
use aenv_guest_protocol::AGENT_PORT;
use aenv_types::{Destination, Egress, Policy, Settings};
use axum::http::uri::Authority;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::interception::{EgressProxy, Encrypt, Rule, parse_rules, show_rules};
use super::options::{Version, refuse_unsupported};
use crate::{Caller, Error, Result};

const MAX_RULES: usize = 1000;
const MAX_MASK: usize = 255;
const MAX_RESOLVERS: usize = 10;
const MAX_HTTPS_PORTS: usize = 128;

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NetworkOptions {
    /// Addresses, ranges and domains, such as `*.example.com`, each with a port or not. These win over `denyOut`.
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deny_out: Option<Vec<String>>,
    /// If false, the sandbox's ports need its traffic token.
    allow_public_traffic: Option<bool>,
    /// If false, services that listen only on loopback cannot be reached.
    expose_localhost_ports: Option<bool>,
    /// The `Host` that services see. `${PORT}` stands for the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    mask_request_host: Option<String>,
    /// The ports whose services speak TLS. Their certificates are not checked.
    #[serde(skip_serializing_if = "Option::is_none")]
    https_ports: Option<Vec<u16>>,
    /// By domain.
    #[serde(skip_serializing_if = "Option::is_none")]
    rules: Option<BTreeMap<String, Vec<Rule>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    egress_proxy: Option<EgressProxy>,
    /// The resolvers to ask while `allowOut` has a domain. With an empty list, no name resolves.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<String>>)]
    dns_servers: Option<Vec<Ipv4Addr>>,
    #[serde(flatten)]
    #[schema(ignore)]
    others: BTreeMap<String, Value>,
}

impl NetworkOptions {
    /// The clients that use `Version::V1` fill in defaults, which must not open what a snapshot has closed. They always
    /// send `allow_internet_access: true`, and Python's adds `allowPublicTraffic: true` to any other network option.
    pub(crate) fn parse(
        self,
        has_internet: Option<bool>,
        version: Version,
        encrypt: Encrypt<'_>,
    ) -> Result<NetworkRequest> {
        let has_others = self.allow_out.is_some()
            || self.deny_out.is_some()
            || self.mask_request_host.is_some()
            || self.https_ports.is_some()
            || self.rules.is_some()
            || self.egress_proxy.is_some()
            || self.dns_servers.is_some()
            || !self.others.is_empty();
        let is_said = |allows: &bool| !allows || version == Version::V2;
        let is_host = |mask: &String| {
            mask.len() <= MAX_MASK && mask.replace("${PORT}", "1").parse::<Authority>().is_ok()
        };
        if !self.mask_request_host.as_ref().filter(|mask| !mask.is_empty()).is_none_or(is_host) {
            return Err(Error::invalid(format!(
                "maskRequestHost is no host of up to {MAX_MASK} bytes: write one like localhost:${{PORT}}"
            )));
        }
        let are_ports = |ports: &Vec<u16>| {
            ports.len() <= MAX_HTTPS_PORTS && !ports.iter().any(|it| [0, AGENT_PORT].contains(it))
        };
        if !self.https_ports.as_ref().is_none_or(are_ports) {
            return Err(Error::invalid(format!(
                "httpsPorts must be at most {MAX_HTTPS_PORTS} ports, other than 0 and the agent's {AGENT_PORT}"
            )));
        }
        let is_public = self.allow_public_traffic.filter(|allows| is_said(allows) || !has_others);
        let Self { allow_out, deny_out, rules, egress_proxy, dns_servers, others, .. } = self;
        Ok(NetworkRequest {
            is_private: is_public.map(|is_public| !is_public),
            hides_loopback: self.expose_localhost_ports.map(|exposes| !exposes),
            host_mask: self.mask_request_host,
            https_ports: self.https_ports,
            replaces_headers: rules.is_some(),
            replaces_allowed: allow_out.is_some(),
            replaces_egress: deny_out.is_some() || has_internet.as_ref().is_some_and(is_said),
            egress: NetworkUpdate {
                allow_out,
                deny_out,
                has_internet,
                rules,
                egress_proxy,
                dns_servers,
                others,
            }
            .parse(encrypt)?,
        })
    }

    pub(crate) fn of(Settings { ingress, egress, .. }: &Settings) -> Self {
        let texts = |rules: &[Destination]| {
            (!rules.is_empty()).then(|| rules.iter().map(ToString::to_string).collect())
        };
        Self {
            allow_out: texts(&egress.rules.allow),
            deny_out: texts(&egress.rules.deny),
            allow_public_traffic: Some(!ingress.is_private),
            expose_localhost_ports: Some(!ingress.hides_loopback),
            mask_request_host: ingress.host_mask.clone(),
            https_ports: Some(ingress.https_ports.clone()).filter(|ports| !ports.is_empty()),
            rules: None,
            egress_proxy: egress.rules.socks.as_deref().map(EgressProxy::of),
            dns_servers: egress.rules.dns_servers.clone(),
            others: BTreeMap::new(),
        }
    }

    pub(crate) fn with_rules(self, settings: &Settings, caller: &Caller) -> Self {
        let rules = show_rules(&settings.egress.rules.headers, |text| caller.decrypt(text));
        Self { rules: Some(rules).filter(|rules| !rules.is_empty()), ..self }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NetworkUpdate {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    /// If false, everything is denied that is not allowed.
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess")]
    has_internet: Option<bool>,
    rules: Option<BTreeMap<String, Vec<Rule>>>,
    egress_proxy: Option<EgressProxy>,
    #[schema(value_type = Option<Vec<String>>)]
    dns_servers: Option<Vec<Ipv4Addr>>,
    #[serde(flatten)]
    #[schema(ignore)]
    others: BTreeMap<String, Value>,
}

impl NetworkUpdate {
    pub(crate) fn parse(self, encrypt: Encrypt<'_>) -> Result<Egress> {
        for (option, value) in &self.others {
            let is_asked = !value.is_null() && (option != "httpsPorts" || *value != Value::Array(Vec::new()));
            refuse_unsupported(&format!("the network option {option:?} here"), is_asked)?;
        }
        let allow = destinations("allowOut", self.allow_out)?;
        let deny = destinations("denyOut", self.deny_out)?;
        let allows_ipv6 = allow.iter().any(Destination::is_ipv6);
        refuse_unsupported("IPv6 in allowOut, since sandboxes have none", allows_ipv6)?;
        if deny.iter().any(|rule| rule.port().is_some()) {
            return Err(Error::invalid(
                "denyOut takes no port: deny the host, and name its other ports in allowOut",
            ));
        } else if self.dns_servers.as_ref().is_some_and(|servers| servers.len() > MAX_RESOLVERS) {
            return Err(Error::invalid(format!("dnsServers is over the limit of {MAX_RESOLVERS} addresses")));
        }
        let rules = Policy {
            allow,
            deny,
            dns_servers: self.dns_servers,
            headers: parse_rules(self.rules.unwrap_or_default(), encrypt)?,
            socks: self.egress_proxy.map(|proxy| proxy.parse(encrypt)).transpose()?.map(Box::new),
        };
        Ok(Egress { rules, has_internet: self.has_internet, ..Egress::default() })
    }
}

fn destinations(field: &str, texts: Option<Vec<String>>) -> Result<Vec<Destination>> {
    let texts = texts.unwrap_or_default();
    if texts.len() > MAX_RULES {
        return Err(Error::invalid(format!(
            "{field} is over the limit of {MAX_RULES} entries: use ranges and wildcards"
        )));
    }
    let invalid = |error| Error::invalid(format!("{field}: {error}"));
    texts.iter().map(|text| text.parse::<Destination>().map_err(invalid)).collect()
}

#[cfg(test)]
mod tests {
    use aenv_types::NetworkRules;
    use serde_json::json;

    use super::*;

    fn rules(
        network: Value,
        has_internet: Option<bool>,
        version: Version,
        of: &NetworkRules,
    ) -> NetworkRules {
        let options: NetworkOptions = serde_json::from_value(network).unwrap();
        options.parse(has_internet, version, &aenv_types::Encrypted).unwrap().over(of.clone())
    }

    #[test]
    fn a_create_changes_only_the_rules_that_its_user_names() {
        use Version::{V1, V2};
        let network = json!({"allowPublicTraffic": false, "allowOut": ["a.test"], "maskRequestHost": "m"});
        let closed = rules(network, Some(false), V2, &NetworkRules::default());
        assert_eq!(rules(json!({}), None, V2, &closed), closed);
        assert_eq!(rules(json!({}), Some(true), V1, &closed), closed);

        for (network, has_internet, version, expected) in [
            (json!({}), Some(true), V2, "private, allows [], denies []"),
            (json!({}), Some(false), V1, "private, allows [], denies [0.0.0.0/0]"),
            (json!({"denyOut": []}), Some(true), V1, "private, allows [], denies []"),
            (json!({"allowOut": ["b.test"]}), None, V2, "private, allows [b.test], denies [0.0.0.0/0]"),
            (
                json!({"allowPublicTraffic": true}),
                Some(true),
                V1,
                "public, allows [a.test], denies [0.0.0.0/0]",
            ),
            (json!({"allowPublicTraffic": true, "denyOut": []}), None, V1, "private, allows [], denies []"),
            (json!({"allowPublicTraffic": true, "denyOut": []}), None, V2, "public, allows [], denies []"),
        ] {
            let NetworkRules { ingress, egress } = rules(network, has_internet, version, &closed);
            let list = |rules: Vec<Destination>| rules.iter().map(ToString::to_string).collect::<String>();
            let Policy { allow, deny, .. } = egress.policy();
            let ports = if ingress.is_private { "private" } else { "public" };
            assert_eq!(format!("{ports}, allows [{}], denies [{}]", list(allow), list(deny)), expected);
        }
        assert_eq!(rules(json!({"maskRequestHost": ""}), None, V2, &closed).ingress.host_mask, None);
    }
}
