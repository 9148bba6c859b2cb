//! Logins for images that stay in their registries. Any node may have to read one, so a cluster keeps them in its
//! catalog. Each node's storage daemon reads its own copy.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::time::SystemTime;

use aenv_catalog::Catalog;
use aenv_image::{Login, Registries};
use aenv_types::{Id, Image, Project, RegistryImage};
use jiff::Timestamp;

use crate::{ProjectLogins, Result, project_logins};

const FACT_PREFIX: &str = "login ";

#[derive(Clone)]
pub struct Logins {
    pub(crate) catalog: Catalog,
    pub(crate) registries: Registries,
}

impl Logins {
    pub fn new(catalog: Catalog, registries: Registries) -> Self {
        Self { catalog, registries }
    }

    pub fn of(&self, project: &Project) -> ProjectLogins {
        ProjectLogins {
            catalog: self.catalog.clone(),
            registries: self.registries.clone(),
            project: project.clone(),
        }
    }

    /// The catalog through which nodes share images' logins. A single node needs none.
    fn shared(&self) -> Option<&Catalog> {
        self.catalog.is_shared().then_some(&self.catalog)
    }

    /// Brings this node's copies of projects' logins up to date.
    pub async fn refresh(&self) -> Result<()> {
        project_logins::copy_all(&self.catalog, &self.registries).await
    }

    pub(crate) async fn keep(&self, registry_image: &RegistryImage, login: &Login) -> Result<()> {
        let name = registry_image.login_name();
        let login = login.as_saved();
        let file = self.registries.logins.join(name.as_str());
        Registries::save_login(&file, &login)?;
        // No template needs it until this pull ends, so a collection must see that it is new.
        File::open(file)?.set_modified(SystemTime::now())?;
        if let Some(catalog) = self.shared() {
            catalog.renew_fact(&fact(&name), &login).await?;
        }
        Ok(())
    }

    /// Copies the logins that `image` needs to this node, before a VM reads it.
    pub async fn fetch(&self, image: &Image) -> Result<()> {
        let Some(catalog) = self.shared() else { return Ok(()) };
        for registry_image in image.layers.iter().flat_map(|layer| &layer.registry_image) {
            let name = registry_image.login_name();
            if let Some(login) = catalog.fact(&fact(&name)).await? {
                Registries::save_login(&self.registries.logins.join(name.as_str()), &login)?;
            }
            let owner =
                registry_image.owner.clone().and_then(|owner| owner.try_into().ok()).unwrap_or_default();
            self.of(&owner).copy(registry_image.repository.split('/').next().unwrap_or_default()).await?;
        }
        Ok(())
    }

    /// Adds this node's logins to the catalog, unless it has them.
    pub async fn share_all(&self) -> Result<()> {
        let Some(catalog) = self.shared() else { return Ok(()) };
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
        if let Some(catalog) = self.shared() {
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
        let Some(catalog) = self.shared() else { return Ok(()) };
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
