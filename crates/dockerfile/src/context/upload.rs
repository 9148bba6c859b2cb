//! The tars that carry a context's files. None is kept in memory: each is packed once to hash it, and again to send it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use aenv_types::Id;
use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

/// One source of a `COPY`.
pub(crate) enum Item {
    /// A file, which is copied as `name`.
    File { name: PathBuf, path: PathBuf },
    /// A here-document.
    Text { name: PathBuf, text: String },
    /// `names` lists the directory's content by relative path, with each directory before what it holds.
    Directory { path: PathBuf, names: Vec<PathBuf> },
}

impl Item {
    /// Keeps the names that are wanted, and the directories that they are in.
    pub(super) fn retain(self, is_wanted: impl Fn(&Path) -> bool) -> Option<Self> {
        match self {
            Self::Directory { path, names } => {
                let mut kept = Vec::<PathBuf>::new();
                for name in names.into_iter().rev() {
                    if kept.last().is_some_and(|inner| inner.starts_with(&name)) || is_wanted(&name) {
                        kept.push(name);
                    }
                }
                kept.reverse();
                Some(Self::Directory { path, names: kept })
            }
            Self::File { ref name, .. } | Self::Text { ref name, .. } => is_wanted(name).then_some(self),
        }
    }
}

pub struct Upload {
    key: Id,
    content: Content,
}

enum Content {
    Items(Vec<Item>),
    Archive(PathBuf),
}

impl Upload {
    pub(crate) fn of_items(items: Vec<Item>) -> Result<Option<Self>> {
        (!items.is_empty()).then(|| Self::of(Content::Items(items))).transpose()
    }

    pub(crate) fn of_archive(path: PathBuf) -> Result<Self> {
        Self::of(Content::Archive(path))
    }

    fn of(content: Content) -> Result<Self> {
        Ok(Self { key: content.write(io::sink())?, content })
    }

    /// A hash of the content. As in Docker's cache, it ignores the files' times and owners.
    pub fn key(&self) -> &Id {
        &self.key
    }

    /// If this fails, what it wrote must not be kept under the key.
    pub fn write(&self, output: impl Write) -> Result<()> {
        let key = self.content.write(output)?;
        ensure!(key == self.key, "the context changed while it was read: build again");
        Ok(())
    }
}

impl Content {
    fn write(&self, mut output: impl Write) -> Result<Id> {
        let mut hash = Sha256::new();
        match self {
            Self::Archive(path) => {
                let copied =
                    decompress(path).and_then(|tar| io::copy(&mut Hashed(tar, &mut hash), &mut output));
                copied.with_context(|| format!("cannot unpack {}", path.display()))?;
            }
            Self::Items(items) => {
                let mut packer = Packer { tar: Builder::new(&mut output), hash: &mut hash };
                items.iter().try_for_each(|item| packer.item(item))?;
                packer.tar.finish()?;
            }
        }
        output.flush()?;
        Ok(Id::derived(&[b"context", &hash.finalize()]))
    }
}

/// As in Docker, an archive is recognised by its content and not by its name.
pub(crate) fn is_archive(path: &Path) -> bool {
    let starts_as_tar =
        |input| Ok(tar::Archive::new(input).entries()?.next().is_some_and(|entry| entry.is_ok()));
    path.is_file() && decompress(path).and_then(starts_as_tar).unwrap_or(false)
}

fn decompress(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::new(File::open(path)?);
    Ok(match file.fill_buf()? {
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(file)),
        [0xFD, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(lzma_rust2::XzReader::new(file, true)),
        _ => aenv_image::decompress(file)?,
    })
}

struct Packer<'a, W: Write> {
    tar: Builder<W>,
    hash: &'a mut Sha256,
}

impl<W: Write> Packer<'_, W> {
    fn item(&mut self, item: &Item) -> Result<()> {
        match item {
            Item::File { name, path } => self.file(name, path).with_context(|| unreadable(path)),
            Item::Text { name, text } => {
                let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
                let header = header(EntryType::Regular, 0o644, text.len() as u64, now);
                Ok(self.append(header, name, text.as_bytes())?)
            }
            Item::Directory { path, names } => {
                self.append(header(EntryType::Directory, 0o755, 0, 0), ".".as_ref(), io::empty())?;
                let mut files = names.iter().map(|name| (name, path.join(name)));
                files.try_for_each(|(name, path)| self.file(name, &path).with_context(|| unreadable(&path)))
            }
        }
    }

    /// Sockets and devices are left out.
    fn file(&mut self, name: &Path, path: &Path) -> io::Result<()> {
        let file = path.symlink_metadata()?;
        let header =
            |kind, size| header(kind, file.mode() & 0o7777, size, file.mtime().try_into().unwrap_or(0));
        if file.is_file() {
            self.append(header(EntryType::Regular, file.len()), name, File::open(path)?.take(file.len()))
        } else if file.is_dir() {
            self.append(header(EntryType::Directory, 0), name, io::empty())
        } else if file.file_type().is_fifo() {
            self.append(header(EntryType::Fifo, 0), name, io::empty())
        } else if file.is_symlink() {
            let mut header = header(EntryType::Symlink, 0);
            let target = path.read_link()?;
            self.describe(&header, name, &target)?;
            self.tar.append_link(&mut header, name, target)
        } else {
            Ok(())
        }
    }

    fn append(&mut self, mut header: Header, name: &Path, content: impl Read) -> io::Result<()> {
        self.describe(&header, name, "".as_ref())?;
        self.tar.append_data(&mut header, name, Hashed(content, self.hash))
    }

    fn describe(&mut self, header: &Header, name: &Path, link: &Path) -> io::Result<()> {
        let numbers = format!("{} {} {}", header.entry_type().as_byte(), header.mode()?, header.size()?);
        for field in [numbers.as_bytes(), name.as_os_str().as_bytes(), link.as_os_str().as_bytes()] {
            self.hash.update(field);
            self.hash.update([0]);
        }
        Ok(())
    }
}

/// Files from a context belong to root.
fn header(kind: EntryType, mode: u32, size: u64, modified: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_mtime(modified);
    header.set_uid(0);
    header.set_gid(0);
    header
}

struct Hashed<'a, R>(R, &'a mut Sha256);

impl<R: Read> Read for Hashed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1.update(&buffer[..*count]))
    }
}

pub(super) fn unreadable(path: &Path) -> String {
    format!("cannot read {} (if it is not needed, add it to .dockerignore)", path.display())
}
