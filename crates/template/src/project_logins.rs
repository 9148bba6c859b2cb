//! The logins that projects have set for registries. The catalog has them. Pulls, and the storage daemon, read copies
//! in files.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;

use aenv_catalog::Catalog;
use aenv_image::{Login, Registries, parse_registry};
use aenv_types::Project;
use jiff::Timestamp;

use crate::{Error, Result};

const FACT_PREFIX: &str = "project login ";
const MAX_LOGINS: usize = 100;
const MAX_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub struct ProjectLogins {
    pub(crate) catalog: Catalog,
    pub(crate) registries: Registries,
    pub(crate) project: Project,
}

impl ProjectLogins {
    /// The registries that the project has a login for.
    pub async fn list(&self) -> Result<Vec<String>> {
        let own = self.fact("");
        let mut names = self.catalog.fact_names(FACT_PREFIX).await?;
        names.sort();
        Ok(names.iter().filter_map(|name| name.strip_prefix(&own)).map(Into::into).collect())
    }

    pub async fn set(&self, registry: &str, login: &Login) -> Result<()> {
        let (registry, saved) = (parse_registry(registry)?, login.as_saved());
        if let Login::Aws(keys) = login {
            keys.check()?;
        }
        let others = self.list().await?.into_iter().filter(|other| *other != registry).count();
        if saved.len() > MAX_BYTES || others >= MAX_LOGINS {
            let limits = format!("a project may have {MAX_LOGINS} logins, of 64 KiB each: see `aenv logout`");
            return Err(Error::Image(aenv_image::Error::OverLimit(limits)));
        }
        self.catalog.renew_fact(&self.fact(&registry), &saved).await?;
        self.copy(&registry).await
    }

    pub async fn delete(&self, registry: &str) -> Result<()> {
        let registry = parse_registry(registry)?;
        self.catalog.forget_fact(&self.fact(&registry), Timestamp::MAX).await?;
        self.copy(&registry).await
    }

    /// Makes this node's copy match the catalog.
    pub(crate) async fn copy(&self, registry: &str) -> Result<()> {
        let file = self.registries.project_login_file(self.project.salt(), registry);
        match self.catalog.fact(&self.fact(registry)).await? {
            Some(login) => Ok(Registries::save_login(&file, &login)?),
            None => match fs::remove_file(file) {
                Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
                _ => Ok(()),
            },
        }
    }

    fn fact(&self, registry: &str) -> String {
        format!("{FACT_PREFIX}{} {registry}", self.project)
    }
}

/// Makes all of this node's copies match the catalog, for the sandboxes that are reading from registries.
pub(crate) async fn copy_all(catalog: &Catalog, registries: &Registries) -> Result<()> {
    let files = fs::read_dir(&registries.project_logins).into_iter().flatten().flatten();
    let mut stale: HashSet<_> = files
        .filter(|file| !file.file_name().to_string_lossy().starts_with('.'))
        .map(|file| file.path())
        .collect();
    for (name, login) in catalog.facts(FACT_PREFIX).await? {
        let (project, registry) = name[FACT_PREFIX.len()..].split_once(' ').unwrap_or_default();
        let Ok(project) = Project::try_from(project.to_owned()) else { continue };
        let file = registries.project_login_file(project.salt(), registry);
        Registries::save_login(&file, &login)?;
        stale.remove(&file);
    }
    Ok(stale.into_iter().try_for_each(fs::remove_file)?)
}
