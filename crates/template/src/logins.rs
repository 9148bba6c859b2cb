//! Logins for images that stay in their registries. Any node may have to read one, so a cluster keeps them in its
//! catalog. Each node's volume server reads its own copy.

use aenv_catalog::Catalog;
use aenv_image::{Credentials, Registries};
use aenv_store::{Foreign, Image};

use crate::Result;

#[derive(Clone)]
pub struct Logins {
    catalog: Catalog,
    registries: Registries,
}

impl Logins {
    pub fn new(catalog: Catalog, registries: Registries) -> Self {
        Self { catalog, registries }
    }

    pub(crate) async fn keep(&self, foreign: &Foreign, credentials: &Credentials) -> Result<()> {
        let (name, login) = (Registries::login_name(foreign), credentials.as_saved());
        self.registries.save_login(&name, &login)?;
        if self.catalog.is_shared() {
            self.catalog.set_fact(&fact(&name), &login).await?;
        }
        Ok(())
    }

    /// Before a VM reads `image`.
    pub async fn fetch(&self, image: &Image) -> Result<()> {
        for foreign in
            image.layers.iter().flat_map(|layer| &layer.foreign).filter(|_| self.catalog.is_shared())
        {
            let name = Registries::login_name(foreign);
            if let Some(login) = self.catalog.fact(&fact(&name)).await? {
                self.registries.save_login(&name, &login)?;
            }
        }
        Ok(())
    }

    /// Gives the cluster those of this home that it lacks.
    pub async fn share_all(&self) -> Result<()> {
        for file in std::fs::read_dir(&self.registries.logins).into_iter().flatten() {
            let file = file?;
            let (name, login) = (file.file_name(), std::fs::read_to_string(file.path())?);
            self.catalog.agree_on(&fact(&name.display()), &login).await?;
        }
        Ok(())
    }
}

fn fact(name: &impl std::fmt::Display) -> String {
    format!("login {name}")
}
