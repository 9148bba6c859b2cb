//! Between stores: whether two hosts see the same one, and copying one into another.

use std::io;

use crate::store::WIDTH;
use crate::{Holder, Id, Root, Shelf, Store, found, in_parallel};

const PART: u64 = 8 << 20;

impl Store {
    /// Leaves `mark` in the bucket for good, where [`Self::root`] finds it from any host that has the same.
    pub fn mark(&self, mark: &Id) -> io::Result<()> {
        self.replace(Shelf::Roots, mark, &Root { manifests: Vec::new(), holder: Holder::Blank })
    }

    /// Copies what `other` lacks, each object after those that it names. Nothing may be changing this store.
    pub fn copy_to(&self, other: &Self) -> io::Result<()> {
        for shelf in Shelf::ALL {
            in_parallel(self.bucket.list(shelf.name()), WIDTH, |object| {
                let Ok(key) = Id::try_from(object?.name).map(|id| shelf.key(id)) else { return Ok(()) };
                if found(other.bucket.read(&key, 0..1))?.is_some() {
                    return Ok(());
                }
                other.bucket.put(&key, &|output| {
                    let mut offset = 0;
                    loop {
                        let piece = self.bucket.read(&key, offset..offset + PART)?;
                        output.write_all(&piece.bytes)?;
                        offset += PART;
                        if offset >= piece.size {
                            return Ok(());
                        }
                    }
                })
            })?;
        }
        Ok(())
    }
}
