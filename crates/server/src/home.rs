//! The layout of a server's directory.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use aenv_client::local::{
    GIVEN_KEY_FILE, KEY_FILE, URL_FILE, private_directory, read_text, variable, write_private,
};
use aenv_store::Ballast;
use aenv_types::NodeId;
use anyhow::{Context, Result, bail, ensure};

/// How much ballast a start releases on a full disk, for the few small files and directories that it makes.
const ROOM_TO_START: u64 = 256 << 10;
const BALLAST_SIZE: u64 = 32 * ROOM_TO_START;

pub(crate) struct Home(PathBuf);

impl Home {
    pub(crate) fn new(path: &Path) -> Result<Self> {
        Ok(Self(std::path::absolute(path).context("--home is empty")?))
    }

    pub(crate) fn root(&self) -> &Path {
        &self.0
    }

    pub(crate) fn config_file(&self) -> PathBuf {
        self.0.join("config.toml")
    }

    pub(crate) fn catalog_file(&self) -> PathBuf {
        self.0.join("catalog/catalog.db")
    }

    pub(crate) fn docker_config(&self) -> PathBuf {
        self.logins().with_file_name("docker")
    }

    pub(crate) fn project_logins(&self) -> PathBuf {
        self.logins().with_file_name("project-logins")
    }

    pub(crate) fn logins(&self) -> PathBuf {
        self.0.join("secrets/registries")
    }

    pub(crate) fn staging(&self) -> PathBuf {
        self.0.join("staging")
    }

    pub(crate) fn uploads(&self) -> PathBuf {
        self.0.join("uploads")
    }

    pub(crate) fn cache(&self) -> PathBuf {
        self.0.join("cache")
    }

    pub(crate) fn volume_cache(&self) -> PathBuf {
        self.0.join("volume-cache")
    }

    pub(crate) fn metadata_cache(&self) -> PathBuf {
        self.0.join("metadata-cache")
    }

    /// The node's ID, which tells this home from others that use the same store. The first call generates it.
    pub(crate) fn id(&self) -> Result<NodeId> {
        let file = self.0.join("catalog/id");
        if !file.exists() {
            write_private(&file, NodeId::random().as_str())?;
        }
        read_text(&file)?.trim().to_owned().try_into().with_context(|| format!("delete {}", file.display()))
    }

    /// The paths of the certificate and the key of the authority for `host`. Anyone may read the certificate.
    pub(crate) fn authority(&self, host: &str) -> (PathBuf, PathBuf) {
        (self.0.join(format!("ca-{host}.pem")), self.0.join(format!("secrets/ca-{host}.key")))
    }

    /// Where the server last listened, for commands on the same host.
    pub(crate) fn url_file(&self) -> PathBuf {
        self.0.join(URL_FILE)
    }

    /// The path of a file or directory that matters only while processes run.
    pub(crate) fn run(&self, name: &str) -> PathBuf {
        self.0.join("run").join(name)
    }

    /// Makes the directories, and keeps other servers out until the returned file is closed.
    pub(crate) fn claim(&self) -> Result<File> {
        let cannot = || format!("cannot write to {}: choose another --home", self.0.display());
        fs::create_dir_all(&self.0).with_context(cannot)?;
        for name in ["catalog", "run", "secrets"] {
            private_directory(&self.0.join(name)).with_context(cannot)?;
        }
        let ballast = Ballast::new(self.run("ballast"), BALLAST_SIZE);
        ballast.refill();
        ballast.release(ROOM_TO_START, ROOM_TO_START);
        let lock = File::create(self.run("lock")).with_context(cannot)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another server uses {}: stop it, or choose another --home", self.0.display())
            }
            outcome => Ok(outcome.map(|()| lock)?),
        }
    }

    /// Notes `key` among the API keys that this home has had, and returns the others. Secrets were encrypted under them.
    pub(crate) fn earlier_keys(&self, key: &str) -> Result<Vec<String>> {
        let file = self.0.join("secrets/used-keys");
        let mut keys = Vec::from_iter(read_text(&file).unwrap_or_default().lines().map(String::from));
        if !keys.iter().any(|known| known == key) {
            keys.push(key.into());
            write_private(&file, &(keys.join("\n") + "\n"))?;
        }
        keys.retain(|known| known != key);
        Ok(keys)
    }

    /// `$AENV_API_KEY`, or the home's own, which the first start generates.
    pub(crate) fn api_key(&self) -> Result<String> {
        let file = self.0.join(KEY_FILE);
        let key = match variable("AENV_API_KEY") {
            Some(key) => key,
            None if file.exists() => read_text(&file)?.trim().to_owned(),
            None => {
                let key = aenv_catalog::new_secret();
                write_private(&file, &format!("{key}\n"))?;
                key
            }
        };
        let fits = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            fits,
            "the API key must be ASCII without spaces: mend $AENV_API_KEY, or delete {}",
            file.display()
        );
        Ok(key)
    }

    /// Tells commands on this host which key the server has.
    pub(crate) fn note_api_key(&self, key: &str) -> Result<()> {
        let file = self.0.join(GIVEN_KEY_FILE);
        match variable("AENV_API_KEY") {
            Some(_) => write_private(&file, &format!("{key}\n")),
            None if file.exists() => Ok(fs::remove_file(file)?),
            None => Ok(()),
        }
    }
}
