//! Templates' names, and their tags.

use aenv_types::Id;

use crate::{Error, Result};

const MAX_LENGTH: usize = 255;
const MAX_TAGS: usize = 100;
/// The tag of a name that gives none.
pub const DEFAULT_TAG: &str = "default";
/// Makes an ID of 24 digits as long as a UUID.
const PADDING: &str = "00000000";

/// Letter case does not matter, and E2B's implied tag, `default`, is left out.
pub(crate) fn normalize(name: &str) -> String {
    let name = name.trim().to_lowercase();
    name.strip_suffix(":default").unwrap_or(&name).to_owned()
}

/// Checks and normalizes the name of a new template. Every image reference is a valid name.
pub fn parse_name(text: &str) -> Result<String> {
    let name = normalize(text);
    if name.is_empty() || name.len() > MAX_LENGTH || name.chars().any(char::is_control) {
        return Err(Error::InvalidName(format!(
            "{text:?} cannot name a template: use 1 to {MAX_LENGTH} bytes of printable text"
        )));
    }
    Ok(name)
}

/// The names to look up for `text`, in order. As with images, `app` and `app:latest` stand for each other.
pub(crate) fn spellings(text: &str) -> [String; 2] {
    let name = normalize(text);
    let other = name.strip_suffix(":latest").map_or_else(|| format!("{name}:latest"), str::to_owned);
    [name, other]
}

/// Splits a name into its family and its tag. The colon before a registry's port starts no tag.
pub fn split_name(name: &str) -> (&str, &str) {
    name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, DEFAULT_TAG))
}

pub fn tagged_names(family: &str, tags: &[String]) -> Result<Vec<String>> {
    if tags.len() > MAX_TAGS {
        return Err(Error::InvalidName(format!(
            "the tags are over the limit of {MAX_TAGS} at once: give them in parts"
        )));
    }
    tags.iter().map(|tag| tagged_name(family, tag)).collect()
}

fn tagged_name(family: &str, tag: &str) -> Result<String> {
    let tag = tag.trim();
    let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if tag.is_empty() || !tag.bytes().all(fits) || parse_uuid(tag).is_some() {
        return Err(Error::InvalidName(format!(
            "{tag:?} cannot be a tag: use letters, digits, dots, dashes and underscores, and no UUID"
        )));
    }
    parse_name(&format!("{family}:{tag}"))
}

/// E2B's clients need a build's ID in this form, and every template is a build to them.
pub fn as_uuid(id: &Id) -> String {
    let digits = format!("{:0<32}", id.as_str());
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]).join("-")
}

pub fn parse_uuid(text: &str) -> Option<Id> {
    let is_uuid = text.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    let digits = is_uuid.then(|| text.replace('-', "").to_ascii_lowercase())?;
    digits.strip_suffix(PADDING).unwrap_or(&digits).to_owned().try_into().ok()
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

    #[test]
    fn a_tag_follows_the_last_colon() {
        assert_eq!(split_name("host:5000/app:v1"), ("host:5000/app", "v1"));
        assert_eq!(split_name("host:5000/app"), ("host:5000/app", "default"));
        assert_eq!(tagged_name("app", "Default").unwrap(), "app");
        assert!(
            ["", "a:b", "a/b", &as_uuid(&Id::random())].iter().all(|tag| tagged_name("app", tag).is_err())
        );
    }

    #[test]
    fn an_id_survives_being_a_uuid() {
        let id = Id::random();
        assert_eq!(parse_uuid(&as_uuid(&id).to_uppercase()), Some(id));
        assert_eq!(parse_uuid("my-app"), None);
    }
}
