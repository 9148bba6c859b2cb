//! Gets what a Dockerfile names outside its context. URLs are fetched here, with the user's own access, and their files
//! are uploaded like the context's. So the server reaches out for nothing, and a changed file is a changed step.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use aenv_api_types::Resources;
use aenv_dockerfile::{Remote, Template};
use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use jiff::fmt::rfc2822::DateTimeParser;
use reqwest::Url;
use reqwest::header::LAST_MODIFIED;
use tokio::runtime::Handle;

use super::follow::Log;
use super::image::template;
use crate::connection::Connection;
use crate::import;

const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Fetcher<'a> {
    pub(super) server: &'a Connection,
    pub(super) must_pull: bool,
    pub(super) spinner: ProgressBar,
    pub(super) log: Log<'a>,
    /// Gets all that is fetched.
    pub(super) scratch: &'a Path,
}

impl Remote for Fetcher<'_> {
    fn image(&self, name: &str) -> Result<Template> {
        Handle::current().block_on(self.find_or_pull(name))
    }

    fn download(&self, url: &str) -> Result<PathBuf> {
        Handle::current().block_on(self.save(url.parse()?)).context("cannot download the file")
    }

    fn check_out(&self, url: &str, revision: &str, keeps_git_directory: bool) -> Result<(PathBuf, String)> {
        let root = tempfile::tempdir_in(self.scratch)?.keep();
        let git = |arguments: &[&str]| {
            // `COPY` keeps modes, so this host's umask would reach the template.
            let mut git = Command::new("sh");
            git.args(["-c", r#"umask 022 && exec git -c core.autocrlf=false "$@""#, "git"]);
            let printed = aenv_host::run(git.args(arguments).current_dir(&root));
            anyhow::Ok(String::from_utf8(printed.context("cannot check out the repository")?)?)
        };
        git(&["init", "--quiet"])?;
        git(&["remote", "add", "--", "origin", url])?;
        git(&["fetch", "--quiet", "--depth=1", "--", "origin", revision])?;
        git(&["checkout", "--quiet", "FETCH_HEAD"])?;
        git(&["submodule", "update", "--quiet", "--init", "--recursive", "--depth=1"])?;
        let commit = git(&["rev-parse", "HEAD"])?.trim().to_owned();
        if keeps_git_directory {
            // Each of these may hold a password, or the time and the user's name.
            git(&["remote", "set-url", "--", "origin", &without_password(url)])?;
            git(&["reflog", "expire", "--all", "--expire=now"])?;
            fs::remove_file(root.join(".git/FETCH_HEAD"))?;
        } else {
            fs::remove_dir_all(root.join(".git"))?;
        }
        Ok((root, commit))
    }
}

impl Fetcher<'_> {
    /// Templates play the part of Docker's local images: one with the image's name is used, or else it is pulled.
    async fn find_or_pull(&self, image: &str) -> Result<Template> {
        let Self { server, must_pull, spinner, .. } = self;
        // `base` is aenv's own template, which no registry has.
        let is_base = image == "base";
        if (*must_pull && !is_base) || server.find_template(image).await?.is_none() {
            ensure!(!is_base, "there is no template base: make it with `aenv template base`");
            let pulling = import::pull_with(server, image, Some(image.into()), Resources::default(), spinner);
            spinner.suspend(|| (self.log)(&format!("Pulling {image}")));
            pulling.await.with_context(|| format!("cannot pull {image}"))?;
        }
        template(server, image).await
    }

    async fn save(&self, url: Url) -> Result<PathBuf> {
        let client = aenv_image::http_client(&url).read_timeout(SILENCE_TIMEOUT).build()?;
        let mut response = client.get(url).send().await?.error_for_status()?;
        let (mut file, path) = tempfile::NamedTempFile::new_in(self.scratch)?.keep()?;
        while let Some(chunk) = response.chunk().await? {
            file.write_all(&chunk)?;
        }
        let modified = response.headers().get(LAST_MODIFIED);
        let modified = modified.and_then(|text| DateTimeParser::new().parse_timestamp(text).ok());
        file.set_modified(modified.map_or(SystemTime::UNIX_EPOCH, SystemTime::from))?;
        file.set_permissions(Permissions::from_mode(0o600))?;
        Ok(path)
    }
}

fn without_password(url: &str) -> String {
    match Url::parse(url) {
        Ok(mut url) if url.scheme().starts_with("http") => {
            let _ = url.set_password(None).and(url.set_username(""));
            url.into()
        }
        _ => url.into(),
    }
}
