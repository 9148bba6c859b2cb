//! The program whose end is the end of a start. It only exits, so it measures the platform and not a shell.

use aenv_guest_protocol::connect::{Decoder, End, Frame};
use aenv_guest_protocol::process::{Config, Event, Report, Start};
use anyhow::{Result, bail, ensure};
use bytes::Bytes;

/// It is in the guest's root directory.
pub(crate) const NAME: &str = "exit";
pub(crate) const START_PATH: &str = "/process.Process/Start";
/// The user is root.
pub(crate) const HEADERS: [(&str, &str); 2] =
    [("authorization", "Basic cm9vdDo="), ("content-type", "application/connect+json")];

/// A static executable for x86-64: an ELF header, one segment that maps the whole file, and `exit(0)`.
pub(crate) fn executable() -> Vec<u8> {
    const ADDRESS: u64 = 0x40_0000;
    const HEADERS_SIZE: u64 = 64 + 56;
    /// `xor edi, edi; mov eax, 60; syscall`
    const CODE: &[u8] = b"\x31\xff\xb8\x3c\0\0\0\x0f\x05";
    let size = HEADERS_SIZE + CODE.len() as u64;
    [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
        // Type, machine and version; the entry point and the tables' offsets; flags, and the tables' sizes.
        [2, 62, 1, 0].map(u16::to_le_bytes).as_flattened(),
        [ADDRESS + HEADERS_SIZE, 64, 0].map(u64::to_le_bytes).as_flattened(),
        [0, 0, 64, 56, 1, 0, 0, 0].map(u16::to_le_bytes).as_flattened(),
        // The segment's type and permissions; its offset, two addresses, two sizes and alignment.
        [1, 5].map(u32::to_le_bytes).as_flattened(),
        [0, ADDRESS, ADDRESS, size, size, 4096].map(u64::to_le_bytes).as_flattened(),
        CODE,
    ]
    .concat()
}

pub(crate) fn request() -> Bytes {
    let process = Config { cmd: format!("/{NAME}"), cwd: Some("/".into()), ..Config::default() };
    Frame::Message(&Start { process, stdin: Some(false), ..Start::default() }).encode()
}

pub(crate) fn check_reply(reply: &[u8]) -> Result<()> {
    let mut decoder = Decoder::default();
    decoder.feed(reply);
    loop {
        match decoder.take::<Report>()? {
            Some(Frame::Message(Report { event: Event::End(exit) })) => {
                ensure!(exit.exit_code == 0, "the guest's program ended with {}", exit.status);
                return Ok(());
            }
            Some(Frame::Message(_)) => {}
            Some(Frame::End(End { error: Some(error), .. })) => {
                bail!("the guest's program failed: {}", error.message)
            }
            _ => bail!("the guest's program did not end"),
        }
    }
}
