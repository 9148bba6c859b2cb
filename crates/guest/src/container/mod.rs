//! A sandbox's containers. One that is alone shares the agent's root and network. Otherwise each is a service, with its own.

mod archive;
mod cgroup;
mod confinement;
mod exec;
mod health;
pub(crate) mod init;
mod lifecycle;
mod log;
mod mounts;
mod namespaces;
mod networks;
mod registry;
mod routes;
mod spawn;
mod stack;
mod streams;
mod top;
mod volumes;

pub(crate) use self::cgroup::Cgroup;
pub(crate) use self::lifecycle::Container;
pub(crate) use self::registry::Containers;
pub(crate) use self::routes::routes;
