//! The data that the other crates share: IDs, the snapshot manifest and records. Nothing here does I/O.
//!
//! Most of these types are stored as JSON. A new field needs a default, and a renamed one keeps its stored name.

mod gc_root;
mod id;
mod lineage;
mod load;
mod manifest;
mod platform;
mod policy;
mod project;
mod records;
mod sketch;
mod termination;
mod usage;

pub use gc_root::{BaseSnapshotRoot, GcRoot, Holder};
pub use id::{BuildId, Id, InvalidId, LayerId, ManifestId, NodeId, SandboxId, TemplateId, VmId, random_hex};
pub use lineage::Descent;
pub use load::{Load, START_BYTES};
pub use manifest::{
    Added, Blob, ContainerDefaults, Defaults, DiskRate, HealthCheck, Image, ImageLayer, LayerKind, Memory,
    Placement, Placing, Ready, RegistryImage, Shape, Snapshot, Start,
};
pub use platform::Platform;
pub use policy::{Destination, Policy, Ranges, Resolved, is_domain};
pub use project::{InvalidLabel, Project, parse_label};
pub use records::{
    COMPOSE_PROJECT_KEY, CONTAINER_KEY, Captures, Egress, Ingress, Keep, NetworkRules, OnTimeout, Retention,
    Sandbox, ServiceEnv, Settings, Sleep, Source, State, Template,
};
pub use sketch::{RecentLayers, Sketch, mark};
pub use termination::{Ended, Reason, Termination};
pub use usage::{Counters, Sample, Usage};
