//! Writes changes in git's format. Like git, it knows only files, links, and whether a file is executable.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use aenv_guest_protocol::inspect::Entry;
use aenv_sync::blocking;
use anyhow::{Context, anyhow};
use bytes::Bytes;
use flate2::write::ZlibEncoder;
use http_body_util::{BodyExt, Limited};
use libc::{S_IFLNK, S_IFREG};
use sha1::{Digest, Sha1};
use similar::{Algorithm, capture_diff_slices_deadline, group_diff_ops};
use tokio::time::timeout;

use super::Change;
use crate::error::{Error, Result};
use crate::reader::{REPLY_TIMEOUT, Reader};

const MAX_BYTES: u64 = 64 << 20;
const FILES_AT_ONCE: usize = 256;
/// After this time a batch's hunks are still right, but no longer the smallest.
const DIFF_TIMEOUT: Duration = Duration::from_secs(5);
const CONTEXT_LINES: usize = 3;
const LINK_MODE: u32 = 0o120_000;

/// A file or a link on one side.
#[derive(Clone, PartialEq)]
struct Blob {
    mode: u32,
    content: Bytes,
}

pub(super) async fn make(readers: &[Reader; 2], scope: &Path, mut changes: Vec<Change>) -> Result<Vec<u8>> {
    // git refuses a patch that touches its own directory.
    let is_gits = |path: &Path| path.iter().any(|name| name.eq_ignore_ascii_case(".git"));
    changes.retain(|change| change.path.strip_prefix(scope).is_ok_and(|path| !is_gits(path)));
    let entries = changes.iter().flat_map(|change| change.sides.iter().flatten());
    if entries.map(Entry::length).fold(0, u64::saturating_add) > MAX_BYTES {
        let message = "the changed files are over the limit of 64 MiB for a patch: give a narrower path";
        return Err(Error::Invalid(message.into()));
    }
    let mut patch = Vec::new();
    for batch in changes.chunks(FILES_AT_ONCE) {
        let (old, new) = tokio::try_join!(read(&readers[0], batch, 0), read(&readers[1], batch, 1))?;
        let name = |Change { path, .. }: &Change| match path.strip_prefix(scope) {
            Ok(within) if path != scope => within.as_os_str().as_bytes().to_vec(),
            _ => path.file_name().unwrap_or_default().as_bytes().to_vec(),
        };
        let names = Vec::from_iter(batch.iter().map(name));
        let writing = blocking(move || {
            let deadline = Instant::now() + DIFF_TIMEOUT;
            for (name, sides) in names.iter().zip(old.into_iter().zip(new)) {
                write_file(&mut patch, name, sides.into(), deadline)?;
            }
            io::Result::Ok(patch)
        });
        patch = writing.await.context("write the patch")?;
    }
    Ok(patch)
}

async fn read(reader: &Reader, changes: &[Change], side: usize) -> anyhow::Result<Vec<Option<Blob>>> {
    let length = |change: &Change| change.sides[side].as_ref().map_or(0, Entry::length);
    let files = changes.iter().filter(|change| length(change) > 0).map(|change| &*change.path).collect();
    let total = usize::try_from(changes.iter().map(length).sum::<u64>())?;
    let reading = async {
        let body = Limited::new(reader.read_files(files).await?, total).collect().await;
        Ok(body.map_err(|error| anyhow!(error))?.to_bytes())
    };
    let mut contents = timeout(REPLY_TIMEOUT, reader.machine().while_alive(reading)).await??;
    anyhow::ensure!(contents.len() == total, "the guest has left files out");
    let mut blob = |entry: &Entry| match entry.file_type() {
        S_IFREG => {
            let mode = if entry.mode & 0o100 == 0 { 0o100_644 } else { 0o100_755 };
            Some(Blob { mode, content: contents.split_to(entry.length().try_into().ok()?) })
        }
        S_IFLNK => Some(Blob { mode: LINK_MODE, content: entry.target.clone()?.0 }),
        _ => None,
    };
    Ok(changes.iter().map(|change| change.sides[side].as_ref().and_then(&mut blob)).collect())
}

fn write_file(out: &mut Vec<u8>, name: &[u8], sides: [Option<Blob>; 2], deadline: Instant) -> io::Result<()> {
    let [a, b] = ["a/", "b/"].map(|prefix| quoted(prefix, name));
    let modes = match &sides {
        [old, new] if old == new => return Ok(()),
        [Some(old), Some(new)] if (old.mode == LINK_MODE) != (new.mode == LINK_MODE) => {
            write_file(out, name, [Some(old.clone()), None], deadline)?;
            return write_file(out, name, [None, Some(new.clone())], deadline);
        }
        [Some(old), Some(new)] if old.mode != new.mode => {
            format!("old mode {:o}\nnew mode {:o}\n", old.mode, new.mode)
        }
        [None, Some(new)] => format!("new file mode {:o}\n", new.mode),
        [Some(old), None] => format!("deleted file mode {:o}\n", old.mode),
        _ => String::new(),
    };
    write!(out, "diff --git {a} {b}\n{modes}")?;
    let [old_id, new_id] = sides.each_ref().map(|side| side.as_ref().map_or("0".repeat(40), object_id));
    if old_id != new_id {
        let mode = sides[0].as_ref().filter(|_| modes.is_empty()).map(|old| format!(" {:o}", old.mode));
        writeln!(out, "index {old_id}..{new_id}{}", mode.unwrap_or_default())?;
    }
    let [old, new] = sides.each_ref().map(|side| side.as_ref().map_or(&[][..], |blob| &blob.content));
    // Other encodings count as binary too, so that a patch is always UTF-8.
    let is_text = |content: &[u8]| !content.contains(&0) && str::from_utf8(content).is_ok();
    let is_link = sides.iter().flatten().any(|blob| blob.mode == LINK_MODE);
    if old == new {
        Ok(())
    } else if is_link || (is_text(old) && is_text(new)) {
        let [a, b] =
            [(0, &a), (1, &b)].map(|(side, name)| if sides[side].is_some() { name } else { "/dev/null" });
        writeln!(out, "--- {a}\n+++ {b}")?;
        write_hunks(out, old, new, deadline)
    } else {
        writeln!(out, "GIT binary patch")?;
        write_literal(out, new).and_then(|()| write_literal(out, old))
    }
}

