//! A value of a Compose file with its line, and the forms in which the format lets it be written.

use std::collections::BTreeMap;
use std::str::FromStr;

use aenv_api_types::units;
use jiff::SignedDuration;

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Node {
    pub(crate) line: usize,
    pub(crate) content: Content,
}

/// Numbers and flags stay text until a key says what they are, because a variable may stand for any of them.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Content {
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

/// The keys of a mapping that have not been read yet.
#[derive(Default)]
pub(crate) struct Fields<'a>(Vec<&'a (Node, Node)>);

impl Node {
    pub(crate) fn error(&self, message: impl ToString) -> Error {
        Error::at(self.line, message)
    }

    pub(crate) fn unsupported(&self, what: &str) -> Error {
        self.error(format!("aenv does not support {what}: leave it out, or check its spelling"))
    }

    /// Returns the bytes that it takes in memory, and its levels.
    pub(crate) fn measure(&self) -> (usize, usize) {
        let add = |(size, height): (usize, usize), child: &Self| {
            let (more, levels) = child.measure();
            (size + more, height.max(levels + 1))
        };
        let own = (size_of::<Self>(), 0);
        match &self.content {
            Content::Null => own,
            Content::Text(text) => (own.0 + text.len(), 0),
            Content::List(items) => items.iter().fold(own, add),
            Content::Map(entries) => entries.iter().flat_map(|(key, value)| [key, value]).fold(own, add),
        }
    }

    pub(crate) fn is_map(&self) -> bool {
        matches!(self.content, Content::Map(_))
    }

    pub(crate) fn text(&self) -> Result<&str> {
        match &self.content {
            Content::Text(text) => Ok(text),
            _ => {
                Err(self
                    .error("a single value belongs here: if it has a colon and a blank, put it in quotes"))
            }
        }
    }

    pub(crate) fn string(&self) -> Result<String> {
        self.text().map(Into::into)
    }

    pub(crate) fn flag(&self) -> Result<bool> {
        match self.text()?.to_ascii_lowercase().as_str() {
            "true" | "yes" | "y" | "on" => Ok(true),
            "false" | "no" | "n" | "off" => Ok(false),
            other => Err(self.error(format!("{other:?} is neither true nor false: write one of those"))),
        }
    }

    pub(crate) fn number<T: FromStr>(&self) -> Result<T> {
        let text = self.text()?;
        text.trim()
            .parse()
            .map_err(|_| self.error(format!("{text:?} is no number that fits here: correct it")))
    }

    pub(crate) fn bytes(&self) -> Result<u64> {
        units::bytes(self.text()?).map_err(|remedy| self.error(format!("this is no size: {remedy}")))
    }

    pub(crate) fn nanoseconds(&self) -> Result<u64> {
        let time = self
            .text()?
            .trim()
            .parse::<SignedDuration>()
            .ok()
            .and_then(|time| time.as_nanos().try_into().ok());
        time.ok_or_else(|| self.error("this is no length of time: write one like 500ms, 10s or 1m30s"))
    }

    /// A single value counts as a list of one.
    pub(crate) fn items(&self) -> Result<&[Self]> {
        match &self.content {
            Content::Null => Ok(&[]),
            Content::Text(_) => Ok(std::slice::from_ref(self)),
            Content::List(items) => Ok(items),
            Content::Map(_) => Err(self.error("a list belongs here: start each item with a dash")),
        }
    }

    pub(crate) fn strings(&self) -> Result<Vec<String>> {
        self.items()?.iter().map(Self::string).collect()
    }

    /// A list of words, or a line that is split as a shell would split it.
    pub(crate) fn words(&self) -> Result<Vec<String>> {
        let Content::Text(line) = &self.content else { return self.strings() };
        // Compose knows no comments here, so a word may start with `#`. No YAML text holds the stand-in.
        let words = shlex::split(&line.replace('#', "\0"))
            .ok_or_else(|| self.error("a quote is left open: close it"))?;
        Ok(words.iter().map(|word| word.replace('\0', "#")).collect())
    }

