//! Adding an account that may use `sudo`.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use aenv_guest_protocol::build::DEFAULT_USER;

use crate::account::Accounts;
use crate::error::{Context, invalid};
use crate::{os, sudo};

pub(super) fn add(name: &str) -> io::Result<()> {
    let accounts = Accounts::load();
    match accounts.find(name) {
        Some(_) if name != DEFAULT_USER => return Ok(()),
        Some(_) => {}
        None => create(name, &accounts).context(format!("add the user {name:?}"))?,
    }
    sudo::allow(name).context("set up sudo")
}

fn create(name: &str, accounts: &Accounts) -> io::Result<()> {
    let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if !(1..=32).contains(&name.len()) || name.starts_with(['.', '-']) || !name.bytes().all(fits) {
        return Err(invalid("use a name of up to 32 letters, digits, dots, dashes and underscores".into()));
    }
    let uid = accounts.free_number().ok_or_else(|| io::Error::other("no number is free"))?;
    let group = accounts.group_number(name);
    let home = Path::new("/home").join(name);
    let gid = group.unwrap_or(uid);
    let shell = os::shell();
    append("/etc/passwd", &format!("{name}:x:{uid}:{gid}::{}:{shell}", home.display()))?;
    if group.is_none() {
        append("/etc/group", &format!("{name}:x:{gid}:"))?;
    }
    // PAM refuses an account that is missing here.
    if Path::new("/etc/shadow").exists() {
        append("/etc/shadow", &format!("{name}:*:::::::"))?;
    }

    fs::create_dir_all(&home)?;
    let own = |path: &Path| std::os::unix::fs::chown(path, Some(uid), Some(gid));
    for source in fs::read_dir("/etc/skel").into_iter().flatten().flatten() {
        let copy = home.join(source.file_name());
        if source.path().is_file() && !copy.exists() {
            fs::copy(source.path(), &copy).and_then(|_| own(&copy))?;
        }
    }
    own(&home).and_then(|()| fs::set_permissions(&home, Permissions::from_mode(0o755)))
}

fn append(file: &str, line: &str) -> io::Result<()> {
    let mut text = if Path::new(file).exists() { fs::read(file)? } else { Vec::new() };
    text.extend(text.last().is_some_and(|last| *last != b'\n').then_some(b'\n'));
    fs::write(file, [&text, line.as_bytes(), b"\n"].concat())
}
