//! A hold protects objects that no GC root in the bucket names: an upload under way, or a running VM's layers.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, SystemTime};

use aenv_types::Id;
use serde::{Deserialize, Serialize};

use crate::Shelf;
use crate::bucket::Bucket;

/// A server may die without notice, so its holds expire unless it renews them.
const LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Serialize, Deserialize)]
pub(crate) struct Hold {
    /// These objects need not be in the bucket yet.
    pub(crate) objects: BTreeSet<Id>,
    pub(crate) until: SystemTime,
}

/// Replaces the holder's hold, or deletes it if `objects` is empty.
pub(crate) fn replace(bucket: &dyn Bucket, holder: &Id, objects: BTreeSet<Id>) -> io::Result<()> {
    if objects.is_empty() {
        return bucket.delete(&Shelf::Holds.key(holder));
    }
    bucket.put_document(Shelf::Holds, holder, &Hold { objects, until: SystemTime::now() + LIFETIME })
}
