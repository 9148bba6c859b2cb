//! What a conversion charges for its tree is no less than what the allocator hands out.
#![cfg(test)]

use aenv_image::Error;
use aenv_parsers::conversion::import_within;
use tar::EntryType::{self, Regular, Symlink};

const MAX_MEMORY: usize = 8 << 20;

type Records = Vec<(String, String)>;

/// Its entries are described by their PAX records alone.
fn layer(kind: EntryType, count: usize, records: impl Fn(usize) -> Records) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_ustar();
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_cksum();
    for records in (0..count).map(records) {
        let records = records.iter().map(|(key, value)| (key.as_str(), value.as_bytes()));
        archive.append_pax_extensions(records).unwrap();
        archive.append(&header, std::io::empty()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn path(text: String) -> Records {
    vec![("path".into(), text)]
}

/// Grows the image until it is refused. Each import on the way checks its own memory.
fn grow(mut count: usize, image: impl Fn(usize) -> Vec<Vec<u8>>) {
    import_within(MAX_MEMORY, &image(count)).unwrap();
    loop {
        count = count * 3 / 2;
        match import_within(MAX_MEMORY, &image(count)) {
            Ok(()) => {}
            Err(Error::OverLimit(message)) => return assert!(message.contains("8 MiB"), "{message}"),
            Err(other) => panic!("{other}"),
        }
    }
}

#[test]
fn deep_directories() {
    grow(40, |count| vec![layer(Regular, count, |number| path(format!("{number}/{}f", "d/".repeat(50))))]);
}

#[test]
fn a_wide_directory() {
    grow(8000, |count| vec![layer(Regular, count, |number| path(format!("{number:030}")))]);
}

#[test]
fn extended_attributes() {
    let xattrs = || (0..12).map(|number| (format!("SCHILY.xattr.user.{number}"), "v".to_owned()));
    grow(1500, |count| {
        vec![layer(Regular, count, |number| path(number.to_string()).into_iter().chain(xattrs()).collect())]
    });
}

#[test]
fn directories_that_only_the_repair_makes() {
    let link = |number| {
        let target = ("linkpath".into(), format!("to-{number}/{}", "d/".repeat(50)));
        [path(format!("{number}")), vec![target]].concat()
    };
    grow(30, |count| {
        vec![layer(Symlink, count, link), layer(Regular, count, |number| path(format!("{number}/f")))]
    });
}
