//! Logins for images that stay in their registries. Any node may have to read one, so a cluster keeps them in its
//! catalog. Each node's storage daemon reads its own copy.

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
    /// The catalog through which nodes share logins. A single node needs none.
    shared: Option<Catalog>,
    pub(crate) registries: Registries,
}

impl Logins {
    pub fn new(shared: Option<Catalog>, registries: Registries) -> Self {
        Self { shared, registries }
    }

    pub(crate) async fn keep(&self, registry_image: &RegistryImage, credentials: &Credentials) -> Result<()> {
        let name = registry_image.login_name();
        let login = credentials.as_saved();
        self.registries.save_login(&name, &login)?;
        // No template needs it until this pull ends, so a collection must see that it is new.
        File::open(self.registries.logins.join(name.as_str()))?.set_modified(SystemTime::now())?;
        if let Some(catalog) = &self.shared {
            catalog.renew_fact(&fact(&name), &login).await?;
        }
        Ok(())
    }

    /// Copies the logins that `image` needs to this node, before a VM reads it.
    pub async fn fetch(&self, image: &Image) -> Result<()> {
        let Some(catalog) = &self.shared else { return Ok(()) };
        for registry_image in image.layers.iter().flat_map(|layer| &layer.registry_image) {
            let name = registry_image.login_name();
            if let Some(login) = catalog.fact(&fact(&name)).await? {
                self.registries.save_login(&name, &login)?;
            }
        }
        Ok(())
    }

    /// Adds this node's logins to the catalog, unless it has them.
    pub async fn share_all(&self) -> Result<()> {
        let Some(catalog) = &self.shared else { return Ok(()) };
        for file in fs::read_dir(&self.registries.logins).into_iter().flatten() {
            let file = file?;
            let login = fs::read_to_string(file.path())?;
            catalog.agree_on(&fact(&file.file_name().display()), &login).await?;
        }
        Ok(())
    }

    /// Deletes the logins that no image needs, unless a pull has saved them after `horizon`.
    pub async fn collect(&self, horizon: Timestamp, is_needed: impl Fn(&Id) -> bool) -> Result<()> {
        let is_needed = |name: &str| Id::try_from(name.to_owned()).is_ok_and(|name| is_needed(&name));
        if let Some(catalog) = &self.shared {
            for fact in catalog.fact_names(FACT_PREFIX).await? {
                if !is_needed(&fact[FACT_PREFIX.len()..]) {
                    catalog.forget_fact(&fact, horizon).await?;
                }
            }
        }
        self.delete_files(horizon, is_needed)
    }

    /// Deletes this node's copies of the logins that another node's collection has deleted.
    pub async fn follow_cluster(&self, horizon: Timestamp) -> Result<()> {
        let Some(catalog) = &self.shared else { return Ok(()) };
        let shared: HashSet<_> = catalog.fact_names(FACT_PREFIX).await?.into_iter().collect();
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
