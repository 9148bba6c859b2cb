//! The size of a new sandbox, and of one that resumes.

use aenv_api_types::Resources;
use aenv_machine::check_shape;
use aenv_types::{Shape, Size};

use crate::{Error, Result};

/// Linux takes memory offline in blocks of this size.
const STEP_MIB: u32 = 128;

/// Takes the sizes that were not asked for from `default`, and checks the result against the limits.
pub fn shape(asked: Resources, default: Shape) -> Result<Shape> {
    let shape = Shape {
        vcpus: asked.vcpus.unwrap_or(default.vcpus),
        memory_mib: asked.memory_mib.unwrap_or(default.memory_mib),
        disk_mib: asked.disk_mib.unwrap_or(default.disk_mib),
    };
    check_shape(shape)?;
    Ok(shape)
}

/// The VM's shape and the usable size of a template that has `usual` by default. With no maximum it is not resizable.
pub fn resizable(
    usual: Shape,
    max_vcpus: Option<u32>,
    max_memory_mib: Option<u32>,
) -> Result<(Shape, Option<Size>)> {
    if max_vcpus.or(max_memory_mib).is_none() {
        return Ok((usual, None));
    }
    let most = shape(Resources { vcpus: max_vcpus, memory_mib: max_memory_mib, disk_mib: None }, usual)?;
    if most.vcpus < usual.vcpus || most.memory_mib < usual.memory_mib {
        return Err(Error::Invalid("a maximum is below the template's own size: raise it".into()));
    }
    // No sandbox could ask for what lies beyond the last whole step.
    let memory_mib = most.memory_mib - (most.memory_mib - usual.memory_mib) % STEP_MIB;
    Ok((Shape { memory_mib, ..most }, Some(Size { vcpus: usual.vcpus, memory_mib: usual.memory_mib })))
}

/// Applies what was asked for to a VM's shape and its usable size. If there is such a size, only that changes.
pub(crate) fn resized(
    asked: Resources,
    (most, size): (Shape, Option<Size>),
) -> Result<(Shape, Option<Size>)> {
    let Shape { vcpus, memory_mib, disk_mib } = shape(asked, Size::within(size, most))?;
    let Some(least) = size else { return Ok((Shape { vcpus, memory_mib, disk_mib }, None)) };
    if vcpus > most.vcpus {
        return Err(Error::Invalid(format!(
            "cpuCount is over the template's maximum: ask for 1 to {}",
            most.vcpus
        )));
    }
    let growth = memory_mib.checked_sub(least.memory_mib);
    if memory_mib > most.memory_mib || growth.is_none_or(|growth| growth % STEP_MIB != 0) {
        return Err(Error::Invalid(format!(
            "memoryMB is out of range: ask for {} to {}, in steps of {STEP_MIB}",
            least.memory_mib, most.memory_mib
        )));
    }
    Ok((Shape { disk_mib, ..most }, Some(Size { vcpus, memory_mib })))
}
