//! The flags of `aenv volume`.

use std::path::PathBuf;

use aenv_api_types::units;
use clap::Subcommand;
use serde::Serialize;

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// Make an empty volume and print its ID
    Create {
        name: String,
        /// The most that it may hold [default: 64GiB]
        #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
        limit: Option<u64>,
    },
    /// List the volumes, or the files in a directory of one
    #[command(visible_alias = "ls")]
    List {
        name: Option<String>,
        #[arg(default_value = "/")]
        path: String,
    },
    /// Set the most that a volume may hold
    Limit {
        name: String,
        #[arg(value_parser = units::bytes)]
        size: u64,
    },
    /// Copy a file, or all that a directory has, to a path in a volume
    Put { name: String, source: PathBuf, path: String },
    /// Print a file of a volume
    Cat { name: String, path: String },
    /// Delete a volume with all that it has, or only a path in it
    #[command(visible_alias = "rm")]
    Delete { name: String, path: Option<String> },
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Mount {
    name: String,
    path: String,
    read_only: bool,
}

impl Mount {
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let (name, rest) = text.split_once(':').ok_or("write NAME:/PATH, or NAME:/PATH:ro")?;
        let (path, read_only) = match rest.rsplit_once(':') {
            None => (rest, false),
            Some((path, "ro")) => (path, true),
            Some((path, "rw")) => (path, false),
            Some(_) => return Err("only ro or rw can follow the path"),
        };
        Ok(Self { name: name.into(), path: path.trim_end_matches('/').into(), read_only })
    }
}
