//! The platform that every build is for.

use std::collections::BTreeMap;

pub const PLATFORM: &str = "linux/amd64";

/// The `ARG`s that Docker defines by itself, such as `TARGETARCH`.
pub fn platform_args() -> BTreeMap<String, String> {
    let parts = [("PLATFORM", PLATFORM), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
    let of = |side| parts.map(|(part, value)| (format!("{side}{part}"), value.to_owned()));
    BTreeMap::from_iter(["BUILD", "TARGET"].into_iter().flat_map(of))
}
