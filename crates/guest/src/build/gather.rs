//! The source's side of `COPY --from`.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use aenv_guest_protocol::archive::{self, Chunks};
use aenv_guest_protocol::build::{Filter, Gather};
use glob::{MatchOptions, Pattern};
use tar::Header;

use crate::error::{Context, invalid};
use crate::export;

/// The files that a request selects.
pub(super) struct Selection {
    /// Each path with its name in the archive.
    sources: Vec<(PathBuf, PathBuf)>,
    /// The directories that are packed without their content, by their names in the archive.
    parents: BTreeMap<PathBuf, PathBuf>,
    /// Each pattern, and whether it is an exception.
    exclusions: Vec<(Pattern, bool)>,
}

impl Selection {
    /// Without `parents`, a link is followed if it is itself a match.
    pub(super) fn of(Gather { patterns, filter: Filter { parents, exclude } }: &Gather) -> io::Result<Self> {
        let exclusions = exclude.iter().map(|text| exclusion(text)).collect::<io::Result<_>>()?;
        let mut selection = Self { sources: Vec::new(), parents: BTreeMap::new(), exclusions };
        for pattern in patterns {
            // The parents before a `/./` are not kept.
            let pivot = Path::new("/").join(pattern.split_once("/./").map_or("", |(before, _)| before));
            for path in expand(&Path::new("/").join(pattern), *parents)? {
                if *parents {
                    let name: PathBuf = path.components().skip(pivot.components().count()).collect();
                    let above = name.ancestors().zip(path.ancestors()).skip(1);
                    let above = above.filter(|(name, _)| !name.as_os_str().is_empty());
                    selection.parents.extend(above.map(|(name, path)| (name.into(), path.into())));
                    selection.sources.push((path, Path::new(".").join(name)));
                } else {
                    let real = path.canonicalize().context(path.display())?;
                    let name = path.file_name().filter(|_| !real.is_dir()).unwrap_or(".".as_ref());
                    selection.sources.push((real, name.into()));
                }
            }
        }
        Ok(selection)
    }

    pub(super) fn pack(self) -> Chunks {
        let Self { sources, mut parents, exclusions } = self;
        archive::stream_with(sources, move |builder, path, name| {
            for (name, path) in std::mem::take(&mut parents) {
                let mut header = Header::new_gnu();
                header.set_metadata(&path.metadata()?);
                builder.append_data(&mut header, name, io::empty())?;
            }
            if is_excluded(&exclusions, name.strip_prefix(".").unwrap_or(name)) {
                // An exception may bring back something in an excluded directory.
                return Ok(exclusions.iter().any(|(_, is_exception)| *is_exception)
                    && path.symlink_metadata()?.is_dir());
            }
            export::add_extras(builder, path, name)
        })
    }
}

fn exclusion(text: &str) -> io::Result<(Pattern, bool)> {
    let pattern = text.trim_start_matches('!').trim_start_matches("./").trim_matches('/').replace("[^", "[!");
    let pattern =
        Pattern::new(&pattern).map_err(|error| invalid(format!("{text} is no pattern: {error}")))?;
    Ok((pattern, text.starts_with('!')))
}

/// As in `.dockerignore`, the last pattern that matches the name or one of its parents decides.
fn is_excluded(exclusions: &[(Pattern, bool)], name: &Path) -> bool {
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let names = || name.ancestors().filter(|name| !name.as_os_str().is_empty());
    let last =
        exclusions.iter().rfind(|(pattern, _)| names().any(|name| pattern.matches_path_with(name, options)));
    last.is_some_and(|(_, is_exception)| !is_exception)
}

/// As in Docker, a pattern may match nothing, and a plain path must exist. `**` spans directories only if `is_deep`.
fn expand(pattern: &Path, is_deep: bool) -> io::Result<Vec<PathBuf>> {
    let text = pattern.to_string_lossy();
    if pattern.exists() {
        return Ok(vec![pattern.into()]);
    } else if !text.contains(['*', '?', '[']) {
        return Err(invalid(format!("the source has no {text}: check the path")));
    }
    let mut text = text.replace("[^", "[!");
    while !is_deep && text.contains("**") {
        text = text.replace("**", "*");
    }
    let paths = glob::glob(&text).map_err(|error| invalid(format!("{text} is no pattern: {error}")))?;
    paths.map(|path| path.map_err(Into::into)).collect()
}
