//! Adding an image's files to a sandbox that exists.

use aenv_api_types::split_layer;
use aenv_machine::Addition;
use aenv_types::SandboxId;

use crate::{Error, ProjectControl, Result};

/// `layer` is `IMAGE:/path`. The sandbox is this node's.
pub async fn mount(project: &ProjectControl, id: &SandboxId, layer: &str) -> Result<()> {
    // If both are missing, the error should name the sandbox.
    project.sandboxes.get(id).await?;
    let addition = addition(project, layer).await?;
    if addition.is_over_root() {
        return Err(Error::Invalid(
            "a layer cannot lie over the root of a sandbox that runs: write IMAGE:/PATH".into(),
        ));
    }
    Ok(project.sandboxes.join(id, addition).await?)
}

/// `layer` is `IMAGE` or `IMAGE:/path`.
pub(crate) async fn addition(project: &ProjectControl, layer: &str) -> Result<Addition> {
    let (name, path) = split_layer(layer);
    let image = project.importer.take_or_pull(name).await?;
    Ok(Addition::new(name, project.templates.manifest(&image).await?, path)?)
}
