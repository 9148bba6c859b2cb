//! The part of the shell's language that Docker itself reads: words, quotes and variables.

use std::collections::BTreeMap;

use aenv_build_plan::{Budget, Syntax, expand};
use anyhow::{Context, Result, ensure};

pub(crate) type Variables = BTreeMap<String, String>;

/// The first word, with its quotes, and what follows it.
pub(crate) fn first(text: &str, escape: char) -> (&str, &str) {
    let text = text.trim();
    let mut characters = text.char_indices();
    let mut quote = None;
    while let Some((at, character)) = characters.next() {
        match (quote, character) {
            (None, _) if character.is_whitespace() => return (&text[..at], text[at..].trim_start()),
            (None, '"' | '\'') => quote = Some(character),
            (Some(open), _) if character == open => quote = None,
            (None | Some('"'), _) if character == escape => drop(characters.next()),
            _ => {}
        }
    }
    (text, "")
}

/// Splits `text` into words, which keep their quotes.
pub(crate) fn split(text: &str, escape: char) -> Vec<&str> {
    let pairs = std::iter::successors(Some(first(text, escape)), |(_, rest)| Some(first(rest, escape)));
    pairs.map(|(word, _)| word).take_while(|word| !word.is_empty()).collect()
}

/// Parses `ENV A=1 B=2`, in which no value sees another, or the older `ENV A the rest of the line`.
pub(crate) fn assignments(keyword: &str, arguments: &str, scope: &Scope) -> Result<Vec<(String, String)>> {
    let remedy = format!("write {keyword} NAME=VALUE, and quote a value that has spaces");
    let assign = |name, value| {
        let name = scope.expand(name)?;
        ensure!(!name.is_empty(), "a variable has no name: {remedy}");
        Ok((name, scope.expand(value)?))
    };
    let (first, rest) = first(arguments, scope.escape);
    if !first.contains('=') && !rest.is_empty() {
        return Ok(vec![assign(first, rest)?]);
    }
    let pairs = split(arguments, scope.escape).into_iter().map(|word| {
        let (name, value) = word.split_once('=').with_context(|| format!("{word} has no value: {remedy}"))?;
        assign(name, value)
    });
    pairs.collect()
}

/// The variables as an instruction finds them.
pub(crate) struct Scope<'a> {
    /// These override `env`. An `ENV` removes the one of its name, so whichever came last wins.
    pub(crate) args: &'a Variables,
    pub(crate) env: &'a Variables,
    pub(crate) escape: char,
    pub(crate) budget: &'a Budget,
}

impl Scope<'_> {
    /// Replaces variables, and removes quotes and escapes.
    pub(crate) fn expand(&self, word: &str) -> Result<String> {
        let expanded = self.expand_as(word, Syntax::Word { escape: self.escape });
        expanded.with_context(|| format!("in {}", &word[..word.floor_char_boundary(200)]))
    }

    pub(crate) fn expand_document(&self, body: &str) -> Result<String> {
        self.expand_as(body, Syntax::Document)
    }

    fn expand_as(&self, text: &str, syntax: Syntax) -> Result<String> {
        expand(text, syntax, &|name| self.args.get(name).or(self.env.get(name)).cloned(), self.budget)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_and_escapes_hold_a_word_together() {
        assert_eq!(split(" a=\"b \\\" c\"\td\\ e 'f\\' g ", '\\'), ["a=\"b \\\" c\"", "d\\ e", "'f\\'", "g"]);
    }
}
