//! The files of a clean template, with chosen changes from a snapshot. Nothing else of that snapshot comes along.

use aenv_api_types::Changes;
use aenv_machine::{Addition, Comparison, LeftOut, Selection};
use aenv_types::{Shape, Snapshot, Template};

use crate::snapshots::with_additions;
use crate::{Error, ProjectControl, Result, lineage};

/// `shape` and `layers` are those of the sandbox that is to start. The result has no memory, and has the layers that lie over
/// the root.
pub(crate) async fn apply(
    project: &ProjectControl,
    template: &Template,
    changes: &Changes,
    shape: Shape,
    layers: &[Addition],
) -> Result<(Snapshot, LeftOut)> {
    let selection =
        Selection::new(changes.include.as_deref(), changes.exclude.as_deref().unwrap_or_default(), layers)?;
    let snapshot = project.templates.take_into_use(&changes.snapshot).await?;
    let origin = lineage::origin(project, &snapshot, template).await?;
    let manifest = async |template| {
        let mut manifest = project.templates.manifest(template).await?;
        if manifest.image.has_services {
            return Err(Error::Invalid(format!(
                "{} has services, whose changes cannot be chosen: copy the files that you need out of each",
                template.id
            )));
        }
        // The size of a disk is fixed once it has been written.
        if manifest.disk.is_empty() {
            manifest.shape.disk_mib = shape.disk_mib;
        }
        Ok(manifest)
    };
    let clean = manifest(template).await?;
    let new = manifest(&snapshot).await?;
    let old = with_additions(manifest(&origin).await?, &new);
    let comparison = Comparison { old, new, path: "/".into(), service: None };
    let clean = clean.before_start().filter(|_| template.family().is_some()).unwrap_or(clean);
    let over_root = Vec::from_iter(layers.iter().filter(|layer| layer.is_over_root()).cloned());
    Ok(project
        .control
        .differ
        .apply(project.records.project(), comparison, clean, &over_root, selection)
        .await?)
}
