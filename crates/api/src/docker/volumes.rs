//! Named volumes. A volume that has no name is part of its container, and is not listed.

use std::collections::BTreeMap;

use aenv_control::containers::{self, Kind, Resource};
use aenv_types::random_hex;
use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Value, json};

use super::config::{refuse_others, unsupported};
use super::filters::Filters;
use super::request::{Parameters, parse_object, typed};
use crate::extract::Buffered;
use crate::{Caller, Result};

fn view(Resource { name, created_at, labels, .. }: Resource) -> Value {
    json!({"Name": name, "CreatedAt": created_at, "Labels": labels, "Driver": "local", "Scope": "local", "Mountpoint": "", "Options": null})
}

pub(super) async fn list(caller: Caller, parameters: Parameters) -> Result<Json<Value>> {
    let filters = Filters::parse(&parameters, &["dangling", "driver", "label", "name"])?;
    let mut volumes = containers::resources(&caller, Kind::Volume).await?;
    volumes.retain(|it| {
        filters.allows_name(&it.name)
            && filters.allows_labels(&it.labels)
            && filters.allows_value("driver", "local")
    });
    if let Some(wants_unused) = filters.flag("dangling") {
        let all = containers::list(&caller).await?;
        volumes.retain(|volume| {
            wants_unused != all.iter().any(|container| Kind::Volume.is_used_by(&volume.name, container))
        });
    }
    Ok(Json(json!({"Volumes": Vec::from_iter(volumes.into_iter().map(view)), "Warnings": null})))
}

pub(super) async fn inspect(caller: Caller, parameters: Parameters) -> Result<Json<Value>> {
    Ok(Json(view(containers::find_resource(&caller, Kind::Volume, parameters.segment("name")).await?)))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct NewVolume {
    name: String,
    driver: String,
    labels: BTreeMap<String, String>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

/// As under Docker, a volume that exists already is returned as it is.
pub(super) async fn create(caller: Caller, Buffered(call): Buffered) -> Result<impl IntoResponse> {
    let NewVolume { name, driver, labels, others } = typed(&parse_object(call.body())?)?;
    refuse_others(&others, &[])?;
    if !matches!(driver.as_str(), "" | "local") {
        return Err(unsupported(&format!("the volume driver {driver}")));
    }
    let name = if name.is_empty() { random_hex(32) } else { name };
    containers::add_resource(&caller, Kind::Volume, &name, labels, false).await?;
    Ok((StatusCode::CREATED, Json(view(containers::find_resource(&caller, Kind::Volume, &name).await?))))
}

pub(super) async fn remove(caller: Caller, parameters: Parameters) -> Result<StatusCode> {
    match containers::find_resource(&caller, Kind::Volume, parameters.segment("name")).await {
        Err(aenv_control::Error::NotFound(_)) if parameters.flag("force") => {}
        volume => containers::remove_resource(&caller, Kind::Volume, volume?).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Docker spares named volumes unless `all` is set.
pub(super) async fn prune(caller: Caller, parameters: Parameters) -> Result<Json<Value>> {
    let filters = Filters::parse(&parameters, &["all", "label", "label!"])?;
    let is_wanted =
        |volume: &Resource| filters.flag("all") == Some(true) && filters.allows_labels(&volume.labels);
    Ok(Json(
        json!({"VolumesDeleted": containers::prune_resources(&caller, Kind::Volume, is_wanted).await?, "SpaceReclaimed": 0}),
    ))
}
