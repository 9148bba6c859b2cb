//! Variables in a build's instructions, for Dockerfiles and for E2B's templates alike.
//!
//! The input is hostile. So nesting and the length of a word have limits, and all text that is read from a variable or
//! searched is charged to the build's [`Budget`].

mod pattern;

use aenv_guest_protocol::environment::MAX_STRING;
use anyhow::{Result, bail, ensure};

pub use self::pattern::Pattern;
use crate::budget::Budget;

/// The deepest nesting of `${`, which bounds the lexer's recursion.
const MAX_DEPTH: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Syntax {
    /// A word of a Dockerfile, which loses its quotes and escapes.
    Word { escape: char },
    /// A here-document, in which quotes are ordinary characters.
    Document,
    /// An argument from E2B's clients, which have removed the quotes already. Only `$NAME`, `${NAME}`,
    /// `${NAME:-other}`, `${NAME:+other}` and `\$` are special, and all else is text.
    Argument,
}

/// Replaces the variables in `text` with the values that `lookup` gives.
pub fn expand(
    text: &str,
    syntax: Syntax,
    lookup: &dyn Fn(&str) -> Option<String>,
    budget: &Budget,
) -> Result<String> {
    let mut lexer = Lexer { rest: text, syntax, lookup, budget, depth: 0 };
    match syntax {
        Syntax::Document => lexer.weakly_quoted(None),
        Syntax::Word { .. } | Syntax::Argument => lexer.until(&[], Escapes::Remove),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Escapes {
    Remove,
    /// Patterns keep their escapes, which tell a literal star from a wildcard.
    Keep,
}

struct Lexer<'a> {
    rest: &'a str,
    syntax: Syntax,
    lookup: &'a dyn Fn(&str) -> Option<String>,
    budget: &'a Budget,
    depth: usize,
}

impl<'a> Lexer<'a> {
    fn escape(&self) -> char {
        if let Syntax::Word { escape } = self.syntax { escape } else { '\\' }
    }

    fn next_if(&mut self, wanted: impl Fn(char) -> bool) -> Option<char> {
        let next = self.rest.chars().next().filter(|next| wanted(*next))?;
        self.advance(next.len_utf8());
        Some(next)
    }

    fn next(&mut self) -> Option<char> {
        self.next_if(|_| true)
    }

    fn take(&mut self, wanted: char) -> bool {
        self.next_if(|next| next == wanted).is_some()
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        self.advance(self.rest.find(|next| !wanted(next)).unwrap_or(self.rest.len()))
    }

    fn advance(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        taken
    }

    /// A here-document is a file's content, so only the budget bounds it.
    fn check_length(&self, text: &str) -> Result<()> {
        ensure!(
            text.len() <= MAX_STRING || self.syntax == Syntax::Document,
            "a value is over the limit of 128 KiB once its variables are filled in: keep it in a file"
        );
        Ok(())
    }

    /// Reads and expands text up to, but not including, any of `ends`.
    fn until(&mut self, ends: &[char], escapes: Escapes) -> Result<String> {
        let mut text = String::new();
        let mut open_braces = 0usize;
        while let Some(character) = self.next_if(|next| open_braces > 0 || !ends.contains(&next)) {
            match character {
                '$' => text += &self.variable()?,
                '\\' if self.syntax == Syntax::Argument && self.take('$') => text.push('$'),
                // An argument has no way to escape a brace, so pairs of them are text.
                _ if self.syntax == Syntax::Argument => {
                    open_braces += usize::from(character == '{');
                    open_braces = open_braces.saturating_sub(usize::from(character == '}'));
                    text.push(character);
                }
                '"' => text += &self.weakly_quoted(Some('"'))?,
                '\'' => {
                    text += self.take_while(|next| next != '\'');
                    ensure!(self.take('\''), "a ' is never closed: close it, or escape it");
                }
                _ if character == self.escape() => {
                    text.extend((escapes == Escapes::Keep).then_some('\\'));
                    text.extend(self.next());
                }
                _ => text.push(character),
            }
            self.check_length(&text)?;
        }
        Ok(text)
    }

    /// Reads text as within double quotes, through `end` or to the end. Only special characters can be escaped.
    fn weakly_quoted(&mut self, end: Option<char>) -> Result<String> {
        let mut text = String::new();
        let escape = self.escape();
        loop {
            match self.next() {
                next if next == end => return Ok(text),
                None => bail!("a \" is never closed: close it, or escape it"),
                Some('$') => text += &self.variable()?,
                Some(character) if character == escape => {
                    let is_special = |next| [Some('$'), Some(escape), end].contains(&Some(next));
                    if !self.take('\n') {
                        text.push(self.next_if(is_special).unwrap_or(escape));
                    }
                }
                Some(character) => text.push(character),
            }
            self.check_length(&text)?;
        }
    }

    /// Reads a variable's name, which is empty if no name comes next.
    fn name(&mut self) -> &'a str {
        match (self.syntax, self.rest.chars().next()) {
            (Syntax::Argument, Some('0'..='9')) => "",
            (Syntax::Argument, _) => self.take_while(|next| next.is_ascii_alphanumeric() || next == '_'),
            (_, Some('0'..='9')) => self.take_while(|next| next.is_ascii_digit()),
            (_, Some('@' | '*' | '#' | '?' | '-' | '$' | '!')) => self.advance(1),
            _ => self.take_while(|next| next.is_alphanumeric() || next == '_'),
        }
    }

    fn value_of(&self, name: &str) -> Result<Option<String>> {
        let value = (self.lookup)(name);
        self.budget.charge(value.as_ref().map_or(0, String::len))?;
        Ok(value)
    }

    /// Expands what follows a `$`.
    fn variable(&mut self) -> Result<String> {
        let start = self.rest;
        let has_braces = self.take('{');
        let name = self.name();
        let is_text = match (has_braces, self.syntax) {
            (false, _) => name.is_empty(),
            (true, Syntax::Argument) => {
                name.is_empty() || !["}", ":-", ":+"].iter().any(|next| self.rest.starts_with(next))
            }
            (true, _) => false,
        };
        if is_text {
            self.rest = start;
            return Ok("$".into());
        }
        ensure!(!name.is_empty(), "${{ has no name after it: write ${{NAME}}, or escape the $");
        let value = self.value_of(name)?;
        if !has_braces || self.take('}') {
            return Ok(value.unwrap_or_default());
        }
        ensure!(
            self.depth < MAX_DEPTH,
            "variables are nested over the limit of {MAX_DEPTH} deep: use several"
        );
        self.depth += 1;
        let modified = self.modify(name, value);
        self.depth -= 1;
        modified
    }

    /// Expands what follows `${NAME`, up to and including the `}`.
    fn modify(&mut self, name: &str, value: Option<String>) -> Result<String> {
        let has_colon = self.take(':');
        let value = value.filter(|value| !(has_colon && value.is_empty()));
        let modified = match self.next() {
            Some(operator @ ('-' | '+' | '?')) => {
                match (operator, value, self.until(&['}'], Escapes::Remove)?) {
                    (_, _, word) if self.syntax == Syntax::Argument && self.rest.is_empty() => {
                        return Ok(format!("${{{name}:{operator}{word}"));
                    }
                    ('-', None, word) | ('+', Some(_), word) => word,
                    ('?', None, word) => {
                        let reason = if word.is_empty() { word } else { format!(" ({word})") };
                        bail!(
                            "{name} has no value{reason}: declare it with ARG, and pass --build-arg {name}=VALUE"
                        )
                    }
                    (_, value, _) => value.unwrap_or_default(),
                }
            }
            Some(operator @ ('#' | '%')) if !has_colon => self.trim(&value.unwrap_or_default(), operator)?,
            Some('/') if !has_colon => self.replace(&value.unwrap_or_default())?,
            None => String::new(),
            Some(_) => {
                bail!("only :-, :+, :?, -, +, ?, #, % and / may follow ${{{name}: leave the rest to RUN")
            }
        };
        ensure!(self.take('}'), "${{{name} is never closed: add a }}");
        Ok(modified)
    }

    /// Reads the pattern that is to be searched for in `value`, and charges for the search.
    fn pattern(&mut self, ends: &[char], value: &str) -> Result<Pattern> {
        let text = self.until(ends, Escapes::Keep)?;
        self.budget.charge(text.len().saturating_mul(value.len() + pattern::BYTES_PER_CHARACTER))?;
        Pattern::parse(&text)
    }

    /// Expands what follows `${NAME#` or `${NAME%`.
    fn trim(&mut self, value: &str, operator: char) -> Result<String> {
        let longest = self.take(operator);
        let pattern = self.pattern(&['}'], value)?;
        let mut characters: Vec<char> = value.chars().collect();
        if operator == '#' {
            return Ok(characters[pattern.prefix(&characters, longest).unwrap_or(0)..].iter().collect());
        }
        characters.reverse();
        let removed = pattern.reversed().prefix(&characters, longest).unwrap_or(0);
        Ok(characters[removed..].iter().rev().collect())
    }

    /// Expands what follows `${NAME/`.
    fn replace(&mut self, value: &str) -> Result<String> {
        let replaces_all = self.take('/');
        let pattern = self.pattern(&['/', '}'], value)?;
        self.take('/');
        let new = self.until(&['}'], Escapes::Remove)?;
        let characters: Vec<char> = value.chars().collect();
        let mut text = String::new();
        let mut rest = &characters[..];
        while let Some(found) = pattern.find(rest) {
            self.budget.charge(new.len())?;
            text.extend(&rest[..found.start]);
            text += &new;
            self.check_length(&text)?;
            rest = &rest[found.end..];
            if !replaces_all {
                break;
            }
        }
        text.extend(rest);
        Ok(text)
    }
}

#[cfg(test)]
mod tests;
