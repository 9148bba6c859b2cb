//! Sets up Docker and `modprobe` as booting would, whether the image has them or they are installed later.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use aenv_guest_protocol::control::Identity;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use crate::journal::Journal;
use crate::{docker, modules};

const PROGRAMS: [&str; 4] = ["/usr/local/bin", "/usr/sbin", "/usr/bin", "/bin"];
/// The file names to watch for. `group` is here because a package adds its group to /etc after its programs.
const OF_INTEREST: [&str; 4] = ["containerd", "dockerd", "kmod", "group"];

pub(crate) struct Installed {
    disk: File,
    identity: watch::Receiver<Identity>,
    journal: Journal,
    has_services: bool,
    has_engine_data: bool,
    has_engine_socket: bool,
}

impl Installed {
    pub(crate) fn new(disk: File, identity: watch::Receiver<Identity>, journal: Journal) -> Self {
        let has_services = identity.borrow().has_services;
        Self { disk, identity, journal, has_services, has_engine_data: false, has_engine_socket: false }
    }

    /// Sets up what is installed now, and then watches for more in the background.
    pub(crate) fn start(mut self) -> io::Result<()> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        // SAFETY: the descriptor is owned, so it stays open and the same.
        let inotify = unsafe { AsyncFd::register(inotify) }?;
        for directory in PROGRAMS.into_iter().chain(["/etc"]) {
            // The image may not have this directory.
            let _ = inotify::add_watch(&inotify, directory, WatchFlags::CREATE | WatchFlags::MOVED_TO);
        }
        self.set_up();
        tokio::spawn(self.watch(inotify));
        Ok(())
    }

    async fn watch(mut self, inotify: AsyncFd<OwnedFd>) -> io::Result<()> {
        loop {
            tokio::select! {
                ready = inotify.readable() => {
                    ready?.clear_ready();
                    if !has_relevant_change(inotify.get_ref()) {
                        continue;
                    }
                }
                // This happens when a sandbox is restored from memory that was captured in a build.
                _ = self.identity.wait_for(|identity| identity.has_services), if !self.has_services => {
                    self.has_services = true;
                }
            }
            // The disk may be frozen by now, so this thread, which has to thaw it, must not write to it.
            let set_up = move || {
                self.set_up();
                self
            };
            self = tokio::task::spawn_blocking(set_up).await?;
        }
    }

    fn set_up(&mut self) {
        if let Err(error) = self.set_up_docker() {
            self.journal.warn(&format!("Docker will not work: {error}"));
        }
        if self.has_services
            && find("kmod").is_some()
            && let Err(error) = modules::link()
        {
            self.journal.warn(&format!("modprobe will find no modules: {error}"));
        }
    }

    fn set_up_docker(&mut self) -> io::Result<()> {
        let dockerd = find("dockerd");
        if !self.has_engine_data && (dockerd.is_some() || find("containerd").is_some()) {
            self.has_engine_data = true;
            docker::prepare(&self.disk, &self.journal)?;
        }
        let Some(dockerd) = dockerd.filter(|_| self.has_services) else { return Ok(()) };
        if !self.has_engine_socket {
            docker::listen(dockerd, self.journal.clone())?;
            self.has_engine_socket = true;
        }
        docker::grant_to_docker_group()
    }
}

fn find(program: &str) -> Option<PathBuf> {
    PROGRAMS.iter().map(|directory| Path::new(directory).join(program)).find(|path| path.exists())
}

/// Drains the inotify queue, and returns whether any event was about a file of interest.
fn has_relevant_change(inotify: &OwnedFd) -> bool {
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut has_relevant_change = false;
    let mut reader = inotify::Reader::new(inotify, &mut buffer);
    while let Ok(change) = reader.next() {
        // An event with no name means that the queue overflowed.
        let name = change.file_name().map(|name| name.to_string_lossy());
        has_relevant_change |= name.is_none_or(|name| OF_INTEREST.contains(&&*name));
    }
    has_relevant_change
}
