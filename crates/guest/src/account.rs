//! Users and groups, read from the image's `/etc/passwd` and `/etc/group` if it has them.

use std::path::{Path, PathBuf};

use crate::os::read_text;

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
        Self {
            passwd: read_text("/etc/passwd") + "\nroot:x:0:0::/root:",
            group: read_text("/etc/group") + "\nroot:x:0:",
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

/// Parses a user or group ID. The largest is refused, because `setuid` and `chown` take it to mean "unchanged".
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
