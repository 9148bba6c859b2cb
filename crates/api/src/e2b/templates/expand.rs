//! Variables in an instruction's arguments. Clients have removed the quotes already, so all else is text.

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Replaces `$NAME`, `${NAME}`, `${NAME:-other}` and `${NAME:+other}`. A backslash makes the dollar sign text.
pub(super) fn expand(mut text: &str, lookup: Lookup<'_>) -> String {
    let mut result = String::new();
    while let Some((before, after)) = text.split_once('$') {
        let escaped = before.strip_suffix('\\');
        let (value, rest) = escaped.is_none().then(|| variable(after, lookup)).flatten().unzip();
        result.extend([escaped.unwrap_or(before), value.as_deref().unwrap_or("$")]);
        text = rest.unwrap_or(after);
    }
    result + text
}

/// The value of the one that `text` starts with, and what follows it.
fn variable<'a>(text: &'a str, lookup: Lookup<'_>) -> Option<(String, &'a str)> {
    const DEEPEST: u32 = 8;
    let Some(braced) = text.strip_prefix('{') else {
        return name(text).map(|(name, rest)| (lookup(name).unwrap_or_default(), rest));
    };
    let mut depth = 1;
    let end = braced.find(|character| {
        depth = depth + u32::from(character == '{') - u32::from(character == '}');
        depth == 0 || depth > DEEPEST
    });
    let end = end.filter(|_| depth == 0)?;
    let (name, modifier) = name(&braced[..end])?;
    let value = match (lookup(name).unwrap_or_default(), modifier.split_at_checked(2)) {
        (value, _) if modifier.is_empty() => value,
        (value, Some((":-", other))) if value.is_empty() => expand(other, lookup),
        (value, Some((":+", other))) if !value.is_empty() => expand(other, lookup),
        (value, Some((":-" | ":+", _))) => value,
        _ => return None,
    };
    Some((value, &braced[end + 1..]))
}

fn name(text: &str) -> Option<(&str, &str)> {
    let end = text.find(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    let starts_well = text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_');
    starts_well.then(|| text.split_at(end.unwrap_or(text.len())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_replaced_and_all_else_stays() {
        let lookup = |name: &str| (name == "A").then(|| "$A é".to_owned());
        for (text, expected) in [
            ("$A:${A}x:$B.", "$A é:$A éx:."),
            ("${B:-${A}!}|${A:-no}|${A:+yes}|${B:+no}", "$A é!|$A é|yes|"),
            (r"\$A 5$ $1 $(date) ${A ${} 'q' \n", r"$A 5$ $1 $(date) ${A ${} 'q' \n"),
            ("${A%x}", "${A%x}"),
        ] {
            assert_eq!(expand(text, &lookup), expected);
        }
    }
}
