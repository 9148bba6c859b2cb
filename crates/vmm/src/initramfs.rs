//! The guest's first filesystem: the agent, and the modules it needs to reach its devices.

const DIRECTORY: usize = 0o040_755;
const PROGRAM: usize = 0o100_755;

/// The agent loads `modules` in this order.
pub fn initramfs(agent: &[u8], modules: &[Vec<u8>]) -> Vec<u8> {
    let names: Vec<_> = (0..modules.len()).map(|position| format!("modules/{position:03}")).collect();
    let modules = names.iter().zip(modules).map(|(name, module)| (&name[..], PROGRAM, &module[..]));
    cpio([("init", PROGRAM, agent), ("modules", DIRECTORY, &[])].into_iter().chain(modules))
}

/// Appending this to an initramfs adds a program to its root.
pub fn initramfs_addition(name: &str, program: &[u8]) -> Vec<u8> {
    cpio([(name, PROGRAM, program)].into_iter())
}

/// An archive in the "newc" form, of each file's name, mode and content.
fn cpio<'a>(files: impl Iterator<Item = (&'a str, usize, &'a [u8])>) -> Vec<u8> {
    let mut archive = Vec::new();
    for (name, mode, content) in files.chain([("TRAILER!!!", 0, &[][..])]) {
        // Inode, mode, owner, group, links, time, size, four device numbers, the name's size and a checksum.
        let fields = [0, mode, 0, 0, 1, 0, content.len(), 0, 0, 0, 0, name.len() + 1, 0];
        archive
            .extend(format!("070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat()).bytes());
        archive.resize(archive.len().next_multiple_of(4), 0);
        archive.extend(content);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
    archive
}
