//! The whole root as an OCI layer. It runs in a VM in which nothing else has.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use aenv_guest_protocol::archive::{self, Output};
use axum::body::Body;
use tar::{Builder, Header};

use crate::boot::KERNELS_TREES;
use crate::rpc::Unary;
use crate::{docker, files, modules};

/// These are the sandbox's own, and any runtime provides its own.
const LEFT_OUT: [&str; 2] = ["/etc/hostname", "/etc/resolv.conf"];

pub(crate) async fn root(_: Unary<()>) -> Body {
    Body::from_stream(archive::stream_with(vec![("/".into(), ".".into())], complete))
}

pub(crate) fn is_left_out(path: &Path, file: &Metadata) -> bool {
    LEFT_OUT.map(Path::new).contains(&path) || file.file_type().is_socket() || modules::is_link(path)
}

/// These are kept as empty directories.
pub(crate) fn is_mounted(path: &Path) -> bool {
    KERNELS_TREES.map(Path::new).contains(&path) || docker::is_data(path)
}

/// Adds what a plain copy leaves out: attributes, devices and pipes.
pub(crate) fn complete(builder: &mut Builder<Output>, path: &Path, name: &Path) -> io::Result<bool> {
    let file = path.symlink_metadata()?;
    let kind = file.file_type();
    if is_left_out(path, &file) {
        return Ok(false);
    }
    if !kind.is_symlink() {
        let xattrs = files::own_xattrs(path);
        let keys: Vec<_> = xattrs
            .iter()
            .map(|(name, _)| format!("SCHILY.xattr.{}", String::from_utf8_lossy(name)))
            .collect();
        builder.append_pax_extensions(
            keys.iter().zip(&xattrs).map(|(key, (_, value))| (key.as_str(), &value[..])),
        )?;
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
