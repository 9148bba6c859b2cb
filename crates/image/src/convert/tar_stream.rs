//! Reads a tar once, front to back.
//!
//! The `tar` crate decodes the headers. Its own stream is not used, because it buffers extension records of any size
//! and splits them at newlines, which binary xattrs contain.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::str::FromStr;

use tar::{EntryType, Header};

use super::sparse::{self, Extent};
use super::tree::{Attributes, Body};
use crate::error::{Error, Result, shown};

const BLOCK: u64 = 512;
const MAX_EXTENSION: u64 = 1 << 20;

pub(crate) struct Entry {
    pub(crate) path: Vec<u8>,
    pub(crate) attributes: Attributes,
    pub(crate) kind: Kind,
}

pub(crate) enum Kind {
    Directory,
    /// Its content follows in the stream.
    File {
        size: u64,
    },
    /// The content of its extents follows in the stream.
    Sparse {
        size: u64,
        extents: Vec<Extent>,
    },
    HardLink {
        target: Vec<u8>,
    },
    Special(Body),
}

type Records = BTreeMap<Vec<u8>, Vec<u8>>;

pub(crate) struct TarStream<R> {
    input: R,
    unread_content: u64,
    padding: u64,
}

impl<R: Read> TarStream<R> {
    pub(crate) fn new(input: R) -> Self {
        Self { input, unread_content: 0, padding: 0 }
    }

    pub(crate) fn next_entry(&mut self) -> Result<Option<Entry>> {
        let mut pax = Records::new();
        let mut gnu = Records::new();
        while let Some(header) = self.next_header()? {
            let mut long_name = |key: &[u8], mut name: Vec<u8>| {
                name.truncate(name.iter().position(|byte| *byte == 0).unwrap_or(name.len()));
                gnu.insert(key.to_vec(), name);
            };
            match header.entry_type() {
                EntryType::XHeader => pax = parse_pax(&self.extension(&header)?)?,
                EntryType::XGlobalHeader => drop(self.extension(&header)?),
                EntryType::GNULongName => long_name(b"path", self.extension(&header)?),
                EntryType::GNULongLink => long_name(b"linkpath", self.extension(&header)?),
                _ => {
                    gnu.extend(pax);
                    let mut entry = decode(&header, &gnu)?;
                    if let Kind::File { size } = entry.kind {
                        entry.kind = self.begin_file(&header, &gnu, size)?;
                    }
                    return Ok(Some(entry));
                }
            }
        }
        if pax.is_empty() && gnu.is_empty() { Ok(None) } else { Err(cut_short()) }
    }

    /// Fills `buffer` with the current file's next bytes.
    pub(crate) fn read_content(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.unread_content = self.unread_content.checked_sub(buffer.len() as u64).ok_or_else(cut_short)?;
        self.read_exact(buffer)
    }

    /// `stored` is the length of the entry's content in the tar, which is less than the size of a sparse file.
    fn begin_file(&mut self, header: &Header, records: &Records, stored: u64) -> Result<Kind> {
        self.begin_content(stored);
        let record = |name: &str| records.get(format!("GNU.sparse.{name}").as_bytes());
        let (size, map) = match (header.as_gnu(), record("realsize").or(record("size")), record("major")) {
            (Some(gnu), ..) if header.entry_type().is_gnu_sparse() => {
                (gnu.real_size().ok(), sparse::gnu_map(gnu, |block| self.read_exact(block))?)
            }
            (_, Some(size), Some(major)) if major != b"0" => {
                (number(size), sparse::inline_map(|block| self.read_content(block))?)
            }
            (_, Some(size), _) => (number(size), sparse::listed_map(record("map").map_or(&[], |map| map))?),
            (_, None, _) => return Ok(Kind::File { size: stored }),
        };
        let size = size.ok_or_else(|| Error::damaged("a sparse tar entry has a malformed size"))?;
        Ok(Kind::Sparse { size, extents: sparse::extents(&map, size, self.unread_content)? })
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.input.read_exact(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => cut_short(),
            _ => Error::damaged(error),
        })
    }

    fn begin_content(&mut self, size: u64) {
        self.unread_content = size;
        self.padding = size.wrapping_neg() % BLOCK;
    }

    fn next_header(&mut self) -> Result<Option<Header>> {
        let content = std::mem::take(&mut self.unread_content);
        let padding = std::mem::take(&mut self.padding);
        let mut skip =
            |length| io::copy(&mut (&mut self.input).take(length), &mut io::sink()).map_err(Error::damaged);
        if skip(content)? < content {
            return Err(cut_short());
        }
        // Some tools end a layer right after its last file's content.
        skip(padding)?;
        let mut block = Vec::new();
        (&mut self.input).take(BLOCK).read_to_end(&mut block).map_err(Error::damaged)?;
        if block.iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        if (block.len() as u64) < BLOCK {
            return Err(cut_short());
        }
        let header = Header::from_byte_slice(&block);
        let mut resummed = header.clone();
        resummed.set_cksum();
        if header.cksum().ok() != resummed.cksum().ok() {
            return Err(Error::damaged(
                "a tar header fails its checksum (layers are tar: plain, gzip or zstd)",
            ));
        }
        Ok(Some(header.clone()))
    }

    fn extension(&mut self, header: &Header) -> Result<Vec<u8>> {
        let size = header.entry_size().map_err(Error::damaged)?;
        if size > MAX_EXTENSION {
            return Err(Error::OverLimit(format!("a tar header of {size} bytes is over the limit of 1 MiB")));
        }
        self.begin_content(size);
        let mut bytes = vec![0; usize::try_from(size).map_err(Error::damaged)?];
        self.read_content(&mut bytes)?;
        Ok(bytes)
    }
}

