//! The container of a sandbox that was created through Docker's API. It shares the agent's root filesystem.

mod archive;
mod cgroup;
mod exec;
mod health;
pub(crate) mod init;
mod lifecycle;
mod log;
mod mounts;
mod namespaces;
mod routes;
mod spawn;
mod streams;
mod top;
mod volumes;

pub(crate) use self::lifecycle::Container;
pub(crate) use self::routes::routes;
