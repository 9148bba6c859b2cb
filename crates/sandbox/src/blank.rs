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
use aenv_store::{Holder, Id, Memory, Root, Shape, Shelf, Snapshot};
use aenv_vmm::{KERNEL_ARGUMENTS, Origin};
use anyhow::{Context, Result};
use rustix::fs::SeekFrom;
use tokio::sync::OnceCell;

use crate::launch::Uplink;
use crate::{Laps, Node, blocking, lock};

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
                "{:?} {} {} {} {:?}",
                self.platform,
                shape.vcpus,
                shape.memory_mib,
                kernel.len(),
                kernel.modified()?
            );
            let id = Id::derived(&[
                b"blank 1",
                self.id.as_str().as_bytes(),
                KERNEL_ARGUMENTS.as_bytes(),
                machine.as_bytes(),
                &tokio::fs::read(&self.guest.initramfs).await?,
            ]);
            let boot = async { self.boot_blank(shape).await.context("the guest kernel did not boot") };
            self.find_or_keep(id, boot).await?.memory.context("a blank has no memory")
        };
        cell.get_or_try_init(find_or_boot).await.cloned()
    }

    async fn boot_blank(&self, shape: Shape) -> Result<Snapshot> {
        tracing::info!("booting a blank with {} vCPUs and {} MiB", shape.vcpus, shape.memory_mib);
        let empty = Snapshot { shape, ..Snapshot::default() };
        let offline = Egress::offline();
        let mut machine = self
            .launch(
                &Id::random(),
                empty,
                Origin::Boot(&self.guest),
                Identity::default(),
                Uplink::New(&offline),
                &mut Laps::start(),
            )
            .await?;
        let captured = match machine.wake().await {
            Ok(()) => self.capture(&mut machine, Keep::Everything, &mut Laps::start()).await,
            Err(error) => Err(error),
        };
        self.stop(machine).await;

        let (blank, modules) = (captured?, self.modules_layer().await?);
        Ok(Snapshot { memory: blank.memory.map(|memory| Memory { modules, ..memory }), ..blank })
    }

    pub(crate) async fn blank_disk(&self, shape: Shape) -> Result<Id> {
        let cell = lock(&self.blanks.disks).entry(shape.disk_mib).or_default().clone();
        let (store, scratch) = (self.store.clone(), self.scratch.clone());
        let format = blocking(move || {
            let layer = Id::random();
            store.put_file(Shelf::Layers, &layer, format_disk(shape.disk_bytes(), &scratch)?.path())?;
            Ok(Snapshot { shape, disk: vec![layer], ..Snapshot::default() })
        });
        let id = Id::derived(&[b"ext4 1", self.id.as_str().as_bytes(), &shape.disk_mib.to_le_bytes()]);
        let find_or_format =
            async || self.find_or_keep(id, format).await?.disk.pop().context("a blank has no disk");
        cell.get_or_try_init(find_or_format).await.cloned()
    }

    /// Each server has blanks of its own: no two runs agree on their bytes, and a sandbox depends on those.
    async fn find_or_keep(
        &self,
        holder: Id,
        make: impl Future<Output = Result<Snapshot>>,
    ) -> Result<Snapshot> {
        let (store, wanted) = (self.store.clone(), holder.clone());
        let root = blocking(move || store.root(&wanted)).await.context("cannot read the store")?;
        if let Some(manifest) = root.and_then(|mut root| root.manifests.pop()) {
            return Ok(self.manifest(&manifest).await?);
        }
        let blank = make.await?;
        self.store.put_root(
            &holder,
            &Root { manifests: vec![self.store.put_manifest(&blank)?], holder: Holder::Blank },
        )?;
        Ok(blank)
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
