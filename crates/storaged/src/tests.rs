//! A daemon for unit tests, on real files in a temporary directory.
//!
//! Its FUSE connection is a plain file that nothing reads, so the tests call each export's [`Content`] as the FUSE and
//! ublk threads would.

use std::fs;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_host::Pages;
use aenv_image::{Registries, RegistryBlobs};
use aenv_layer::Reach;
use aenv_store::{Cache, Store, Uploader};
use aenv_types::VmId;
use tempfile::TempDir;

use crate::attachment::Attachment;
use crate::budget::Budget;
use crate::compaction::Compactor;
use crate::content::Content;
use crate::exports::{Exports, Live};
use crate::fuse::Mount;
use crate::recovery::{self, RecoveryRecord};
use crate::space::Space;
use crate::wire::{Attach, Layers};
use crate::workers::Workers;

pub(crate) const WRITABLE: &str = "writable";
pub(crate) const PASSING: &str = "passing";

pub(crate) struct TestDaemon {
    pub(crate) exports: Exports,
    pub(crate) layers: Arc<aenv_store::Layers>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) compactor: Arc<Compactor>,
    staging_size: u64,
    home: TempDir,
}

impl TestDaemon {
    pub(crate) fn new(staging_size: u64) -> Self {
        Self::start(tempfile::tempdir().unwrap(), staging_size)
    }

    fn start(home: TempDir, staging_size: u64) -> Self {
        let path = |name| home.path().join(name);
        let [writable, passing, records] = [WRITABLE, PASSING, recovery::DIRECTORY].map(path);
        [&writable, &passing, &records].into_iter().try_for_each(fs::create_dir_all).unwrap();
        let inherited = RecoveryRecord::read_all(&records).unwrap();
        recovery::remove_unclaimed(&[&writable, &passing, &records], &inherited).unwrap();

        let store = Store::open(&path("store").to_string_lossy(), &path("staging")).unwrap();
        let cache = Cache::temporary(home.path()).unwrap();
        let layers = aenv_store::Layers::new(store.clone(), cache, Duration::ZERO, None);
        let budget = Arc::new(Budget::new(staging_size, writable, passing, Space::new(home.path()), store));
        let compactor = Arc::new(Compactor::new(layers.clone(), budget.clone()));
        let connection = tempfile::tempfile().unwrap().into();
        let mount =
            Mount::take_over(&path("exports"), connection, Arc::new(Workers::new().unwrap())).unwrap();
        let exports = Exports {
            layers: layers.clone(),
            compactor: compactor.clone(),
            budget: budget.clone(),
            registry_blobs: RegistryBlobs::new(Registries::default()).unwrap(),
            mount,
            ublk: None,
            records,
            memory_files: Default::default(),
            live: Live::default(),
        };
        exports.recover(inherited);
        Self { exports, layers, budget, compactor, staging_size, home }
    }

    /// Forgets all that is in memory, and starts a successor on the files as they are.
    pub(crate) fn crash(self) -> Self {
        self.compactor.wait_for_merges();
        // A killed process runs no destructors, so the writable layers are moved out of their reach.
        let moves =
            [WRITABLE, PASSING].map(|name| (self.path(name), self.path(name).with_extension("aside")));
        moves.iter().for_each(|(path, aside)| fs::rename(path, aside).unwrap());
        drop(self.exports);
        moves.iter().for_each(|(path, aside)| fs::rename(aside, path).unwrap());
        Self::start(self.home, self.staging_size)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub(crate) fn files_in(&self, name: &str) -> Vec<PathBuf> {
        fs::read_dir(self.path(name)).unwrap().map(|file| file.unwrap().path()).collect()
    }

    pub(crate) fn store(&self) -> &Store {
        self.layers.store()
    }

    /// Attaches a new VM whose disk and memory both have `size` bytes.
    pub(crate) fn attach(&self, layers: Layers, size: usize) -> VmId {
        self.attach_with(layers, size, false).0
    }

    pub(crate) fn attach_with(
        &self,
        layers: Layers,
        size: usize,
        takes_overlay: bool,
    ) -> (VmId, Option<Pages>) {
        let size = size as u64;
        let request =
            Attach { image: Vec::new(), layers, disk_size: size, memory_size: size, keep_memory: false };
        let vm = VmId::random();
        (vm.clone(), self.exports.attach(vm, request, takes_overlay, || true).unwrap().1)
    }

    pub(crate) fn attach_empty(&self, size: usize) -> VmId {
        self.attach(Layers { disk: Vec::new(), memory: Vec::new() }, size)
    }

    pub(crate) fn attachment(&self, vm: &VmId) -> Arc<Attachment> {
        self.exports.attachment(vm).unwrap()
    }

    pub(crate) fn write_disk(&self, vm: &VmId, data: &[u8], offset: usize) -> io::Result<()> {
        self.attachment(vm).disk_drive.content.write(Reach::Remote, data, offset as u64)
    }

    pub(crate) fn read_disk(&self, vm: &VmId, length: usize) -> Vec<u8> {
        read(&self.attachment(vm).disk_drive.content, length)
    }

    /// The uploader's thread lasts as long as the test's process.
    pub(crate) fn start_uploader(&self) {
        let uploader = Uploader::new(self.layers.clone());
        std::thread::spawn(move || uploader.run());
    }

    pub(crate) fn wait_for_uploads(&self) {
        wait_until(|| self.store().waiting().unwrap() == 0);
    }
}

/// Reads the first `length` bytes.
pub(crate) fn read(content: &Content, length: usize) -> Vec<u8> {
    // The buffer is not zeroed, so that a byte which the read skips shows.
    let mut bytes = vec![0xEE; length];
    content.read(Reach::Remote, &mut bytes, 0).unwrap();
    bytes
}

/// The time limit only ends a hang.
pub(crate) fn wait_until(condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(120), "the condition never held");
        std::thread::sleep(Duration::from_millis(2));
    }
}
