use std::fs::{self, File};
use std::io::Write;

use aenv_layer::{Reach, Source, in_memory};
use fastrand::Rng;

use super::*;
use crate::recovery;
use crate::tests::{PASSING, TestDaemon, WRITABLE, read, wait_until};

const SIZE: usize = 64 << 10;
const PAGE: usize = 4096;
const AMPLE: u64 = 1 << 30;

/// What a VM's disk and memory must hold.
#[derive(Clone)]
struct Model {
    disk: Vec<u8>,
    memory: Vec<u8>,
}

/// Writes a random range, aligned to `unit`, to both `content` and `model`. One write in four is of zeros.
fn write_randomly(rng: &mut Rng, unit: usize, content: &Content, model: &mut [u8]) {
    let offset = rng.usize(..SIZE) / unit * unit;
    let length = rng.usize(1..=3 * PAGE).next_multiple_of(unit).min(SIZE - offset);
    let data = &mut model[offset..offset + length];
    if rng.u8(..4) == 0 {
        data.fill(0)
    } else {
        rng.fill(data)
    }
    content.write(Reach::Remote, data, offset as u64).unwrap();
}

/// Leaves what a daemon leaves if it dies in the middle of a journal entry.
fn tear_journals(daemon: &TestDaemon) {
    for path in [WRITABLE, PASSING].into_iter().flat_map(|name| daemon.files_in(name)) {
        // An entry has 24 bytes, and a journal may be torn already.
        if path.extension().is_some_and(|it| it == "journal") && path.metadata().unwrap().len() % 24 == 0 {
            File::options().append(true).open(path).unwrap().write_all(&[0xFF; 11]).unwrap();
        }
    }
}

/// Makes the updates of the VM's recovery record fail during `work`.
fn with_unwritable_record<T>(daemon: &TestDaemon, vm: &VmId, work: impl FnOnce() -> T) -> T {
    let obstacle = daemon.path(recovery::DIRECTORY).join(format!("{vm}.new"));
    fs::create_dir(&obstacle).unwrap();
    let outcome = work();
    fs::remove_dir(obstacle).unwrap();
    outcome
}

#[test]
fn no_answered_write_is_lost_through_seals_spills_and_crashes() {
    for seed in 0..6 {
        let mut rng = Rng::with_seed(seed);
        let mut daemon = TestDaemon::new(AMPLE);
        let vm = daemon.attach_empty(SIZE);
        let files = daemon.attachment(&vm).files();
        let mut model = Model { disk: vec![0; SIZE], memory: vec![0; SIZE] };
        let mut captures = Vec::new();

        for step in 0..150 {
            let attachment = daemon.attachment(&vm);
            match rng.u8(..20) {
                0..8 => {
                    let unit = rng.choice([1, 512, PAGE]).unwrap();
                    write_randomly(&mut rng, unit, &attachment.disk_drive.content, &mut model.disk);
                }
                8..12 => write_randomly(&mut rng, PAGE, &attachment.changes_file.content, &mut model.memory),
                12..15 => captures.push((daemon.exports.seal(&vm).unwrap().layers, model.clone())),
                15 => _ = attachment.spill().unwrap(),
                16 | 17 => _ = with_unwritable_record(&daemon, &vm, || daemon.exports.seal(&vm)),
                _ => {
                    drop(attachment);
                    daemon.compactor.wait_for_merges();
                    tear_journals(&daemon);
                    daemon = daemon.crash();
                }
            }
            let attachment = daemon.attachment(&vm);
            assert!(read(&attachment.disk_drive.content, SIZE) == model.disk, "seed {seed}, step {step}");
            assert!(read(&attachment.changes_file.content, SIZE) == model.memory, "seed {seed}, step {step}");
        }

        let daemon = daemon.crash();
        let recovered = daemon.attachment(&vm).files();
        let paths = |files: Files| [files.image, files.disk, files.memory, files.changes];
        assert_eq!(paths(recovered), paths(files), "the VMM still has these files open");
        for (layers, model) in captures {
            let child = daemon.attachment(&daemon.attach(layers, SIZE));
            assert!(read(&child.disk_drive.content, SIZE) == model.disk, "seed {seed}");
            assert!(read(&child.memory_file.export.content, SIZE) == model.memory, "seed {seed}");
        }
    }
}

