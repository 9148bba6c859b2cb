//! The network options that the egress proxy carries out: `rules` and `egressProxy`.

use std::collections::{BTreeMap, BTreeSet};

use aenv_types::{Destination, Encrypted, HeaderTemplate, SocksProxy, SocksTls, is_domain};
use axum::http::uri::Authority;
use axum::http::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Error, Result};

const MAX_DOMAINS: usize = 64;
const MAX_HEADERS: usize = 20;
const MAX_NAME: usize = 64;
const MAX_VALUE: usize = 2048;
const MAX_SECRETS: usize = 32;
/// The most that SOCKS can carry.
const MAX_CREDENTIAL: usize = 255;
const MAX_ROOTS: usize = 8192;
/// These say where a request goes and where it ends.
const RESERVED: [&str; 6] = ["host", "content-length", "transfer-encoding", "connection", "upgrade", "te"];

pub(crate) type Encrypt<'a> = &'a dyn Fn(String) -> Encrypted;
pub(super) type Rules = BTreeMap<String, Vec<Rule>>;
type Headers = BTreeMap<Destination, BTreeMap<String, Encrypted>>;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rule {
    transform: Option<Transform>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Transform {
    /// Set on each HTTPS request. A value may have placeholders, such as `${e2b.secrets.NAME}`.
    headers: Option<BTreeMap<String, String>>,
}

pub(super) fn parse_rules(rules: Rules, encrypt: Encrypt<'_>) -> Result<Headers> {
    if rules.len() > MAX_DOMAINS {
        return Err(Error::invalid(format!(
            "rules is over the limit of {MAX_DOMAINS} domains: use wildcards"
        )));
    }
    let mut parsed = Headers::new();
    for (key, rules) in rules {
        let invalid = |cause: String| Error::invalid(format!("rules for {key:.200?}: {cause}"));
        let domain = key.parse().ok().filter(|it: &Destination| it.is_name() && it.port().is_none());
        let domain = domain
            .ok_or_else(|| invalid("write a domain, such as api.example.com or *.example.com".into()))?;
        let given = rules.into_iter().filter_map(|rule| rule.transform?.headers).flatten();
        let headers = check_headers(given.collect()).map_err(invalid)?;
        if parsed
            .insert(domain, headers.into_iter().map(|(name, value)| (name, encrypt(value))).collect())
            .is_some()
        {
            return Err(invalid("the domain comes twice: join its headers".into()));
        }
    }
    Ok(parsed)
}

/// An error never quotes a value.
fn check_headers(headers: Vec<(String, String)>) -> std::result::Result<Vec<(String, String)>, String> {
    let (mut names, mut secrets) = (BTreeSet::new(), BTreeSet::new());
    for (name, value) in &headers {
        let known = HeaderName::try_from(name).ok().filter(|_| name.len() <= MAX_NAME);
        let known = known.ok_or(format!("{name:.80?} is no header's name of up to {MAX_NAME} characters"))?;
        if RESERVED.contains(&known.as_str()) {
            return Err(format!("the header {name} cannot be set: leave it out"));
        } else if !names.insert(known.to_string()) {
            return Err(format!("the header {name} comes twice: give it once"));
        } else if value.len() > MAX_VALUE || HeaderValue::try_from(value.trim()).is_err() {
            return Err(format!("the value of {name} must be one line of up to {MAX_VALUE} bytes"));
        }
        let template = HeaderTemplate::parse(value).map_err(|cause| format!("{name}: {cause}"))?;
        secrets.extend(template.references().map(String::from));
    }
    if names.len() > MAX_HEADERS || secrets.len() > MAX_SECRETS {
        return Err(format!(
            "they are over the limit of {MAX_HEADERS} headers with {MAX_SECRETS} secrets: set fewer"
        ));
    }
    Ok(headers.into_iter().map(|(name, value)| (name, value.trim().into())).collect())
}

/// Leaves out the headers that have a random placeholder, because knowing one is what lets a guest use its secret.
pub(super) fn show_rules(headers: &Headers, decrypt: impl Fn(&Encrypted) -> Option<String>) -> Rules {
    let shown = |(name, value): (&String, &Encrypted)| {
        let value =
            decrypt(value).filter(|text| HeaderTemplate::parse(text).is_ok_and(|it| !it.is_randomized()))?;
        Some((name.clone(), value))
    };
    let rule = |headers: &BTreeMap<_, _>| Rule {
        transform: Some(Transform { headers: Some(headers.iter().filter_map(shown).collect()) }),
    };
    headers.iter().map(|(domain, headers)| (domain.to_string(), vec![rule(headers)])).collect()
}

/// A SOCKS5 proxy for all of the sandbox's TCP connections.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct EgressProxy {
    /// `HOST:PORT`
    address: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    username: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    password: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tls: Option<ProxyTls>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct ProxyTls {
    enabled: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    server_name: Option<String>,
    /// In PEM. It replaces the system's roots.
    #[serde(skip_serializing_if = "Option::is_none")]
    ca_cert: Option<String>,
}

impl EgressProxy {
    pub(super) fn parse(self, encrypt: Encrypt<'_>) -> Result<SocksProxy> {
        let invalid = |cause: &str| Error::invalid(format!("egressProxy: {cause}"));
        let address = self.address.trim().parse::<Authority>().ok().filter(|it| !it.as_str().contains('@'));
        let address = address
            .and_then(|it| Some((it.host().to_ascii_lowercase(), it.port_u16().filter(|port| *port > 0)?)));
        let (host, port) =
            address.ok_or_else(|| invalid("write its address as HOST:PORT, with no scheme or login"))?;
        let [username, password] =
            [self.username, self.password].map(|text| text.filter(|text| !text.is_empty()));
        if [&username, &password].into_iter().flatten().any(|text| text.len() > MAX_CREDENTIAL) {
            return Err(invalid("its username or password is over the limit of 255 bytes"));
        } else if username.is_some() != password.is_some() {
            return Err(invalid("SOCKS takes a username only with a password: give both, or neither"));
        }
        let tls = match self.tls {
            None | Some(ProxyTls { enabled: false, server_name: None, ca_cert: None }) => None,
            Some(ProxyTls { enabled: false, .. }) => {
                return Err(invalid("tls has settings, but is off: enable it"));
            }
            Some(ProxyTls { server_name, ca_cert, .. }) => Some(SocksTls { server_name, roots: ca_cert }),
        };
        if let Some(SocksTls { server_name, roots }) = &tls {
            if server_name
                .as_ref()
                .is_some_and(|name| !is_domain(name) && name.parse::<std::net::IpAddr>().is_err())
            {
                return Err(invalid("serverName is no host's name"));
            } else if roots
                .as_ref()
                .is_some_and(|pem| pem.len() > MAX_ROOTS || aenv_egress::parse_roots(pem).is_none())
            {
                return Err(invalid("caCert must be certificates in PEM, of up to 8192 bytes"));
            }
        }
        Ok(SocksProxy { host, port, username, password: password.map(encrypt), tls })
    }

    /// Leaves out the password and the roots.
    pub(super) fn of(SocksProxy { host, port, username, tls, .. }: &SocksProxy) -> Self {
        let tls = tls.as_ref().map(|tls| ProxyTls {
            enabled: true,
            server_name: tls.server_name.clone(),
            ca_cert: None,
        });
        Self { address: format!("{host}:{port}"), username: username.clone(), password: None, tls }
    }
}
