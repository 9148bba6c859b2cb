//! A read that waits for a remote layer must hold up nothing else on its device.
#![cfg(test)]

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use aenv_layer::{BlockDevice, Layer, Reach, Source, Stack};

const PAGE: usize = 4096;

/// Injects a stall: once armed, a remote read waits for the test at `gate` as it begins, and again before it ends.
struct Stalling {
    bytes: Vec<u8>,
    is_armed: AtomicBool,
    gate: Barrier,
}

impl Source for Stalling {
    fn size(&self) -> u64 {
        self.bytes.size()
    }

    fn read_within(&self, reach: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match (self.is_armed.load(Relaxed), reach) {
            (true, Reach::Local) => return Err(io::ErrorKind::WouldBlock.into()),
            (true, Reach::Remote) => (0..2).for_each(|_| _ = self.gate.wait()),
            (false, _) => {}
        }
        self.bytes.read_at(buffer, offset)
    }
}

#[test]
fn writes_and_local_reads_pass_a_stalled_read() {
    let directory = tempfile::tempdir().unwrap();
    let device = Arc::new(BlockDevice::open(Arc::default(), 1 << 20, directory.path().join("top")).unwrap());
    device.write_at(&[1; PAGE], 0).unwrap();
    let bytes = device.seal(directory.path().join("next"), |path| std::fs::read(path)).unwrap().unwrap();
    let remote = Arc::new(Stalling { bytes, is_armed: false.into(), gate: Barrier::new(2) });
    device.rebase(Arc::new(Stack::default().with(&Layer::of(remote.clone()).unwrap(), 0)));
    remote.is_armed.store(true, Relaxed);

    let (reader, writer, (sender, passed)) = (device.clone(), device.clone(), mpsc::channel());
    let stalled = std::thread::spawn(move || reader.read_range(0, PAGE as u64).unwrap());
    remote.gate.wait();
    std::thread::spawn(move || {
        let mut page = [0; PAGE];
        assert!(writer.read_within(Reach::Local, &mut page, 0).is_err());
        assert!(writer.write_changes_at(Reach::Local, &page, 0).is_err());
        writer.write_at(&[2; PAGE], PAGE as u64).unwrap();
        writer.read_within(Reach::Local, &mut page, PAGE as u64).unwrap();
        sender.send(page).unwrap();
    });
    // The limit only ends a hang.
    assert_eq!(passed.recv_timeout(Duration::from_secs(30)).unwrap(), [2; PAGE]);
    remote.gate.wait();
    assert_eq!(stalled.join().unwrap(), [1; PAGE]);
}
