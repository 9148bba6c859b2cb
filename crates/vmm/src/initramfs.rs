//! The guest's first filesystem: the agent, and the modules it needs to reach its devices.

const DIRECTORY: usize = 0o040_755;
const PROGRAM: usize = 0o100_755;

/// A cpio archive in the "newc" form. The agent loads `modules` in this order.
pub fn initramfs(agent: &[u8], modules: &[Vec<u8>]) -> Vec<u8> {
    let mut archive = Vec::new();
    let mut add = |name: &str, mode: usize, content: &[u8]| {
        // Inode, mode, owner, group, links, time, size, four device numbers, the name's size and a checksum.
        let fields = [0, mode, 0, 0, 1, 0, content.len(), 0, 0, 0, 0, name.len() + 1, 0];
        archive
            .extend(format!("070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat()).bytes());
        archive.resize(archive.len().next_multiple_of(4), 0);
        archive.extend(content);
        archive.resize(archive.len().next_multiple_of(4), 0);
    };
    add("init", PROGRAM, agent);
    add("modules", DIRECTORY, &[]);
    for (position, module) in modules.iter().enumerate() {
        add(&format!("modules/{position:03}"), PROGRAM, module);
    }
    add("TRAILER!!!", 0, &[]);
    archive
}
