//! The data that the other crates share: IDs, the snapshot manifest and records. Nothing here does I/O.
//!
//! Most of these types are stored as JSON. A new field needs a default, and a renamed one keeps its stored name.

mod destination;
mod gc_root;
mod id;
mod lineage;
mod load;
mod manifest;
mod platform;
mod policy;
mod project;
mod records;
mod secret;
mod sketch;
mod termination;
mod usage;

pub use destination::{Destination, Targets, is_domain};
pub use gc_root::{BaseSnapshotRoot, GcRoot, Holder};
pub use id::{
    BuildId, Id, InvalidId, LayerId, ManifestId, NodeId, SandboxId, TemplateId, VmId, VolumeId, random_hex,
};
pub use lineage::Descent;
pub use load::{Load, START_BYTES};
pub use manifest::{
    Added, Blob, ContainerDefaults, Defaults, DiskRate, HealthCheck, Image, ImageLayer, LayerKind, Memory,
    Placement, Placing, Ready, RegistryImage, Shape, Snapshot, Start,
};
pub use platform::Platform;
pub use policy::{Encrypted, Policy, Ranges, Resolved, SocksProxy, SocksTls};
pub use project::{InvalidLabel, Project, parse_label};
pub use records::{
    COMPOSE_PROJECT_KEY, CONTAINER_KEY, Captures, Egress, FollowedTag, Ingress, Keep, NetworkRules,
    OnTimeout, Retention, Sandbox, ServiceEnv, Settings, Size, Sleep, Source, State, Template, VolumeMount,
};
pub use secret::{HeaderTemplate, Secret};
pub use sketch::{RecentLayers, Sketch, mark};
pub use termination::{Ended, Reason, Termination};
pub use usage::{Counters, Sample, Usage};
