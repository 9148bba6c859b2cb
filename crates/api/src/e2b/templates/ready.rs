//! The clients' built-in ready checks call `ss`, `curl` and `pgrep`, which most images lack. These need no tool.

use aenv_types::Ready;
use axum::http::Uri;

/// What clients wait for after a Dockerfile's `CMD`. That is often a shell, or something else that cannot run alone.
pub(super) const AFTER_CMD: &str = "sleep 20";

pub(super) fn parse(command: &str) -> Ready {
    port(command)
        .or_else(|| url(command))
        .or_else(|| process(command))
        .unwrap_or(Ready::Command(command.into()))
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    text.strip_prefix(start)?.strip_suffix(end)
}

/// Returns one plain shell word, with or without single quotes around it.
fn word(text: &str) -> Option<&str> {
    let word = between(text, "'", "'").unwrap_or(text);
    (!word.contains(['\'', '"', '$', '`', ' '])).then_some(word)
}

fn port(command: &str) -> Option<Ready> {
    let port = between(command, "[ -n \"$(ss -Htuln sport = :", ")\" ]");
    port.or(command.strip_prefix("ss -tuln | grep :"))?.parse().ok().map(Ready::Port)
}

fn url(command: &str) -> Option<Ready> {
    let (url, status) =
        between(command, "curl -s -o /dev/null -w \"%{http_code}\" ", "\"")?.split_once(" | grep -q \"")?;
    let url: Uri = word(url)?.parse().ok()?;
    if url.scheme_str()? != "http" || !["localhost", "127.0.0.1", "0.0.0.0"].contains(&url.host()?) {
        return None;
    }
    let path = format!("/{}", url.path_and_query()?.as_str().trim_start_matches('/'));
    Some(Ready::Http { port: url.port_u16().unwrap_or(80), path, status: status.parse().ok()? })
}

fn process(command: &str) -> Option<Ready> {
    let name = word(between(command, "pgrep ", " > /dev/null")?)?;
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)).then(|| {
        let test = format!("read -r name <$file && case $name in *{name}*) exit 0; esac");
        Ready::Command(format!("for file in /proc/[0-9]*/comm; do {test}; done 2>/dev/null; exit 1"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_known_to_mean_the_same_is_replaced() {
        let curl = |url| format!("curl -s -o /dev/null -w \"%{{http_code}}\" {url} | grep -q \"204\"");
        assert_eq!(parse("[ -n \"$(ss -Htuln sport = :8000)\" ]"), Ready::Port(8000));
        let expected = Ready::Http { port: 81, path: "/up?a=1".into(), status: 204 };
        assert_eq!(parse(&curl("'http://localhost:81/up?a=1'")), expected);
        for command in [curl("https://localhost"), curl("http://db"), "pgrep 'a|b' > /dev/null".into()] {
            assert_eq!(parse(&command), Ready::Command(command.clone()));
        }
    }
}
