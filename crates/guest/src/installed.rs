//! Sets up Docker and `modprobe` as booting would, whether the image has them or they are installed later.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::agent::Agent;
use crate::changes::{self, Readiness};
use crate::{docker, modules};

const PROGRAMS: [&str; 4] = ["/usr/local/bin", "/usr/sbin", "/usr/bin", "/bin"];
/// The file names to watch for. `group` is here because a package adds its group to /etc after its programs.
const OF_INTEREST: [&str; 4] = ["containerd", "dockerd", "kmod", "group"];

struct Installed {
    disk: File,
    agent: Agent,
    has_services: bool,
    has_engine_data: bool,
    has_engine_socket: bool,
}

/// Sets up what is installed now, and then watches for more in the background.
pub(crate) fn start(disk: File, agent: Agent) -> io::Result<()> {
    let inotify = Readiness::of(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?)?;
    for directory in PROGRAMS.into_iter().chain(["/etc"]) {
        // The image may not have this directory.
        let _ = inotify::add_watch(&inotify.0, directory, WatchFlags::CREATE | WatchFlags::MOVED_TO);
    }
    let has_services = agent.identity.borrow().has_services;
    let mut installed =
        Installed { disk, agent, has_services, has_engine_data: false, has_engine_socket: false };
    installed.set_up();
    tokio::spawn(installed.watch(inotify));
    Ok(())
}

impl Installed {
    async fn watch(mut self, inotify: Readiness) -> io::Result<()> {
        let mut identity = self.agent.identity.subscribe();
        loop {
            tokio::select! {
                ready = inotify.wait() => {
                    ready?;
                    if !has_relevant_change(&inotify) {
                        continue;
                    }
                }
                // This happens when a sandbox is restored from memory that was captured in a build.
                _ = identity.wait_for(|identity| identity.has_services), if !self.has_services => {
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
            self.agent.journal.warn(&format!("Docker will not work: {error}"));
        }
        if self.has_services
            && find("kmod").is_some()
            && let Err(error) = modules::link()
        {
            self.agent.journal.warn(&format!("modprobe will find no modules: {error}"));
        }
    }

    fn set_up_docker(&mut self) -> io::Result<()> {
        let dockerd = find("dockerd");
        if !self.has_engine_data && (dockerd.is_some() || find("containerd").is_some()) {
            self.has_engine_data = true;
            docker::prepare(&self.disk, &self.agent.journal)?;
        }
        let Some(dockerd) = dockerd.filter(|_| self.has_services) else { return Ok(()) };
        if !self.has_engine_socket {
            docker::listen(dockerd, self.agent.journal.clone())?;
            self.has_engine_socket = true;
        }
        docker::grant_to_docker_group()
    }
}

fn find(program: &str) -> Option<PathBuf> {
    PROGRAMS.iter().map(|directory| Path::new(directory).join(program)).find(|path| path.exists())
}

/// Drains the inotify queue, and returns whether any event was about a file of interest.
fn has_relevant_change(inotify: &Readiness) -> bool {
    let mut names = changes::drain(&inotify.0).into_iter().map(|(_, _, name)| name);
    // An event with no name means that the queue overflowed.
    names.any(|name| name.is_none_or(|name| OF_INTEREST.iter().any(|wanted| name == *wanted)))
}
