//! The part of the shell's language that Docker itself reads: words, quotes and variables.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};

use crate::context::wildcard;

pub(crate) type Variables = BTreeMap<String, String>;

/// The first word, with its quotes, and what follows it.
pub(crate) fn first(text: &str, escape: char) -> (&str, &str) {
    let text = text.trim();
    let (mut characters, mut quote) = (text.char_indices(), None);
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

/// The words keep their quotes.
pub(crate) fn split(text: &str, escape: char) -> Vec<&str> {
    let pairs = std::iter::successors(Some(first(text, escape)), |(_, rest)| Some(first(rest, escape)));
    pairs.map(|(word, _)| word).take_while(|word| !word.is_empty()).collect()
}

/// The variables as an instruction finds them.
pub(crate) struct Scope {
    pub(crate) variables: Variables,
    pub(crate) escape: char,
}

impl Scope {
    /// Replaces variables, and removes quotes and escapes.
    pub(crate) fn expand(&self, word: &str) -> Result<String> {
        let mut lexer =
            Lexer { rest: word.chars().peekable(), variables: &self.variables, escape: self.escape };
        lexer.until(&[], Escapes::Remove).with_context(|| format!("in {word}"))
    }

    /// In a here-document, quotes are ordinary characters.
    pub(crate) fn expand_document(&self, body: &str) -> Result<String> {
        Lexer { rest: body.chars().peekable(), variables: &self.variables, escape: '\\' }.weakly_quoted(None)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Escapes {
    Remove,
    /// For a pattern, in which they tell a star from a wildcard.
    Keep,
}

struct Lexer<'a> {
    rest: Peekable<Chars<'a>>,
    variables: &'a Variables,
    escape: char,
}

impl Lexer<'_> {
    fn take(&mut self, wanted: char) -> bool {
        self.rest.next_if_eq(&wanted).is_some()
    }

    fn take_while(&mut self, wanted: impl Fn(&char) -> bool) -> String {
        std::iter::from_fn(|| self.rest.next_if(&wanted)).collect()
    }

    /// Stops before any of `ends`.
    fn until(&mut self, ends: &[char], escapes: Escapes) -> Result<String> {
        let mut text = String::new();
        while let Some(character) = self.rest.next_if(|character| !ends.contains(character)) {
            match character {
                '$' => text += &self.variable()?,
                '"' => text += &self.weakly_quoted(Some('"'))?,
                '\'' => {
                    text += &self.take_while(|character| *character != '\'');
                    ensure!(self.take('\''), "a ' is never closed: close it, or escape it");
                }
                _ if character == self.escape => {
                    text.extend((escapes == Escapes::Keep).then_some('\\'));
                    text.extend(self.rest.next());
                }
                _ => text.push(character),
            }
        }
        Ok(text)
    }

    /// Up to and including `end`, or else to the end of the text. Only what is special here can be escaped.
    fn weakly_quoted(&mut self, end: Option<char>) -> Result<String> {
        let (mut text, escape) = (String::new(), self.escape);
        loop {
            match self.rest.next() {
                next if next == end => return Ok(text),
                None => bail!("a \" is never closed: close it, or escape it"),
                Some('$') => text += &self.variable()?,
                Some(character) if character == escape => {
                    let is_special = |next: &char| [Some('$'), Some(escape), end].contains(&Some(*next));
                    if !self.take('\n') {
                        text.push(self.rest.next_if(is_special).unwrap_or(escape));
                    }
                }
                Some(character) => text.push(character),
            }
        }
    }

    fn name(&mut self) -> String {
        match self.rest.peek() {
            Some('0'..='9') => self.take_while(char::is_ascii_digit),
            Some('@' | '*' | '#' | '?' | '-' | '$' | '!') => self.rest.next().into_iter().collect(),
            _ => self.take_while(|character| character.is_alphanumeric() || *character == '_'),
        }
    }

    /// What follows a `$`.
    fn variable(&mut self) -> Result<String> {
        let (has_braces, name) = (self.take('{'), self.name());
        let value = self.variables.get(&name).cloned();
        if !has_braces {
            return Ok(if name.is_empty() { "$".into() } else { value.unwrap_or_default() });
        }
        ensure!(!name.is_empty(), "${{ has no name after it: write ${{NAME}}, or escape the $");
        let value = if self.rest.peek() == Some(&'}') {
            value.unwrap_or_default()
        } else {
            self.modify(&name, value)?
        };
        ensure!(self.take('}'), "${{{name} is never closed: add a }}");
        Ok(value)
    }

    fn modify(&mut self, name: &str, value: Option<String>) -> Result<String> {
        let has_colon = self.take(':');
        let value = value.filter(|value| !(has_colon && value.is_empty()));
        match self.rest.next() {
            Some(operator @ ('-' | '+' | '?')) => {
                match (operator, value, self.until(&['}'], Escapes::Remove)?) {
                    ('-', None, word) | ('+', Some(_), word) => Ok(word),
                    ('?', None, word) => {
                        let reason = if word.is_empty() { word } else { format!(" ({word})") };
                        bail!(
                            "{name} has no value{reason}: declare it with ARG, and pass --build-arg {name}=VALUE"
                        )
                    }
                    (_, value, _) => Ok(value.unwrap_or_default()),
                }
            }
            Some(operator @ ('#' | '%')) if !has_colon => {
                let (longest, pattern) =
                    (self.take(operator), wildcard(&self.until(&['}'], Escapes::Keep)?)?);
                Ok(trim(&value.unwrap_or_default(), &pattern, operator == '#', longest).into())
            }
            Some('/') if !has_colon => {
                let (all, pattern) = (self.take('/'), wildcard(&self.until(&['/', '}'], Escapes::Keep)?)?);
                self.take('/');
                Ok(replace(&value.unwrap_or_default(), &pattern, &self.until(&['}'], Escapes::Remove)?, all))
            }
            None => bail!("${{{name} is never closed: add a }}"),
            Some(_) => {
                bail!("only :-, :+, :?, -, +, ?, #, % and / may follow ${{{name}: leave the rest to RUN")
            }
        }
    }
}

/// Every way to cut `text` in two, with the shortest start first.
fn cuts(text: &str) -> impl DoubleEndedIterator<Item = (&str, &str)> {
    text.char_indices().map(|(at, _)| at).chain([text.len()]).map(|at| text.split_at(at))
}

fn trim<'a>(text: &'a str, pattern: &glob::Pattern, at_start: bool, longest: bool) -> &'a str {
    let candidates = cuts(text).map(|(start, end)| if at_start { (start, end) } else { (end, start) });
    let rests = candidates.filter(|(removed, _)| pattern.matches(removed)).map(|(_, rest)| rest);
    if longest { rests.min_by_key(|rest| rest.len()) } else { rests.max_by_key(|rest| rest.len()) }
        .unwrap_or(text)
}

