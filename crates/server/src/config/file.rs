//! Reads `config.toml`. An error names its line. Every value is checked, even one that a flag overrides.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::path::PathBuf;

use aenv_client::local::read_text;
use anyhow::{Result, anyhow, bail};
use clap::ValueEnum;
use serde::de::DeserializeOwned;
use toml::{Spanned, Value};

pub(super) struct File {
    path: PathBuf,
    text: String,
    /// Indexed by the setting's name, with dashes where the file has underscores.
    values: HashMap<String, Spanned<Value>>,
}

impl File {
    /// `names` are the settings that exist. A missing file is read as an empty one.
    pub(super) fn read(path: PathBuf, names: &[&str]) -> Result<Self> {
        let text = if path.exists() { read_text(&path)? } else { String::new() };
        let mut file = Self { path, text, values: HashMap::new() };
        let table: BTreeMap<Spanned<String>, Spanned<Value>> = toml::from_str(&file.text)
            .map_err(|error| file.mistake(error.span().map_or(0, |span| span.start), error.message()))?;
        for (key, value) in table {
            let name = key.get_ref().replace('_', "-");
            let mistake = if !names.contains(&name.as_str()) {
                format!("unknown field `{}`, expected one of `{}`", key.get_ref(), names.join("`, `"))
            } else if file.values.insert(name.clone(), value).is_some() {
                format!("duplicate field `{name}`")
            } else {
                continue;
            };
            return Err(file.mistake(key.span().start, mistake));
        }
        Ok(file)
    }

    /// Reads a value that needs no more parsing, such as a count or a path.
    pub(super) fn plain<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.get(name, |value| T::deserialize(value.clone()).map_err(|error| anyhow!("{}", error.message())))
    }

    pub(super) fn choice<T: ValueEnum>(&self, name: &str) -> Result<Option<T>> {
        let allowed = T::value_variants().iter().filter_map(T::to_possible_value);
        let allowed = allowed.map(|value| value.get_name().to_owned()).collect::<Vec<_>>().join(", ");
        self.text(name, None, |_, text| {
            T::from_str(text.trim(), true).map_err(|_| anyhow!("{text:?} is unknown: use one of {allowed}"))
        })
    }

    /// Parses `flag`, or else the file's text or bare number. `parse` also gets what to call the setting in an error.
    pub(super) fn text<T>(
        &self,
        name: &str,
        flag: Option<String>,
        parse: impl Fn(&str, &str) -> Result<T>,
    ) -> Result<Option<T>> {
        let own = self.get(name, |value| match value {
            Value::String(text) => parse("it", text),
            Value::Integer(number @ 0..) => parse("it", &number.to_string()),
            _ => bail!("write text in quotes, or a number"),
        })?;
        Ok(flag.map(|text| parse(name, &text)).transpose()?.or(own))
    }

    /// Returns `flag`, or else the file's text, which must pass `check`. Blank text counts as none, because a
    /// container's unset setting is often an empty variable.
    pub(super) fn unless_blank<T>(
        &self,
        name: &str,
        flag: Option<String>,
        check: fn(&str) -> Result<T>,
    ) -> Result<Option<String>> {
        let own = self.text(name, None, |_, text| {
            if text.trim().is_empty() { Ok(text.into()) } else { check(text).map(|_| text.into()) }
        })?;
        Ok(flag.or(own).filter(|text| !text.trim().is_empty()))
    }

    /// Parses the items of `flag`, or else those of the file's list.
    pub(super) fn list<T>(
        &self,
        name: &str,
        flag: Option<Vec<String>>,
        parse: fn(&str) -> Result<T>,
    ) -> Result<Vec<T>> {
        let parse_all = |texts: Vec<String>| texts.iter().map(|text| parse(text)).collect::<Result<Vec<T>>>();
        // The usual error would quote a mirror's password.
        let no_list = |_| anyhow!("write a list of texts, in brackets");
        let own = self.get(name, |value| parse_all(value.clone().try_into().map_err(no_list)?))?;
        flag.map_or(Ok(own.unwrap_or_default()), parse_all)
    }

    fn get<T>(&self, name: &str, parse: impl Fn(&Value) -> Result<T>) -> Result<Option<T>> {
        let Some(value) = self.values.get(name) else { return Ok(None) };
        parse(value.get_ref()).map(Some).map_err(|error| self.mistake(value.span().start, error))
    }

    /// Names the line and the key at `offset`. The value is not quoted, because it may hold a password.
    fn mistake(&self, offset: usize, message: impl Display) -> anyhow::Error {
        let before = &self.text[..offset];
        let assignment = before.rsplit('\n').next().and_then(|line| line.split_once('='));
        let key = assignment.map(|(key, _)| format!(", {}", key.trim())).unwrap_or_default();
        anyhow!("{}, line {}{key}: {message}", self.path.display(), 1 + before.matches('\n').count())
    }
}
