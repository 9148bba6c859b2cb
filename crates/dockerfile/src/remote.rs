//! What a Dockerfile takes from outside its context: images, and the URLs of `ADD`.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use aenv_types::Defaults;
use anyhow::{Context as _, Result, ensure};
use sha2::{Digest, Sha256};

use crate::context::{Context, Item};

/// The files that it returns must last until the plan's uploads are sent.
pub trait Remote {
    /// Finds the template for an image that `FROM` or a `from` option names. It is asked once for each.
    fn image(&self, name: &str) -> Result<Template>;
    /// Downloads a file, and gives it the mode 600 and the time that its server reports.
    fn download(&self, url: &str) -> Result<PathBuf>;
    /// Checks out a branch, a tag or a commit, with its submodules. Also returns the commit's ID.
    fn check_out(&self, url: &str, revision: &str, keeps_git_directory: bool) -> Result<(PathBuf, String)>;
}

#[derive(Clone)]
pub struct Template {
    pub id: String,
    pub defaults: Defaults,
}

/// The flags of `ADD` that apply to URLs.
#[derive(Default)]
pub(crate) struct Fetch {
    pub(crate) checksum: Option<String>,
    pub(crate) keeps_git_directory: bool,
}

pub(crate) fn is_url(source: &str) -> bool {
    ["http://", "https://", "git://", "ssh://", "git@"].iter().any(|start| source.starts_with(start))
}

impl Fetch {
    pub(crate) fn select(&self, remote: &dyn Remote, source: &str) -> Result<Vec<Item>> {
        let (url, fragment) = source.split_once('#').unwrap_or((source, ""));
        if url.starts_with("http") && !url.ends_with(".git") {
            return self.download(remote, url).map(|file| vec![file]);
        }
        let (revision, directory) = fragment.split_once(':').unwrap_or((fragment, ""));
        let revision = if revision.is_empty() { "HEAD" } else { revision };
        let (root, commit) = remote.check_out(url, revision, self.keeps_git_directory)?;
        let matches =
            self.checksum.as_ref().is_none_or(|start| commit.starts_with(&start.to_ascii_lowercase()));
        ensure!(matches, "{revision} is the commit {commit}: correct --checksum, or the URL");
        Context::whole(root).select(directory)
    }

    fn download(&self, remote: &dyn Remote, url: &str) -> Result<Item> {
        let path = remote.download(url)?;
        if let Some(expected) = &self.checksum {
            let expected = expected.strip_prefix("sha256:").context("write the checksum as sha256:DIGITS")?;
            let mut hash = Sha256::new();
            io::copy(&mut File::open(&path)?, &mut hash)?;
            let found = format!("{:x}", hash.finalize());
            let remedy = "correct --checksum, or the URL";
            ensure!(
                found.eq_ignore_ascii_case(expected),
                "the download has the checksum sha256:{found}: {remedy}"
            );
        }
        // The last part of the URL's path, which starts at the third slash.
        let name = url
            .split('?')
            .next()
            .and_then(|url| url.split('/').skip(3).filter(|part| !part.is_empty()).last());
        let name = name.map(|name| percent_encoding::percent_decode_str(name).decode_utf8_lossy());
        let name = name.filter(|name| !name.contains('/') && !matches!(&**name, "." | ".."));
        Ok(Item::File { name: name.as_deref().unwrap_or("__unnamed__").into(), path })
    }
}
