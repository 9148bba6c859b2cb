//! Files of variables, in Compose's dialect. Its quoting and its defaults differ from those of the `dotenv` libraries.

use std::collections::BTreeMap;

use crate::variables::{Variables, skip};
use crate::{Error, Result, normalised};

pub(crate) fn parse(text: &str, variables: &Variables<'_>) -> Result<BTreeMap<String, String>> {
    let text = normalised(text)?;
    let (mut rest, mut line, mut found) = (text.as_str(), 1, BTreeMap::new());
    while !rest.is_empty() {
        let before = rest;
        let assigned = assignment(&mut rest, variables, &found).map_err(|why| Error::at(line, why))?;
        found.extend(assigned);
        take_line(&mut rest);
        skip(&mut rest, "\n");
        line += before[..before.len() - rest.len()].matches('\n').count();
    }
    Ok(found)
}

fn assignment(
    rest: &mut &str,
    variables: &Variables<'_>,
    found: &BTreeMap<String, String>,
) -> std::result::Result<Option<(String, String)>, String> {
    const BLANKS: [char; 2] = [' ', '\t'];
    *rest = rest.trim_start_matches(BLANKS);
    if rest.is_empty() || rest.starts_with(['#', '\n']) {
        return Ok(None);
    }
    skip(rest, "export ");
    let name;
    (name, *rest) = rest.split_at(rest.find(['=', ':', '\n']).unwrap_or(rest.len()));
    let name = name.trim();
    if name.is_empty() || !name.chars().all(|it| it.is_alphanumeric() || "_.-[]".contains(it)) {
        return Err(format!("{name:?} is no variable's name: write NAME=VALUE"));
    }
    if !skip(rest, "=") && !skip(rest, ":") {
        let value = variables.get(name);
        variables.spend(value.as_ref().map_or(0, String::len))?;
        return Ok(value.map(|value| (name.into(), value)));
    }
    let expand = |text: &str| variables.expand(text, &|name| found.get(name).cloned());
    *rest = rest.trim_start_matches(BLANKS);
    let value = if skip(rest, "'") {
        quoted(rest, '\'')?
    } else if skip(rest, "\"") {
        expand(&quoted(rest, '"')?)?
    } else {
        let line = take_line(rest);
        expand(line.split_once(" #").map_or(line, |(value, _)| value).trim_end())?
    };
    Ok(Some((name.into(), value)))
}

/// Reads up to the closing quote, which may be on a later line. Only double quotes have escapes for other characters.
fn quoted(rest: &mut &str, quote: char) -> std::result::Result<String, &'static str> {
    let (mut characters, mut value) = (rest.chars(), String::new());
    let mut next = || characters.next().ok_or("a quote is left open: close it");
    loop {
        match next()? {
            '\\' => match (next()?, quote) {
                (same, _) if same == quote => value.push(quote),
                ('n', '"') => value.push('\n'),
                ('r', '"') => value.push('\r'),
                ('t', '"') => value.push('\t'),
                ('\\', '"') => value.push('\\'),
                ('$', '"') => value.push_str("$$"),
                (other, _) => value.extend(['\\', other]),
            },
            last if last == quote => break,
            other => value.push(other),
        }
    }
    *rest = characters.as_str();
    Ok(value)
}

fn take_line<'a>(rest: &mut &'a str) -> &'a str {
    let line;
    (line, *rest) = rest.split_at(rest.find('\n').unwrap_or(rest.len()));
    line
}
