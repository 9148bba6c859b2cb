//! Who a request acts as, from the image's own `/etc/passwd` and `/etc/group` if it has them.

use std::path::{Path, PathBuf};

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::control::Identity;
use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::rpc::{Error, Result};

#[derive(Debug, PartialEq)]
pub(crate) struct Account {
    pub(crate) name: String,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) groups: Vec<u32>,
    pub(crate) home: PathBuf,
}

impl Account {
    pub(crate) fn ids(&self) -> (u32, u32) {
        (self.uid, self.gid)
    }
}

pub(crate) struct Accounts {
    passwd: String,
    group: String,
}

impl Accounts {
    pub(crate) fn load() -> Self {
        let read = |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
        Self {
            passwd: read("/etc/passwd") + "\nroot:x:0:0::/root:",
            group: read("/etc/group") + "\nroot:x:0:",
        }
    }

    /// Finds `user` or `user:group`. Either may be a number, which needs no entry.
    pub(crate) fn find(&self, wanted: &str) -> Option<Account> {
        let (user, group) =
            wanted.split_once(':').map_or((wanted, None), |(user, group)| (user, Some(group)));
        let mut account = match lookup(&self.passwd, user).as_deref() {
            Some([name, _, uid, gid, _, home, ..]) => Account {
                name: (*name).into(),
                uid: id(uid)?,
                gid: id(gid)?,
                groups: Vec::new(),
                home: Path::new("/").join(home),
            },
            _ => Account { name: user.into(), uid: id(user)?, gid: 0, groups: Vec::new(), home: "/".into() },
        };
        if let Some(group) = group {
            account.gid = self.group_number(group)?;
        } else {
            let is_member = |entry: &Vec<&str>| entry[3].split(',').any(|member| member == account.name);
            account.groups =
                entries(&self.group).filter(is_member).filter_map(|entry| id(entry[2])).collect();
        }
        account.groups.insert(0, account.gid);
        Some(account)
    }

    /// The lowest number from 1000 on that is neither a user's nor a group's.
    pub(crate) fn free_number(&self) -> Option<u32> {
        let is_free = |number: &u32| {
            [&self.passwd, &self.group].iter().all(|file| lookup(file, &number.to_string()).is_none())
        };
        (1000..60_000).find(is_free)
    }

    pub(crate) fn group_number(&self, group: &str) -> Option<u32> {
        id(group).or_else(|| id(lookup(&self.group, group)?[2]))
    }

    pub(crate) fn user_name(&self, uid: u32) -> String {
        lookup(&self.passwd, &uid.to_string()).map_or(uid.to_string(), |entry| entry[0].into())
    }

    pub(crate) fn group_name(&self, gid: u32) -> String {
        lookup(&self.group, &gid.to_string()).map_or(gid.to_string(), |entry| entry[0].into())
    }
}

/// To `setuid` and `chown`, the largest number means "unchanged".
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

fn entries(file: &str) -> impl Iterator<Item = Vec<&str>> {
    file.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|fields| fields.len() >= 4)
}

/// The first entry with this name or number.
fn lookup<'a>(file: &'a str, key: &str) -> Option<Vec<&'a str>> {
    entries(file).find(|fields| fields[0] == key || fields[2] == key)
}

/// An account, and the place where its relative work starts.
pub(crate) struct Caller {
    pub(crate) account: Account,
    working_dir: Option<String>,
}

impl Caller {
    /// With no name: the image's user, else root.
    pub(crate) fn named(name: Option<&str>, identity: &Identity) -> Result<Self> {
        let name = name.filter(|name| !name.is_empty()).or(identity.user.as_deref()).unwrap_or("0");
        let unknown = || {
            Error::new(
                Code::Unauthenticated,
                format!("the sandbox has no user {name:?}: see its /etc/passwd"),
            )
        };
        Ok(Self {
            account: Accounts::load().find(name).ok_or_else(unknown)?,
            working_dir: identity.working_dir.clone(),
        })
    }

    /// RPCs name their user as `Authorization: Basic base64("name:")`.
    pub(crate) fn of_rpc(headers: &HeaderMap, identity: &Identity) -> Result<Self> {
        let Some(header) = headers.get(AUTHORIZATION) else { return Self::named(None, identity) };
        let decoded = header
            .as_bytes()
            .strip_prefix(b"Basic ")
            .and_then(|encoded| BASE64_STANDARD.decode(encoded).ok());
        let pair = decoded
            .ok_or_else(|| Error::new(Code::Unauthenticated, "name the user with Basic authorization"))?;
        let pair = String::from_utf8_lossy(&pair);
        Self::named(Some(pair.rsplit_once(':').map_or(&pair, |(name, _)| name)), identity)
    }

    /// An empty path is the image's working directory, else home. Relative paths and `~` start from home.
    pub(crate) fn resolve(&self, path: &str) -> PathBuf {
        let home = &self.account.home;
        let full = match (path, &self.working_dir) {
            ("", Some(working_dir)) => Path::new("/").join(working_dir),
            ("", None) if !home.is_dir() => "/".into(),
            ("~", _) => home.clone(),
            _ => home.join(path.strip_prefix("~/").unwrap_or(path)),
        };
        full.components().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_are_found_as_docker_finds_them() {
        let accounts = Accounts {
            passwd: "broken\r\napp:x:1000:100::/srv:/bin/sh\r\n".into(),
            group: "users:x:100:\r\nwheel:x:10:other,app\r\n".into(),
        };
        let ids = |wanted| accounts.find(wanted).map(|account| (account.uid, account.groups));
        assert_eq!(ids("app"), Some((1000, vec![100, 10])));
        assert_eq!(ids("1000"), ids("app"));
        assert_eq!(ids("app:wheel"), Some((1000, vec![10])));
        assert_eq!(ids("5:6"), Some((5, vec![6])));
        assert_eq!([ids("nobody"), ids("app:nogroup"), ids("4294967295")], [None, None, None]);
    }
}
