//! Logins for images that stay in their registries. Any node may have to read one, so a cluster keeps them in its
//! catalog. Each node's volume server reads its own copy.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::time::SystemTime;

use aenv_catalog::Catalog;
use aenv_image::{Credentials, Registries};
use aenv_types::{Id, Image, RegistryImage};
use jiff::Timestamp;

use crate::Result;

const FACT_PREFIX: &str = "login ";

#[derive(Clone)]
pub struct Logins {
    catalog: Catalog,
    registries: Registries,
}

impl Logins {
    pub fn new(catalog: Catalog, registries: Registries) -> Self {
        Self { catalog, registries }
    }

    pub(crate) async fn keep(&self, registry_image: &RegistryImage, credentials: &Credentials) -> Result<()> {
        let (name, login) = (registry_image.login_name(), credentials.as_saved());
        self.registries.save_login(&name, &login)?;
        // No template needs it until this pull ends, so a collection must see that it is new.
        File::open(self.registries.logins.join(name.as_str()))?.set_modified(SystemTime::now())?;
        if self.catalog.is_shared() {
            self.catalog.renew_fact(&fact(&name), &login).await?;
        }
        Ok(())
    }

    /// Before a VM reads `image`.
    pub async fn fetch(&self, image: &Image) -> Result<()> {
        for registry_image in
            image.layers.iter().flat_map(|layer| &layer.registry_image).filter(|_| self.catalog.is_shared())
        {
            let name = registry_image.login_name();
            if let Some(login) = self.catalog.fact(&fact(&name)).await? {
                self.registries.save_login(&name, &login)?;
            }
        }
        Ok(())
    }

    /// Gives the cluster those of this home that it lacks.
    pub async fn share_all(&self) -> Result<()> {
        for file in fs::read_dir(&self.registries.logins).into_iter().flatten() {
            let file = file?;
            let (name, login) = (file.file_name(), fs::read_to_string(file.path())?);
            self.catalog.agree_on(&fact(&name.display()), &login).await?;
        }
        Ok(())
    }

    /// Deletes those that no image needs, unless a pull has given them after `horizon`.
    pub(crate) async fn collect(&self, horizon: Timestamp, is_needed: impl Fn(&Id) -> bool) -> Result<()> {
        let is_needed = |name: &str| Id::try_from(name.to_owned()).is_ok_and(|name| is_needed(&name));
        for fact in self.catalog.fact_names(FACT_PREFIX).await? {
            if !is_needed(&fact[FACT_PREFIX.len()..]) {
                self.catalog.forget_fact(&fact, horizon).await?;
            }
        }
        self.delete_files(horizon, is_needed)
    }

    /// Deletes this node's copies of those that another node's collection has deleted.
    pub(crate) async fn follow_cluster(&self, horizon: Timestamp) -> Result<()> {
        let shared: HashSet<_> = self.catalog.fact_names(FACT_PREFIX).await?.into_iter().collect();
        self.delete_files(horizon, |name| shared.contains(&fact(&name)))
    }

    fn delete_files(&self, horizon: Timestamp, is_needed: impl Fn(&str) -> bool) -> Result<()> {
        for file in fs::read_dir(&self.registries.logins).into_iter().flatten() {
            let file = file?;
            let is_old = file.metadata().and_then(|it| it.modified()).is_ok_and(|at| at <= horizon.into());
            if is_old
                && !is_needed(&file.file_name().to_string_lossy())
                && let Err(error) = fs::remove_file(file.path())
                && error.kind() != ErrorKind::NotFound
            {
                return Err(error.into());
            }
        }
        Ok(())
    }
}

fn fact(name: &impl std::fmt::Display) -> String {
    format!("{FACT_PREFIX}{name}")
}
