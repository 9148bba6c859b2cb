//! Comparing the catalog's records with their GC roots. Without its root, a record cannot be recovered from the store, and
//! another catalog's collection deletes its data.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::Mutex;

use aenv_catalog::{Catalog, RecordRoot};
use aenv_store::{Store, adoption};
use aenv_sync::lock;
use aenv_types::{GcRoot, Id};

use super::roll_call::ask;
use crate::Result;

pub(crate) struct Unrooted {
    pub(crate) needed: RecordRoot,
    /// Whether a different, live root is stored under the same ID.
    is_displaced: bool,
}

/// The records whose roots are missing, damaged, ended or out of date.
pub(crate) async fn unrooted(catalog: &Catalog, store: &Store) -> Result<Vec<Unrooted>> {
    let mut suspects = Vec::new();
    for are_templates in [false, true] {
        let mut after = String::new();
        loop {
            let page = match are_templates {
                true => catalog.template_roots_after(&after).await?,
                false => catalog.sandbox_roots_after(&after).await?,
            };
            let Some(last) = page.last() else { break };
            after = last.record.to_string();
            suspects.extend(ask(store, move |store| unmet(store, page)).await?);
        }
    }
    let mut unrooted = Vec::new();
    for record in suspects {
        unrooted.extend(confirm(catalog, store, &record).await?);
    }
    Ok(unrooted)
}

/// Writes the roots of the [`unrooted`] records again.
pub(crate) async fn repair(catalog: &Catalog, store: &Store) -> Result<()> {
    for Unrooted { needed, .. } in unrooted(catalog, store).await? {
        // Each is checked again, because finding them all may have taken minutes.
        let Some(Unrooted { mut needed, is_displaced }) = confirm(catalog, store, &needed.record).await?
        else {
            continue;
        };
        tracing::warn!("the root of {} was missing or out of date, and is written again", needed.record);
        // Two catalogs may have a record with the same ID, so the stored root may be the other catalog's.
        if is_displaced && needed.id == needed.record {
            let old = std::mem::replace(&mut needed.id, catalog.adopted_root_id(&needed.record));
            let new = (needed.id.clone(), needed.root.clone());
            ask(store, move |store| adoption::adopt(store, vec![old], std::iter::once(new))).await?;
            catalog.note_adopted(std::slice::from_ref(&needed.record)).await?;
        }
        store.put_root(&needed.id, &needed.root)?;
        // The record may have changed just before, and then this has replaced a newer root.
        match catalog.record_root(&needed.record).await? {
            Some(now) if now == needed => {}
            Some(now) => store.put_root(&now.id, &now.root)?,
            None => store.put_root(&needed.id, &needed.root.ended())?,
        }
    }
    Ok(())
}

/// The IDs of the records whose roots the bucket does not have.
fn unmet(store: &Store, page: Vec<RecordRoot>) -> io::Result<Vec<Id>> {
    let page: HashMap<_, _> = page.into_iter().map(|needed| (needed.id.clone(), needed)).collect();
    let unmet = Mutex::new(Vec::new());
    store.each_root(page.keys().cloned().map(Ok), |id, root| {
        if !unless_damaged(root.transpose())?.is_some_and(|root| page[&id].is_met_by(&root)) {
            lock(&unmet).push(page[&id].record.clone());
        }
        Ok(())
    })?;
    Ok(std::mem::take(&mut lock(&unmet)))
}

/// A record and its root differ for a moment at every change, so this looks again, and at staging too.
async fn confirm(catalog: &Catalog, store: &Store, record: &Id) -> Result<Option<Unrooted>> {
    let Some(needed) = catalog.record_root(record).await? else { return Ok(None) };
    if catalog.is_root_in_flux(record).await? {
        return Ok(None);
    }
    let id = needed.id.clone();
    let stored = ask(store, move |store| unless_damaged(store.root(&id))).await?;
    if stored.as_ref().is_some_and(|stored| needed.is_met_by(stored))
        || catalog.is_root_in_flux(record).await?
        || catalog.record_root(record).await?.as_ref() != Some(&needed)
    {
        return Ok(None);
    }
    Ok(Some(Unrooted { needed, is_displaced: stored.is_some_and(|stored| !stored.has_ended()) }))
}

fn unless_damaged(root: io::Result<Option<GcRoot>>) -> io::Result<Option<GcRoot>> {
    match root {
        Err(error) if error.kind() == ErrorKind::InvalidData => Ok(None),
        outcome => outcome,
    }
}
