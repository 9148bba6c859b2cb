//! Writes an object to S3: in one request if it turns out to be small, and otherwise as a multipart upload.
//!
//! S3 keeps and bills the parts of an upload that is never finished, and lists none of them as an object. So each such
//! upload has a record in the bucket, from which the next attempt or a collection aborts it.

use std::collections::VecDeque;
use std::io::{self, Write};

use object_store::ObjectStoreExt;
use object_store::multipart::{MultipartStore, PartId};
use serde::{Deserialize, Serialize};

use super::{S3, failure};
use crate::bucket::{Bucket, Content};
use crate::{Shelf, document, found};

const MIN_PART: usize = 8 << 20;
/// S3 allows 10,000, and an object may turn out a little larger than was foreseen.
const MAX_PARTS: u64 = 9000;
const PARTS_AT_ONCE: usize = 2;

/// The record of an unfinished multipart upload. It is stored under the name of the object that is being uploaded.
#[derive(Serialize, Deserialize)]
struct Record {
    key: String,
    upload_id: String,
}

struct Upload<'a> {
    bucket: &'a S3,
    key: &'a str,
    /// R2 insists that all parts but the last have the same size.
    part_size: usize,
    buffer: Vec<u8>,
    /// The multipart upload's ID, once one has begun.
    id: Option<String>,
    sending: VecDeque<Box<dyn FnOnce() -> io::Result<PartId>>>,
    sent: Vec<PartId>,
}

pub(super) fn put(bucket: &S3, key: &str, size: u64, content: Content<'_>) -> io::Result<()> {
    let part_size = usize::try_from(size / MAX_PARTS).map_err(io::Error::other)?.max(MIN_PART);
    let mut upload = Upload {
        bucket,
        key,
        part_size,
        buffer: Vec::new(),
        id: None,
        sending: VecDeque::new(),
        sent: Vec::new(),
    };
    let outcome = content(&mut upload).and_then(|()| upload.finish());
    if upload.id.is_some() {
        // If this cleanup fails, the next attempt or a collection finds the record.
        let _ = match outcome {
            Ok(()) => bucket.delete(&Shelf::Multiparts.key(upload.name())),
            Err(_) => {
                // A part that arrived after the abort would be kept.
                upload.sending.drain(..).for_each(|outcome| drop(outcome()));
                abort(bucket, upload.name())
            }
        };
    }
    outcome
}

impl Upload<'_> {
    fn name(&self) -> &str {
        self.key.rsplit_once('/').map_or(self.key, |(_, name)| name)
    }

    fn parts(&self) -> usize {
        self.sent.len() + self.sending.len()
    }

    fn begin(&self) -> io::Result<String> {
        abort(self.bucket, self.name())?;
        let (client, path) = (self.bucket.writer.clone(), self.bucket.path(self.key));
        let id =
            self.bucket.runner.run(async move { client.create_multipart(&path).await.map_err(failure) })?;
        let record = document::encode(&Record { key: self.key.into(), upload_id: id.clone() })?;
        self.bucket.put(&Shelf::Multiparts.key(self.name()), &|output| output.write_all(&record))?;
        Ok(id)
    }

    fn send_part(&mut self) -> io::Result<()> {
        let id = self.id.clone().map_or_else(|| self.begin(), Ok)?;
        self.id = Some(id.clone());
        let (client, path) = (self.bucket.writer.clone(), self.bucket.path(self.key));
        let index = self.parts();
        let bytes = std::mem::take(&mut self.buffer).into();
        let part = async move { client.put_part(&path, &id, index, bytes).await.map_err(failure) };
        self.sending.push_back(self.bucket.runner.start(part));
        self.wait_for_all_but(PARTS_AT_ONCE)
    }

    fn wait_for_all_but(&mut self, count: usize) -> io::Result<()> {
        while self.sending.len() > count
            && let Some(outcome) = self.sending.pop_front()
        {
            self.sent.push(outcome()?);
        }
        Ok(())
    }

    fn finish(&mut self) -> io::Result<()> {
        if self.id.is_some() && !self.buffer.is_empty() {
            self.send_part()?;
        }
        self.wait_for_all_but(0)?;
        let (client, path) = (self.bucket.writer.clone(), self.bucket.path(self.key));
        let id = self.id.clone();
        let parts = std::mem::take(&mut self.sent);
        let whole = std::mem::take(&mut self.buffer);
        self.bucket.runner.run(async move {
            let stored = match id {
                Some(id) => client.complete_multipart(&path, &id, parts).await,
                None => client.put(&path, whole.into()).await,
            };
            stored.map(drop).map_err(failure)
        })
    }
}

impl Write for Upload<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(self.part_size - self.buffer.len())];
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() == self.part_size {
            self.send_part()?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Aborts the upload whose record has this name, if there is one, and deletes the record.
pub(super) fn abort(bucket: &S3, name: &str) -> io::Result<()> {
    let record_key = Shelf::Multiparts.key(name);
    let Some(bytes) = found(bucket.get(&record_key))? else { return Ok(()) };
    // A damaged record must not block its object's uploads.
    if let Ok(Record { key, upload_id }) = document::decode(&bytes) {
        let (client, path) = (bucket.writer.clone(), bucket.path(&key));
        let request = async move { client.abort_multipart(&path, &upload_id).await.map_err(failure) };
        // The upload may be complete already. Without permission to abort, it is left to the bucket's lifecycle rules.
        if let Err(error) = found(bucket.runner.run(request))
            && !crate::is_refusal(&error)
        {
            return Err(error);
        }
    }
    bucket.delete(&record_key)
}
