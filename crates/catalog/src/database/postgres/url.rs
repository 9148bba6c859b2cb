//! A cluster's database, named as for `psql`: by a URL and the `PG*` variables.
//!
//! The database holds tokens. So a setting of libpq's is either honoured or refused, and never ignored.

use std::collections::HashMap;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use aenv_tls::{Trust, Verify};
use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, SslMode};

/// Each parameter, and the variable that gives its default.
const PARAMETERS: [(&str, &str); 16] = [
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("gssencmode", "PGGSSENCMODE"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
];
/// These would make libpq go elsewhere, or be stricter.
const UNSUPPORTED: [&str; 9] = [
    "PGHOSTADDR",
    "PGSERVICE",
    "PGREQUIREAUTH",
    "PGREQUIREPEER",
    "PGREQUIRESSL",
    "PGSSLCERTMODE",
    "PGSSLCRL",
    "PGSSLCRLDIR",
    "PGSSLMINPROTOCOLVERSION",
];
/// With several hosts, one that is silent must leave time for the next.
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// The URL may hold a password, so `Debug` shows only its hosts.
#[derive(Clone)]
pub struct PostgresUrl {
    /// Each is a name, an address or a socket's directory, and a port.
    pub(super) hosts: Vec<(String, u16)>,
    pub(super) connect_timeout: Option<Duration>,
    config: Box<Config>,
    passfile: PathBuf,
    verify: Verify,
    /// With `None`, the system's.
    roots: Option<PathBuf>,
    identity: Option<(PathBuf, PathBuf)>,
}

/// Its message never quotes the URL.
#[derive(Debug, thiserror::Error)]
#[error("the catalog's URL or its PG* variables are wrong: {0}")]
pub struct InvalidUrl(String);

fn invalid(remedy: &str) -> InvalidUrl {
    InvalidUrl(remedy.into())
}

fn malformed() -> InvalidUrl {
    invalid(
        "write one like postgres://USER:PASSWORD@HOST/DATABASE, with any @, / or ? in the password percent-encoded",
    )
}

impl FromStr for PostgresUrl {
    type Err = InvalidUrl;

    fn from_str(text: &str) -> Result<Self, InvalidUrl> {
        Self::parse(text, |name| std::env::var(name).ok())
    }
}

impl std::fmt::Debug for PostgresUrl {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "PostgreSQL at {:?}", self.hosts)
    }
}

