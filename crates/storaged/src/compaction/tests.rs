use std::sync::Weak;

use super::*;
use crate::tests::{TestDaemon, wait_until};

const PAGE: usize = 4096;
const SIZE: usize = 64 * PAGE;
const AMPLE: u64 = 1 << 30;

impl Compactor {
    pub(crate) fn wait_for_merges(&self) {
        wait_until(|| lock(&self.merges).iter().all(|merge| merge.result.get().is_some()));
    }
}

/// Stages a stack that is just deep enough to be merged.
fn deep_stack(daemon: &TestDaemon) -> Vec<Arc<LayerFile>> {
    let stage = |page: usize| {
        let mut layer = WritableLayer::create(&daemon.budget.passing).unwrap();
        layer.write_at(&[1; PAGE], (page * PAGE) as u64).unwrap();
        layer.seal(SIZE as u64).unwrap();
        let file = daemon.layers.file(&LayerId::random(), None);
        daemon.store().put_file(Shelf::Layers, file.id(), layer.path()).unwrap();
        file.layer().unwrap();
        file
    };
    (0..=MAX_DEPTH).map(stage).collect()
}

/// Waits for the merge's thread to end. Its layer can be swept from staging once the returned handle is dead.
fn result_of(merge: &Arc<Merge>) -> Weak<LayerFile> {
    wait_until(|| Arc::strong_count(merge) == 2);
    Arc::downgrade(&merge.result.get().unwrap().as_ref().unwrap().file)
}

#[test]
fn repeated_captures_keep_a_stack_shallow_and_its_content_intact() {
    let daemon = TestDaemon::new(AMPLE);
    let vm = daemon.attach_empty(SIZE);
    // Later rounds zero parts of the lowest layer, which no merge includes.
    let mut model = vec![0xAA; SIZE];
    daemon.write_disk(&vm, &model, 0).unwrap();
    let base = daemon.exports.seal(&vm).unwrap().layers.disk.remove(0);

    for round in 0..50u8 {
        let page = &mut model[usize::from(round % 40) * PAGE..][..PAGE];
        page.fill(round % 3);
        daemon.write_disk(&vm, page, usize::from(round % 40) * PAGE).unwrap();
        daemon.compactor.wait_for_merges();
        let layers = daemon.exports.seal(&vm).unwrap().layers;
        assert!(layers.disk.len() <= MAX_DEPTH + 1 && layers.disk[0] == base, "round {round}");
        assert!(daemon.read_disk(&vm, SIZE) == model, "round {round}");
    }
    let daemon = daemon.crash();
    assert!(daemon.attachment(&vm).disk.layers().len() <= MAX_DEPTH + 1, "merges reach the recovery record");
    assert!(daemon.read_disk(&vm, SIZE) == model);
}

#[test]
fn an_idle_daemon_drops_a_merge_that_no_stack_uses_and_keeps_one_that_is_used() {
    let daemon = TestDaemon::new(AMPLE);
    let shelf_life = Duration::from_millis(10);
    let compactor =
        Arc::new(Compactor { shelf_life, ..Compactor::new(daemon.layers.clone(), daemon.budget.clone()) });
    let stacks = [(); 2].map(|()| deep_stack(&daemon));
    let [used, abandoned] = stacks.each_ref().map(|stack| compactor.merge_for(stack).unwrap());
    let [used_layer, abandoned_layer] = [&used, &abandoned].map(result_of);

    drop(abandoned);
    let pruner = compactor.clone();
    std::thread::spawn(move || pruner.keep_pruning());
    wait_until(|| abandoned_layer.strong_count() == 0);

    // The used merge began first, so its shelf life is over too.
    assert!(Arc::ptr_eq(&compactor.merge_for(&stacks[0]).unwrap(), &used));
    drop(used);
    wait_until(|| used_layer.strong_count() == 0);
}

#[test]
fn a_merge_waits_for_a_stopped_sandbox_and_is_applied_only_once() {
    let daemon = TestDaemon::new(AMPLE);
    let stack = deep_stack(&daemon);
    assert!(daemon.compactor.merge_for(&stack[1..]).is_none(), "a shallower stack is left alone");
    let layer = result_of(&daemon.compactor.merge_for(&stack).unwrap());

    daemon.compactor.prune();
    let merge = daemon.compactor.merge_for(&stack).unwrap();
    let shorter = merge.apply(&stack).unwrap();
    assert_eq!(shorter.len(), 2);
    assert!(Arc::ptr_eq(&shorter[1], &layer.upgrade().unwrap()));

    assert!(merge.apply(&stack).is_none());
    assert!(!Arc::ptr_eq(&daemon.compactor.merge_for(&stack).unwrap(), &merge));
    daemon.compactor.wait_for_merges();
}

#[test]
fn layers_that_nothing_has_opened_are_merged_too() {
    let daemon = TestDaemon::new(AMPLE);
    let ids = stacks::ids(&deep_stack(&daemon));
    let stack: Vec<_> = ids.iter().map(|id| daemon.layers.file(id, None)).collect();
    assert!(stack.iter().all(|file| file.size() == 0));
    let merge = daemon.compactor.merge_for(&stack).unwrap();
    daemon.compactor.wait_for_merges();
    assert_eq!(merge.apply(&stack).unwrap().len(), 2);
}

#[test]
fn a_merge_takes_no_room_that_guests_need() {
    let daemon = TestDaemon::new(SIZE as u64);
    let stack = deep_stack(&daemon);
    let staged = daemon.store().staged_bytes();
    let merge = daemon.compactor.merge_for(&stack).unwrap();
    daemon.compactor.wait_for_merges();
    assert!(merge.apply(&stack).is_none());
    assert_eq!(daemon.store().staged_bytes(), staged);

    daemon.compactor.prune();
    assert!(lock(&daemon.compactor.merges).is_empty(), "a failed merge can be tried again");
}

#[test]
fn layers_that_are_larger_than_all_above_them_stay_unmerged() {
    assert_eq!(kept(&[1; 17]), 1);
    assert_eq!(kept(&[[1, 100, 20].as_slice(), &[1; 14]].concat()), 3);
    assert_eq!(kept(&(0..17).rev().map(|power| 1 << power).collect::<Vec<_>>()), MAX_KEPT);
}
