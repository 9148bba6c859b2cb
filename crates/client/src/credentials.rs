//! Finding the server and its key.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::connection::Connection;
use crate::local::{GIVEN_KEY_FILE, KEY_FILE, URL_FILE, read_text, variable, write_private};

pub(crate) const DEFAULT_URL: &str = "http://127.0.0.1:8080";

#[derive(Clone, Deserialize)]
pub struct Credentials {
    pub url: String,
    pub api_key: String,
}

/// What one source of settings gives: a server's address, its key, or both.
type Place = (Option<String>, Option<String>);

impl Credentials {
    /// Looks in the `AENV_*` pair, the `E2B_*` pair, what `aenv auth` saved, and the local home, in that order.
    pub fn find(home: &Path) -> Result<Self> {
        let line = |path: PathBuf| read_text(&path).ok().map(|text| text.trim().to_owned());
        let saved = match saved_file().filter(|path| path.exists()) {
            Some(path) => {
                let broken = || format!("{} is malformed: run `aenv auth` again", path.display());
                Some(serde_json::from_str::<Self>(&read_text(&path)?).with_context(broken)?)
            }
            None => None,
        };
        // Without its URL, E2B_API_KEY is a key to E2B's own service.
        let e2b = variable("E2B_API_URL").map(|url| (url, variable("E2B_API_KEY"))).unzip();
        let local_key = line(home.join(GIVEN_KEY_FILE)).or_else(|| line(home.join(KEY_FILE)));
        let (url, key) = choose([
            (variable("AENV_URL"), variable("AENV_API_KEY")),
            (e2b.0, e2b.1.flatten()),
            saved.map(|saved| (saved.url, saved.api_key)).unzip(),
            (line(home.join(URL_FILE)).or(Some(DEFAULT_URL.into())), local_key),
        ]);
        let no_key = || {
            format!(
                "no API key is known for {url}: set AENV_API_KEY, run `aenv auth`, or run as root beside `aenv serve`"
            )
        };
        Ok(Self { api_key: key.with_context(no_key)?, url })
    }

    pub(super) fn connect(&self) -> Result<Connection> {
        Connection::new(&self.url, &self.api_key)
    }

    pub(super) fn exports(&self) -> String {
        let pairs = [
            ("E2B_API_URL", &self.url),
            ("E2B_SANDBOX_URL", &self.url),
            ("E2B_VOLUME_API_URL", &self.url),
            ("E2B_API_KEY", &self.api_key),
        ];
        pairs.map(|(name, value)| format!("export {name}={}", shell_word(value))).join("\n")
    }
}

/// Picks the first address, and the first key that is not known to belong to another server.
fn choose(places: [Place; 4]) -> (String, Option<String>) {
    let url = places.iter().find_map(|(url, _)| url.as_deref().map(normalize)).unwrap_or_default();
    let server = |url: &str| normalize(url).replace("//localhost", "//127.0.0.1");
    let fits = |(its_url, _): &Place| its_url.as_deref().is_none_or(|its| server(its) == server(&url));
    let key = places.into_iter().filter(fits).find_map(|(_, key)| key);
    (url, key)
}

fn normalize(url: &str) -> String {
    let url = url.trim().trim_end_matches('/');
    if url.contains("://") { url.into() } else { format!("http://{url}") }
}

pub(crate) fn shell_word(text: &str) -> String {
    let is_plain =
        text.chars().all(|character| character.is_ascii_alphanumeric() || "_-.:/".contains(character));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

fn saved_file() -> Option<PathBuf> {
    let in_home = || Some(std::env::home_dir()?.join(".config"));
    let config = variable("XDG_CONFIG_HOME").map(PathBuf::from).or_else(in_home)?;
    Some(config.join("aenv/credentials.json"))
}

/// `aenv auth`
pub(super) async fn authenticate(url: &str, api_key: Option<String>) -> Result<()> {
    let api_key = match api_key {
        Some(key) => key,
        None => {
            if std::io::stdin().is_terminal() {
                eprint!("API key: ");
            }
            let line = std::io::stdin().lines().next();
            line.context("no key was given: pass --api-key, or write it to standard input")??
        }
    };
    let credentials = Credentials { url: normalize(url), api_key: api_key.trim().into() };
    credentials.connect()?.get(&["aenv", "v1", "info"]).await?;
    let path = saved_file().context("there is no home directory to save to: set HOME")?;
    let saved = serde_json::json!({"version": 1, "url": credentials.url, "api_key": credentials.api_key});
    write_private(&path, &saved.to_string())?;
    eprintln!("Saved in {}", path.display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_goes_only_to_its_own_server() {
        let with = |url: Option<&str>, key: Option<&str>| {
            let local = (Some("http://127.0.0.1:1".into()), Some("local".into()));
            choose([(url.map(Into::into), key.map(Into::into)), (None, None), (None, None), local])
        };
        assert_eq!(with(None, Some("mine")), ("http://127.0.0.1:1".into(), Some("mine".into())));
        assert_eq!(with(Some("localhost:1/"), None), ("http://localhost:1".into(), Some("local".into())));
        assert_eq!(with(Some("https://elsewhere"), None).1, None);
    }

    #[test]
    fn exports_are_safe_to_eval() {
        assert_eq!(shell_word("a'$(b)"), r"'a'\''$(b)'");
    }
}
