//! Our own routes for the relay, which reach a container's ports and its copies of bind mounts.

use aenv_api_types::docker::ROLLBACKS_HEADER;
use aenv_control::containers::{Container, Guest};
use aenv_guest_protocol::container::{
    MountSource, VOLUME_LIST_PATH, VOLUME_PACK_PATH, VOLUME_REMOVE_PATH, VOLUME_UNPACK_PATH,
};
use aenv_guest_protocol::container::{Volume, VolumeFiles};
use axum::body::Body;
use axum::response::IntoResponse;
use hyper_util::rt::TokioIo;

use super::request::{Named, Parameters, not_found};
use super::streams::{Upgrade, switch_protocols};
use crate::extract::{self, chunks};
use crate::{Caller, Error, Result};

pub(super) async fn tunnel(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
    Upgrade { client, .. }: Upgrade,
) -> Result<impl IntoResponse> {
    let client = client.ok_or_else(|| Error::invalid("this takes over the connection: send Upgrade: tcp"))?;
    let port = parameters.segment("port").parse().map_err(Error::invalid)?;
    if container.is_stopped() {
        return Err(container.not_running().into());
    }
    let guest = Guest::of(&caller, &container).await?;
    let mut service = guest.connect(port).await?;
    tokio::spawn(async move {
        let mut client = TokioIo::new(client.await.ok()?);
        guest.carry(tokio::io::copy_bidirectional(&mut client, &mut service)).await.ok()
    });
    Ok(switch_protocols())
}

async fn bind(caller: &Caller, container: &Container, parameters: &Parameters) -> Result<(Guest, Volume)> {
    let name = parameters.segment("volume");
    let volume = container.record.spec.mounts.iter().find_map(|mount| match &mount.source {
        MountSource::Bind(volume) if volume.name == name => Some(volume.clone()),
        _ => None,
    });
    let volume = volume.ok_or_else(|| not_found(format!("the container has no bind mount {name}")))?;
    Ok((Guest::of(caller, container).await?, volume))
}

pub(super) async fn list(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
) -> Result<impl IntoResponse> {
    let (guest, volume) = bind(&caller, &container, &parameters).await?;
    Ok((
        [(
            ROLLBACKS_HEADER,
            container.sandbox.rolled_back.map_or("never".into(), |(time, _)| time.to_string()),
        )],
        guest.download(VOLUME_LIST_PATH, &volume).await?,
    ))
}

pub(super) async fn pack(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
    extract::Body(paths): extract::Body<Vec<String>>,
) -> Result<Body> {
    let (guest, volume) = bind(&caller, &container, &parameters).await?;
    Ok(guest.download(VOLUME_PACK_PATH, &VolumeFiles { volume, paths: Some(paths) }).await?)
}

pub(super) async fn remove(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
    extract::Body(paths): extract::Body<Vec<String>>,
) -> Result<()> {
    let (guest, volume) = bind(&caller, &container, &parameters).await?;
    Ok(guest.ask(VOLUME_REMOVE_PATH, &VolumeFiles { volume, paths: Some(paths) }).await?)
}

pub(super) async fn unpack(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
    tar: Body,
) -> Result<()> {
    let (guest, Volume { key, name }) = bind(&caller, &container, &parameters).await?;
    Ok(guest
        .upload(VOLUME_UNPACK_PATH, &[("key", &key), ("name", &name)], Body::from_stream(chunks(tar)))
        .await?)
}
