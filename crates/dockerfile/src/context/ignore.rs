//! `.dockerignore`. Unlike Git's, its patterns start at the root, and an exception may reach into a hidden directory.

use std::path::{Path, PathBuf};

use aenv_build_plan::Pattern;
use anyhow::{Context, Result, ensure};

use crate::text::{components, read_text};

#[derive(Default)]
pub(super) struct Ignore {
    pub(super) file: PathBuf,
    /// The last rule that matches decides.
    rules: Vec<Rule>,
}

struct Rule {
    is_exception: bool,
    parts: Vec<Part>,
}

enum Part {
    Name(Pattern),
    /// `**`
    AnyDepth,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    No,
    /// The rule may match something inside this path.
    PerhapsBelow,
    /// The rule matches the path, or a directory that contains it.
    Yes,
}

impl Ignore {
    pub(super) fn read(file: &Path) -> Result<Self> {
        let rules = rules(&read_text(file)?).with_context(|| file.display().to_string())?;
        Ok(Self { file: file.into(), rules })
    }

    pub(super) fn of_patterns(patterns: &[String]) -> Result<Self> {
        let rules = patterns.iter().map(|pattern| rule(pattern)).filter_map(Result::transpose);
        Ok(Self { file: PathBuf::new(), rules: rules.collect::<Result<_>>()? })
    }

    pub(super) fn hides(&self, path: &Path) -> bool {
        let last_match = self.rules.iter().rfind(|rule| compare(&rule.parts, path) == Match::Yes);
        last_match.is_some_and(|rule| !rule.is_exception)
    }

    /// Whether everything in `directory` is hidden. Such a directory is never read, so it need not be readable.
    pub(super) fn hides_all_in(&self, directory: &Path) -> bool {
        let matters = |rule: &&Rule| match compare(&rule.parts, directory) {
            Match::No => false,
            Match::PerhapsBelow => rule.is_exception,
            Match::Yes => true,
        };
        self.rules.iter().rfind(matters).is_some_and(|rule| !rule.is_exception)
    }
}

fn rules(text: &str) -> Result<Vec<Rule>> {
    let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.starts_with('#'));
    let rules = lines.map(|(number, line)| rule(line.trim()).with_context(|| format!("line {number}")));
    rules.filter_map(Result::transpose).collect()
}

fn rule(line: &str) -> Result<Option<Rule>> {
    ensure!(!line.contains(char::REPLACEMENT_CHARACTER), "this is not UTF-8 text: save the file as that");
    let (is_exception, pattern) = line.strip_prefix('!').map_or((false, line), |rest| (true, rest.trim()));
    ensure!(!is_exception || !pattern.is_empty(), "the ! has no pattern: add one, or remove it");
    let mut parts = Vec::new();
    for name in components(pattern) {
        if name.starts_with("**") {
            parts.push(Part::AnyDepth);
        }
        if name != "**" {
            parts.push(Part::Name(wildcard(name)?));
        }
    }
    Ok((!parts.is_empty()).then_some(Rule { is_exception, parts }))
}

/// Tracks all partial matches at once, because backtracking would take exponential time.
fn compare(parts: &[Part], path: &Path) -> Match {
    // For each number of parts, whether that many can match the names so far.
    let mut reached = vec![false; parts.len() + 1];
    reached[0] = true;
    for name in path {
        let mut next = vec![false; reached.len()];
        for (index, part) in parts.iter().enumerate() {
            match part {
                _ if !reached[index] => {}
                Part::AnyDepth => (next[index], reached[index + 1]) = (true, true),
                Part::Name(pattern) => next[index + 1] = pattern.matches(&name.to_string_lossy()),
            }
        }
        if reached[parts.len()] || next[parts.len()] {
            return Match::Yes;
        }
        reached = next;
    }
    if reached.contains(&true) { Match::PerhapsBelow } else { Match::No }
}

/// Parses the pattern for one name of a path.
pub(super) fn wildcard(pattern: &str) -> Result<Pattern> {
    let parsed = Pattern::parse(pattern).ok();
    parsed.with_context(|| format!("{pattern} is not a pattern: close its [, or write [[]"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ignore(text: &str) -> Ignore {
        Ignore { rules: rules(text).unwrap(), ..Ignore::default() }
    }

    #[test]
    fn patterns_hide_what_they_hide_in_docker() {
        for (text, hidden, shown) in [
            ("*.md", "a.md .b.md c.md/d", "docs/a.md a.mdx"),
            ("# a\n\n /b/ \n./c/../d\n.", "b b/x d", "a c x/b"),
            ("*/temp?", "a/temp1", "temp1 a/b/temp1 a/temp"),
            ("**/*.pyc\n**.log", "a.pyc a/b/c.pyc a.log a/b.log", "a.py"),
            ("a/**\nb/**/c", "a/x a/x/y b/c b/x/y/c", "a b/x"),
            ("*.md\n!README*.md\nREADME-secret.md", "a.md README-secret.md", "README.md"),
            ("*\n! src/keep", "a src src/b", "src/keep src/keep/c"),
            ("[^a-c]\n\\[id\\]\n\\*", "d [id] *", "a ab"),
        ] {
            let ignore = ignore(text);
            assert_eq!(hidden.split(' ').find(|path| !ignore.hides(path.as_ref())), None, "{text}");
            assert_eq!(shown.split(' ').find(|path| ignore.hides(path.as_ref())), None, "{text}");
        }
    }

    #[test]
    fn a_pattern_may_have_any_number_of_double_stars() {
        let ignore = ignore(&format!("{}z", "**/".repeat(100_000)));
        assert!(ignore.hides("a/b/c/d/z".as_ref()) && !ignore.hides("a/b/c/d/e".as_ref()));
    }

    #[test]
    fn a_hidden_directory_is_read_only_if_an_exception_may_reach_into_it() {
        let ignore = ignore("!c/early\na\nb\nc\n!a/*/keep");
        let unread = ["", "a", "a/x", "a/x/y", "b", "c"].map(|path| ignore.hides_all_in(path.as_ref()));
        assert_eq!(unread, [false, false, false, true, true, true]);
    }
}
