//! Generates images that no server has seen. They hold only random data, since the agent needs nothing from an image.

use std::io;

use aenv_types::{Id, random_hex};

const LAYERS: usize = 10;
const FILES: usize = 100;

pub(crate) fn unseen() -> io::Result<Vec<Vec<u8>>> {
    (0..LAYERS).map(|_| layer()).collect()
}

fn layer() -> io::Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    let directory = Id::random();
    for number in 0..FILES {
        let mut header = tar::Header::new_gnu();
        let content = random_hex(2048);
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        tar.append_data(&mut header, format!("usr/share/{directory}/{number}"), content.as_bytes())?;
    }
    tar.into_inner()
}
