use std::sync::atomic::AtomicUsize;
use std::sync::{RwLock, mpsc};

use aenv_layer::{Source, Stack};
use aenv_store::outage;
use aenv_types::LayerId;

use super::*;
use crate::content::Kind;
use crate::fetches::MAX_PER_LAYER;

/// Only ends a hang.
const HANG_TIMEOUT: Duration = Duration::from_secs(120);

/// Injects faults: nothing is cached, and `fetch` decides the outcome of each remote read.
struct Faulty<F> {
    layer: LayerId,
    fetch: F,
}

impl<F: Fn() -> io::Result<()> + Send + Sync> Source for Faulty<F> {
    fn size(&self) -> u64 {
        u64::MAX
    }

    fn read_within(&self, reach: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match reach {
            Reach::Local => Err(Miss { registry: None, layer: self.layer.clone(), chunk: offset }.into()),
            Reach::Remote => (self.fetch)().map(|()| buffer.fill(7)),
        }
    }
}

fn image(fetch: impl Fn() -> io::Result<()> + Send + Sync + 'static) -> Content {
    Kind::Image(
        std::sync::Mutex::new(Arc::new(Stack::over(Arc::new(Faulty { layer: LayerId::random(), fetch }))))
            .into(),
    )
    .into()
}

fn read(workers: &Workers, content: &Content, offset: u64) -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (reply, replied) = mpsc::channel();
    let obstacle = content.read(Reach::Local, &mut [0], offset).unwrap_err();
    let pending = Pending { content: content.clone(), offset, obstacle, requester: Requester::default() };
    workers.read(pending, 1, move |outcome| drop(reply.send(outcome)));
    replied
}

#[test]
fn stalled_reads_take_few_threads_hold_up_no_other_layer_and_end_with_their_export() {
    let (workers, stall) = (Workers::new().unwrap(), Arc::new(RwLock::new(())));
    let (_stalling, fetches) = (stall.write().unwrap(), Arc::new(AtomicUsize::new(0)));
    let (stall, count) = (stall.clone(), fetches.clone());
    let stalled = image(move || {
        count.fetch_add(1, Relaxed);
        drop(stall.read());
        Ok(())
    });
    let waiting: Vec<_> =
        (0..2 * MAX_THREADS as u64).map(|offset| read(&workers, &stalled, offset)).collect();

    assert_eq!(read(&workers, &image(|| Ok(())), 0).recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), [7]);
    assert_eq!(workers.pending(), waiting.len() as u64);
    stalled.close();
    assert!(waiting.iter().all(|read| read.recv_timeout(HANG_TIMEOUT).unwrap().is_err()));
    assert!(fetches.load(Relaxed) <= MAX_PER_LAYER && stalled.failures().0 == 0);
}

#[test]
fn an_outage_is_waited_out_and_damage_is_not() {
    let (workers, attempts) = (Workers::new().unwrap(), AtomicUsize::new(0));
    let away = image(move || if attempts.fetch_add(1, Relaxed) < 4 { Err(outage("503")) } else { Ok(()) });
    assert_eq!(read(&workers, &away, 0).recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), [7]);
    assert_eq!(away.failures().0, 0);

    let missing = image(|| Err(ErrorKind::NotFound.into()));
    read(&workers, &missing, 0).recv_timeout(HANG_TIMEOUT).unwrap().unwrap_err();
    assert_eq!(missing.failures().0, 1);
}
