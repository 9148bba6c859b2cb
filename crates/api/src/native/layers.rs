//! The images that a create adds to its template.

use std::collections::BTreeMap;

use aenv_sandbox::{Addition, MOST_ADDITIONS};
use futures_util::future::try_join_all;

use crate::{Caller, Error, Result};

const METADATA_KEY: &str = "aenv.layers";

/// `IMAGE[:/path]` as the image and the path.
pub fn split(layer: &str) -> (&str, &str) {
    let layer = layer.trim();
    let transports = ["docker://", "oci:", "oci-archive:", "docker-archive:"];
    let start = transports.iter().find(|transport| layer.starts_with(**transport)).map_or(0, |it| it.len());
    layer[start..].find(":/").map_or((layer, "/"), |at| (&layer[..start + at], &layer[start + at + 1..]))
}

/// The field wins over the metadata.
pub(crate) fn asked(field: Option<Vec<String>>, metadata: &BTreeMap<String, String>) -> Result<Vec<String>> {
    let listed = metadata.get(METADATA_KEY).into_iter().flat_map(|list| list.split(','));
    let layers = field.unwrap_or_else(|| listed.filter(|it| !it.trim().is_empty()).map(Into::into).collect());
    if layers.len() > MOST_ADDITIONS {
        return Err(Error::invalid(format!(
            "the layers are over the limit of {MOST_ADDITIONS}: join some in one image"
        )));
    }
    Ok(layers)
}

pub(crate) async fn find(caller: &Caller, layers: &[String]) -> Result<Vec<Addition>> {
    try_join_all(layers.iter().map(async |layer| {
        let (name, path) = split(layer);
        let template = caller.templates.take_or_pull(name, &caller.importer).await?;
        Ok(Addition::new(name, caller.templates.manifest(&template).await?, path)?)
    }))
    .await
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
            assert_eq!(split(layer), expected);
        }
    }
}
