use std::io::ErrorKind;

use aenv_layer::Reach;
use aenv_store::Shelf;
use aenv_types::VmId;

use super::*;
use crate::tests::TestDaemon;

const STAGING_SIZE: u64 = 1 << 20;
const BLOCK: usize = 32 << 10;
const SIZE: usize = 128 * BLOCK;

/// Appends blocks to the disk and to `model` until the budget refuses one, or the disk is full.
fn fill(daemon: &TestDaemon, vm: &VmId, model: &mut Vec<u8>) {
    while model.len() < SIZE {
        let block = vec![u8::try_from(model.len() / BLOCK + 1).unwrap(); BLOCK];
        if let Err(error) = daemon.write_disk(vm, &block, model.len()) {
            return assert_eq!(error.kind(), ErrorKind::WouldBlock);
        }
        model.extend(block);
    }
}

/// Returns how many layers a collection with no grace period leaves in the store.
fn collect(daemon: &TestDaemon) -> usize {
    daemon.wait_for_uploads();
    daemon.store().collect(Duration::ZERO, std::iter::empty()).unwrap();
    daemon.store().ids(Shelf::Layers).count()
}

#[test]
fn a_guest_writes_more_than_staging_holds_and_the_layers_last_as_long_as_its_vm() {
    let daemon = TestDaemon::new(STAGING_SIZE);
    daemon.start_uploader();
    let vm = daemon.attach_empty(SIZE);
    let mut model = Vec::new();
    let mut spills = 0;
    fill(&daemon, &vm, &mut model);
    while model.len() < SIZE {
        assert!(daemon.attachment(&vm).disk.device().unsealed_bytes() <= STAGING_SIZE);
        assert!(daemon.budget.review(), "a write that waits causes a spill");
        spill_largest(&daemon.exports).unwrap();
        spills += 1;
        assert_eq!(collect(&daemon), spills);
        assert!(!daemon.budget.review(), "the upload has made room");
        fill(&daemon, &vm, &mut model);
    }
    assert!(spills >= 3);

    let daemon = daemon.crash();
    daemon.attachment(&vm).renew_spill_root().unwrap();
    assert_eq!(collect(&daemon), spills);
    assert!(daemon.read_disk(&vm, SIZE) == model);

    daemon.exports.detach(&vm);
    assert_eq!(collect(&daemon), 0);
}

#[test]
fn the_largest_writer_waits_first_and_is_spilled_first() {
    let daemon = TestDaemon::new(STAGING_SIZE);
    let [large, small] = [(); 2].map(|()| daemon.attach_empty(SIZE));
    let mut model = Vec::new();
    fill(&daemon, &large, &mut model);
    daemon.write_disk(&small, &[1; BLOCK], 0).unwrap();

    spill_largest(&daemon.exports).unwrap();
    assert_eq!([&large, &small].map(|vm| daemon.attachment(vm).disk.layers().len()), [1, 0]);
    let sealed = daemon.exports.seal(&large).unwrap();
    assert!(sealed.added.disk_bytes >= model.len() as u64, "the next capture counts what was spilled");
    assert_eq!(daemon.exports.seal(&large).unwrap().added.disk_bytes, 0);
}

#[test]
fn a_capture_may_exceed_the_limit_and_guests_do_not_wait_for_what_no_upload_frees() {
    let daemon = TestDaemon::new(STAGING_SIZE);
    let [captured, writer] = [(); 2].map(|()| daemon.attach_empty(SIZE));
    let changes = &daemon.attachment(&captured).changes_file.content;
    for offset in (0..2 * STAGING_SIZE).step_by(BLOCK) {
        daemon.budget.review();
        changes.write(Reach::Remote, &[1; BLOCK], offset).unwrap();
    }
    assert!(!daemon.budget.review() && !daemon.budget.can_spare(0));
    daemon.write_disk(&writer, &[1; BLOCK], 0).unwrap();
}