impl PostgresUrl {
    pub fn parse(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, InvalidUrl> {
        let variable = |name: &str| variable(name).filter(|value| !value.trim().is_empty());
        if let Some(name) = UNSUPPORTED.iter().find(|name| variable(name).is_some()) {
            return Err(InvalidUrl(format!("{name} is not supported: unset it")));
        }
        let mut given =
            HashMap::from_iter(PARAMETERS.iter().filter_map(|(key, name)| Some((*key, variable(name)?))));
        given.extend(parameters(text.trim())?.into_iter().filter(|(_, value)| !value.is_empty()));
        let given: HashMap<&str, String> = given;
        let choice = |key| given.get(key).map(|value| value.trim().to_ascii_lowercase());
        let home = variable("HOME").map(PathBuf::from).or_else(std::env::home_dir).unwrap_or_default();
        let file = |key, usual| {
            given.get(key).map(PathBuf::from).or(Some(home.join(usual)).filter(|it| it.exists()))
        };

        let roots = file("sslrootcert", ".postgresql/root.crt");
        let wants_system = choice("sslrootcert").as_deref() == Some("system");
        // With a root to verify against, libpq verifies in every mode.
        let implied = if roots.is_some() { Verify::Authority } else { Verify::Nothing };
        let (mode, verify) = match choice("sslmode").as_deref() {
            None if wants_system => (SslMode::Require, Verify::AuthorityAndName),
            Some("verify-full") => (SslMode::Require, Verify::AuthorityAndName),
            _ if wants_system => return Err(invalid("sslrootcert=system needs sslmode=verify-full")),
            Some("verify-ca") if roots.is_none() => {
                return Err(invalid("sslmode=verify-ca needs sslrootcert"));
            }
            Some("verify-ca" | "require") => (SslMode::Require, implied),
            None | Some("prefer" | "allow") => (SslMode::Prefer, implied),
            Some("disable") => (SslMode::Disable, Verify::Nothing),
            Some(_) => return Err(invalid("sslmode is disable, prefer, require, verify-ca or verify-full")),
        };
        if mode == SslMode::Require && home.join(".postgresql/root.crl").exists() {
            return Err(invalid("revocation lists are not supported: move ~/.postgresql/root.crl away"));
        }
        if !matches!(choice("gssencmode").as_deref(), None | Some("disable" | "prefer")) {
            return Err(invalid("GSSAPI is not supported: leave gssencmode out"));
        }
        if !matches!(choice("target_session_attrs").as_deref(), None | Some("any" | "read-write" | "primary"))
        {
            return Err(invalid("aenv needs the primary: leave target_session_attrs out"));
        }

        let mut config = Config::new();
        config.ssl_mode(mode).channel_binding(match choice("channel_binding").as_deref() {
            None | Some("prefer") => ChannelBinding::Prefer,
            Some("require") => ChannelBinding::Require,
            Some("disable") => ChannelBinding::Disable,
            Some(_) => return Err(invalid("channel_binding is disable, prefer or require")),
        });
        let user = given.get("user").cloned().or_else(|| variable("USER")).unwrap_or("root".into());
        config.dbname(given.get("dbname").unwrap_or(&user)).user(user);
        config.application_name(given.get("application_name").map_or("aenv", String::as_str));
        given.get("password").into_iter().for_each(|password| _ = config.password(password));
        given.get("options").into_iter().for_each(|options| _ = config.options(options));

        let hosts = hosts(given.get("host").map_or("", String::as_str), &choice("port").unwrap_or_default())?;
        let seconds = choice("connect_timeout")
            .map(|text| text.parse().map_err(|_| invalid("connect_timeout is in seconds")));
        let asked = seconds.transpose()?.filter(|seconds| *seconds > 0).map(Duration::from_secs);
        let key = || given.get("sslkey").map_or(home.join(".postgresql/postgresql.key"), Into::into);
        Ok(Self {
            connect_timeout: asked.or((hosts.len() > 1).then_some(DEFAULT_CONNECT_TIMEOUT)),
            identity: file("sslcert", ".postgresql/postgresql.crt").map(|certificate| (certificate, key())),
            passfile: given.get("passfile").map_or(home.join(".pgpass"), Into::into),
            roots: roots.filter(|_| !wants_system),
            config: config.into(),
            hosts,
            verify,
        })
    }

    /// The files are read for each connection, so that they can be replaced while the server runs.
    pub(super) fn tls(&self) -> std::io::Result<aenv_tls::ClientConfig> {
        let mut trust = Trust::default();
        trust.verify = self.verify;
        match &self.roots {
            _ if self.verify == Verify::Nothing => {}
            Some(file) => trust.add_roots(file)?,
            None => trust.add_system_roots(),
        }
        self.identity.iter().try_for_each(|(certificate, key)| trust.set_identity(certificate, key))?;
        trust.into_config()
    }

    pub(super) fn config_for(&self, (host, port): &(String, u16)) -> Config {
        let mut config = Config::clone(&self.config);
        let is_socket = host.starts_with('/');
        if is_socket {
            config.ssl_mode(SslMode::Disable);
        }
        if config.get_password().is_none() {
            let (database, user) =
                (config.get_dbname().unwrap_or_default(), config.get_user().unwrap_or_default());
            let wanted = [if is_socket { "localhost" } else { host }, &port.to_string(), database, user];
            let saved = saved_password(&std::fs::read_to_string(&self.passfile).unwrap_or_default(), wanted);
            saved.into_iter().for_each(|password| _ = config.password(password));
        }
        config
    }
}

/// Reads `postgres://USER:PASSWORD@HOST:PORT,HOST:PORT/DATABASE?NAME=VALUE&…`, in which every part may be left out.
fn parameters(url: &str) -> Result<Vec<(&'static str, String)>, InvalidUrl> {
    let decode =
        |text: &str| percent_decode_str(text).decode_utf8().map(String::from).map_err(|_| malformed());
    let is_ours =
        |(scheme, _): &(&str, _)| ["postgres", "postgresql"].iter().any(|it| it.eq_ignore_ascii_case(scheme));
    let (_, rest) = url.split_once("://").filter(is_ours).ok_or_else(malformed)?;
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    let (login, places) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    if database.contains('@') {
        return Err(malformed());
    }
    let split =
        |place| str::rsplit_once(place, ':').filter(|(_, port)| !port.contains(']')).unwrap_or((place, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = places.split(',').map(split).unzip();
    let ports = if ports.concat().is_empty() { String::new() } else { ports.join(",") };
    let parts = [
        ("user", user),
        ("password", password),
        ("dbname", database),
        ("host", &hosts.join(",")),
        ("port", &ports),
    ];
    let mut found =
        parts.into_iter().map(|(key, value)| Ok((key, decode(value)?))).collect::<Result<Vec<_>, _>>()?;
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').ok_or_else(malformed)?;
        let Some((key, _)) = PARAMETERS.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)) else {
            let known = PARAMETERS.map(|(key, _)| key).join(", ");
            return Err(InvalidUrl(format!("a parameter is not supported: use only {known}")));
        };
        found.push((*key, decode(value)?));
    }
    Ok(found)
}

