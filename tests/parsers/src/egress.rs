//! What a guest sends to the egress proxy and to the NFS server, and the rules that users write for the proxy.

use aenv_egress::Opening;
use aenv_types::{Destination, HeaderTemplate, is_domain};
use aenv_volume::nfs::Call;

use crate::{MIB, memory, seed};

pub fn check(input: &[u8]) -> bool {
    let Some((mode, rest)) = input.split_first() else { return false };
    let text = String::from_utf8_lossy(rest);
    match mode % 4 {
        0 => opening(rest),
        1 => memory::within(MIB + 2 * rest.len(), || Call::parse(rest.to_vec().into())).is_some(),
        2 => text
            .parse::<Destination>()
            .inspect(|it| assert_eq!(it.to_string().parse().as_ref(), Ok(it)))
            .is_ok(),
        _ => HeaderTemplate::parse(&text).inspect(|template| placeholders(template, &text)).is_ok(),
    }
}

/// A name that the proxy judges by is one that a rule could have.
fn opening(bytes: &[u8]) -> bool {
    let opening = memory::within(MIB + 8 * bytes.len(), || Opening::of(bytes));
    if let Some(Opening::Tls { server_name: Some(name) } | Opening::Http { host: Some(name) }) = &opening {
        assert!(is_domain(name) && *name == name.to_ascii_lowercase(), "{name}");
    }
    opening.is_some()
}

/// Each placeholder is filled, and the text around them stays.
fn placeholders(template: &HeaderTemplate<'_>, text: &str) {
    assert_eq!(template.references().count(), text.matches("${e2b.").count());
    let placeholders: usize = template.references().map(|it| "${e2b.secrets.}".len() + it.len()).sum();
    assert_eq!(template.fill(|_| Ok::<_, ()>("")).unwrap().len(), text.len() - placeholders);
}

pub fn seeds() -> Vec<Vec<u8>> {
    let call = |procedure: u32, arguments: &[u32]| {
        let header = [7, 0, 2, 100_003, 3, procedure, 1, 24, 0, 0, 1000, 1000, 1, 7, 0, 0, 8, 1, 2];
        seed(1, Vec::from_iter(header.iter().chain(arguments).flat_map(|word| word.to_be_bytes())))
    };
    let hello = [
        &b"\x16\x03\x01\x00\x46\x01\x00\x00\x42\x03\x03"[..],
        &[7; 32],
        b"\x00\x00\x02\xc0\x2b\x01\x00\x00\x17\x00\x00\x00\x0b\x00\x09\x00\x00\x06a.test",
        b"\x00\x0d\x00\x04\x00\x02\x04\x03",
    ];
    vec![
        seed(0, hello.concat()),
        seed(0, "POST http://a.test/ HTTP/1.1\r\nHost: A.test.:80\r\nUpgrade: h2c\r\n\r\n"),
        call(7, &[0, 0, 4, 2, 4, 9]),
        call(8, &[1, 0x6100_0000, 1, 1, 0o644, 0, 0, 1, 0, 0, 2, 5, 5, 1]),
        call(14, &[1, 0x6100_0000, 8, 1, 2, 1, 0x6200_0000]),
        call(17, &[0, 2, 0, 0, 512, 4096]),
        seed(2, "*.Example.com.:443"),
        seed(2, "10.0.0.0/8:80"),
        seed(3, "Bearer ${e2b.secrets.Key} ${e2b.secrets.v2.ab}"),
    ]
}
