//! Networks and named volumes, as records of their own.

use std::collections::BTreeMap;

use aenv_catalog::ResourceRow;
use aenv_types::Id;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::create::check_name;
use super::events::Event;
use super::lookup::{list, long_id};
use super::record::Container;
use super::volumes::{self, Files};
use crate::{Error, ProjectControl, Result};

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
    /// For a volume.
    pub(super) files: Files,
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
        files: Files::default(),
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
    volumes::discard(project, resource.files.saved).await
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
