//! Images that no server has seen. Besides the program they hold only random data.

use aenv_types::{Id, random_hex};
use anyhow::Result;

use crate::client::Client;
use crate::program;

const FILES: usize = 100;

/// Returns the template's ID.
pub(crate) async fn import(client: &Client, layers: usize) -> Result<String> {
    let layers = (0..layers).map(|_| layer()).collect::<Result<_>>()?;
    client.import(&format!("bench-{}", Id::random()), layers).await
}

fn layer() -> Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    let mut add = |path: &str, content: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        tar.append_data(&mut header, path, content)
    };
    add(program::NAME, &program::executable())?;
    let directory = Id::random();
    for number in 0..FILES {
        add(&format!("usr/share/{directory}/{number}"), random_hex(2048).as_bytes())?;
    }
    Ok(tar.into_inner()?)
}
