//! The flags of the commands that make and manage templates.

use std::path::PathBuf;

use aenv_types::Ready;
use clap::{Args, Subcommand};
use reqwest::Url;

use super::common::Size;

#[derive(Args)]
pub struct Pull {
    /// A registry reference, oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE
    #[arg(required_unless_present = "from_file")]
    pub(crate) reference: Option<String>,
    /// Pull each image in this list, a reference and perhaps a name on each line, that has no template yet
    #[arg(long, value_name = "LIST", conflicts_with_all = ["reference", "name", "Startup"])]
    pub(crate) from_file: Option<PathBuf>,
    /// The template's name [default: the image's]
    #[arg(long)]
    pub(crate) name: Option<String>,
    #[command(flatten)]
    pub(crate) startup: Startup,
    #[command(flatten)]
    pub(crate) size: Size,
}

#[derive(Args, Default)]
pub struct Build {
    /// A Dockerfile, or a directory that has one
    pub(crate) dockerfile: PathBuf,
    /// The template's name
    #[arg(long)]
    pub(crate) name: String,
    /// What COPY and ADD read [default: the Dockerfile's directory]
    #[arg(long, value_name = "DIR")]
    pub(crate) context: Option<PathBuf>,
    /// Build this stage [default: the last]
    #[arg(long, value_name = "STAGE")]
    pub(crate) target: Option<String>,
    /// Pull each image even if a template has its name
    #[arg(long)]
    pub(crate) pull: bool,
    #[command(flatten)]
    pub(crate) startup: Startup,
    #[command(flatten)]
    pub(crate) recipe: Recipe,
}

/// What any build of a Dockerfile may vary.
#[derive(Args, Default)]
pub struct Recipe {
    /// Set an ARG; a name alone takes its value from the environment
    #[arg(long = "build-arg", value_name = "NAME[=VALUE]")]
    pub(crate) args: Vec<String>,
    /// Give RUN --mount=type=secret a file, or a variable of this environment
    #[arg(long = "secret", value_name = "id=NAME,src=FILE|env=VARIABLE")]
    pub(crate) secrets: Vec<String>,
    /// Run every step, even those whose results are cached
    #[arg(long)]
    pub(crate) no_cache: bool,
    #[command(flatten)]
    pub(crate) size: Size,
}

#[derive(Args, Default, PartialEq)]
pub(crate) struct Startup {
    /// Leave this shell command running in the template; '' leaves nothing running
    #[arg(long, value_name = "COMMAND")]
    pub(crate) start_cmd: Option<String>,
    /// Wait until this shell command succeeds; without --start-cmd, start ENTRYPOINT and CMD
    #[arg(long, value_name = "COMMAND")]
    pub(crate) ready_cmd: Option<String>,
    /// Likewise, until this port accepts a connection, or http://localhost:PORT/PATH answers 200
    #[arg(long, value_name = "PORT|URL", value_parser = probe)]
    pub(crate) probe: Vec<Ready>,
}

#[derive(Subcommand)]
pub enum TemplateCommand {
    /// List templates and snapshots
    #[command(visible_alias = "ls")]
    List,
    /// Delete a template; sandboxes made from it carry on
    #[command(visible_alias = "rm")]
    Delete { template: String },
    /// Make `base`, the default template of E2B's SDKs, from this host's apt sources
    Base {
        /// Write the image to a file, for `aenv pull docker-archive:FILE`, and contact no server
        #[arg(long, value_name = "FILE")]
        save: Option<PathBuf>,
        /// Make it of this image instead, by adding the account `user`
        #[arg(long, value_name = "IMAGE", conflicts_with = "save")]
        from: Option<String>,
    },
    /// Make `code-interpreter-v1`, the default template of E2B's code interpreter SDKs
    CodeInterpreter(Recipe),
    /// Follow a build's log, and exit with 0 if it succeeds
    Watch {
        /// A build's ID, or a name for the latest build under it
        build: String,
    },
}

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Capture a sandbox, which runs on, and print the snapshot's ID
    Create {
        sandbox: String,
        #[arg(long)]
        name: Option<String>,
        /// Keep only its files
        #[arg(long)]
        no_memory: bool,
        /// Delete it after this long
        #[arg(long, value_name = "TIME", value_parser = aenv_api_types::units::seconds)]
        ttl: Option<u32>,
        /// Return only once it is durable
        #[arg(long)]
        wait: bool,
    },
    /// Write a snapshot's or a template's files as an OCI image, and print its digest
    Export {
        snapshot: String,
        /// A registry reference, or oci:DIR[:TAG]
        reference: String,
        /// Do not verify the registry's certificate, and allow plain HTTP
        #[arg(long)]
        insecure: bool,
    },
    /// List snapshots
    #[command(visible_alias = "ls")]
    List,
    /// Delete a snapshot; sandboxes made from it carry on
    #[command(visible_alias = "rm")]
    Delete { snapshot: String },
}

fn probe(text: &str) -> Result<Ready, &'static str> {
    if let Ok(port @ 1..) = text.trim().parse() {
        return Ok(Ready::Port(port));
    }
    let is_local =
        |url: &Url| matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "0.0.0.0" | "[::1]"));
    let url = Url::parse(text).ok().filter(|url| url.scheme() == "http" && is_local(url));
    let url = url.ok_or("write a port, or http://localhost:PORT/PATH; for anything else, use --ready-cmd")?;
    let path = url.query().map_or(url.path().into(), |query| format!("{}?{query}", url.path()));
    Ok(Ready::Http { port: url.port().unwrap_or(80), path, status: 200 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probe_is_a_port_or_a_url_in_the_sandbox() {
        assert_eq!(probe("8000"), Ok(Ready::Port(8000)));
        assert_eq!(
            probe("http://localhost/a?b"),
            Ok(Ready::Http { port: 80, path: "/a?b".into(), status: 200 })
        );
        for text in ["0", "65536", "localhost:80", "https://localhost", "http://example.com"] {
            assert!(probe(text).is_err(), "{text}");
        }
    }
}
