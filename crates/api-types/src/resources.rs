//! A sandbox's size.

use aenv_types::Shape;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A field that is left out takes its default.
#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
pub struct Resources {
    #[serde(rename = "cpuCount", default, deserialize_with = "vcpus")]
    pub vcpus: Option<u32>,
    #[serde(rename = "memoryMB", default, deserialize_with = "memory")]
    pub memory_mib: Option<u32>,
    #[serde(rename = "diskSizeMB", default, deserialize_with = "disk")]
    pub disk_mib: Option<u32>,
}

/// Serde does not name a flattened field in its errors, so these deserializers add the name.
macro_rules! amounts {
    ($($function:ident: $field:literal),*) => {$(
        fn $function<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
            Option::deserialize(deserializer).map_err(|error| serde::de::Error::custom(format!("{}: {error}", $field)))
        }
    )*};
}
amounts!(vcpus: "cpuCount", memory: "memoryMB", disk: "diskSizeMB");

impl From<Shape> for Resources {
    fn from(Shape { vcpus, memory_mib, disk_mib }: Shape) -> Self {
        Self { vcpus: Some(vcpus), memory_mib: Some(memory_mib), disk_mib: Some(disk_mib) }
    }
}
