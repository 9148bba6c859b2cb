//! Networks. The containers on one of the user's own are services of one sandbox, which has the bridge.

use std::collections::BTreeMap;

use aenv_control::containers::{self, Container, Kind, Resource, long_id};
use aenv_types::Id;
use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::config::{refuse_others, unsupported};
use super::filters::Filters;
use super::inspect::networks;
use super::request::{Parameters, conflict, parse_object, typed};
use crate::extract::Buffered;
use crate::{Caller, Error, Result};

const PREDEFINED: [&str; 2] = ["bridge", "none"];

struct Network {
    id: String,
    name: String,
    created_at: Timestamp,
    labels: BTreeMap<String, String>,
    is_internal: bool,
}

impl From<Resource> for Network {
    fn from(Resource { id, name, created_at, labels, is_internal, .. }: Resource) -> Self {
        Self { id: long_id(&id), name, created_at, labels, is_internal }
    }
}

impl Network {
    fn predefined(name: &str) -> Self {
        let id = long_id(&Id::derived(&[name.as_bytes()]));
        Self {
            id,
            name: name.into(),
            created_at: Timestamp::UNIX_EPOCH,
            labels: BTreeMap::new(),
            is_internal: false,
        }
    }

    fn driver(&self) -> &'static str {
        if self.name == "none" { "null" } else { "bridge" }
    }

    fn view(&self, containers: &[Container]) -> Value {
        // A fork has a network of the same name, which is its own.
        let is_on_it = |it: &Container| match PREDEFINED.contains(&self.name.as_str()) {
            true => networks(it).contains_key(&self.name),
            false => Kind::Network.is_used_by(&self.name, it),
        };
        let members = containers.iter().filter(|it| !it.is_stopped() && is_on_it(it));
        let members: Map<_, _> = members.map(|it| (long_id(it.id()), json!({"Name": it.name}))).collect();
        json!({
            "Name": self.name, "Id": self.id, "Created": self.created_at, "Scope": "local", "Driver": self.driver(),
            "Internal": self.is_internal, "EnableIPv6": false, "Attachable": false, "Ingress": false, "ConfigOnly": false,
            "IPAM": {"Driver": "default", "Config": []}, "Containers": members, "Options": {}, "Labels": self.labels,
        })
    }
}

pub(super) async fn list(caller: Caller, parameters: Parameters) -> Result<Json<Vec<Value>>> {
    let filters = Filters::parse(&parameters, &["driver", "id", "label", "name", "scope", "type"])?;
    let own = containers::resources(&caller, Kind::Network).await?.into_iter().map(Network::from);
    let wanted = own.chain(PREDEFINED.map(Network::predefined)).filter(|network| {
        filters.allows_name(&network.name)
            && filters.allows_labels(&network.labels)
            && filters.allows("id", |prefix| network.id.starts_with(prefix))
            && filters.allows_value("driver", network.driver())
            && filters.allows_value("scope", "local")
            && filters.allows_value(
                "type",
                if PREDEFINED.contains(&network.name.as_str()) { "builtin" } else { "custom" },
            )
    });
    Ok(Json(wanted.map(|network| network.view(&[])).collect()))
}

pub(super) async fn inspect(caller: Caller, parameters: Parameters) -> Result<Json<Value>> {
    let name = parameters.segment("name");
    let network =
        match PREDEFINED.map(Network::predefined).into_iter().find(|it| it.name == name || it.id == name) {
            Some(predefined) => predefined,
            None => containers::find_resource(&caller, Kind::Network, name).await?.into(),
        };
    Ok(Json(network.view(&containers::list(&caller).await?)))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct NewNetwork {
    name: String,
    driver: String,
    internal: bool,
    labels: BTreeMap<String, String>,
    #[serde(rename = "IPAM")]
    addresses: Value,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

pub(super) async fn create(caller: Caller, Buffered(call): Buffered) -> Result<impl IntoResponse> {
    let NewNetwork { name, driver, internal, labels, addresses, others } =
        typed(&parse_object(call.body())?)?;
    refuse_others(&others, &["CheckDuplicate", "Attachable", "Scope", "EnableIPv4"])?;
    if !matches!(driver.as_str(), "" | "bridge") {
        return Err(unsupported(&format!("the network driver {driver}")));
    } else if addresses["Config"].as_array().is_some_and(|subnets| !subnets.is_empty()) {
        return Err(unsupported("a subnet in IPAM"));
    }
    refuse_predefined(&name)?;
    let network = containers::add_resource(&caller, Kind::Network, &name, labels, internal).await?;
    let network = network.ok_or_else(|| conflict(format!("network with name {name} already exists")))?;
    Ok((StatusCode::CREATED, Json(json!({"Id": long_id(&network.id), "Warning": ""}))))
}

fn refuse_predefined(name: &str) -> Result<()> {
    if PREDEFINED.contains(&name) || ["host", "default"].contains(&name) {
        return Err(Error::new(
            StatusCode::FORBIDDEN,
            format!("{name} is a pre-defined network and cannot be created or removed"),
        ));
    }
    Ok(())
}

pub(super) async fn remove(caller: Caller, parameters: Parameters) -> Result<StatusCode> {
    refuse_predefined(parameters.segment("name"))?;
    let network = containers::find_resource(&caller, Kind::Network, parameters.segment("name")).await?;
    match containers::remove_resource(&caller, Kind::Network, network).await {
        Err(in_use @ aenv_control::Error::Conflict(_)) => Err(Error::new(StatusCode::FORBIDDEN, in_use)),
        outcome => Ok(outcome.map(|()| StatusCode::NO_CONTENT)?),
    }
}

pub(super) async fn prune(caller: Caller, parameters: Parameters) -> Result<Json<Value>> {
    let filters = Filters::parse(&parameters, &["label", "label!", "until"])?;
    let is_wanted =
        |network: &Resource| filters.allows_labels(&network.labels) && filters.allows_age(network.created_at);
    Ok(Json(
        json!({"NetworksDeleted": containers::prune_resources(&caller, Kind::Network, is_wanted).await?}),
    ))
}
