//! Blanks: a booted kernel that has touched no drive, and a formatted disk. Any image starts from these two.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use aenv_catalog::{Egress, Keep};
use aenv_layer::Draft;
use aenv_protocol::control::Identity;
use aenv_store::{Id, Memory, Shape, Shelf, Snapshot};
use aenv_vmm::{KERNEL_ARGUMENTS, Origin};
use anyhow::{Context, Result};
use rustix::fs::SeekFrom;
use tokio::sync::OnceCell;

use crate::{Node, blocking, lock};

/// Lets the first who needs a blank make it while the others wait.
#[derive(Default)]
pub(crate) struct Blanks {
    memories: Cells<(u32, u32), Memory>,
    disks: Cells<u32, Id>,
}

type Cells<K, V> = Mutex<HashMap<K, Arc<OnceCell<V>>>>;

impl Blanks {
    pub(crate) fn includes(&self, memory: &Memory) -> bool {
        lock(&self.memories).values().any(|blank| blank.get() == Some(memory))
    }
}

impl Node {
    /// Makes the blanks of `shape` now, so that no sandbox waits for them. It also proves that this host can run one.
    pub async fn prepare(&self, shape: Shape) -> Result<()> {
        self.blank_disk(shape).await?;
        self.blank_memory(shape).await.map(drop)
    }

    pub(crate) async fn blank_memory(&self, shape: Shape) -> Result<Memory> {
        let cell = lock(&self.blanks.memories).entry((shape.vcpus, shape.memory_mib)).or_default().clone();
        let find_or_boot = async || {
            let kernel = self.guest.kernel.metadata()?;
            let machine = format!(
                "{} {} {} {} {:?}",
                self.platform,
                shape.vcpus,
                shape.memory_mib,
                kernel.len(),
                kernel.modified()?
            );
            let id = Id::derived(&[
                b"blank 1",
                KERNEL_ARGUMENTS.as_bytes(),
                machine.as_bytes(),
                &tokio::fs::read(&self.guest.initramfs).await?,
            ]);
            if !self.store.contains(Shelf::Manifests, &id) {
                self.boot_blank(id.clone(), shape).await.context("the guest kernel did not boot")?;
            }
            self.manifest(&id)?.memory.context("a blank has no memory")
        };
        cell.get_or_try_init(find_or_boot).await.cloned()
    }

    async fn boot_blank(&self, id: Id, shape: Shape) -> Result<()> {
        tracing::info!("booting a blank with {} vCPUs and {} MiB", shape.vcpus, shape.memory_mib);
        let empty = Snapshot { shape, ..Snapshot::default() };
        let offline = Egress { has_internet: Some(false), ..Egress::default() };
        let mut machine = self
            .launch(&Id::random(), empty, Origin::Boot(&self.guest), Identity::default(), &offline)
            .await?;
        let captured = match machine.wake().await {
            Ok(()) => self.capture(&mut machine, Keep::Everything).await,
            Err(error) => Err(error),
        };
        self.stop(machine).await;

        let (blank, store) = (captured?, self.store.clone());
        blocking(move || {
            let states = blank.memory.iter().map(|memory| (Shelf::States, &memory.state));
            let layers =
                blank.memory.iter().flat_map(|memory| &memory.layers).map(|layer| (Shelf::Layers, layer));
            store.put_durably(Shelf::Manifests, &id, &blank, &states.chain(layers).collect::<Vec<_>>())
        })
        .await
    }

    pub(crate) async fn blank_disk(&self, shape: Shape) -> Result<Id> {
        let cell = lock(&self.blanks.disks).entry(shape.disk_mib).or_default().clone();
        let (store, scratch) = (self.store.clone(), self.scratch.clone());
        // The layer's ID is random, because no two runs of mkfs agree and a disk depends on its very bytes.
        let find_or_format = move || {
            let id = Id::derived(&[b"ext4 1", &shape.disk_mib.to_le_bytes()]);
            if !store.contains(Shelf::Manifests, &id) {
                let layer = Id::random();
                store.put_file(Shelf::Layers, &layer, format_disk(shape.disk_bytes(), &scratch)?.path())?;
                let blank = Snapshot { shape, disk: vec![layer.clone()], ..Snapshot::default() };
                store.put_durably(Shelf::Manifests, &id, &blank, &[(Shelf::Layers, &layer)])?;
            }
            store
                .document::<Snapshot>(Shelf::Manifests, &id)?
                .disk
                .pop()
                .ok_or_else(|| io::Error::other("a blank has no disk"))
        };
        cell.get_or_try_init(|| blocking(find_or_format)).await.cloned()
    }
}

/// A sealed draft that holds an empty ext4 filesystem.
fn format_disk(size: u64, scratch: &Path) -> io::Result<Draft> {
    let sparse = tempfile::NamedTempFile::new_in(scratch)?;
    sparse.as_file().set_len(size)?;
    aenv_process::run(
        aenv_process::tool("mkfs.ext4")
            .args([
                "-q",
                "-F",
                "-b",
                "4096",
                "-I",
                "256",
                "-m",
                "0",
                "-E",
                "lazy_itable_init=1,lazy_journal_init=1,nodiscard",
            ])
            .arg(sparse.path()),
    )?;
    let mut draft = Draft::create(scratch)?;
    copy_data(sparse.as_file(), &mut draft)?;
    draft.seal(size)?;
    Ok(draft)
}

/// Copies all but the file's holes.
fn copy_data(file: &File, draft: &mut Draft) -> io::Result<()> {
    let mut offset = 0;
    loop {
        offset = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Err(rustix::io::Errno::NXIO) => return Ok(()),
            start => start?,
        };
        let length = (rustix::fs::seek(file, SeekFrom::Hole(offset))? - offset).min(1 << 20);
        let mut chunk = vec![0; usize::try_from(length).map_err(io::Error::other)?];
        file.read_exact_at(&mut chunk, offset)?;
        draft.write_at(&chunk, offset)?;
        offset += length;
    }
}
