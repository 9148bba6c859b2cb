//! Containers: images' entry points with the life cycle that Docker gives them, alone in a sandbox or as its services.
//!
//! The guest knows whether the entry point runs. The catalog has a copy of that status, so that lists and waits touch
//! no guest, and work through any node. A container that has stopped keeps its sandbox, which is paused after a while.
//!
//! Messages use Docker's words where its clients look for them.

mod create;
mod events;
mod groups;
mod guest;
mod images;
mod lifecycle;
mod lookup;
mod prune;
mod record;
mod removal;
mod resources;
mod status;
mod volumes;
mod watchers;

pub use self::create::{NewContainer, check_name, create, default_size, rename};
pub(crate) use self::create::{add_forks, to_fork};
pub use self::events::{Event, follow_events};
pub use self::groups::Group;
pub(crate) use self::groups::sandbox_of_groups;
pub use self::guest::Guest;
pub use self::images::{commit, diff};
pub use self::lifecycle::{WaitFor, freeze, kill, restart, start, stop, wait};
pub(crate) use self::lookup::{Row, find_row};
pub use self::lookup::{find, in_sandbox, list, long_id};
pub use self::prune::prune;
pub use self::record::{Container, Record, State};
pub use self::removal::remove;
pub use self::resources::{
    Kind, Resource, add_resource, find_resource, prune_resources, remove_resource, resources,
};
pub use self::volumes::SNAPSHOT_PREFIX;
pub(crate) use self::watchers::Watchers;
pub use self::watchers::watch;
