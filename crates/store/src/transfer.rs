//! Between stores: whether two hosts see the same one, and copying one into another.

use std::collections::BTreeSet;
use std::io;

use aenv_types::{GcRoot, Holder, Id};

use crate::store::WIDTH;
use crate::{Shelf, Store, found, in_parallel};

const PART: u64 = 8 << 20;

impl Store {
    /// Leaves `mark` in the bucket for good, where [`Self::root`] finds it from any host that has the same.
    pub fn mark(&self, mark: &Id) -> io::Result<()> {
        self.replace(Shelf::Roots, mark, &GcRoot { manifests: Vec::new(), holder: Holder::BaseSnapshot })
    }

    /// Copies what `other` lacks, each object after those that it names. Nothing may be changing this store.
    pub fn copy_to(&self, other: &Self) -> io::Result<()> {
        // Until its root is there, only this keeps an object from the other store's collections.
        let holder = Id::derived(&[b"copy", self.staging.id.as_str().as_bytes()]);
        let objects =
            [Shelf::Layers, Shelf::States, Shelf::Manifests].into_iter().flat_map(|shelf| self.ids(shelf));
        other.hold(&holder, objects.collect::<io::Result<_>>()?)?;
        // A collection that began before the hold may take an object, which the second round then finds missing.
        for shelf in Shelf::ALL.into_iter().cycle().take(2 * Shelf::ALL.len()) {
            in_parallel(self.bucket.list(shelf.name()), WIDTH, |object| {
                let Ok(id) = Id::try_from(object?.name) else { return Ok(()) };
                if other.keeps(shelf, &id)? { Ok(()) } else { self.copy(&shelf.key(id), other) }
            })?;
        }
        other.hold(&holder, BTreeSet::new())
    }

    /// A record's root may be from an earlier copy. Those of blanks and of builds' steps are the store's own.
    fn keeps(&self, shelf: Shelf, id: &Id) -> io::Result<bool> {
        if shelf == Shelf::Roots {
            let root: Option<GcRoot> = self.stored(shelf, id)?;
            return Ok(
                root.is_some_and(|root| matches!(root.holder, Holder::BaseSnapshot | Holder::Build { .. }))
            );
        }
        Ok(found(self.bucket.read(&shelf.key(id), 0..1))?.is_some())
    }

    fn copy(&self, key: &str, other: &Self) -> io::Result<()> {
        other.bucket.put(key, &|output| {
            let mut offset = 0;
            loop {
                let piece = self.bucket.read(key, offset..offset + PART)?;
                output.write_all(&piece.bytes)?;
                offset += PART;
                if offset >= piece.size {
                    return Ok(());
                }
            }
        })
    }
}
