//! Exports the root filesystem as an OCI layer. This runs in a VM in which no other process has run.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use aenv_guest_protocol::archive::{self, Output};
use axum::body::Body;
use tar::{Builder, Header};

use crate::boot::KERNEL_MOUNTS;
use crate::rpc::Unary;
use crate::{docker, modules, names, xattr};

pub(crate) async fn root(_: Unary<()>) -> Body {
    Body::from_stream(archive::stream_with(vec![("/".into(), ".".into())], add_extras))
}

pub(crate) fn is_left_out(path: &Path, file: &Metadata) -> bool {
    names::is_runtimes(path) || file.file_type().is_socket() || modules::is_link(path)
}

/// Whether `path` is a mount point, which is exported as an empty directory.
pub(crate) fn is_mounted(path: &Path) -> bool {
    KERNEL_MOUNTS.map(Path::new).contains(&path) || docker::is_data(path)
}

/// Adds what a plain copy leaves out: extended attributes, devices and pipes. Returns whether to pack `path` too.
pub(crate) fn add_extras(builder: &mut Builder<Output>, path: &Path, name: &Path) -> io::Result<bool> {
    let file = path.symlink_metadata()?;
    let kind = file.file_type();
    if is_left_out(path, &file) {
        return Ok(false);
    }
    if !kind.is_symlink() {
        let xattrs = xattr::without_overlay(path);
        let key = |name: &[u8]| format!("SCHILY.xattr.{}", String::from_utf8_lossy(name));
        let records: Vec<_> = xattrs.iter().map(|(name, value)| (key(name), value)).collect();
        builder.append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), &value[..])))?;
    }
    if !is_mounted(path) && (kind.is_file() || kind.is_dir() || kind.is_symlink()) {
        return Ok(true);
    }
    let mut header = Header::new_gnu();
    header.set_metadata(&file);
    header.set_device_major(rustix::fs::major(file.rdev()))?;
    header.set_device_minor(rustix::fs::minor(file.rdev()))?;
    builder.append_data(&mut header, name, io::empty()).map(|()| false)
}
