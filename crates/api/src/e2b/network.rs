//! Network options. One that aenv lacks or does not know is refused, because ignoring it could leave a way open.

use std::collections::BTreeMap;

use aenv_catalog::{Egress, Ingress, Settings};
use aenv_net::{Destination, Policy};
use axum::http::StatusCode;
use axum::http::uri::Authority;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::options::{is_set, refuse_unsupported};
use crate::extract::{Body, SandboxId};
use crate::{Caller, Error, Result};

const MOST_RULES: usize = 1000;
const LONGEST_MASK: usize = 255;
/// When these are empty, what they ask for holds already.
const LACKING: [&str; 4] = ["dnsServers", "egressProxy", "httpsPorts", "rules"];

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct NetworkOptions {
    /// Addresses, ranges and domains, such as `*.example.com`. These win over `denyOut`.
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
    #[serde(flatten)]
    #[schema(ignore)]
    others: BTreeMap<String, Value>,
}

impl NetworkOptions {
    pub(super) fn parse(self, has_internet: Option<bool>) -> Result<(Ingress, Egress)> {
        let host_mask = self.mask_request_host.filter(|mask| !mask.is_empty());
        let is_host = |mask: &String| {
            mask.len() <= LONGEST_MASK && mask.replace("${PORT}", "1").parse::<Authority>().is_ok()
        };
        if !host_mask.as_ref().is_none_or(is_host) {
            return Err(Error::invalid(format!(
                "maskRequestHost is no host of up to {LONGEST_MASK} bytes: write one like localhost:${{PORT}}"
            )));
        }
        let ingress = Ingress {
            is_private: self.allow_public_traffic == Some(false),
            hides_loopback: self.expose_localhost_ports == Some(false),
            host_mask,
        };
        let Self { allow_out, deny_out, others, .. } = self;
        Ok((ingress, NetworkUpdate { allow_out, deny_out, has_internet, others }.parse()?))
    }

    pub(super) fn of(Settings { ingress, egress, .. }: &Settings) -> Self {
        let texts = |rules: &[Destination]| {
            (!rules.is_empty()).then(|| rules.iter().map(ToString::to_string).collect())
        };
        Self {
            allow_out: texts(&egress.rules.allow),
            deny_out: texts(&egress.rules.deny),
            allow_public_traffic: Some(!ingress.is_private),
            expose_localhost_ports: Some(!ingress.hides_loopback),
            mask_request_host: ingress.host_mask.clone(),
            others: BTreeMap::new(),
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct NetworkUpdate {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    /// If false, everything is denied that is not allowed.
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess")]
    has_internet: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    others: BTreeMap<String, Value>,
}

impl NetworkUpdate {
    fn parse(self) -> Result<Egress> {
        for (option, value) in &self.others {
            let is_asked = if LACKING.contains(&option.as_str()) { is_set(value) } else { !value.is_null() };
            refuse_unsupported(&format!("the network option {option:?} here"), is_asked)?;
        }
        let (allow, deny) =
            (destinations("allowOut", self.allow_out)?, destinations("denyOut", self.deny_out)?);
        refuse_unsupported(
            "IPv6 in allowOut, since sandboxes have none",
            allow.iter().any(Destination::is_ipv6),
        )?;
        Ok(Egress { rules: Policy { allow, deny }, has_internet: self.has_internet, ..Egress::default() })
    }
}

fn destinations(field: &str, texts: Option<Vec<String>>) -> Result<Vec<Destination>> {
    let texts = texts.unwrap_or_default();
    if texts.len() > MOST_RULES {
        return Err(Error::invalid(format!(
            "{field} is over the limit of {MOST_RULES} entries: use ranges and wildcards"
        )));
    }
    texts
        .iter()
        .map(|text| text.parse().map_err(|error| Error::invalid(format!("{field}: {error}"))))
        .collect()
}

/// Replace all of a sandbox's egress rules
#[utoipa::path(put, path = "/sandboxes/{id}/network", params(("id" = String, Path)), request_body = NetworkUpdate,
    responses((status = 204, description = "They hold, and the connections that they forbid are cut")))]
pub(super) async fn set_network(
    caller: Caller,
    SandboxId(id): SandboxId,
    Body(request): Body<NetworkUpdate>,
) -> Result<StatusCode> {
    caller.sandboxes.set_egress(&id, request.parse()?).await?;
    Ok(StatusCode::NO_CONTENT)
}
