//! Makes an image of a container's disk, with no data copied.
//!
//! The disk also has the container's volumes and log, other services' files, and what is left of its deleted files. Root in the image's
//! containers could read those from the raw device. So a VM deletes them, and a layer of zeros then hides all free blocks.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use aenv_guest_protocol::container::{SCRUB_PATH, Spec};
use aenv_layer::WritableLayer;
use aenv_store::Shelf;
use aenv_sync::blocking;
use aenv_types::{Image, ImageLayer, Keep, LayerId, Project, Snapshot};
use anyhow::{Context, ensure};

use crate::error::Result;
use crate::machines::Machines;
use crate::reader::Reader;
use crate::timer::PhaseTimer;

const SCRUB_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_REPLY: usize = 64 << 20;

/// `files` is a capture of the disk alone of the sandbox that has the container `spec`.
pub async fn commit(
    machines: &Arc<Machines>,
    project: &Project,
    files: Snapshot,
    spec: &Spec,
) -> Result<Snapshot> {
    let mut image = files.image.clone();
    if let Some(service) = &spec.service {
        let layers =
            image.added(&service.image).context("the sandbox no longer has the container's image")?;
        let layers = layers.iter().map(|layer| ImageLayer { added: None, ..layer.clone() }).collect();
        image = Image { layers, ..Image::default() };
    }
    let key = spec.service.as_ref().map(|_| &spec.key);
    let mut reader = Reader::start(machines, project, files.clone()).await?;
    let machine = reader.machine_mut();
    let free: Vec<Range<u64>> =
        machine.while_alive(machine.agent().ask(SCRUB_PATH, &key, SCRUB_TIMEOUT, MAX_REPLY)).await?;
    let mut disk =
        machine.capture_frozen(machines.store(), Keep::DiskOnly, &mut PhaseTimer::start()).await?.disk;

    let (store, scratch) = (machines.store().clone(), machines.scratch().to_owned());
    let size = files.shape.disk_bytes();
    let storing = blocking(move || {
        ensure!(free.iter().all(|range| range.end <= size), "the guest has free space outside its disk");
        let mut zeros = WritableLayer::of_zeros(&scratch, &free)?;
        zeros.seal(size)?;
        let id = LayerId::random();
        store.put_file(Shelf::Layers, &id, zeros.path())?;
        Ok(id)
    });
    disk.push(storing.await.context("hide the disk's free blocks")?);
    Ok(Snapshot { image, disk, ..files })
}
