//! Which paths a start takes changes from.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use aenv_guest_protocol::inspect::RESOLVE_PATH;
use aenv_guest_protocol::process::Blob;
use glob::{MatchOptions, Pattern};

use crate::additions::Addition;
use crate::error::{Error, Result};
use crate::reader::Reader;

const MAX_PATTERNS: usize = 100;
const MAX_PATTERN: usize = 1024;
/// Each one multiplies the ways in which a path can be tried.
const MAX_RECURSIONS: usize = 3;
/// This leaves room for one more name, and for the disk's own path, within Linux's 4096 bytes.
const MAX_PATH: usize = 3000;
const OPTIONS: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

#[derive(Clone)]
pub struct Selection {
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
    /// The directories that those lead through. A link there would show other files under an excluded name.
    above_excluded: Vec<Pattern>,
    /// Where layers are to be mounted. A change there could move the mount, or make it fail.
    layers: Vec<PathBuf>,
}

impl Selection {
    /// With no `include`, everything is included.
    pub fn new(include: Option<&[String]>, exclude: &[String], layers: &[Addition]) -> Result<Self> {
        if include.is_some_and(<[_]>::is_empty) {
            return Err(Error::Invalid(
                "include is empty: name some paths, or leave it out to take all".into(),
            ));
        }
        let exclude = parse_all(exclude)?;
        let above = |pattern: &Pattern| {
            let parents = Path::new(pattern.as_str()).ancestors().skip(1).filter_map(Path::to_str);
            Vec::from_iter(parents.filter(|parent| *parent != "/**").flat_map(Pattern::new))
        };
        let places = layers.iter().filter(|layer| !layer.is_over_root());
        Ok(Self {
            include: parse_all(include.unwrap_or(&["/".into()]))?,
            above_excluded: exclude.iter().flat_map(above).collect(),
            exclude,
            layers: places.filter_map(|layer| layer.placing.path.as_ref()).map(PathBuf::from).collect(),
        })
    }

    /// Adds the places that the template's own links lead the layers to.
    pub(super) async fn resolve_layers(&mut self, template: &Reader) -> Result<()> {
        if !self.layers.is_empty() {
            let places: Vec<Blob> =
                template.ask_each(RESOLVE_PATH, self.layers.iter().map(|it| &**it).collect()).await?;
            self.layers.extend(places.iter().map(|place| PathBuf::from(OsStr::from_bytes(&place.0))));
        }
        Ok(())
    }

    /// Why no change at `path` is taken, unless any is.
    pub(super) fn refusal(&self, path: &Path) -> Option<&'static str> {
        self.refusal_of_all_within(path).or_else(|| (!covers(&self.include, path)).then_some("not included"))
    }

    fn refusal_of_all_within(&self, path: &Path) -> Option<&'static str> {
        if path.as_os_str().len() > MAX_PATH {
            Some("its path is too long")
        } else if self.layers.iter().any(|place| path.starts_with(place)) {
            Some("a layer is mounted there")
        } else {
            covers(&self.exclude, path).then_some("excluded")
        }
    }

    /// This may say yes wrongly, which only costs time.
    pub(super) fn may_include_within(&self, directory: &Path) -> bool {
        let may_match = |pattern: &Pattern| {
            let is_literal =
                |part: &Component| !part.as_os_str().as_bytes().iter().any(|byte| b"*?[".contains(byte));
            let literal = Path::new(pattern.as_str()).components().take_while(is_literal);
            literal.zip(directory.components()).all(|(one, other)| one == other)
        };
        self.refusal_of_all_within(directory).is_none() && self.include.iter().any(may_match)
    }

    /// Whether a layer needs `path` to be a directory.
    pub(super) fn leads_to_a_layer(&self, path: &Path) -> bool {
        self.layers.iter().any(|place| place.starts_with(path))
    }

    /// Whether a link at `path` to `target` leads to something that is selected, and through none of the new `links`.
    pub(super) fn has_target(&self, path: &Path, target: &Path, links: &HashSet<&Path>) -> bool {
        let mut reached = path.parent().unwrap_or(path).to_owned();
        // A link's own parents are real directories. After any other name, which may be a link, `..` could lead anywhere.
        let mut parts = target.components().filter(|part| *part != Component::CurDir).peekable();
        while parts.next_if_eq(&Component::ParentDir).is_some() {
            reached.pop();
        }
        reached.extend(parts);
        !self.above_excluded.iter().any(|pattern| pattern.matches_with(&path.to_string_lossy(), OPTIONS))
            && !reached.ancestors().skip(1).any(|parent| links.contains(parent))
            && !reached.components().any(|part| part == Component::ParentDir)
            && self.refusal(&reached).is_none()
    }
}

