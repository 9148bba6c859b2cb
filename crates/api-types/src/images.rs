//! Making templates of images.

use aenv_image::{Credentials, Digest};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::resources::Resources;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Pull {
    pub reference: String,
    /// The template's name. The default is the reference.
    pub name: Option<String>,
    /// The registry's `username` and `password`.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub credentials: Option<Credentials>,
    #[serde(flatten)]
    pub resources: Resources,
}

/// An image whose layers were uploaded.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct NewImage {
    pub name: String,
    /// The layers' digests, lowest first.
    #[schema(value_type = Vec<String>)]
    pub layers: Vec<Digest>,
    /// `Env`, `User`, `WorkingDir`, `Entrypoint` and `Cmd`, as in an OCI image's configuration.
    #[serde(default)]
    #[schema(value_type = Object, required = false)]
    pub config: aenv_image::Settings,
    #[serde(flatten)]
    pub resources: Resources,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct LayerStatus {
    pub present: bool,
}

/// Splits `IMAGE[:/path]` into the image and the path.
pub fn split_layer(layer: &str) -> (&str, &str) {
    let layer = layer.trim();
    let transports = ["docker://", "oci:", "oci-archive:", "docker-archive:"];
    let start = transports.iter().find(|transport| layer.starts_with(**transport)).map_or(0, |it| it.len());
    layer[start..].find(":/").map_or((layer, "/"), |at| (&layer[..start + at], &layer[start + at + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_begins_at_a_colon_and_a_slash_that_are_no_transports() {
        for (layer, expected) in [
            (" tools\r\n", ("tools", "/")),
            ("localhost:5000/tests:v1:/opt/a:/b", ("localhost:5000/tests:v1", "/opt/a:/b")),
            ("oci:/tmp/tests", ("oci:/tmp/tests", "/")),
            ("oci:/tmp/tests:v1:/tests", ("oci:/tmp/tests:v1", "/tests")),
            ("docker://team/tests:/tests", ("docker://team/tests", "/tests")),
        ] {
            assert_eq!(split_layer(layer), expected);
        }
    }
}