fn write_hunks(out: &mut Vec<u8>, old: &[u8], new: &[u8], deadline: Instant) -> io::Result<()> {
    let [old, new] = [old, new].map(|text| Vec::from_iter(text.split_inclusive(|byte| *byte == b'\n')));
    let operations = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(deadline));
    for hunk in group_diff_ops(operations, CONTEXT_LINES) {
        let Some(first) = hunk.first() else { continue };
        let range = |start: usize, length: usize| format!("{},{length}", start + usize::from(length > 0));
        let old_range = range(first.old_range().start, hunk.iter().map(|it| it.old_range().len()).sum());
        let new_range = range(first.new_range().start, hunk.iter().map(|it| it.new_range().len()).sum());
        writeln!(out, "@@ -{old_range} +{new_range} @@")?;
        for line in hunk.iter().flat_map(|operation| operation.iter_changes(&old, &new)) {
            write!(out, "{}", line.tag())?;
            out.extend(line.value());
            if !line.value().ends_with(b"\n") {
                out.extend(b"\n\\ No newline at end of file\n");
            }
        }
    }
    Ok(())
}

/// Each line has a letter for its length, and up to 52 bytes of the compressed content in base 85.
fn write_literal(out: &mut Vec<u8>, content: &[u8]) -> io::Result<()> {
    const DIGITS: &[u8] =
        b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
    writeln!(out, "literal {}", content.len())?;
    let mut encoder = ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content)?;
    for line in encoder.finish()?.chunks(52) {
        out.push(DIGITS[9 + line.len()]);
        for group in line.chunks(4) {
            let number = u32::from_be_bytes(std::array::from_fn(|index| *group.get(index).unwrap_or(&0)));
            out.extend([4, 3, 2, 1, 0].map(|place| DIGITS[(number / 85u32.pow(place) % 85) as usize]));
        }
        out.push(b'\n');
    }
    writeln!(out)
}

fn object_id(Blob { content, .. }: &Blob) -> String {
    hex::encode(Sha1::new_with_prefix(format!("blob {}\0", content.len())).chain_update(content).finalize())
}

/// Quotes as git does, but a space too, so that a name's end is never in doubt.
fn quoted(prefix: &str, name: &[u8]) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
    let escape = |byte: &u8| match byte {
        b' ' => " ".into(),
        byte if is_plain(byte) => char::from(*byte).to_string(),
        byte => format!("\\{byte:03o}"),
    };
    let quote = if name.iter().all(is_plain) { "" } else { "\"" };
    format!("{quote}{prefix}{}{quote}", String::from_iter(name.iter().map(escape)))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;

    #[test]
    fn git_turns_any_old_content_into_the_new() {
        let pieces: [&[u8]; 8] = [b"a\n", b"b\n", b"c\r\n", b"\r", b"d", b"-- a/x\n", b"\n", b"\xff\0"];
        let mut random = fastrand::Rng::with_seed(1);
        let mut side = |number: usize| {
            let kinds = pieces.len() - usize::from(!number.is_multiple_of(5));
            let content = (0..random.usize(..40)).flat_map(|_| pieces[random.usize(..kinds)].iter().copied());
            Some(Blob { mode: 0o100_644, content: content.collect() }).filter(|_| random.u8(..8) > 0)
        };
        let directory = tempfile::tempdir().unwrap();
        let mut patch = Vec::new();
        let mut expected = Vec::new();
        for number in 0..300 {
            let name = format!("{}{number}", ["", "a b", "\"é\n"][number % 3]);
            let sides = [side(number), side(number)];
            let path = directory.path().join(&name);
            sides[0].iter().for_each(|old| fs::write(&path, &old.content).unwrap());
            expected.push((path, sides[1].as_ref().map(|new| new.content.to_vec())));
            write_file(&mut patch, name.as_bytes(), sides, Instant::now() + DIFF_TIMEOUT).unwrap();
        }
        fs::write(directory.path().join("patch"), patch).unwrap();
        let applied = Command::new("git").args(["apply", "patch"]).current_dir(&directory).output().unwrap();
        assert!(applied.status.success(), "{}", String::from_utf8_lossy(&applied.stderr));
        for (path, content) in expected {
            assert_eq!(fs::read(&path).ok(), content, "{path:?}");
        }
    }
}
