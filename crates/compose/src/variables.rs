//! Compose's variables: `$NAME`, `${NAME}`, the forms with `-`, `+` and `?`, and `$$` for a dollar sign.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;

use crate::{Error, Host, Result, dotenv};

/// The most that variables and aliases may add up to.
const MAX_EXPANSION: usize = 16 << 20;
const MAX_NESTING: usize = 16;

/// Gives the variables that the lines above have set, in a file of variables.
pub(crate) type Earlier<'a> = &'a dyn Fn(&str) -> Option<String>;
type Expanded<T> = std::result::Result<T, String>;

pub(crate) struct Variables<'a> {
    host: &'a dyn Host,
    from_dotenv: BTreeMap<String, String>,
    unset: RefCell<BTreeSet<String>>,
    spent: Cell<usize>,
}

impl<'a> Variables<'a> {
    /// The environment wins over `.env`.
    pub(crate) fn of(host: &'a dyn Host) -> Result<Self> {
        let mut this =
            Self { host, from_dotenv: BTreeMap::new(), unset: RefCell::default(), spent: Cell::new(0) };
        this.from_dotenv = this.read_file(".env", false, 1)?;
        Ok(this)
    }

    /// `line` is where the Compose file names it.
    pub(crate) fn read_file(
        &self,
        path: &str,
        is_required: bool,
        line: usize,
    ) -> Result<BTreeMap<String, String>> {
        match self.host.read(path) {
            Ok(text) => {
                self.spend(text.len()).map_err(|why| Error::at(line, why))?;
                dotenv::parse(&text, self).map_err(|error| Error { file: Some(path.into()), ..error })
            }
            // A directory called `.env` is usually a virtual environment of Python's.
            Err(error)
                if !is_required && matches!(error.kind(), ErrorKind::NotFound | ErrorKind::IsADirectory) =>
            {
                Ok(BTreeMap::new())
            }
            Err(error) => Err(Error::at(line, format!("cannot read {path}: {error}"))),
        }
    }

    pub(crate) fn get(&self, name: &str) -> Option<String> {
        self.host.variable(name).or_else(|| self.from_dotenv.get(name).cloned())
    }

    /// Gives a name that comes without a value the one that it has here. If it has none, it stays without.
    pub(crate) fn fill_in(
        &self,
        pairs: Vec<(String, Option<String>)>,
        line: usize,
    ) -> Result<Vec<(String, Option<String>)>> {
        let fill = |(name, value): (String, Option<String>)| {
            let value = value.or_else(|| self.get(&name));
            self.spend(value.as_ref().map_or(0, String::len))
                .map(|()| (name, value))
                .map_err(|why| Error::at(line, why))
        };
        pairs.into_iter().map(fill).collect()
    }

    pub(crate) fn unset(&self) -> BTreeSet<String> {
        self.unset.take()
    }

    pub(crate) fn spend(&self, bytes: usize) -> Expanded<()> {
        self.spent.set(self.spent.get() + bytes);
        match self.spent.get() > MAX_EXPANSION {
            true => Err("variables and aliases expand past the limit of 16 MiB: repeat less".into()),
            false => Ok(()),
        }
    }

    pub(crate) fn expand(&self, mut text: &str, earlier: Earlier<'_>) -> Expanded<String> {
        self.expand_from(&mut text, earlier, 0, true)
    }

    /// Within braces, stops after the one that closes them. A part that is not `used` is only skipped.
    fn expand_from(
        &self,
        rest: &mut &str,
        earlier: Earlier<'_>,
        nesting: usize,
        is_used: bool,
    ) -> Expanded<String> {
        if nesting > MAX_NESTING {
            return Err(format!("variables are nested over the limit of {MAX_NESTING} levels: flatten them"));
        }
        let (mut output, mut open_braces) = (String::new(), 0usize);
        while let Some(character) = rest.chars().next() {
            *rest = &rest[character.len_utf8()..];
            match character {
                '}' if nesting > 0 && open_braces == 0 => return Ok(output),
                '$' if skip(rest, "$") => output.push('$'),
                '$' if skip(rest, "{") => output += &self.braced(rest, earlier, nesting, is_used)?,
                '$' if starts_name(rest) => {
                    let name = take_name(rest);
                    output += &self.or_empty(name, self.find(name, earlier)?, is_used);
                }
                _ => {
                    open_braces = (open_braces + usize::from(character == '{'))
                        .saturating_sub(usize::from(character == '}'));
                    output.push(character);
                }
            }
        }
        if nesting > 0 { Err("a `${` is left open: close it with `}`".into()) } else { Ok(output) }
    }

    fn braced(
        &self,
        rest: &mut &str,
        earlier: Earlier<'_>,
        nesting: usize,
        is_used: bool,
    ) -> Expanded<String> {
        const MALFORMED: &str =
            "a `${` starts no variable: write `${NAME}` or `${NAME:-default}`, or `$$` for a dollar sign";
        let name = starts_name(rest).then(|| take_name(rest)).ok_or(MALFORMED)?;
        let value = self.find(name, earlier)?;
        if skip(rest, "}") {
            return Ok(self.or_empty(name, value, is_used));
        }
        let must_be_filled = skip(rest, ":");
        let value = value.filter(|value| !(must_be_filled && value.is_empty()));
        let operator = ["-", "+", "?"].into_iter().find(|operator| skip(rest, operator)).ok_or(MALFORMED)?;
        let word =
            self.expand_from(rest, earlier, nesting + 1, is_used && value.is_some() == (operator == "+"))?;
        match (operator, value) {
            ("?", None) if is_used => {
                Err(format!("the variable {name} must be set, in the environment or in .env: {word}"))
            }
            ("+", None) => Ok(String::new()),
            ("+", Some(_)) | (_, None) => Ok(word),
            (_, Some(value)) => Ok(value),
        }
    }

    fn find(&self, name: &str, earlier: Earlier<'_>) -> Expanded<Option<String>> {
        let value = self.get(name).or_else(|| earlier(name));
        self.spend(value.as_ref().map_or(0, String::len)).map(|()| value)
    }

    fn or_empty(&self, name: &str, value: Option<String>, is_used: bool) -> String {
        if value.is_none() && is_used {
            self.unset.borrow_mut().insert(name.into());
        }
        value.unwrap_or_default()
    }
}

pub(crate) fn skip(rest: &mut &str, prefix: &str) -> bool {
    rest.strip_prefix(prefix).map(|after| *rest = after).is_some()
}

fn starts_name(text: &str) -> bool {
    text.starts_with(|it: char| it.is_ascii_alphabetic() || it == '_')
}

fn take_name<'a>(rest: &mut &'a str) -> &'a str {
    let name;
    (name, *rest) =
        rest.split_at(rest.find(|it: char| !it.is_ascii_alphanumeric() && it != '_').unwrap_or(rest.len()));
    name
}
