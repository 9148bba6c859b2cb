//! What a sandbox needs for its services, whether they come from Docker's API or from a Compose file.

use aenv_build::READY_TIMEOUT;
use aenv_guest_protocol::container::{Limits, MountSource, Spec};
use aenv_guest_protocol::service::UP_PATH;
use aenv_machine::{Addition, AgentError, MAX_REPLY};
use aenv_types::{Egress, SandboxId, Shape};

use crate::{Error, ProjectControl, Result};

pub const MAX_SERVICES: usize = 64;
/// What the guest's kernel and agent need, beside a 32nd of the memory for the tables that describe it.
const KERNEL_MIB: u64 = 128;
/// Sizes are rounded up to this, so that similar sandboxes share a base snapshot.
const STEP_MIB: u64 = 64;
const STEP_FOR_SERVICES_MIB: u32 = 1024;
const MAX_VCPUS: u32 = 32;

/// The MiB of a VM in which processes can use `bytes`.
pub fn memory_for(bytes: u64) -> u32 {
    let mib = bytes.div_ceil(1 << 20);
    (mib + mib / 32 + KERNEL_MIB).next_multiple_of(STEP_MIB).try_into().unwrap_or(u32::MAX)
}

/// The MiB of a VM that has room for all the services that have a limit on their memory.
pub(crate) fn memory_for_limits<'a>(services: impl Iterator<Item = &'a Limits>) -> u32 {
    memory_for(services.filter_map(|limits| limits.memory_bytes).fold(0, u64::saturating_add))
}

/// Each service gets its limit, and those that have none share what `default` has. The VM is never smaller than that,
/// because it cannot grow for a service that comes while others run.
pub fn size_for(services: &[&Limits], default: Shape) -> Shape {
    let limited = services.iter().filter(|limits| limits.memory_bytes.is_some()).count();
    let memory_mib = match memory_for_limits(services.iter().copied()) {
        _ if limited == 0 => 0,
        needed if limited == services.len() => needed,
        needed => needed.saturating_add(default.memory_mib),
    };
    let is_larger = memory_mib > default.memory_mib;
    let rounded = memory_mib.checked_next_multiple_of(STEP_FOR_SERVICES_MIB).unwrap_or(u32::MAX);
    let thousandths =
        services.iter().filter_map(|it| it.cpu).map(|(quota, period)| quota.saturating_mul(1000) / period);
    let by_quota = thousandths.fold(0, u64::saturating_add).div_ceil(1000).try_into().unwrap_or(MAX_VCPUS);
    let vcpus = services.iter().filter_map(|limits| limits.cpu_count).fold(by_quota, u32::max).min(MAX_VCPUS);
    Shape {
        vcpus: vcpus.max(default.vcpus),
        memory_mib: if is_larger { rounded } else { default.memory_mib },
        ..default
    }
}

/// The images that a service needs. `spec` has their templates' names, and gets those that the guest will know.
pub(crate) async fn images_of(project: &ProjectControl, spec: &mut Spec) -> Result<Vec<Addition>> {
    let mounted = spec.mounts.iter_mut().filter_map(|mount| match &mut mount.source {
        MountSource::Image { image, .. } => Some(image),
        _ => None,
    });
    let mut additions = Vec::new();
    for name in Vec::from_iter(spec.service.iter_mut().map(|service| &mut service.image).chain(mounted)) {
        let addition = image(project, name).await?;
        *name = addition.name().into();
        additions.push(addition);
    }
    Ok(additions)
}

pub(crate) async fn image(project: &ProjectControl, name: &str) -> Result<Addition> {
    let template = project.templates.take_into_use(name).await?;
    // Such rules guard the secrets in a snapshot, and a sandbox has one set for all of its services.
    if template.network.as_ref().is_some_and(|rules| rules.egress != Egress::default()) {
        return Err(Error::Invalid(format!(
            "{name:?} has egress rules, so no service can run it: make it an image with `aenv snapshot export`"
        )));
    }
    Ok(Addition::for_services(name, project.templates.manifest(&template).await?)?)
}

/// Starts services whose images the sandbox has, and waits until they are healthy.
pub(crate) async fn up(project: &ProjectControl, id: &SandboxId, specs: &[Spec]) -> Result<()> {
    let agent = project.sandboxes.agent(id).await?;
    agent.ask(UP_PATH, &specs, READY_TIMEOUT, MAX_REPLY).await.map_err(|error| {
        match AgentError::within(&error) {
            Some(reply) => Error::Invalid(reply.message.clone()),
            None => Error::Internal(format!("the services did not become healthy: {error:#}")),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_has_room_for_the_sum_of_its_services() {
        let default = Shape { vcpus: 2, memory_mib: 4000, ..Shape::default() };
        let size = |services: &[(Option<u64>, u64)]| {
            let limits = |&(gib, percent): &(Option<u64>, u64)| Limits {
                memory_bytes: gib.map(|gib| gib << 30),
                cpu: Some((percent, 100)),
                ..Limits::default()
            };
            let limits = Vec::from_iter(services.iter().map(limits));
            let Shape { memory_mib, vcpus, .. } = size_for(&Vec::from_iter(&limits), default);
            (memory_mib, vcpus)
        };
        assert_eq!(size(&[(None, 50), (None, 50)]), (4000, 2));
        assert_eq!(size(&[(Some(1), 150), (Some(2), 150)]), (4000, 3));
        assert_eq!(size(&[(Some(4), 1), (Some(4), 1)]), (9216, 2));
        assert_eq!(size(&[(Some(1), 9999), (None, 1)]), (6144, 32));
    }
}