fn cut_short() -> Error {
    Error::damaged("a tar ends in the middle of an entry")
}

/// Each record is `LENGTH KEY=VALUE\n`, where the length counts all of it.
fn parse_pax(mut bytes: &[u8]) -> Result<Records> {
    let mut records = Records::new();
    while !bytes.is_empty() {
        let mut next = || {
            let space = bytes.iter().position(|byte| *byte == b' ')?;
            let (record, rest) = bytes.split_at_checked(number(&bytes[..space])?)?;
            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = pair.iter().position(|byte| *byte == b'=')?;
            bytes = rest;
            Some((pair[..equals].to_vec(), pair[equals + 1..].to_vec()))
        };
        let (key, value) = next().ok_or_else(|| Error::damaged("a PAX record is malformed"))?;
        // Version 0.0 of sparse entries repeats these two, which version 0.1 has joined into one list.
        if matches!(&key[..], b"GNU.sparse.offset" | b"GNU.sparse.numbytes") {
            records.entry(b"GNU.sparse.map".into()).or_default().extend(value.iter().chain(b","));
        }
        records.insert(key, value);
    }
    Ok(records)
}

fn number<T: FromStr>(text: &[u8]) -> Option<T> {
    std::str::from_utf8(text).ok()?.parse().ok()
}

/// Seconds and nanoseconds from `1700000000.25`.
fn timestamp(text: &[u8]) -> Option<(i64, u32)> {
    let text = std::str::from_utf8(text).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds: i64 = seconds.parse().ok()?;
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    // An inode's nanoseconds count forwards, even before 1970.
    if text.starts_with('-') && nanoseconds > 0 {
        return Some((seconds.checked_sub(1)?, 1_000_000_000 - nanoseconds));
    }
    Some((seconds, nanoseconds))
}

fn decode(header: &Header, records: &Records) -> Result<Entry> {
    let path = records.get(&b"GNU.sparse.name"[..]).or(records.get(&b"path"[..])).cloned();
    let path = path.unwrap_or_else(|| header.path_bytes().into_owned());
    let target = records.get(&b"linkpath"[..]).cloned().or_else(|| header.link_name_bytes().map(Into::into));
    let bad = |field| Error::damaged(format!("{} has a malformed {field}", shown(&path)));
    let numeric = |key: &'static str, raw: &[u8], parsed: io::Result<u64>| match records.get(key.as_bytes()) {
        Some(text) => number(text).ok_or_else(|| bad(key)),
        None if raw.iter().all(|byte| matches!(byte, 0 | b' ')) => Ok(0),
        None => parsed.map_err(|_| bad(key)),
    };
    let narrow = |key, raw, parsed| u32::try_from(numeric(key, raw, parsed)?).map_err(|_| bad(key));
    let raw = header.as_old();

    let xattrs = records
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value.clone())));
    let attributes = Attributes {
        mode: (narrow("mode", &raw.mode, header.mode().map(u64::from))? & 0o7777) as u16,
        uid: narrow("uid", &raw.uid, header.uid())?,
        gid: narrow("gid", &raw.gid, header.gid())?,
        mtime: match records.get(&b"mtime"[..]) {
            Some(text) => timestamp(text).ok_or_else(|| bad("mtime"))?,
            None => (numeric("mtime", &raw.mtime, header.mtime())?.cast_signed(), 0),
        },
        xattrs: xattrs.collect(),
    };
    let device = || match (header.device_major(), header.device_minor()) {
        (Ok(Some(major @ ..0x1000)), Ok(Some(minor @ ..0x10_0000))) => {
            Ok((minor & 0xFF) | major << 8 | (minor & !0xFF) << 12)
        }
        _ => Err(bad("device number")),
    };
    let target = || target.filter(|target| !target.is_empty()).ok_or_else(|| bad("link target"));

    let kind = match header.entry_type() {
        EntryType::Directory => Kind::Directory,
        EntryType::Regular if path.ends_with(b"/") => Kind::Directory,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            Kind::File { size: numeric("size", &raw.size, header.entry_size())? }
        }
        EntryType::Link => Kind::HardLink { target: target()? },
        EntryType::Symlink => Kind::Special(Body::Symlink(target()?)),
        EntryType::Char => Kind::Special(Body::CharDevice(device()?)),
        EntryType::Block => Kind::Special(Body::BlockDevice(device()?)),
        EntryType::Fifo => Kind::Special(Body::Fifo),
        _ => return Err(bad("type")),
    };
    Ok(Entry { path, attributes, kind })
}
