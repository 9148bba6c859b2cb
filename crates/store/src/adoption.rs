//! The documents through which one server adopts the records of another that is gone (`aenv store reindex`).
//!
//! A roll call asks every server which GC roots it uses. An adoption lists the GC roots whose records another catalog
//! has copied. Those roots are left in place, because their server may only be stopped.

use std::io;

use aenv_types::{GcRoot, Id, NodeId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bucket::REQUESTS_AT_ONCE;
use crate::{Shelf, Store, in_parallel};

#[derive(Serialize, Deserialize)]
struct RollCall {
    id: Id,
}

/// One server's answer to the last roll call that it saw.
#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub call: Id,
    /// `None` while the server is still listing its GC roots.
    pub roots: Option<Vec<Id>>,
}

#[derive(Serialize, Deserialize)]
pub struct Adoption {
    pub roots: Vec<Id>,
}

/// Only the latest call is kept, so that servers poll a single object.
fn latest() -> Id {
    Id::derived(&[b"roll call"])
}

pub fn call_roll(store: &Store) -> io::Result<Id> {
    let id = Id::random();
    store.bucket().put_document(Shelf::RollCalls, &latest(), &RollCall { id: id.clone() }).map(|()| id)
}

pub fn latest_roll_call(store: &Store) -> io::Result<Option<Id>> {
    Ok(store.bucket().document::<RollCall>(Shelf::RollCalls, &latest())?.map(|call| call.id))
}

pub fn answer(store: &Store, server: &NodeId) -> io::Result<Option<Answer>> {
    store.bucket().document(Shelf::Answers, server)
}

/// Returns every answer with its server's ID.
pub fn answers(store: &Store) -> io::Result<Vec<(NodeId, Answer)>> {
    documents(store, Shelf::Answers)
}

pub fn put_answer(store: &Store, server: &NodeId, answer: &Answer) -> io::Result<()> {
    store.bucket().put_document(Shelf::Answers, server, answer)
}

/// Deletes the server's answer, unless it has answered another call than `call` meanwhile.
pub fn delete_answer(store: &Store, server: &NodeId, call: &Id) -> io::Result<()> {
    match answer(store, server)? {
        Some(answer) if answer.call == *call => store.bucket().delete(&Shelf::Answers.key(server)),
        _ => Ok(()),
    }
}

pub fn all(store: &Store) -> io::Result<Vec<(Id, Adoption)>> {
    documents(store, Shelf::Adoptions)
}

/// Writes the adopter's `new` GC roots straight to the bucket, and then records that they replace the `old` ones.
pub fn adopt(store: &Store, old: Vec<Id>, new: impl Iterator<Item = (Id, GcRoot)> + Send) -> io::Result<()> {
    let bucket = store.bucket();
    in_parallel(new, REQUESTS_AT_ONCE, |(id, root)| bucket.put_document(Shelf::Roots, &id, &root))?;
    if old.is_empty() {
        return Ok(());
    }
    bucket.put_document(Shelf::Adoptions, &Id::random(), &Adoption { roots: old })
}

/// Ends `roots`, the adoption's GC roots that no server uses, and then deletes the adoption.
pub fn end(store: &Store, adoption: &Id, roots: &[Id]) -> io::Result<()> {
    let bucket = store.bucket();
    in_parallel(roots, REQUESTS_AT_ONCE, |id| match bucket.document::<GcRoot>(Shelf::Roots, id)? {
        Some(root) if !root.has_ended() => bucket.put_document(Shelf::Roots, id, &root.ended()),
        _ => Ok(()),
    })?;
    bucket.delete(&Shelf::Adoptions.key(adoption))
}

fn documents<K: From<Id>, T: DeserializeOwned>(store: &Store, shelf: Shelf) -> io::Result<Vec<(K, T)>> {
    let mut documents = Vec::new();
    for id in store.ids(shelf) {
        let id = id?;
        documents.extend(store.bucket().document(shelf, &id)?.map(|document| (id.into(), document)));
    }
    Ok(documents)
}
