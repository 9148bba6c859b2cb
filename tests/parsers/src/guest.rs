//! What host and guest send each other: control requests and replies, a process's reports, and archives.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use aenv_guest_protocol::archive::Unpacker;
use aenv_guest_protocol::build::{Copy, Operation};
use aenv_guest_protocol::control::{LogEntry, Mount, Usage, Wake};
use aenv_guest_protocol::process::{Event, Report, SendInput, SendSignal, Start, Update};
use aenv_guest_protocol::results::Results;
use tar::EntryType::{Directory, GNULongLink, GNULongName, Link, Regular, Symlink, XHeader};

use crate::{MIB, memory, round_trip, seed, tars};

/// How far below the scratch directory an archive is unpacked.
const DEPTH: usize = 4;

pub fn check(input: &[u8]) -> bool {
    let Some((mode, rest)) = input.split_first() else { return false };
    match mode % 4 {
        0 => reply(rest),
        1 => request(rest),
        _ => archive(&tars::mended(rest)),
    }
}

fn reply(json: &[u8]) -> bool {
    let report = round_trip::<Report>(json);
    if let Some(Report { event: Event::End(exit) }) = &report {
        assert_eq!(exit.shell_status() == 0, exit.exited && exit.exit_code == 0, "{exit:?}");
    }
    report.is_some()
        | round_trip::<Results>(json).is_some()
        | round_trip::<Vec<Usage>>(json).is_some()
        | round_trip::<Vec<LogEntry>>(json).is_some()
}

fn request(json: &[u8]) -> bool {
    round_trip::<Wake>(json).is_some()
        | round_trip::<Mount>(json).is_some()
        | round_trip::<Operation>(json).is_some()
        | round_trip::<Copy>(json).is_some()
        | round_trip::<Start>(json).is_some()
        | round_trip::<SendInput>(json).is_some()
        | round_trip::<SendSignal>(json).is_some()
        | round_trip::<Update>(json).is_some()
}

fn archive(tar: &[u8]) -> bool {
    let Some(named) = names(tar) else { return false };
    let scratch = tempfile::tempdir().unwrap();
    let parent = scratch.path().join("d/".repeat(DEPTH));
    let (root, neighbour) = (parent.join("root"), parent.join("neighbour"));
    fs::create_dir_all(&parent).and_then(|()| fs::write(&neighbour, "whole")).unwrap();
    let before = list_tree(scratch.path());

    let outcome = memory::within(MIB, || Unpacker::untrusted(root.clone()).unpack(tar));

    let (inside, outside): (BTreeMap<_, _>, _) =
        list_tree(scratch.path()).into_iter().partition(|(path, _)| path.starts_with(&root));
    assert_eq!(outside, before, "something outside the root changed");
    assert!(neighbour.metadata().unwrap().nlink() == 1 && !root.is_symlink());
    for (path, (mode, _)) in &inside {
        assert!(named.contains_key(path.strip_prefix(&root).unwrap()), "{path:?} is not the archive's");
        assert_eq!(mode & 0o6000, 0, "{path:?} gives privileges");
    }
    if outcome.is_ok() {
        for (name, content) in named {
            let (_, found) = &inside[&root.join(&name)];
            assert!(content.is_none_or(|content| content == *found), "{name:?} differs");
        }
    }
    outcome.is_ok()
}

/// What `tar` names, with each plain file's content. It is `None` if a faulty unpacker could be led out of the scratch
/// directory, and so harm the machine that runs this.
fn names(tar: &[u8]) -> Option<BTreeMap<PathBuf, Option<Vec<u8>>>> {
    let (mut archive, mut named, mut climbs) = (tar::Archive::new(tar), BTreeMap::new(), 0);
    for mut entry in archive.entries().unwrap().map_while(Result::ok) {
        let path = entry.path().unwrap().into_owned();
        let target = entry.link_name().unwrap().unwrap_or_default().into_owned();
        climbs +=
            path.components().chain(target.components()).filter(|part| *part == Component::ParentDir).count();
        if path.has_root() || target.has_root() || climbs > DEPTH {
            return None;
        }
        let content = entry.header().entry_type().is_file().then(|| {
            let mut content = Vec::new();
            _ = entry.read_to_end(&mut content);
            content
        });
        named.insert(path.components().filter(|part| *part != Component::CurDir).collect(), content);
    }
    Some(named)
}

/// The mode and content of everything below `directory`. Each is made readable first, in case this is not root.
fn list_tree(directory: &Path) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let file = path.symlink_metadata().unwrap();
        if !file.is_symlink() && file.mode() & 0o600 != 0o600 || file.is_dir() && file.mode() & 0o100 == 0 {
            fs::set_permissions(&path, Permissions::from_mode(file.mode() | 0o700)).unwrap();
        }
        if file.is_dir() {
            found.extend(list_tree(&path));
        }
        let content = if file.is_file() { fs::read(&path).unwrap() } else { Vec::new() };
        found.insert(path, (file.mode(), content));
    }
    found
}

pub fn seeds() -> Vec<Vec<u8>> {
    let replies = [
        r#"[{"at":{"secs":1700000000,"nanos":5},"cpu_percent":1.5e1,"memory_used":1,"memory_cached":2,
            "memory_total":3,"disk_used":4,"disk_total":5}]"#,
        r#"[{"at":{"secs":18446744073709551615,"nanos":999999999},"is_warning":true,"message":"a\u00e9\n"}]"#,
        r#"{"event":{"data":{"stderr":"aGVsbG8="}}}"#,
        r#"{"event":{"end":{"exitCode":256,"exited":true,"status":"exit status 256"}}}"#,
        r#"{"event":{"end":{"exitCode":-1,"status":"signal: killed","error":"signal: killed"}}}"#,
    ];
    let wake = format!(
        r#"{{"now":{{"secs":1,"nanos":2}},"entropy":{:?},"identity":{{"env":{{"A":"1"}},"user":"u:g","has_services":true}}}}"#,
        [7; 32]
    );
    let requests = [
        &wake,
        r#"{"layers":[{"offset":0,"size":4096,"filesystem":"ext4","is_disk":true}],"is_for_services":false,
            "modules":{"offset":1,"size":2,"is_disk":false}}"#,
        r#"{"MakeDirectory":{"path":"/a","owner":"u"}}"#,
        r#"{"target":{"path":"/a/","owner":null,"mode":420},"select":"*"}"#,
        r#"{"process":{"cmd":"sh","args":["-c"],"envs":{"A":"1"}},"pty":{"size":{"cols":80,"rows":24}}}"#,
        r#"{"process":{"pid":1},"input":{"stdin":"AA=="},"signal":"SIGNAL_SIGKILL"}"#,
    ];
    let (root, records) = ((Directory, ".", ""), tars::pax(&["path=./b", "size=3"]));
    let archives = [
        tars::of(&[(Regular, ".", "one")]),
        tars::of(&[(Regular, ".", "one"), (Regular, ".", "two")]),
        tars::of(&[root, (Regular, "a", "one"), (Link, "b", "a"), (Link, "c", "b")]),
        tars::of(&[root, (Symlink, "u", ".."), (Directory, "d", ""), (Regular, "d/neighbour", "one")]),
        tars::of(&[root, (GNULongName, "", "./a"), (GNULongLink, "", "../neighbour"), (Symlink, "x", "y")]),
        tars::of(&[root, (XHeader, "", &records), (Regular, "x", "one")]),
    ];
    let (replies, requests) = (replies.map(|json| seed(0, json)), requests.map(|json| seed(1, json)));
    [&replies[..], &requests, &archives.map(|tar| seed(2, tar))].concat()
}