fn covers(patterns: &[Pattern], path: &Path) -> bool {
    let matches = |path: &Path| patterns.iter().any(|it| it.matches_with(&path.to_string_lossy(), OPTIONS));
    path.ancestors().any(matches)
}

fn parse_all(patterns: &[String]) -> Result<Vec<Pattern>> {
    if patterns.len() > MAX_PATTERNS {
        return Err(Error::Invalid(format!(
            "the patterns are over the limit of {MAX_PATTERNS}: use wider ones"
        )));
    }
    let parse = |text: &String| {
        parse(text).map_err(|remedy| Error::Invalid(format!("the pattern {text:?} cannot be used: {remedy}")))
    };
    patterns.iter().map(parse).collect()
}

fn parse(text: &str) -> std::result::Result<Pattern, String> {
    let text = text.trim_matches(|it: char| it.is_whitespace() || it == '\u{FEFF}');
    let parts: Vec<_> = text.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let is_rooted = text.starts_with('/');
    if text.len() > MAX_PATTERN || text.matches("**").count() > MAX_RECURSIONS {
        Err(format!("keep it to {MAX_PATTERN} bytes, and to {MAX_RECURSIONS} of `**`"))
    } else if parts.contains(&"..") || (parts.is_empty() && !is_rooted) {
        Err("give a path from the root, such as /testbed/src".into())
    } else if text.starts_with('!') || (text.contains('{') && text.contains(',')) {
        Err("`!` and `{a,b}` mean nothing here, so give separate patterns to include and to exclude".into())
    } else {
        let start = if is_rooted { "/" } else { "/**/" };
        Pattern::new(&format!("{start}{}", parts.join("/"))).map_err(|error| error.msg.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selection(include: &[&str], exclude: &[&str]) -> Result<Selection> {
        let [include, exclude] =
            [include, exclude].map(|all| Vec::from_iter(all.iter().map(ToString::to_string)));
        Selection::new(Some(&include), &exclude, &[])
    }

    #[test]
    fn a_pattern_covers_all_within_and_only_a_slash_roots_it() {
        let selection =
            selection(&["/repo/\r\n", "/opt/*/lib/**/*.py", "notes"], &["tests/**", "conftest.py"]).unwrap();
        for (path, refusal) in [
            ("/repo", None),
            ("/repo/.hidden/a", None),
            ("/opt/x/lib/a.py", None),
            ("/opt/x/lib/b/c/a.py", None),
            ("/notes", None),
            ("/a/notes/b", None),
            ("/repository", Some("not included")),
            ("/opt/x/y/lib/a.py", Some("not included")),
            ("/repo/conftest.py", Some("excluded")),
            ("/repo/a/tests/b/c", Some("excluded")),
        ] {
            assert_eq!(selection.refusal(path.as_ref()), refusal, "{path}");
            let mut parents = Path::new(path).ancestors().skip(1);
            assert!(
                refusal.is_some() || parents.all(|parent| selection.may_include_within(parent)),
                "{path}"
            );
        }
    }

    #[test]
    fn a_link_must_stay_inside() {
        let selection = selection(&["/repo"], &["/repo/tests", "data/answers", "conftest.py"]).unwrap();
        let links = HashSet::from([Path::new("/repo/self")]);
        assert!(!selection.has_target("/repo/src/data".as_ref(), "other".as_ref(), &links));
        let is_taken =
            |target: &str| selection.has_target("/repo/src/link".as_ref(), target.as_ref(), &links);
        assert!(["a", "./a/b", "../README", "/repo/a", ".."].into_iter().all(is_taken));
        assert!(
            !["/hidden", "../../hidden", "../tests/a", "self/../a", "../self/tests", "/repo/../etc", "/"]
                .into_iter()
                .any(is_taken)
        );
        assert!(!selection.may_include_within("/usr".as_ref()));
    }

    #[test]
    fn a_pattern_that_would_mislead_is_refused() {
        for pattern in ["", "/a/../b", "!tests", "*.{py,txt}", "a**", "[", "**/**/a/**/b/**"] {
            assert!(selection(&["/"], &[pattern]).is_err(), "{pattern}");
        }
        assert!(selection(&[], &[]).is_err());
    }
}