#[test]
fn a_memory_file_and_its_overlay_are_the_capture_through_pauses_and_crashes() {
    for seed in 0..6 {
        let mut rng = Rng::with_seed(seed);
        let mut daemon = TestDaemon::new(AMPLE);
        let mut vm = daemon.attach_empty(SIZE);
        let mut memory = vec![0; SIZE];
        let mut overlays = 0;
        for step in 0..40 {
            write_randomly(&mut rng, PAGE, &daemon.attachment(&vm).changes_file.content, &mut memory);
            let layers = daemon.exports.seal(&vm).unwrap().layers;
            daemon.exports.detach(&vm);
            let overlay;
            (vm, overlay) = daemon.attach_with(layers, SIZE, true);
            if rng.u8(..8) == 0 {
                daemon = daemon.crash();
            }
            let mut mapped = read(&daemon.attachment(&vm).memory_file.export.content, SIZE);
            if let Some(overlay) = overlay {
                let offsets = overlay.ranges.iter().cloned().flatten();
                offsets.zip(&overlay.bytes[..]).for_each(|(offset, byte)| mapped[in_memory(offset)] = *byte);
                overlays += 1;
            }
            assert!(mapped == memory, "seed {seed}, step {step}");
        }
        assert!(overlays > 20, "seed {seed}: only {overlays} resumes shared a file");
    }
}

#[test]
fn an_overlay_is_read_from_a_layer_that_was_uploaded_after_it_was_opened() {
    let daemon = TestDaemon::new(AMPLE);
    let vm = daemon.attach_empty(SIZE);
    // A spilled layer stands in for a pause's, because it is uploaded without a manifest.
    daemon.write_disk(&vm, &[1; PAGE], 0).unwrap();
    assert!(daemon.attachment(&vm).spill().unwrap());
    let files = [daemon.layers.file(&daemon.attachment(&vm).disk.layers()[0], None)];
    let upper = stacks::open_layers(&files).unwrap();
    let lower = Stack::default();
    let memory = lower.with(&upper[0], 0);

    daemon.start_uploader();
    wait_until(|| memory.read_within(Reach::Local, &mut [0; PAGE], 0).is_err());
    assert!(read_overlay(&memory, &lower, &upper, &files).unwrap().bytes[..] == [1; PAGE]);
}

#[test]
fn a_seal_that_cannot_be_recorded_stages_nothing_and_its_writes_join_the_next() {
    let daemon = TestDaemon::new(AMPLE);
    let vm = daemon.attach_empty(SIZE);
    daemon.write_disk(&vm, &[1; PAGE], 0).unwrap();
    assert!(with_unwritable_record(&daemon, &vm, || daemon.exports.seal(&vm)).is_err());
    assert_eq!(daemon.store().staged_bytes(), 0);

    daemon.write_disk(&vm, &[2; PAGE], PAGE).unwrap();
    let layers = daemon.exports.seal(&vm).unwrap().layers;
    assert_eq!(layers.disk.len(), 1);
    let daemon = daemon.crash();
    assert!(daemon.read_disk(&daemon.attach(layers, SIZE), 2 * PAGE) == [[1; PAGE], [2; PAGE]].concat());
}

#[test]
fn a_disk_that_lost_a_write_is_neither_sealed_nor_recovered() {
    let daemon = TestDaemon::new(AMPLE);
    let [damaged, sound] = [(); 2].map(|()| daemon.attach_empty(SIZE));
    for vm in [&damaged, &sound] {
        daemon.write_disk(vm, &[1; PAGE], 0).unwrap();
    }
    daemon.attachment(&damaged).disk_drive.content.fail("a write", &io::Error::other("injected"));
    assert!(daemon.exports.seal(&damaged).is_err());
    assert!(!daemon.attachment(&damaged).spill().unwrap());

    let daemon = daemon.crash();
    let faults = daemon.exports.faults();
    assert_eq!(faults.len(), 1);
    assert_eq!(faults[&damaged].severity, Severity::Fatal);
    assert!(daemon.exports.attachment(&damaged).is_err());
    assert!(daemon.read_disk(&sound, PAGE) == [1; PAGE]);
    assert_eq!(daemon.files_in(WRITABLE).len(), 2, "only the sound disk's layer and its journal are left");
}

#[test]
fn a_detach_leaves_no_file_even_while_a_capture_holds_the_attachment() {
    let daemon = TestDaemon::new(AMPLE);
    let vm = daemon.attach_empty(SIZE);
    let held = daemon.attachment(&vm);
    daemon.write_disk(&vm, &[1; PAGE], 0).unwrap();
    held.changes_file.content.write(Reach::Remote, &[1; PAGE], 0).unwrap();

    daemon.exports.detach(&vm);
    assert!(held.seal().is_err());
    assert!([WRITABLE, PASSING, recovery::DIRECTORY].iter().all(|name| daemon.files_in(name).is_empty()));
}
