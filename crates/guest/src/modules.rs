//! Loads the kernel's modules when it asks for them. The image may have no `modprobe`, so this program is that too.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::{env, io};

use rustix::fs::{CWD, FileType, Mode};
use rustix::io::Errno;

use crate::error::Context;
use crate::os::children;

/// Where the host's layer is mounted. Nothing under /dev is part of the image.
pub(crate) const TREE: &str = "/dev/.modules";
const LOADER: &str = "/proc/1/exe";
/// Opening one of these loads its module, so the node must exist first. Each has its `misc` minor and its mode.
const DEVICES: [(&str, u32, u32); 3] =
    [("/dev/fuse", 229, 0o666), ("/dev/net/tun", 200, 0o666), ("/dev/loop-control", 237, 0o660)];

pub(crate) fn make_devices() -> io::Result<()> {
    fs::create_dir_all("/dev/net")?;
    for (path, minor, mode) in DEVICES {
        let number = rustix::fs::makedev(10, minor);
        match rustix::fs::mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), number) {
            Ok(()) | Err(Errno::EXIST) => fs::set_permissions(path, PermissionsExt::from_mode(mode))?,
            failure => failure.context(path)?,
        }
    }
    Ok(())
}

pub(crate) fn load_on_demand() -> io::Result<()> {
    fs::write("/proc/sys/kernel/modprobe", LOADER).context("name the module loader")
}

/// Links the modules into `/lib/modules`, the only place where the image's own `modprobe` looks.
pub(crate) fn link() -> io::Result<()> {
    let link = Path::new("/lib/modules").join(&*rustix::system::uname().release().to_string_lossy());
    if link.symlink_metadata().is_ok() || !Path::new(TREE).exists() {
        return Ok(());
    }
    fs::create_dir_all("/lib/modules").and_then(|()| symlink(TREE, &link)).context(link.display())
}

/// Whether `path` is such a link, or a directory that holds nothing else.
pub(crate) fn is_link(path: &Path) -> bool {
    let leads_here = |path: &Path| path.read_link().is_ok_and(|target| target == Path::new(TREE));
    let holds_only_links = || {
        let mut entries = children(path).peekable();
        entries.peek().is_some() && entries.all(|entry| leads_here(&entry))
    };
    if path.ends_with("lib/modules") {
        return holds_only_links();
    }
    path.parent().is_some_and(|parent| parent.ends_with("lib/modules")) && leads_here(path)
}

pub(crate) fn is_called() -> bool {
    env::args_os().next().is_some_and(|name| name == LOADER)
}

/// The kernel runs this with `-q -- NAME` and no standard streams, so a failure goes to the kernel's log.
pub(crate) fn main() -> io::Result<()> {
    let name = env::args_os().next_back().unwrap_or_default().to_string_lossy().into_owned();
    load(&name).inspect_err(|error| _ = fs::write("/dev/kmsg", format!("cannot load {name}: {error}\n")))
}

fn load(name: &str) -> io::Result<()> {
    /// `MODULE_INIT_COMPRESSED_FILE`
    const COMPRESSED: i32 = 4;
    let read = |index: &str| fs::read_to_string(Path::new(TREE).join(index)).context(index);
    for file in files_for(name, &read("modules.dep")?, &read("modules.alias")?) {
        let flags = if file.ends_with(".ko") { 0 } else { COMPRESSED };
        match rustix::system::finit_module(File::open(Path::new(TREE).join(file))?, c"", flags) {
            // ENODEV comes from an accelerated variant that this CPU cannot run.
            Err(Errno::EXIST | Errno::NODEV) => {}
            outcome => outcome.context(file)?,
        }
    }
    Ok(())
}

/// The module files that `name` or its aliases stand for, with dependencies first.
fn files_for<'a>(name: &str, dependencies: &'a str, aliases: &str) -> Vec<&'a str> {
    let aliases = aliases.lines().filter_map(|line| line.strip_prefix("alias ")?.split_once(' '));
    let meant = aliases.filter(|(pattern, _)| matches(pattern, name)).map(|(_, module)| module);
    let modules: Vec<_> = meant.chain([name]).collect();
    let is_wanted = |file: &str| {
        let stem = file.rsplit('/').next().and_then(|name| name.split('.').next()).unwrap_or(file);
        modules.iter().any(|module| matches(stem, module))
    };
    let lines = dependencies.lines().filter_map(|line| line.split_once(':'));
    let wanted = lines.filter(|(file, _)| is_wanted(file));
    wanted.flat_map(|(file, needs)| needs.split_whitespace().rev().chain([file])).collect()
}

/// `*` matches any text, and `-` equals `_`. Only hardware aliases use other wildcards.
fn matches(pattern: &str, name: &str) -> bool {
    fn rest_matches(pattern: &[u8], name: &[u8]) -> bool {
        match (pattern, name) {
            ([b'*', rest @ ..], _) => (0..=name.len()).any(|skipped| rest_matches(rest, &name[skipped..])),
            ([b'-' | b'_', pattern @ ..], [b'-' | b'_', name @ ..]) => rest_matches(pattern, name),
            ([wanted, pattern @ ..], [found, name @ ..]) => wanted == found && rest_matches(pattern, name),
            _ => pattern.is_empty() && name.is_empty(),
        }
    }
    rest_matches(pattern.as_bytes(), name.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_or_an_alias_gives_its_files_in_the_order_of_loading() {
        let dependencies = "net/bridge.ko.xz: net/stp.ko.xz net/llc.ko.xz\nnet/llc.ko.xz:\nmd/dm-mod.ko:\n";
        let aliases = "# Aliases\nalias rtnl-link-bridge bridge\nalias block-major-7-* dm_mod\n";
        let files = |name| files_for(name, dependencies, aliases);
        for name in ["bridge", "rtnl-link-bridge", "rtnl_link_bridge"] {
            assert_eq!(files(name), ["net/llc.ko.xz", "net/stp.ko.xz", "net/bridge.ko.xz"]);
        }
        for name in ["dm_mod", "block-major-7-12"] {
            assert_eq!(files(name), ["md/dm-mod.ko"]);
        }
        for name in ["", "*", "bridg", "bridges", "block-major-70"] {
            assert!(files(name).is_empty(), "{name}");
        }
    }
}
