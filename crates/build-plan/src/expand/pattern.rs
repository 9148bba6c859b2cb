//! The wildcards in `${NAME#pattern}`, `${NAME%pattern}` and `${NAME/pattern/new}`, and in file names.
//!
//! A search takes time in proportion to the text's length times the pattern's, and never backtracks.

use std::ops::{Range, RangeInclusive};

use anyhow::{Context, Result};

/// About what a character of a pattern takes in memory.
pub(super) const BYTES_PER_CHARACTER: usize = 128;

/// A pattern, split into the pieces between its stars. There is one more piece than there are stars.
pub struct Pattern(Vec<Vec<Class>>);

/// The characters that match at one position.
struct Class {
    ranges: Vec<RangeInclusive<char>>,
    is_negated: bool,
}

impl Pattern {
    pub fn parse(text: &str) -> Result<Self> {
        let mut pieces = Vec::new();
        let mut piece = Vec::new();
        let mut rest = text.chars();
        while let Some(character) = rest.next() {
            match character {
                '*' => pieces.push(std::mem::take(&mut piece)),
                '?' => piece.push(Class { ranges: Vec::new(), is_negated: true }),
                '[' => piece
                    .push(Class::parse(&mut rest).context("a [ is never closed: close it, or escape it")?),
                '\\' => piece.push(Class::only(rest.next().unwrap_or('\\'))),
                _ => piece.push(Class::only(character)),
            }
        }
        pieces.push(piece);
        Ok(Self(pieces))
    }

    /// Whether all of `text` matches.
    pub fn matches(&self, text: &str) -> bool {
        let characters: Vec<char> = text.chars().collect();
        self.prefix(&characters, true) == Some(characters.len())
    }

    /// The pattern that matches the same texts, written backwards.
    pub(super) fn reversed(mut self) -> Self {
        self.0.reverse();
        self.0.iter_mut().for_each(|piece| piece.reverse());
        self
    }

    /// The length of the shortest or the longest start of `text` that matches.
    pub(super) fn prefix(&self, text: &[char], longest: bool) -> Option<usize> {
        let (first, others) = self.0.split_first()?;
        let mut end = starts_with(text, first).then_some(first.len())?;
        for (number, piece) in (1..).zip(others) {
            // Taking each piece as early as possible leaves the most text for those that follow.
            let mut places = (end..=text.len()).filter(|at| starts_with(&text[*at..], piece));
            let place = if longest && number == others.len() { places.next_back() } else { places.next() };
            end = place? + piece.len();
        }
        Some(end)
    }

    /// Finds the first match in `text`, as long as it can be. An empty match does not count.
    pub(super) fn find(&self, text: &[char]) -> Option<Range<usize>> {
        // If the other pieces do not follow the first place where the first piece fits, they follow no later one.
        let start = (0..text.len()).find(|at| starts_with(&text[*at..], &self.0[0]))?;
        let length = self.prefix(&text[start..], true).filter(|length| *length > 0)?;
        Some(start..start + length)
    }
}

fn starts_with(text: &[char], piece: &[Class]) -> bool {
    text.len() >= piece.len() && piece.iter().zip(text).all(|(class, character)| class.has(*character))
}

impl Class {
    fn only(character: char) -> Self {
        Self { ranges: vec![character..=character], is_negated: false }
    }

    /// Reads what follows a `[`, up to and including the `]`.
    fn parse(rest: &mut std::str::Chars<'_>) -> Option<Self> {
        let is_negated = rest.as_str().starts_with(['^', '!']);
        if is_negated {
            rest.next();
        }
        let member = |rest: &mut std::str::Chars<'_>| match rest.next()? {
            '\\' => rest.next(),
            character => Some(character),
        };
        let mut ranges = Vec::new();
        // A `]` that comes first is a member.
        while ranges.is_empty() || !rest.as_str().starts_with(']') {
            let low = member(rest)?;
            let is_range = rest.as_str().starts_with('-') && !rest.as_str().starts_with("-]");
            let high = if is_range { rest.next().and_then(|_| member(rest))? } else { low };
            ranges.push(low..=high);
        }
        rest.next();
        Some(Self { ranges, is_negated })
    }

    fn has(&self, character: char) -> bool {
        self.ranges.iter().any(|range| range.contains(&character)) != self.is_negated
    }
}
