//! The part of this crate that only a server needs.

mod cgroup;
mod mapping;
mod process;
mod procfs;
mod socket;
mod usage;

pub use self::cgroup::{Cgroup, CgroupLimits};
pub use self::mapping::{Mapping, Pages, Run};
pub use self::process::{Process, ProcessIdentity, log_tail, log_to, start};
pub use self::procfs::{boot_id, kernel_version, path_in};
pub use self::socket::{connect, connect_blocking, listen};
pub use self::usage::{HostMemory, Usage};
