//! Templates' names.

use crate::{Error, Result};

const LONGEST: usize = 255;

/// Letter case does not matter, and E2B's implied tag, `default`, is left out.
pub(crate) fn normalize(name: &str) -> String {
    let name = name.trim().to_lowercase();
    name.strip_suffix(":default").unwrap_or(&name).to_owned()
}

/// A name for a new template. Any image reference is one.
pub fn parse_name(text: &str) -> Result<String> {
    let name = normalize(text);
    if name.is_empty() || name.len() > LONGEST || name.chars().any(char::is_control) {
        return Err(Error::InvalidName(format!(
            "{text:?} cannot name a template: use 1 to {LONGEST} bytes of printable text"
        )));
    }
    Ok(name)
}

/// What to look up, in order. As with images, `app` and `app:latest` stand for each other.
pub(crate) fn spellings(text: &str) -> [String; 2] {
    let name = normalize(text);
    let other = name.strip_suffix(":latest").map_or_else(|| format!("{name}:latest"), str::to_owned);
    [name, other]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_variations_name_the_same_template() {
        assert_eq!(parse_name(" My-App:Default\r\n").unwrap(), "my-app");
        assert_eq!(spellings("App:latest"), ["app:latest", "app"]);
        assert!(["", ":default", "a\nb", &"a".repeat(256)].iter().all(|name| parse_name(name).is_err()));
    }
}
