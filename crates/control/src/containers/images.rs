//! A container's files as an image, and as changes to its image. Neither copies any data.

use std::path::{Path, PathBuf};

use aenv_guest_protocol::container::Spec;
use aenv_machine::{Change, Comparison, PhaseTimer};
use aenv_types::{Defaults, Keep, Sandbox, Snapshot, Template};

use super::events::Event;
use super::guest::Guest;
use super::record::Container;
use crate::{Error, ProjectControl, Result};

/// `name` comes from [`aenv_template::parse_name`].
pub async fn commit(
    project: &ProjectControl,
    container: &Container,
    name: Option<String>,
    defaults: Defaults,
) -> Result<Template> {
    let (mut sandbox, files) = capture(project, container).await?;
    let mut snapshot = aenv_machine::commit(
        &project.control.machines,
        project.records.project(),
        files,
        &container.record.spec,
    )
    .await?;
    snapshot.image.defaults = defaults;
    snapshot.image.start = None;
    // An image says nothing about its containers' networks.
    (sandbox.settings.ingress, sandbox.settings.egress) = Default::default();
    let template = project.templates.add_snapshot(name, &snapshot, &sandbox, None).await?;
    Event::of(container, "commit").announce(project);
    Ok(template)
}

pub async fn diff(project: &ProjectControl, container: &Container) -> Result<Vec<Change>> {
    if let Some(service) = &container.record.spec.service {
        return diff_service(project, container, service.root_in_diffs()).await;
    }
    let image = project.templates.look_up_usable(container.sandbox.settings.template.as_str()).await?;
    let image = image.ok_or_else(|| {
        Error::Conflict("the container's image is deleted, so there is nothing to compare it with".into())
    })?;
    let old = project.templates.manifest(&image).await?;
    let old = old.before_start().unwrap_or(old);
    let comparison =
        Comparison { old, new: capture(project, container).await?.1, path: "/".into(), service: None };
    Ok(project.control.differ.diff(project.records.project(), comparison).await?)
}

async fn diff_service(project: &ProjectControl, container: &Container, root: PathBuf) -> Result<Vec<Change>> {
    let new = capture(project, container).await?.1;
    let old = Snapshot { disk: Vec::new(), ..new.clone() };
    // As under Docker, what is in volumes does not count.
    let service = Some(Spec { mounts: Vec::new(), ..container.record.spec.clone() });
    let comparison = Comparison { old, new, path: root.clone(), service };
    let changes = project.control.differ.diff(project.records.project(), comparison).await?;
    let within = |mut change: Change| {
        change.path = Path::new("/").join(change.path.strip_prefix(&root).ok()?);
        Some(change)
    };
    Ok(changes.into_iter().filter_map(within).collect())
}

async fn capture(project: &ProjectControl, container: &Container) -> Result<(Sandbox, Snapshot)> {
    let _awake = Guest::of(project, container).await?;
    Ok(project.sandboxes.checkpoint(&container.sandbox.id, Keep::DiskOnly, &mut PhaseTimer::start()).await?)
}
