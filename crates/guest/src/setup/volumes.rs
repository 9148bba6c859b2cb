//! Mounts the volumes that the host serves over NFS.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;

use aenv_guest_protocol::control::{NFS_PORT, SharedVolume};
use aenv_guest_protocol::link::GATEWAY;
use rustix::mount::{MountFlags, UnmountFlags};

use crate::os;

/// - `hard`: a call waits through a reload or an outage, and never fails for it.
/// - `timeo`: a restored guest learns that its connection is gone when it asks again, after five seconds at most.
/// - `acdir…` and `lookupcache`: a name that another sandbox has changed is never answered from the cache.
const OPTIONS: &str = "vers=3,proto=tcp,mountvers=3,mountproto=tcp,sec=sys,nolock,noacl,hard,timeo=50,\
    acdirmin=0,acdirmax=0,acregmin=1,acregmax=1,lookupcache=positive";
/// A few of the host's chunks, so that they are fetched side by side.
const READ_AHEAD_KIB: &str = "4096";

pub(super) fn mount(SharedVolume { export, path, is_read_only }: &SharedVolume) -> io::Result<()> {
    let host = GATEWAY.address;
    let options = format!("{OPTIONS},addr={host},mountaddr={host},port={NFS_PORT},mountport={NFS_PORT}");
    let mut flags = MountFlags::NOSUID | MountFlags::NODEV;
    flags.set(MountFlags::RDONLY, *is_read_only);
    os::mount(&format!("{host}:{export}"), path, "nfs", flags, &CString::new(options)?)?;
    let device = fs::metadata(path)?.dev();
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    let _ = fs::write(format!("/sys/class/bdi/{major}:{minor}/read_ahead_kb"), READ_AHEAD_KIB);
    Ok(())
}

/// This fails only if the task has moved the mount. The host refuses all calls for it in any case.
pub(super) fn unmount(volume: &SharedVolume) {
    let _ = rustix::mount::unmount(&volume.path, UnmountFlags::DETACH);
}

/// A failure, as for a full volume, is for the program that wrote to hear of.
pub(super) fn sync(volume: &SharedVolume) {
    let _ = File::open(&volume.path).map(rustix::fs::syncfs);
}
