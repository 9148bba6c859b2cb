//! Holds keep objects that no root in the bucket names: those of an upload under way, or those under a running VM.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, SystemTime};

use aenv_types::Id;
use serde::{Deserialize, Serialize};

use crate::{Shelf, Store};

/// A server may die without a word, so its holds lapse unless it renews them.
const LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Serialize, Deserialize)]
pub(crate) struct Hold {
    /// They need not be in the bucket yet.
    pub(crate) objects: BTreeSet<Id>,
    pub(crate) until: SystemTime,
}

impl Store {
    /// Replaces the holder's hold, straight in the bucket. No collection that starts afterwards deletes `objects`.
    ///
    /// An object may leave a hold as soon as a root in the bucket keeps it, because collections read holds first.
    pub fn hold(&self, holder: &Id, objects: BTreeSet<Id>) -> io::Result<()> {
        if objects.is_empty() {
            return self.bucket.delete(&Shelf::Holds.key(holder));
        }
        self.replace(Shelf::Holds, holder, &Hold { objects, until: SystemTime::now() + LIFETIME })
    }
}
