//! What the host has set up for this sandbox: a certificate to trust, volumes, and a size.

mod size;
mod trust;
mod volumes;

use std::io;
use std::sync::Arc;

use aenv_guest_protocol::control::Setup;
use aenv_guest_protocol::environment::Variables;
use aenv_sync::blocking;
use tokio::sync::{Mutex, watch};

use crate::error::Context;
use crate::rpc::{Error, Result};

#[derive(Clone, Default)]
pub(crate) struct CurrentSetup {
    /// What is in force, even after a change that has failed halfway.
    applied: watch::Sender<Setup>,
    changing: Arc<Mutex<()>>,
}

impl CurrentSetup {
    pub(crate) fn is_empty(&self) -> bool {
        *self.applied.borrow() == Setup::default()
    }

    pub(crate) async fn replace(&self, new: Setup) -> Result<()> {
        let (applied, changing) = (self.applied.clone(), self.changing.clone().lock_owned().await);
        blocking(move || {
            let _changing = changing;
            let old = applied.borrow().clone();
            applied.send_modify(|setup| setup.authority = new.authority);
            if let Some(size) = new.size.filter(|size| old.size != Some(*size)) {
                size::set(size).context("resize the guest")?;
                applied.send_modify(|setup| setup.size = Some(size));
            }
            let kept = old.volumes.iter().zip(&new.volumes).take_while(|(old, new)| old == new).count();
            for volume in old.volumes[kept..].iter().rev() {
                volumes::unmount(volume);
                applied.send_modify(|setup| drop(setup.volumes.pop()));
            }
            for volume in new.volumes.into_iter().skip(kept) {
                volumes::mount(&volume)
                    .map_err(|error| Error::invalid(format!("mount a volume at {}: {error}", volume.path)))?;
                applied.send_modify(|setup| setup.volumes.push(volume));
            }
            Ok(())
        })
        .await
    }

    /// Sends the host all that has been written to volumes. The guest's memory has the only copy until then.
    pub(crate) async fn sync_volumes(&self) -> io::Result<()> {
        let mounted = self.applied.borrow().volumes.clone();
        if mounted.is_empty() {
            return Ok(());
        }
        blocking(move || {
            mounted.iter().for_each(volumes::sync);
            Ok(())
        })
        .await
    }

    /// Makes a command with `env` trust the authority, if there is one. Call this where the command will see its files.
    pub(crate) fn add_trust(&self, env: &mut Variables) -> io::Result<()> {
        self.applied.borrow().authority.as_ref().map_or(Ok(()), |authority| trust::add(authority, env))
    }
}