    pub(crate) fn entries(&self) -> Result<&[(Self, Self)]> {
        match &self.content {
            Content::Null => Ok(&[]),
            Content::Map(entries) => Ok(entries),
            _ => Err(self.error("keys and values belong here: write each as `key: value`")),
        }
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Self> {
        self.entries().ok()?.iter().find(|(key, _)| key.text() == Ok(name)).map(|(_, value)| value)
    }

    pub(crate) fn fields(&self) -> Result<Fields<'_>> {
        Ok(Fields(self.entries()?.iter().collect()))
    }

    /// A mapping, or a list of `NAME=VALUE`. A name may come without a value.
    pub(crate) fn pairs(&self) -> Result<Vec<(String, Option<String>)>> {
        if let Content::Map(entries) = &self.content {
            let value = |node: &Self| (node.content != Content::Null).then(|| node.string()).transpose();
            return entries.iter().map(|(name, node)| Ok((name.string()?, value(node)?))).collect();
        }
        let split = |item: String| {
            item.split_once('=')
                .map_or((item.clone(), None), |(name, value)| (name.into(), Some(value.into())))
        };
        Ok(self.strings()?.into_iter().map(split).collect())
    }

    /// Like [`Self::pairs`], with the empty text for a missing value.
    pub(crate) fn dictionary(&self) -> Result<BTreeMap<String, String>> {
        Ok(self.pairs()?.into_iter().map(|(name, value)| (name, value.unwrap_or_default())).collect())
    }

    /// A list of names, or a mapping from each name to its options.
    pub(crate) fn named(&self) -> Result<Vec<(&Self, Fields<'_>)>> {
        match &self.content {
            Content::Map(entries) => {
                entries.iter().map(|(name, options)| Ok((name, options.fields()?))).collect()
            }
            _ => Ok(self.items()?.iter().map(|name| (name, Fields::default())).collect()),
        }
    }
}

impl<'a> Fields<'a> {
    /// A key with no value counts as left out.
    pub(crate) fn take(&mut self, name: &str) -> Option<&'a Node> {
        let index = self.0.iter().position(|(key, _)| key.text() == Ok(name))?;
        Some(&self.0.remove(index).1).filter(|value| value.content != Content::Null)
    }

    pub(crate) fn read<T>(
        &mut self,
        name: &str,
        how: impl FnOnce(&'a Node) -> Result<T>,
    ) -> Result<Option<T>> {
        self.take(name).map(how).transpose()
    }

    pub(crate) fn ignore(&mut self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.take(name));
    }

    /// Accepts a key only with a value that means what aenv does anyway.
    pub(crate) fn only(&mut self, name: &str, usual: &[&str]) -> Result<()> {
        match self.take(name) {
            Some(value) if !usual.contains(&&*value.text()?.to_ascii_lowercase()) => {
                Err(value.unsupported(&format!("`{name}: {}`", value.text()?)))
            }
            _ => Ok(()),
        }
    }

    /// Reads a section that declares things by name.
    pub(crate) fn declared<T>(
        &mut self,
        section: &str,
        how: fn(&Node, &mut Self) -> Result<T>,
    ) -> Result<BTreeMap<&'a str, T>> {
        let mut all = BTreeMap::new();
        for (name, mut fields) in self.read(section, Node::named)?.unwrap_or_default() {
            all.insert(name.text()?, how(name, &mut fields)?);
            fields.finish()?;
        }
        Ok(all)
    }

    /// Refuses the first key that is left. Extensions, which start with `x-`, mean nothing to Compose either.
    pub(crate) fn finish(self) -> Result<()> {
        match self.0.iter().find(|(key, _)| !key.text().is_ok_and(|name| name.starts_with("x-"))) {
            Some((key, _)) => Err(key.unsupported(&format!("the key `{}` here", key.text()?))),
            None => Ok(()),
        }
    }
}
