//! Networks and named volumes. Containers are separate machines, so each of these serves one running container at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_catalog::ResourceRow;
use aenv_guest_protocol::container::Status;
use aenv_types::{Id, SandboxId, TemplateId};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::create::check_name;
use super::events::Event;
use super::lookup::{list, long_id, row_of};
use super::record::Container;
use super::volumes;
use crate::{Error, ProjectControl, Result};

/// A start that has not changed its container's status by now has failed.
const START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    Network,
    Volume,
}

/// This is stored as JSON, so a new field needs a default.
#[derive(Clone, Serialize, Deserialize)]
pub struct Resource {
    pub id: Id,
    pub name: String,
    pub created_at: Timestamp,
    pub labels: BTreeMap<String, String>,
    /// For a network: its containers reach nothing outside it.
    pub is_internal: bool,
    /// For a volume: where its files are, once a container has used it.
    pub(super) saved: Option<Saved>,
    /// When its holder claimed it, and the revision of the holder's status then.
    claim: Option<(Timestamp, u64)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Saved {
    /// A snapshot of the container that last used the volume.
    pub(super) snapshot: TemplateId,
    pub(super) container: SandboxId,
    /// Names that container's directory on the snapshot's disk.
    pub(super) key: String,
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        self.into()
    }

    pub fn is_used_by(self, name: &str, container: &Container) -> bool {
        if self == Self::Network { &container.record.networks } else { &container.record.volumes }
            .contains(name)
    }

    fn event(self, action: &str, resource: &Resource) -> Event {
        match self {
            Self::Network => {
                Event::new(self.name(), action, &long_id(&resource.id)).with("name", &resource.name)
            }
            Self::Volume => Event::new(self.name(), action, &resource.name),
        }
    }
}

/// Returns `None` if the name is taken.
pub async fn add_resource(
    project: &ProjectControl,
    kind: Kind,
    name: &str,
    labels: BTreeMap<String, String>,
    is_internal: bool,
) -> Result<Option<Resource>> {
    check_name(kind.name(), name)?;
    let resource = Resource {
        id: Id::random(),
        name: name.into(),
        created_at: Timestamp::now(),
        labels,
        is_internal,
        saved: None,
        claim: None,
    };
    let is_new = project.records.catalog.add_resource(kind.name(), name, &resource).await?;
    Ok(is_new.then_some(resource).inspect(|resource| kind.event("create", resource).announce(project)))
}

pub async fn resources(project: &ProjectControl, kind: Kind) -> Result<Vec<Resource>> {
    Ok(project
        .records
        .catalog
        .resources(kind.name(), None)
        .await?
        .into_iter()
        .map(|row| row.record)
        .collect())
}

/// A network may also be named by the start of its ID.
pub async fn find_resource(project: &ProjectControl, kind: Kind, name: &str) -> Result<Resource> {
    let mut found = row(project, kind, name).await.map(|row| row.record);
    if kind == Kind::Network && matches!(found, Err(Error::NotFound(_))) && !name.is_empty() {
        let by_id = resources(project, kind).await?.into_iter().find(|it| long_id(&it.id).starts_with(name));
        found = by_id.map_or(found, Ok);
    }
    found
}

pub(super) async fn row(project: &ProjectControl, kind: Kind, name: &str) -> Result<ResourceRow<Resource>> {
    project.records.catalog.resources(kind.name(), Some(name)).await?.pop().ok_or_else(|| {
        Error::NotFound(match kind {
            Kind::Network => format!("network {name} not found"),
            Kind::Volume => format!("get {name}: no such volume"),
        })
    })
}

pub async fn remove_resource(project: &ProjectControl, kind: Kind, resource: Resource) -> Result<()> {
    let name = &resource.name;
    let mut users = list(project).await?.into_iter().filter(|container| kind.is_used_by(name, container));
    if let Some(user) = users.find(|user| kind == Kind::Volume || !user.is_stopped()) {
        return Err(Error::Conflict(match kind {
            Kind::Network => format!("error while removing network: network {name} has active endpoints"),
            Kind::Volume => format!("remove {name}: volume is in use - [{}]", long_id(user.id())),
        }));
    }
    project.records.catalog.remove_resource(kind.name(), name).await?;
    kind.event("destroy", &resource).announce(project);
    volumes::discard(project, resource.saved).await
}

/// Removes those that `is_wanted` picks, unless they are in use. Returns their names.
pub async fn prune_resources(
    project: &ProjectControl,
    kind: Kind,
    is_wanted: impl Fn(&Resource) -> bool,
) -> Result<Vec<String>> {
    let mut removed = Vec::new();
    for resource in resources(project, kind).await?.into_iter().filter(is_wanted) {
        let name = resource.name.clone();
        match remove_resource(project, kind, resource).await {
            Err(Error::Conflict(_)) => {}
            outcome => removed.push(outcome.map(|()| name)?),
        }
    }
    Ok(removed)
}

pub(super) async fn claim_networks(project: &ProjectControl, container: &Container) -> Result<()> {
    for name in &container.record.networks {
        claim(project, Kind::Network, name, container.id()).await?;
    }
    Ok(())
}

/// Makes `user` the holder. A holder keeps the resource while it runs, and for a moment while it is about to.
pub(super) async fn claim(
    project: &ProjectControl,
    kind: Kind,
    name: &str,
    user: &SandboxId,
) -> Result<Resource> {
    loop {
        let mut row = row(project, kind, name).await?;
        if let Some(holder) = row.holder.as_ref().filter(|holder| *holder != user)
            && let Some(other) = row_of(project, holder).await?.filter(|other| other.sandbox.is_some())
            && (!other.status.phase.is_stopped() || row.record.is_starting(&other.status))
        {
            return Err(Error::Conflict(format!(
                "the {} {name} is in use by the running container {}, and aenv cannot share it between containers: stop \
                 that one, or run both in one sandbox that has a Docker engine",
                kind.name(),
                other.name.unwrap_or_default()
            )));
        }
        let revision = row_of(project, user).await?.map_or(0, |own| own.status.revision);
        row.record.claim = Some((Timestamp::now(), revision));
        if project.records.catalog.update_resource(kind.name(), &row, user).await? {
            return Ok(row.record);
        }
    }
}

impl Resource {
    /// Whether the holder, whose status this is, has claimed the resource and not started yet.
    fn is_starting(&self, holder: &Status) -> bool {
        self.claim.is_some_and(|(time, revision)| {
            revision == holder.revision && time + START_TIMEOUT > Timestamp::now()
        })
    }
}
