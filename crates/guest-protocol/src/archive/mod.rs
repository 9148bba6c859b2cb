//! A file or a tree as one tar stream, with its modes, times and links. The image may have no `tar` of its own.
//!
//! The first entry is named `.`. The receiver chooses its real name, because the sender may be a hostile guest.

mod listing;
mod pack;
mod paths;
mod unpack;

pub use self::listing::{Listing, Stamp, list, pack_only};
pub use self::pack::{Chunks, Output, pack, pack_as, piped, stream, stream_with};
pub use self::paths::{resolve, target_path};
pub use self::unpack::{Unpacker, set_times};

/// `GET` packs `?path=`. `PUT` unpacks to `?path=`, or to `&name=` within it if that is a directory.
pub const PATH: &str = "/aenv/v1/archive";