fn replace(text: &str, pattern: &glob::Pattern, new: &str, all: bool) -> String {
    let first_match = cuts(text).find_map(|(before, rest)| {
        let longest = cuts(rest).rfind(|(found, _)| !found.is_empty() && pattern.matches(found));
        longest.map(|(_, after)| (before, after))
    });
    match first_match {
        Some((before, after)) if all => [before, new, &replace(after, pattern, new, all)].concat(),
        Some((before, after)) => [before, new, after].concat(),
        None => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scope() -> Scope {
        let pairs = [("a", "one two"), ("empty", ""), ("path", "/x/y.tar.gz"), ("star", "*é*")];
        Scope { variables: pairs.map(|(name, value)| (name.into(), value.into())).into(), escape: '\\' }
    }

    #[test]
    fn words_expand_as_in_docker() {
        for (word, expanded) in [
            ("$a/${a}_$a_", "one two/one two_"),
            (r#"'$a' "$a" \$a"#, "$a one two $a"),
            (r#""\"\n\\\$" \n"#, r#""\n\$ n"#),
            ("5$ $1x $$", "5$ x "),
            ("${no:-${a}}|${empty:-x}|${empty-x}|${no-'}'}", "one two|x||}"),
            ("${a:+x}|${empty:+x}|${empty+x}|${no+x}|${a:?}", "x||x||one two"),
            (
                "${path#*/} ${path##*/} ${path%.*} ${path%%.*} ${path#z}",
                "x/y.tar.gz y.tar.gz /x/y.tar /x/y /x/y.tar.gz",
            ),
            (r"${path/./-} ${path//\//_} ${path/t*} ${star//\*/+}", "/x/y-tar.gz _x_y.tar.gz /x/y. +é+"),
        ] {
            assert_eq!(scope().expand(word).unwrap(), expanded, "{word}");
        }
        assert_eq!(Scope { escape: '`', ..scope() }.expand(r"c:\`$a").unwrap(), r"c:\$a");
        assert_eq!(scope().expand_document("'$a' \"\\$a\\n\" b\\\nc\n").unwrap(), "'one two' \"$a\\n\" bc\n");
    }

    #[test]
    fn broken_words_are_refused() {
        for (word, cause) in [
            ("'a", "never closed"),
            ("\"a", "never closed"),
            ("${a", "never closed"),
            ("${a:-b", "never closed"),
            ("${}", "no name"),
            ("${a:1:2}", "may follow"),
            ("${empty:?say which}", "empty has no value (say which)"),
        ] {
            let error = format!("{:#}", scope().expand(word).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn quotes_and_escapes_hold_a_word_together() {
        assert_eq!(split(" a=\"b \\\" c\"\td\\ e 'f\\' g ", '\\'), ["a=\"b \\\" c\"", "d\\ e", "'f\\'", "g"]);
    }
}
