//! Replaces the values of variables in text that is to be stored, because any of them may be a secret.

use std::ops::Range;

use memchr::memmem;

use crate::environment::Variables;

/// Shorter values, such as `1` and `true`, occur in any text by chance.
const MIN_VALUE: usize = 6;

/// Each line of a value counts by itself, because a terminal changes line ends.
fn values(variables: &Variables) -> impl Iterator<Item = (&str, &str)> {
    // The sandbox's own IDs are no secret.
    let given =
        variables.iter().filter(|(name, _)| !matches!(&name[..], "E2B_SANDBOX_ID" | "E2B_TEMPLATE_ID"));
    let lines = given.flat_map(|(name, value)| value.lines().map(move |line| (name.as_str(), line.trim())));
    lines.filter(|(_, value)| value.len() >= MIN_VALUE)
}

/// Adds `more` to `all`. A value that another overrides may still be a secret, so both count.
pub fn include<'a>(all: &mut Variables, more: impl IntoIterator<Item = (&'a String, &'a String)>) {
    for (name, value) in more {
        let known = all.entry(name.clone()).or_default();
        if !known.contains(&format!("\n{value}\n")) {
            known.extend(["\n", value, "\n"]);
        }
    }
}

/// For a text that may have been cut short: where a value begins that it has only the start of, or else its length.
pub fn before_unfinished_value(text: &[u8], variables: &Variables) -> usize {
    let start_of = |value: &[u8]| {
        let mut starts =
            (text.len() + 1).saturating_sub(value.len())..(text.len() + 1).saturating_sub(MIN_VALUE);
        starts.find(|start| value.starts_with(&text[*start..]))
    };
    values(variables).filter_map(|(_, value)| start_of(value.as_bytes())).min().unwrap_or(text.len())
}

/// How much text [`redact`] needs on either side of a part, to find a value that the part has only a piece of.
pub fn margin(variables: &Variables) -> usize {
    values(variables).map(|(_, value)| value.len()).max().unwrap_or(0)
}

/// Returns `part` of `text`, with `${NAME}` in place of each value.
pub fn redact(text: &[u8], part: Range<usize>, variables: &Variables) -> String {
    let mut found = Vec::new();
    for (name, value) in values(variables).filter(|_| !part.is_empty()) {
        let mut from = (part.start + 1).saturating_sub(value.len());
        let end = text.len().min(part.end + value.len() - 1);
        while let Some(offset) = text.get(from..end).and_then(|rest| memmem::find(rest, value.as_bytes())) {
            found.push((from + offset, value.len(), name));
            from += offset + value.len();
        }
    }
    found.sort_by_key(|&(start, length, _)| (start, std::cmp::Reverse(length)));

    let mut redacted = String::new();
    let mut copied = part.start;
    for (start, length, name) in found {
        if start + length > copied {
            redacted += &String::from_utf8_lossy(&text[copied..start.max(copied)]);
            redacted.extend(["${", &name[..name.floor_char_boundary(32)], "}"]);
            copied = start + length;
        }
    }
    redacted + &String::from_utf8_lossy(&text[copied.min(part.end)..part.end])
}

/// Redacts the first `limit` bytes of `text`, and drops the rest.
pub fn redact_start(text: &str, limit: usize, variables: &Variables) -> String {
    redact(text.as_bytes(), 0..text.floor_char_boundary(limit), variables)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables() -> Variables {
        let pairs = [
            ("A", "sesame"),
            ("B", "sesame-seed"),
            ("C", "me-seedling"),
            ("PEM", "QQQQQQ\nZZZZZZ"),
            ("ON", "true"),
        ];
        pairs.map(|(name, value)| (name.into(), value.into())).into()
    }

    #[test]
    fn values_become_names_even_if_they_overlap() {
        let redacted = |text| redact_start(text, 100, &variables());
        assert_eq!(redacted("open sesame, true"), "open ${A}, true");
        assert_eq!(redacted("sesame-seed sesame-seedling"), "${B} ${B}${C}");
        assert_eq!(redacted("QQQQQQ\r\nZZZZZZ"), "${PEM}\r\n${PEM}");
    }

    #[test]
    fn an_overridden_value_and_the_start_of_a_value_count_too() {
        let mut all = variables();
        include(&mut all, [(&"A".into(), &"another".into())]);
        assert_eq!(redact_start("sesame, another", 100, &all), "${A}, ${A}");
        assert_eq!(before_unfinished_value(b"12 me-seed", &all), 3);
        assert_eq!(before_unfinished_value(b"12 me-s", &all), 7);
    }

    #[test]
    fn no_cut_leaves_a_piece_of_a_value() {
        let text = b"12 sesame-seed 34 sesame";
        for start in 0..=text.len() {
            for end in start..=text.len() {
                let redacted = redact(text, start..end, &variables());
                assert!(!redacted.contains(char::is_lowercase), "{redacted}");
                let digits = |text: &[u8]| text.iter().filter(|byte| byte.is_ascii_digit()).count();
                assert_eq!(digits(redacted.as_bytes()), digits(&text[start..end]));
            }
        }
    }
}
