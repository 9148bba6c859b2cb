//! Reads `config.toml`. Each value is checked as it is parsed, so that an error can name its line.

use std::path::Path;

use aenv_catalog::PostgresUrl;
use aenv_client::local::read_text;
use anyhow::{Result, anyhow};
use clap::ValueEnum;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::{ServeFlags, values};

pub(super) fn read(path: &Path) -> Result<ServeFlags> {
    let text = if path.exists() { read_text(path)? } else { String::new() };
    toml::from_str(&text).map_err(|error| {
        let before = &text[..error.span().map_or(0, |span| span.start)];
        // The value is not quoted, because it may hold a password.
        let key = before
            .rsplit('\n')
            .next()
            .and_then(|line| line.split_once('='))
            .map(|(key, _)| format!(", {}", key.trim()));
        let line = 1 + before.matches('\n').count();
        anyhow!("{}, line {line}{}: {}", path.display(), key.unwrap_or_default(), error.message())
    })
}

/// A size or a time may be written as a bare number.
#[derive(Deserialize)]
#[serde(untagged, expecting = "write text in quotes, or a number")]
enum Scalar {
    Text(String),
    Whole(u64),
}

macro_rules! checked {
    ($($name:ident: $check:expr;)*) => {$(
        pub(super) fn $name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
            let text = match Scalar::deserialize(deserializer)? {
                Scalar::Text(text) => text,
                Scalar::Whole(number) => number.to_string(),
            };
            let check: fn(&str) -> Result<()> = $check;
            check(&text).map(|()| Some(text)).map_err(D::Error::custom)
        }
    )*};
}

checked! {
    listen: |text| values::address(text).map(drop);
    size: |text| values::size("it", Some(text.into())).map(drop);
    rate: |text| values::rate("it", text).map(drop);
    time: |text| values::time("it", text).map(drop);
    domain: |text| values::domain(text).map(drop);
    catalog: |text| unless_blank(text, |text| Ok(text.parse::<PostgresUrl>()?));
    advertise: |text| unless_blank(text, |text| values::authority(text, text.contains("https:")));
    lease: |text| unless_blank(text, values::lease);
}

fn unless_blank<T>(text: &str, check: fn(&str) -> Result<T>) -> Result<()> {
    if text.trim().is_empty() { Ok(()) } else { check(text).map(drop) }
}

pub(super) fn mirrors<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    each(deserializer, values::mirror)
}

pub(super) fn ranges<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    each(deserializer, values::range)
}

fn each<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    check: fn(&str) -> Result<T>,
) -> Result<Option<Vec<String>>, D::Error> {
    // The usual error would quote a mirror's password.
    let list = Vec::<String>::deserialize(deserializer)
        .map_err(|_| D::Error::custom("write a list of texts, in brackets"))?;
    list.iter().try_for_each(|text| check(text).map(drop)).map_err(D::Error::custom)?;
    Ok(Some(list))
}

pub(super) fn choice<'de, D: Deserializer<'de>, T: ValueEnum>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    let text = String::deserialize(deserializer)?;
    let allowed: Vec<_> = T::value_variants().iter().map(name_of).collect();
    let unknown = |_| D::Error::custom(format!("{text:?} is unknown: use one of {}", allowed.join(", ")));
    T::from_str(text.trim(), true).map(Some).map_err(unknown)
}

fn name_of(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
