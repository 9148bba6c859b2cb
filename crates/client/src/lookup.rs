//! Finds sandboxes and templates by a prefix of their IDs.

use anyhow::{Result, bail};
use reqwest::Method;
use serde_json::Value;

use crate::connection::Connection;

const WHOLE_ID: usize = 24;

/// Text that is no ID's prefix is returned unchanged, for the server to refuse.
pub(super) async fn sandbox(server: &Connection, text: &str) -> Result<String> {
    among(server, &["v2", "sandboxes"], text).await
}

pub(super) async fn sandbox_or_ended(server: &Connection, text: &str) -> Result<String> {
    among(server, &["aenv", "v1", "sandboxes"], text).await
}

async fn among(server: &Connection, list: &[&str], text: &str) -> Result<String> {
    let Some(prefix) = as_prefix(text) else { return Ok(text.into()) };
    let request = server.request(Method::GET, list).query(&[("prefix", &prefix)]);
    only(&server.send(request).await?.json::<Vec<Value>>().await?, "sandboxID", &prefix)
}

/// A name takes precedence over a prefix of an ID.
pub(super) async fn template(server: &Connection, text: &str) -> Result<String> {
    let Some(prefix) = as_prefix(text) else { return Ok(text.into()) };
    if server.find_template(text).await?.is_some() {
        return Ok(text.into());
    }
    let request = server.request(Method::GET, &["aenv", "v1", "templates"]).query(&[("prefix", &prefix)]);
    only(&server.send(request).await?.json::<Vec<Value>>().await?, "templateID", &prefix)
}

fn as_prefix(text: &str) -> Option<String> {
    let text = text.trim().to_ascii_lowercase();
    ((1..WHOLE_ID).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(text)
}

fn only(items: &[Value], key: &str, prefix: &str) -> Result<String> {
    let ids: Vec<_> =
        items.iter().filter_map(|item| item[key].as_str()).filter(|id| id.starts_with(prefix)).collect();
    match ids[..] {
        [] => Ok(prefix.into()),
        [id] => Ok(id.into()),
        [first, second, ..] => {
            bail!("{prefix} starts several IDs, such as {first} and {second}: give more of it")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_must_be_unique() {
        let items = ["ab1", "ab2"].map(|id| serde_json::json!({"id": id}));
        assert_eq!(only(&items, "id", "ab2").unwrap(), "ab2");
        assert!(only(&items, "id", "ab").unwrap_err().to_string().contains("ab1 and ab2"));
        assert_eq!(as_prefix(""), None, "nothing must not stand for the only sandbox");
    }
}
