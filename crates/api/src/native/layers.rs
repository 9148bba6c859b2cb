//! The images that a create adds to its template.

use std::collections::BTreeMap;

use aenv_api_types::split_layer;
use aenv_sandbox::{Addition, MAX_ADDITIONS};
use futures_util::future::try_join_all;

use crate::{Caller, Error, Result};

const METADATA_KEY: &str = "aenv.layers";

/// The field wins over the metadata.
pub(crate) fn asked(field: Option<Vec<String>>, metadata: &BTreeMap<String, String>) -> Result<Vec<String>> {
    let listed = metadata.get(METADATA_KEY).into_iter().flat_map(|list| list.split(','));
    let layers = field.unwrap_or_else(|| listed.filter(|it| !it.trim().is_empty()).map(Into::into).collect());
    if layers.len() > MAX_ADDITIONS {
        return Err(Error::invalid(format!(
            "the layers are over the limit of {MAX_ADDITIONS}: join some in one image"
        )));
    }
    Ok(layers)
}

pub(crate) async fn find(caller: &Caller, layers: &[String]) -> Result<Vec<Addition>> {
    try_join_all(layers.iter().map(async |layer| {
        let (name, path) = split_layer(layer);
        let template = caller.templates.take_or_pull(name, &caller.importer).await?;
        Ok(Addition::new(name, caller.templates.manifest(&template).await?, path)?)
    }))
    .await
}
