//! What servers write in the bucket so that one of them can adopt the records of another that is gone.
//!
//! A roll call asks every server which roots it uses. An adoption lists the roots whose records another catalog has
//! taken. Those roots stay, because their server may only be stopped.

use std::io;

use aenv_types::{GcRoot, Id};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::store::WIDTH;
use crate::{Shelf, Store, in_parallel};

#[derive(Serialize, Deserialize)]
struct RollCall {
    id: Id,
}

/// One server's answer to the last roll call that it saw.
#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub call: Id,
    /// With none, the server is still listing them.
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

impl Store {
    pub fn call_roll(&self) -> io::Result<Id> {
        let id = Id::random();
        self.replace(Shelf::RollCalls, &latest(), &RollCall { id: id.clone() }).map(|()| id)
    }

    pub fn latest_roll_call(&self) -> io::Result<Option<Id>> {
        Ok(self.stored::<RollCall>(Shelf::RollCalls, &latest())?.map(|call| call.id))
    }

    pub fn answer(&self, server: &Id) -> io::Result<Option<Answer>> {
        self.stored(Shelf::Answers, server)
    }

    /// Each with its server's ID.
    pub fn answers(&self) -> io::Result<Vec<(Id, Answer)>> {
        self.documents(Shelf::Answers)
    }

    pub fn put_answer(&self, server: &Id, answer: &Answer) -> io::Result<()> {
        self.replace(Shelf::Answers, server, answer)
    }

    /// Deletes the server's answer, unless it has answered another call than `call` meanwhile.
    pub fn delete_answer(&self, server: &Id, call: &Id) -> io::Result<()> {
        match self.answer(server)? {
            Some(answer) if answer.call == *call => self.bucket.delete(&Shelf::Answers.key(server)),
            _ => Ok(()),
        }
    }

    /// Each with its own ID.
    pub fn adoptions(&self) -> io::Result<Vec<(Id, Adoption)>> {
        self.documents(Shelf::Adoptions)
    }

    /// Writes the adopter's `new` roots straight to the bucket, and then records that they succeed the `old` ones.
    pub fn adopt(&self, old: Vec<Id>, new: impl Iterator<Item = (Id, GcRoot)> + Send) -> io::Result<()> {
        in_parallel(new, WIDTH, |(id, root)| self.replace(Shelf::Roots, &id, &root))?;
        if old.is_empty() {
            return Ok(());
        }
        self.replace(Shelf::Adoptions, &Id::random(), &Adoption { roots: old })
    }

    /// Ends `roots`, which are those of the adoption that no server uses, and then deletes the adoption.
    pub fn end_adoption(&self, adoption: &Id, roots: &[Id]) -> io::Result<()> {
        in_parallel(roots, WIDTH, |id| match self.stored::<GcRoot>(Shelf::Roots, id)? {
            Some(root) if !root.has_ended() => self.replace(Shelf::Roots, id, &root.ended()),
            _ => Ok(()),
        })?;
        self.bucket.delete(&Shelf::Adoptions.key(adoption))
    }

    fn documents<T: DeserializeOwned>(&self, shelf: Shelf) -> io::Result<Vec<(Id, T)>> {
        let mut documents = Vec::new();
        for id in self.ids(shelf) {
            let id = id?;
            documents.extend(self.stored(shelf, &id)?.map(|document| (id, document)));
        }
        Ok(documents)
    }
}
