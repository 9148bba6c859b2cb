//! The source's side of `COPY --from`.

use std::io;
use std::path::{Path, PathBuf};

use crate::error::{Context, invalid};

/// Returns each matching path with its name in the archive. A link is followed if it is itself a match.
pub(super) fn matches(patterns: &[String]) -> io::Result<Vec<(PathBuf, PathBuf)>> {
    let mut sources = Vec::new();
    for pattern in patterns {
        for path in expand(&Path::new("/").join(pattern))? {
            let real = path.canonicalize().context(path.display())?;
            let name = path.file_name().filter(|_| !real.is_dir()).unwrap_or(".".as_ref());
            sources.push((real, name.into()));
        }
    }
    Ok(sources)
}

/// As in Docker, a pattern may match nothing, and a plain path must exist.
fn expand(pattern: &Path) -> io::Result<Vec<PathBuf>> {
    let text = pattern.to_string_lossy();
    if pattern.exists() {
        return Ok(vec![pattern.into()]);
    } else if !text.contains(['*', '?', '[']) {
        return Err(invalid(format!("the source has no {text}: check the path")));
    }
    let mut text = text.replace("[^", "[!");
    while text.contains("**") {
        text = text.replace("**", "*");
    }
    let paths = glob::glob(&text).map_err(|error| invalid(format!("{text} is no pattern: {error}")))?;
    paths.map(|path| path.map_err(Into::into)).collect()
}
