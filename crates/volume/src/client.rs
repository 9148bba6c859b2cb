//! The API server's side of the socket.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_process::{Mapping, Process, last_words};
use aenv_store::Id;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::wire::{Attach, Files, Request, Sealed, Status, socket_in};

const LOG: &str = "log";

pub struct Volumes {
    socket: PathBuf,
    process: Process,
}

impl Volumes {
    /// The server that already runs in `directory`, if any.
    pub async fn adopt(directory: &Path) -> io::Result<Option<Self>> {
        let socket = socket_in(directory);
        Ok(Process::listening_on(&socket).await?.map(|process| Self { socket, process }))
    }

    /// Runs `command`, which must call [`crate::serve`] on `directory`.
    pub async fn start(directory: &Path, command: &mut Command) -> io::Result<Self> {
        std::fs::create_dir_all(directory)?;
        let (socket, log) = (socket_in(directory), directory.join(LOG));
        aenv_process::log_to(command, &log)?;
        let process = Process::spawn(command)?;
        match process.connect(&socket).await {
            Ok(_) => Ok(Self { socket, process }),
            Err(_) => Err(io::Error::other(format!("the volume server did not start: {}", last_words(&log)))),
        }
    }

    pub async fn status(&self) -> io::Result<Status> {
        self.call(Request::Status).await
    }

    /// Returns once there is room to stage more.
    pub async fn wait_for_room(&self) -> io::Result<()> {
        self.call(Request::WaitForRoom).await
    }

    pub async fn attach(&self, owner: &Id, volumes: Attach) -> io::Result<Files> {
        self.call(Request::Attach { owner: owner.clone(), volumes }).await
    }

    /// For the next seal. The owner's VM must stand still.
    pub async fn copy_changes(&self, owner: &Id, memory: Mapping) -> io::Result<()> {
        self.call(Request::CopyChanges { owner: owner.clone(), memory }).await
    }

    /// Stores what the owner wrote, and returns its whole stacks. Its VM must stand still, with its disk flushed.
    pub async fn seal(&self, owner: &Id) -> io::Result<Sealed> {
        self.call(Request::Seal { owner: owner.clone() }).await
    }

    /// Drops the owner's volumes, if it has any, and what it has not sealed. Its VMM must be gone.
    pub async fn detach(&self, owner: &Id) -> io::Result<()> {
        self.call(Request::Detach { owner: owner.clone() }).await
    }

    /// Its directory in `/proc`.
    pub fn process(&self) -> PathBuf {
        self.process.proc_file("")
    }

    /// Returns the end of its log.
    pub async fn exited(&self) -> String {
        self.process.exited().await;
        last_words(&self.socket.with_file_name(LOG))
    }

    pub async fn shut_down(&self) -> io::Result<()> {
        self.call::<()>(Request::Shutdown).await?;
        self.exited().await;
        Ok(())
    }

    async fn call<T: DeserializeOwned>(&self, request: Request) -> io::Result<T> {
        let exchange = async {
            let mut stream = aenv_process::connect(&self.socket).await?;
            stream.write_all((serde_json::to_string(&request)? + "\n").as_bytes()).await?;
            let mut reply = Vec::new();
            stream.read_to_end(&mut reply).await?;
            serde_json::from_slice::<Result<T, String>>(&reply)?.map_err(io::Error::other)
        };
        exchange.await.map_err(|error| io::Error::other(format!("volume server: {error}")))
    }
}