/// Pairs up two lists. One port serves all hosts.
fn hosts(hosts: &str, ports: &str) -> Result<Vec<(String, u16)>, InvalidUrl> {
    let ports =
        Vec::from_iter(ports.split(',').map(|port| if port.is_empty() { "5432" } else { port.trim() }));
    let hosts = Vec::from_iter(hosts.split(',').map(|host| host.trim().trim_matches(['[', ']'])));
    if ![1, hosts.len()].contains(&ports.len()) {
        return Err(invalid("give one port, or one for each host"));
    }
    let pair = |(host, port): (&str, &&str)| {
        Ok((
            if host.is_empty() { "/var/run/postgresql" } else { host }.into(),
            port.parse().map_err(|_| malformed())?,
        ))
    };
    hosts.into_iter().zip(ports.iter().cycle()).map(pair).collect()
}

/// Finds the first line of a `.pgpass` that fits. Each is `HOST:PORT:DATABASE:USER:PASSWORD`.
fn saved_password(file: &str, wanted: [&str; 4]) -> Option<String> {
    file.trim_start_matches('\u{FEFF}').lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let (mut fields, mut characters) = (vec![String::new()], line.chars());
        while let Some(character) = characters.next() {
            match character {
                ':' => fields.push(String::new()),
                '\\' => fields.last_mut()?.extend(characters.next()),
                _ => fields.last_mut()?.push(character),
            }
        }
        let fits = fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
        fields.into_iter().nth(4).filter(|_| fits)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str, variables: &[(&str, &str)]) -> Result<PostgresUrl, InvalidUrl> {
        let variables = [variables, &[("HOME", "/nowhere")]].concat();
        PostgresUrl::parse(url, |name| variables.iter().find(|it| it.0 == name).map(|it| it.1.into()))
    }

    #[test]
    fn the_url_wins_over_variables_and_may_have_several_hosts() {
        let variables = [("PGPORT", "6432"), ("PGUSER", "other"), ("PGPASSWORD", "saved")];
        let url = parse(" PostgreSQL://me@a:1,[::1],%2Frun/db\r\n", &variables).unwrap();
        assert_eq!(url.hosts, [("a".into(), 1), ("::1".into(), 5432), ("/run".into(), 5432)]);
        assert_eq!((url.config.get_user(), url.config.get_password()), (Some("me"), Some(&b"saved"[..])));
        assert_eq!(
            parse("postgres://a,b", &variables).unwrap().hosts,
            [("a".into(), 6432), ("b".into(), 6432)]
        );
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_without_the_password() {
        for (query, variable) in [
            ("", ("PGSSLMODE", "verify_full")),
            ("", ("PGSSLCRL", "list")),
            ("sslmode=requir", ("", "")),
            ("ssl_mode=require", ("", "")),
            ("sslmode=verify-ca", ("", "")),
            ("sslmode=require&sslrootcert=system", ("", "")),
            ("gssencmode=require", ("", "")),
            ("secret@db", ("", "")),
        ] {
            let refusal = parse(&format!("postgres://me:secret@db/aenv?{query}"), &[variable]).unwrap_err();
            assert!(!refusal.to_string().contains("secret"));
        }
    }

    #[test]
    fn the_first_line_of_a_password_file_that_fits_counts() {
        let file = "\u{FEFF}# why\r\ndb:1:*:*:other\r\n*:5432:aenv:me:a\\:b\\\\\r\n*:*:*:*:last";
        assert_eq!(saved_password(file, ["db", "5432", "aenv", "me"]).unwrap(), "a:b\\");
    }
}
