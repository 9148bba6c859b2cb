//! An image that stays in its registry is read long after its pull, so its login is saved. It never goes to the store.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;

use aenv_types::{Id, RegistryImage};

use crate::{Credentials, Registries};

impl Credentials {
    pub fn as_saved(&self) -> String {
        serde_json::json!({"version": 1, "username": self.username, "password": self.password}).to_string()
    }
}

impl Registries {
    pub fn save_login(&self, name: &Id, login: &str) -> io::Result<()> {
        let path = self.logins.join(name.as_str());
        if fs::read(&path).is_ok_and(|saved| saved == login.as_bytes()) {
            return Ok(());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.logins)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.logins)?;
        file.write_all(login.as_bytes())?;
        file.as_file().sync_all()?;
        Ok(file.persist(path).map(drop)?)
    }

    /// Empty if there is none.
    pub(crate) fn saved_login(&self, registry_image: &RegistryImage) -> Vec<u8> {
        fs::read(self.logins.join(registry_image.login_name().as_str())).unwrap_or_default()
    }
}
