//! Taking a snapshot of a sandbox, rolling back to one, and comparing the files of two.

use std::path::{Component, Path};
use std::time::Duration;

use aenv_api_types::record::{Event, EventKind};
use aenv_machine::{Change, Comparison, PhaseTimer};
use aenv_template::parse_name;
use aenv_types::{Keep, Sandbox, SandboxId, Snapshot, Template};

use crate::{Error, ProjectControl, Result};

/// Keeps the state of a sandbox that this node owns as a template. The sandbox runs on.
pub async fn snapshot(
    project: &ProjectControl,
    id: &SandboxId,
    name: Option<&str>,
    keep: Keep,
    lifetime: Option<Duration>,
    timer: &mut PhaseTimer,
) -> Result<Template> {
    let name = name.map(parse_name).transpose()?;
    let (sandbox, snapshot) = project.sandboxes.checkpoint(id, keep, timer).await?;
    let template = project.templates.add_snapshot(name, &snapshot, &sandbox, lifetime).await?;
    let event = Event::new(EventKind::Snapshot, format!("kept as the snapshot {}", template.id));
    project.sandboxes.add_events(id, [event.about(&template.id)]).await;
    timer.end("catalog");
    Ok(template)
}

/// Puts a sandbox that this node owns back to the snapshot or template `target`.
pub async fn roll_back(
    project: &ProjectControl,
    id: &SandboxId,
    target: &str,
    timer: &mut PhaseTimer,
) -> Result<Sandbox> {
    // If both are missing, the error should name the sandbox.
    project.sandboxes.get(id).await?;
    let target = project.templates.take_into_use(target).await?;
    timer.end("catalog");
    Ok(project.sandboxes.roll_back(id, target, timer).await?)
}

pub struct DiffRequest<'a> {
    /// By default what the sandbox of `new` started as.
    pub old: Option<&'a str>,
    pub new: &'a str,
    /// Only the files under this are compared.
    pub path: &'a str,
    /// Whether a copy of a snapshot that has memory runs until it has written its files to disk.
    pub may_run: bool,
}

pub async fn diff(project: &ProjectControl, request: DiffRequest<'_>) -> Result<Vec<Change>> {
    Ok(project.control.differ.diff(project.records.project(), comparison(project, request).await?).await?)
}

pub async fn patch(project: &ProjectControl, request: DiffRequest<'_>) -> Result<Vec<u8>> {
    Ok(project.control.differ.patch(project.records.project(), comparison(project, request).await?).await?)
}

async fn comparison(project: &ProjectControl, request: DiffRequest<'_>) -> Result<Comparison> {
    let DiffRequest { old, new, path, may_run } = request;
    let path = Path::new("/").join(path);
    if path.components().any(|part| part == Component::ParentDir) {
        return Err(Error::Invalid("the path has `..` in it: give it from the root".into()));
    }
    let template = project.templates.find(new).await?;
    let new = readable(project, &template, may_run).await?;
    let old = match old {
        Some(name) => readable(project, &project.templates.find_usable(name).await?, may_run).await?,
        None => match readable(project, &base(project, &template).await?, may_run).await? {
            // Its sandbox began with no more than its services' images.
            base if new.image.has_services && !base.image.has_services => {
                Snapshot { disk: Vec::new(), memory: None, ..new.clone() }
            }
            base => with_additions(base, &new),
        },
    };
    if old.image.has_services != new.image.has_services {
        return Err(Error::Invalid(
            "only one of the two has services: compare it with another that has".into(),
        ));
    }
    Ok(Comparison { old, new, path, service: None })
}

/// The template that the snapshot's sandbox was created from.
async fn base(project: &ProjectControl, snapshot: &Template) -> Result<Template> {
    let lacks = |why| Error::Invalid(format!("{} {why}: name another to compare it with", snapshot.id));
    let base = snapshot.base.as_ref().ok_or_else(|| lacks("does not say what it was made from"))?;
    let base = project.templates.look_up_usable(base.as_str()).await?;
    base.ok_or_else(|| lacks("comes from a template that is deleted"))
}

async fn readable(project: &ProjectControl, template: &Template, may_run: bool) -> Result<Snapshot> {
    let mut snapshot = project.templates.manifest(template).await?;
    // Even a guest that was synced may have written more before it was captured.
    snapshot.memory.iter_mut().for_each(|memory| memory.is_synced &= !may_run);
    if may_run || snapshot.is_whole_on_disk() {
        return Ok(snapshot);
    }
    Err(Error::Conflict(format!(
        "{} may have files in its memory alone, because its sandbox was paused or stuck, or the store was down: take \
         a snapshot while that runs, or let a copy run to write them out, with runCopy=true (`--run-copy`)",
        template.id
    )))
}

/// Adds to `template` the images that the sandbox of `later` was created with.
pub(crate) fn with_additions(mut template: Snapshot, later: &Snapshot) -> Snapshot {
    let added = later.image.layers.strip_prefix(&template.image.layers[..]).unwrap_or_default();
    if added.first().is_some_and(|layer| layer.added.is_some()) && template.is_whole_on_disk() {
        template.image.layers.extend_from_slice(added);
    }
    template
}
