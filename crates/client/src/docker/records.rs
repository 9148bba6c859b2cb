//! What the user's relays remember of the containers that have bind mounts or published ports on this machine.
//!
//! Only a container that has a record here gets at the user's files, whatever the server says about it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use aenv_api_types::docker::{PortRequest, PublishedPort};
use aenv_sync::blocking;
use aenv_types::Id;
use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::binds::Bind;
use crate::Credentials;
use crate::local::{private_directory, variable, write_private};

const VERSION: u32 = 1;
const RECORD: &str = "record.json";
/// Has a file for each container of a sandbox. The last one to go deletes what they share.
const USERS: &str = "users";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    version: u32,
    /// Stands for the server and the key that the container was created with.
    origin: String,
    pub(super) sandbox: String,
    pub(super) binds: Vec<Bind>,
    pub(super) wanted_ports: Vec<PortRequest>,
    /// Where they were opened at the last start.
    pub(super) ports: Vec<PublishedPort>,
    /// Set from a start until the changes of that run have been brought back.
    pub(super) is_started: bool,
}

#[derive(Clone)]
pub(super) struct Records {
    directory: PathBuf,
    origin: String,
}

impl Records {
    pub(super) fn open(Credentials { url, api_key }: &Credentials) -> Result<Self> {
        let in_home = || Some(std::env::home_dir()?.join(".local/state"));
        let state = variable("XDG_STATE_HOME")
            .map(PathBuf::from)
            .or_else(in_home)
            .context("there is no home directory: set HOME")?;
        Ok(Self {
            directory: state.join("aenv/containers"),
            origin: Id::derived(&[url.as_bytes(), api_key.as_bytes()]).to_string(),
        })
    }

    /// Takes a container's whole ID.
    pub(super) fn has(&self, id: &str) -> bool {
        is_id(id) && self.directory.join(id).join(RECORD).exists()
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = String> + use<> {
        let entries = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|name| is_id(name))
    }

    pub(super) fn add(
        &self,
        id: &str,
        sandbox: &str,
        binds: Vec<Bind>,
        wanted_ports: Vec<PortRequest>,
    ) -> Result<()> {
        ensure!(is_id(id), "the server's reply has no container's ID");
        let users = self.shared(Id::try_from(sandbox.to_owned())?.as_str()).join(USERS);
        private_directory(&users)?;
        File::create(users.join(id))?;
        private_directory(&self.directory.join(id))?;
        self.write(
            id,
            &Record {
                version: VERSION,
                origin: self.origin.clone(),
                sandbox: sandbox.into(),
                binds,
                wanted_ports,
                ..Record::default()
            },
        )
    }

    pub(super) fn read(&self, id: &str) -> Result<Option<Record>> {
        let path = self.directory.join(id).join(RECORD);
        let Some(record) = read_json::<Record>(&path)? else { return Ok(None) };
        ensure!(record.version == VERSION, "a newer aenv wrote {}: upgrade this one", path.display());
        Ok(Some(record))
    }

    pub(super) fn is_own(&self, record: &Record) -> bool {
        record.origin == self.origin
    }

    pub(super) fn write(&self, id: &str, record: &Record) -> Result<()> {
        write_private(&self.directory.join(id).join(RECORD), &serde_json::to_string(record)?)
    }

    pub(super) fn forget(&self, id: &str) {
        if let Ok(Some(Record { sandbox, .. })) = self.read(id) {
            let shared = self.shared(&sandbox);
            let _ = fs::remove_file(shared.join(USERS).join(id));
            if fs::remove_dir(shared.join(USERS)).is_ok() {
                let _ = fs::remove_dir_all(shared);
            }
        }
        let _ = fs::remove_dir_all(self.directory.join(id));
    }

    /// The directory for what the containers of one sandbox share.
    fn shared(&self, sandbox: &str) -> PathBuf {
        self.directory.join(format!("sandbox-{sandbox}"))
    }

    /// Keeps every other task and relay from copying this bind mount of the sandbox.
    pub(super) async fn lock_bind(&self, sandbox: &str, volume: &str) -> io::Result<BindFile> {
        let path = self.shared(sandbox).join(volume);
        private_directory(&self.shared(sandbox))?;
        Ok(BindFile {
            _lock: lock(path.with_extension("lock"), File::lock).await?,
            path: path.with_extension("json"),
        })
    }

    /// Keeps every other task and relay from working on the container. Returns `None` if it has no record any more.
    pub(super) async fn lock(&self, id: &str) -> io::Result<Option<File>> {
        match lock(self.directory.join(id).join("lock"), File::lock).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Tells other relays that this one looks after the container. Returns `None` if one of them does.
    pub(super) fn claim(&self, id: &str) -> Option<File> {
        File::create(self.directory.join(id).join("claim")).ok().filter(|file| file.try_lock().is_ok())
    }

    /// Held while a guest's files are written. One guest could otherwise put a link in the way of another's copy.
    pub(super) async fn lock_for_writing(&self) -> io::Result<File> {
        lock(self.directory.join("lock"), File::lock).await
    }

    pub(super) async fn lock_for_reading(&self) -> io::Result<File> {
        lock(self.directory.join("lock"), File::lock_shared).await
    }

    /// Unlike the usual place for temporary files, this is on a disk.
    pub(super) fn temporary_file(&self) -> io::Result<File> {
        tempfile::tempfile_in(&self.directory)
    }
}

/// What is remembered of one bind mount. Its records' version stands for it too.
pub(super) struct BindFile {
    path: PathBuf,
    _lock: File,
}

impl BindFile {
    pub(super) fn read<T: DeserializeOwned + Default>(&self) -> Result<T> {
        read_json(&self.path).map(Option::unwrap_or_default)
    }

    pub(super) fn write(&self, state: &impl Serialize) -> Result<()> {
        write_private(&self.path, &serde_json::to_string(state)?)
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => serde_json::from_slice(&bytes?)
            .with_context(|| format!("{} is malformed: delete it", path.display())),
    }
}

async fn lock(path: PathBuf, how: fn(&File) -> io::Result<()>) -> io::Result<File> {
    blocking(move || File::create(path).and_then(|file| how(&file).map(|()| file))).await
}

pub(super) fn is_id(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
