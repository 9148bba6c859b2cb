//! The writes that a guest has not asked to be stable yet. It keeps them too, and sends them again if the verifier changes.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use aenv_catalog::Inode;
use aenv_types::VolumeId;
use tokio::sync::Mutex;

use crate::content::{self, Write};
use crate::{Filesystem, Result};

const MAX_BYTES: usize = 16 << 20;
/// What each write counts for at least. Each may touch a chunk of its own, which then has to be stored.
const MIN_WRITE: usize = 16 << 10;

pub(super) type Verifier = [u8; 8];

#[derive(Default)]
pub(super) struct WriteBuffer(Mutex<State>);

struct State {
    files: HashMap<(VolumeId, u64), (Filesystem, Vec<Write>)>,
    bytes: usize,
    verifier: Verifier,
}

impl Default for State {
    fn default() -> Self {
        Self { files: HashMap::new(), bytes: 0, verifier: new_verifier() }
    }
}

impl WriteBuffer {
    /// If the write `is_stable`, this also returns the inode as it was and as it is.
    pub(super) async fn add(
        &self,
        filesystem: &Filesystem,
        number: u64,
        write: Write,
        is_stable: bool,
    ) -> Result<(Verifier, Option<[Inode; 2]>)> {
        let key = (filesystem.id.clone(), number);
        let state = &mut *self.0.lock().await;
        if state.bytes >= MAX_BYTES {
            for other in Vec::from_iter(state.files.keys().cloned()) {
                match state.flush(&other).await {
                    Err(error) if other == key || error.is_outage() => return Err(error),
                    // The guest sends that file's writes again, and then gets the error.
                    _ => {}
                }
            }
        }
        state.bytes += weight(&write);
        state.files.entry(key.clone()).or_insert_with(|| (filesystem.clone(), Vec::new())).1.push(write);
        let inodes = if is_stable { state.flush(&key).await? } else { None };
        Ok((state.verifier, inodes))
    }

    /// Makes a file's writes stable. If it had any, this also returns the inode as it was and as it is.
    pub(super) async fn flush(
        &self,
        volume: &VolumeId,
        number: u64,
    ) -> Result<(Verifier, Option<[Inode; 2]>)> {
        let state = &mut *self.0.lock().await;
        let inodes = state.flush(&(volume.clone(), number)).await?;
        Ok((state.verifier, inodes))
    }
}

impl State {
    async fn flush(&mut self, key: &(VolumeId, u64)) -> Result<Option<[Inode; 2]>> {
        let Some((filesystem, writes)) = self.files.get(key) else { return Ok(None) };
        let outcome = content::write(filesystem, key.1, writes).await;
        if !outcome.as_ref().is_err_and(|error| error.is_outage()) {
            self.bytes -= writes.iter().map(weight).sum::<usize>();
            self.files.remove(key);
            if outcome.is_err() {
                self.verifier = new_verifier();
            }
        }
        outcome.map(Some)
    }
}

fn weight((_, bytes): &Write) -> usize {
    bytes.len().max(MIN_WRITE)
}

fn new_verifier() -> Verifier {
    RandomState::new().hash_one(()).to_be_bytes()
}
