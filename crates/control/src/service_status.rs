//! The containers or services of one sandbox, as a person wants to see them.

use std::time::Duration;

use aenv_catalog::ContainerQuery;
use aenv_guest_protocol::container::{Phase, STATUS_PATH, Status, Statuses};
use aenv_machine::MAX_REPLY;
use aenv_types::SandboxId;

use crate::containers::{Container, Row, State};
use crate::{ProjectControl, Result};

const STATUS_TIMEOUT: Duration = Duration::from_secs(5);

/// A container, or a service that was started from a Compose file.
pub struct ServiceStatus {
    pub name: String,
    pub image: Option<String>,
    /// One of Docker's states, or `ended` or `unknown`.
    pub state: &'static str,
    pub exit_code: Option<u8>,
}

impl ServiceStatus {
    fn new(name: String, image: Option<String>, status: &Status) -> Self {
        let exit_code = (status.phase == Phase::Exited).then_some(status.exit_code);
        Self { name, image, state: State::of(status.phase).into(), exit_code }
    }
}

impl From<Container> for ServiceStatus {
    fn from(container: Container) -> Self {
        let state = container.state().into();
        Self { state, ..Self::new(container.name, Some(container.record.image), &container.status) }
    }
}

/// Lists what runs in a sandbox, or did. One that runs must be this node's. Asking wakes nothing.
pub async fn services_of(project: &ProjectControl, id: &SandboxId) -> Result<Vec<ServiceStatus>> {
    let (sandbox, resting) = match project.sandboxes.get(id).await {
        Ok(sandbox) if sandbox.state.is_paused() => (sandbox, Some("paused")),
        Ok(sandbox) => (sandbox, None),
        Err(error) => (project.records.ended_sandbox(id).await?.ok_or(error)?.sandbox, Some("ended")),
    };
    let mut services = Vec::new();
    if sandbox.settings.has_containers {
        let rows: Vec<Row> = project.records.catalog.containers(ContainerQuery::In(id)).await?;
        let of_row = |row: Row| Some(ServiceStatus::new(row.name?, Some(row.record.image), &row.status));
        services.extend(rows.into_iter().filter_map(of_row));
    } else if !sandbox.settings.service_names.is_empty() {
        let asking = async {
            let agent = project.sandboxes.agent_if_running(id).await.ok()??.unnoticed();
            agent.ask::<Statuses>(STATUS_PATH, &0, STATUS_TIMEOUT, MAX_REPLY).await.ok()
        };
        let statuses = asking.await;
        services.extend(sandbox.settings.service_names.into_iter().map(|(key, name)| match &statuses {
            Some(statuses) => ServiceStatus::new(name, None, &statuses.of(&key)),
            None => ServiceStatus { name, image: None, state: "unknown", exit_code: None },
        }));
    }
    for service in services.iter_mut().filter(|it| it.exit_code.is_none()) {
        service.state = resting.unwrap_or(service.state);
    }
    services.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(services)
}
