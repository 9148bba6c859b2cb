//! Docker's API: the mounts and ports of a create request, single values, and the frames of a container's output.

use aenv_api_types::docker::{HostLinks, Source, clean_target, values};
use aenv_guest_protocol::frames::{END, STDERR, STDOUT, decode, encode};

use crate::{memory, seed};

pub fn check(input: &[u8]) -> bool {
    let Some((mode, rest)) = input.split_first() else { return false };
    memory::within(16384 + 256 * rest.len(), || match mode % 3 {
        0 => links(rest),
        1 => frames(rest),
        _ => str::from_utf8(rest).is_ok_and(value),
    })
}

fn value(text: &str) -> bool {
    let (signal, time, cpus) = (values::signal(text), values::time(text), values::cpu_count(text));
    if let Ok(number) = signal {
        assert!((1..=64).contains(&number) && values::signal(&number.to_string()) == signal);
    }
    assert_ne!(cpus, Ok(Some(0)));
    signal.is_ok() || time.is_ok() || cpus.is_ok()
}

fn links(json: &[u8]) -> bool {
    let Ok(links) = serde_json::from_slice::<HostLinks>(json) else { return false };
    let (points, ports) = (links.mount_points(), links.ports([&"80/tcp".to_owned()].into_iter()));
    for point in points.iter().flatten() {
        assert_eq!(clean_target(&point.target).as_ref(), Ok(&point.target));
        assert!(point.target.split('/').skip(1).all(|part| !["", ".", ".."].contains(&part)));
        if let Source::Bind { path, volume, .. } = &point.source {
            assert!(path.starts_with('/') && !volume.is_empty() && !volume.contains('/'));
        }
    }
    points.is_ok() && ports.is_ok()
}

/// Each frame is as long as what it was taken from, and has the same channel and bytes.
fn frames(stream: &[u8]) -> bool {
    let mut buffer = stream.into();
    let mut rest = stream;
    while let Ok(Some((channel, bytes))) = decode(&mut buffer) {
        let own;
        (own, rest) = rest.split_at(encode(channel, &bytes).len());
        assert!(own[0] == channel && own.ends_with(&bytes) && buffer == rest);
    }
    rest.is_empty()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let binds =
        r#"{"Binds": ["/a:/b/../c:ro,z", "name:/d//e/:nocopy", "/anonymous"], "PublishAllPorts": true}"#;
    let mounts = r#"{"Mounts": [{"Type": "bind", "Source": "/a", "Target": "/b", "BindOptions": {"CreateMountpoint": true}},
        {"Type": "volume", "Target": "/c", "VolumeOptions": {"NoCopy": true, "DriverConfig": {"Name": "local"}}},
        {"Type": "tmpfs", "Target": "/d", "TmpfsOptions": {"SizeBytes": 1, "Mode": 448, "Options": [["uid", "1"]]}}]}"#;
    let ports =
        r#"{"PortBindings": {"80/tcp": [{"HostIp": "::1", "HostPort": "8000-8009"}, {}], "81": null}}"#;
    let frames = [encode(STDOUT, b"text"), encode(STDERR, b"\n"), encode(END, b"")].concat();
    let values = ["SIGRTMIN+3", "term", "1700000000.5", "2026-01-02T03:04:05Z", "1h30m", "0-3,8"];
    let seeds = [seed(0, binds), seed(0, mounts), seed(0, ports), seed(1, frames)];
    seeds.into_iter().chain(values.map(|text| seed(2, text))).collect()
}
