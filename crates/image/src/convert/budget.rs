//! One budget of CPUs and memory for all conversions, shared fairly between their owners.
//!
//! A conversion holds its files' names and attributes in memory, and cannot tell beforehand how many there are. Each
//! starts with a slot, which comes with a small share of memory. One that outgrows its share waits for the reserve,
//! which is enough for the largest conversion that is allowed. So the holder of the reserve never waits, and whether a
//! layer is accepted does not depend on what else is being converted.
//!
//! Whoever holds a slot reads only this host's disk: a slow client, registry or store must not keep others waiting.

use aenv_sync::{FairPermit, FairSemaphore};

use crate::error::{Error, Result};

/// The most memory that one conversion may use.
pub(crate) const MAX_MEMORY: usize = 1 << 30;
/// A slot comes with one of this many equal shares of that maximum.
const SHARES: usize = 16;
const MIN_SLOTS: usize = 4;
const MAX_SLOTS: usize = 16;
/// A conversion that used less memory than this is not worth a call to `malloc_trim`.
const TRIM_THRESHOLD: usize = 1 << 20;

type Owner = Option<String>;

pub(crate) struct Budget {
    slots: FairSemaphore<Owner>,
    reserve: FairSemaphore<Owner>,
    max_memory: usize,
}

pub(crate) struct Slot<'a> {
    budget: &'a Budget,
    owner: &'a Owner,
    _permit: FairPermit<Owner>,
}

/// Counts a conversion's memory. It must be dropped after what it counts.
pub(crate) struct Meter<'a> {
    slot: &'a Slot<'a>,
    used: usize,
    reserve: Option<FairPermit<Owner>>,
}

impl Budget {
    pub(crate) fn new(max_memory: usize) -> Self {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let slots = FairSemaphore::new(cpus.clamp(MIN_SLOTS, MAX_SLOTS));
        Self { slots, reserve: FairSemaphore::new(1), max_memory }
    }

    /// Blocks until a slot is free.
    pub(crate) fn slot<'a>(&'a self, owner: &'a Owner) -> Result<Slot<'a>> {
        Ok(Slot { budget: self, owner, _permit: acquire(&self.slots, owner)? })
    }
}

impl Slot<'_> {
    pub(crate) fn meter(&self) -> Meter<'_> {
        Meter { slot: self, used: 0, reserve: None }
    }
}

impl Meter<'_> {
    /// Call this before taking the memory. It may block until another conversion has ended.
    pub(crate) fn charge(&mut self, bytes: usize) -> Result<()> {
        let Slot { budget, owner, .. } = self.slot;
        self.used = self.used.saturating_add(bytes);
        if self.used > budget.max_memory {
            return Err(Error::OverLimit(format!(
                "the image's names and attributes are over the limit of {} MiB of memory: split its largest \
                 layer, or pack some of its files into archives",
                budget.max_memory >> 20
            )));
        }
        if self.used > budget.max_memory / SHARES && self.reserve.is_none() {
            self.reserve = Some(acquire(&budget.reserve, owner)?);
        }
        Ok(())
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        if self.used >= TRIM_THRESHOLD {
            // glibc would keep the freed memory for this thread's arena, and the next conversion may use another.
            #[cfg(target_env = "gnu")]
            // SAFETY: it takes no pointer, and locks each arena while it works on it.
            unsafe {
                libc::malloc_trim(0)
            };
        }
    }
}

fn acquire(semaphore: &FairSemaphore<Owner>, owner: &Owner) -> Result<FairPermit<Owner>> {
    Ok(tokio::runtime::Builder::new_current_thread().build()?.block_on(semaphore.acquire(owner)))
}

/// What `malloc` takes for `size` bytes.
pub(crate) fn allocation(size: usize) -> usize {
    if size == 0 { 0 } else { (size + 8).next_multiple_of(16).max(32) }
}

/// What one more entry costs a `BTreeMap<K, V>` that has `length` of them.
///
/// The map allocates nodes with room for 11 entries, and all but its root hold at least 5.
pub(crate) fn map_entry<K, V>(length: usize) -> usize {
    let node = allocation(16 + 11 * (size_of::<K>() + size_of::<V>()));
    match length {
        0 => node,
        // An inner node also has 12 pointers, and there is at most one for every five nodes below it.
        _ => (node + 96 / 5) / 5,
    }
}

/// What one more entry costs a `HashMap<K, V>` at worst, which is while it grows and holds both of its tables.
pub(crate) fn hash_entry<K, V>() -> usize {
    (size_of::<(K, V)>() + 1) * 7 / 2
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    #[test]
    fn only_one_conversion_at_a_time_outgrows_its_share() {
        let (budget, large) = (Budget::new(SHARES * 100), AtomicUsize::new(0));
        std::thread::scope(|scope| {
            for _ in 0..2 * MAX_SLOTS {
                scope.spawn(|| {
                    let slot = budget.slot(&None).unwrap();
                    let mut meter = slot.meter();
                    meter.charge(101).unwrap();
                    assert_eq!(large.fetch_add(1, SeqCst), 0);
                    std::thread::yield_now();
                    assert!(meter.charge(SHARES * 100).is_err());
                    large.fetch_sub(1, SeqCst);
                });
            }
        });
    }

    #[test]
    fn a_small_conversion_does_not_wait_for_a_large_one() {
        let budget = Budget::new(SHARES * 100);
        let slots = [budget.slot(&None).unwrap(), budget.slot(&None).unwrap()];
        let [mut large, mut small] = slots.each_ref().map(Slot::meter);
        large.charge(SHARES * 100).unwrap();
        small.charge(100).unwrap();
        assert!(large.reserve.is_some() && small.reserve.is_none());
    }
}
