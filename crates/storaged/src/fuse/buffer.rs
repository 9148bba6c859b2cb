//! The memory into which the kernel copies a request.
//!
//! The kernel takes no page fault for a process that is being killed. If the copy needs one then, the request fails
//! with `EIO` and is not resent to the next daemon, so a guest loses a write. This memory is therefore kept mapped.

use std::io;

use memmap2::{Advice, MmapMut, MmapOptions};

use super::abi::BUFFER_SIZE;

pub(super) fn resident() -> io::Result<MmapMut> {
    let buffer = MmapOptions::new().len(BUFFER_SIZE).populate().map_anon()?;
    // A fork would write-protect the pages.
    buffer.advise(Advice::DontFork)?;
    // Swapping would unmap them. The lock fails only in a container that limits locked memory.
    let _ = buffer.lock();
    // NUMA balancing would unmap them too, but it skips memory that has a policy. A kernel without NUMA refuses this.
    // SAFETY: the range is this mapping, and this policy takes no set of nodes.
    unsafe {
        libc::syscall(
            libc::SYS_mbind,
            buffer.as_ptr(),
            buffer.len(),
            libc::MPOL_LOCAL,
            0usize,
            0usize,
            0usize,
        )
    };
    Ok(buffer)
}
