//! The fuzzers' checks, on valid inputs with a few changes.
#![cfg(test)]

use std::cell::Cell;

use aenv_parsers::{
    compose, conversion, docker, egress, frames, guest, layers, manifests, settings, variables,
};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};

#[derive(Clone, Debug)]
enum Change {
    Overwrite(Vec<u8>),
    Add(u8),
    Insert(Vec<u8>),
    Remove(usize),
    Cut,
}

fn change() -> impl Strategy<Value = Change> {
    let edge = (0..64u32, -1..=1i64).prop_map(|(bit, step)| (1u64 << bit).wrapping_add_signed(step));
    let words = ["0", "9", "-", ".", "/", "..", "\0", "\"", "null", "77777777777", "e38", ".wh."];
    let bytes = prop_oneof![
        any::<u8>().prop_map(|byte| vec![byte]),
        prop_oneof![edge, Just(u64::MAX)].prop_map(|number| number.to_le_bytes().to_vec()),
        select(words.to_vec()).prop_map(Vec::from),
    ];
    prop_oneof![
        6 => bytes.clone().prop_map(Change::Overwrite),
        4 => select(vec![1, 2, 254, 255]).prop_map(Change::Add),
        2 => bytes.prop_map(Change::Insert),
        1 => (1..9usize).prop_map(Change::Remove),
        1 => Just(Change::Cut),
    ]
}

/// Most of a tar or a layer is padding, and its fields lie where the bytes vary.
fn places(seed: &[u8]) -> Vec<usize> {
    let varies = |at: &usize| seed[at.saturating_sub(4)..].iter().take(8).any(|byte| *byte != seed[*at]);
    (1..seed.len()).filter(varies).collect()
}

fn apply(input: &mut Vec<u8>, at: usize, change: Change) {
    if at >= input.len() {
        return;
    }
    match change {
        Change::Overwrite(bytes) => input[at..].iter_mut().zip(bytes).for_each(|(old, new)| *old = new),
        Change::Add(step) => input[at] = input[at].wrapping_add(step),
        Change::Insert(bytes) => drop(input.splice(at..at, bytes)),
        Change::Remove(length) => drop(input.drain(at..input.len().min(at + length))),
        Change::Cut => input.truncate(at),
    }
}

fn holds(check: fn(&[u8]) -> bool, seeds: &[Vec<u8>], cases: u32) {
    for (number, seed) in seeds.iter().enumerate() {
        assert!(check(seed), "seed {number} is refused");
    }
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let changes = prop::collection::vec((any::<Index>(), change()), 1..4);
    let places: Vec<_> = seeds.iter().map(|seed| places(seed)).collect();
    let accepted = Cell::new(0);
    let outcome = TestRunner::new(config).run(&(0..seeds.len(), changes), |(seed, changes)| {
        let mut input = seeds[seed].clone();
        changes.into_iter().for_each(|(place, change)| apply(&mut input, *place.get(&places[seed]), change));
        accepted.set(accepted.get() + u32::from(check(&input)));
        Ok(())
    });
    outcome.unwrap();
    // Otherwise the changes test only the first check, or none.
    assert!((cases / 50..cases * 9 / 10).contains(&accepted.get()), "{accepted:?} of {cases} were accepted");
}

#[test]
fn layers_read_as_their_index_says() {
    holds(layers::check, &layers::seeds(), 2000);
}

#[test]
fn documents_are_refused_or_usable() {
    holds(manifests::check, &manifests::seeds(), 2000);
}

#[test]
fn tars_are_refused_or_become_sound_filesystems() {
    holds(conversion::check, &conversion::seeds(), 600);
}

#[test]
fn frames_read_alike_in_any_pieces() {
    holds(frames::check, &frames::seeds(), 4000);
}

#[test]
fn compose_files_read_alike_from_windows() {
    holds(compose::check, &compose::seeds(), 2000);
}

#[test]
fn variables_expand_within_their_bounds() {
    holds(variables::check, &variables::seeds(), 2000);
}

#[test]
fn a_guest_gets_no_further_than_its_reply() {
    holds(guest::check, &guest::seeds(), 2000);
}

#[test]
fn dockers_mounts_and_frames_are_refused_or_sound() {
    holds(docker::check, &docker::seeds(), 2000);
}

#[test]
fn what_reaches_the_proxy_and_the_nfs_server_is_refused_or_sound() {
    holds(egress::check, &egress::seeds(), 4000);
}

#[test]
fn a_databases_url() {
    holds(settings::check, &settings::seeds(), 4000);
}
