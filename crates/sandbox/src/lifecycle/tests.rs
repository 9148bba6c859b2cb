use aenv_types::{Retention, Snapshot};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestCaseResult, TestRunner};

use super::Input::*;
use super::*;

const SETTINGS: &str = r#"{"template":"c","metadata":{},"env":{},"shape":{"vcpus":1,"memory_mib":256,"disk_mib":64},
    "on_timeout":"kill"}"#;

pub(crate) fn new_sandbox(timeout: Duration) -> NewSandbox {
    NewSandbox {
        id: SandboxId::random(),
        project: Project::default(),
        settings: serde_json::from_str(SETTINGS).unwrap(),
        access_token: String::new(),
        traffic_token: None,
        manifest: ManifestId::random(),
        source: Snapshot::default().into(),
        differs_from_template: false,
        timeout,
    }
}

pub(crate) fn running_sandbox() -> Sandbox {
    decide(None, Create(new_sandbox(Duration::from_secs(60)).into()), Timestamp::UNIX_EPOCH).unwrap().0
}

fn time() -> impl Strategy<Value = Duration> {
    prop_oneof![9 => 0..100u64, 1 => Just(u64::MAX)].prop_map(Duration::from_secs)
}

fn sandbox() -> impl Strategy<Value = Sandbox> {
    let on_timeout = select(vec![OnTimeout::Kill, OnTimeout::Pause, OnTimeout::PauseDiskOnly]);
    (on_timeout, prop::option::of(time()), prop::option::of(time())).prop_map(
        |(on_timeout, auto_resume, retention)| {
            let sandbox = running_sandbox();
            let retention = retention.map(|time| Retention { time, set_at: Timestamp::UNIX_EPOCH });
            Sandbox {
                settings: Settings { on_timeout, auto_resume, retention, ..sandbox.settings },
                ..sandbox
            }
        },
    )
}

fn input() -> impl Strategy<Value = Input> {
    let checkpoint =
        Checkpoint { template: TemplateId::random(), manifest: ManifestId::random(), memory: None };
    let rare =
        [RollBack(checkpoint.into()), Migrate(NodeId::random()), Create(new_sandbox(Duration::ZERO).into())];
    (time(), select(vec![Keep::Everything, Keep::DiskOnly])).prop_flat_map(move |(time, keep)| {
        let timed = [Connect(time, keep), Resume(time, keep), Extend(time), SetTimeout(time)];
        let others = [
            Traffic,
            Wake,
            Look,
            Pause(keep),
            Capture(keep),
            Tick,
            Tick,
            Evict,
            Idle(None),
            Idle(Some(after(Timestamp::UNIX_EPOCH, time.saturating_mul(4)))),
            Shutdown,
            Park,
        ];
        let last = vec![Kill, VmExited, Gone(Reason::Lost)];
        prop_oneof![60 => select([&timed[..], &others, &rare].concat()), 1 => select(last)]
    })
}

#[test]
fn only_a_create_makes_a_record_and_that_one_runs() {
    assert_eq!(running_sandbox().state, State::Running { deadline: Timestamp::from_second(60).unwrap() });
    assert_eq!(decide(None, Traffic, Timestamp::UNIX_EPOCH).err(), Some(Refusal::NotCreated));
}

#[test]
fn the_record_and_the_vm_always_agree() {
    let config = ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let lives = (sandbox(), prop::collection::vec((0..20u64, input()), 1..40));
    TestRunner::new(config).run(&lives, |(sandbox, history)| live(sandbox, history)).unwrap();
}

fn deadline_of(state: State) -> Option<Timestamp> {
    if let State::Running { deadline } | State::Asleep { deadline } = state { Some(deadline) } else { None }
}

/// Each input comes some seconds after the one before.
fn live(mut sandbox: Sandbox, history: Vec<(u64, Input)>) -> TestCaseResult {
    let mut now = Timestamp::UNIX_EPOCH;
    let mut has_vm = true;
    for (seconds, input) in history {
        now = after(now, Duration::from_secs(seconds));
        let before = sandbox.state;
        let wakes_at = sandbox.wakes_at();
        let timed_out = deadline_of(before).is_some_and(|deadline| deadline <= now);
        let Ok((next, action)) = decide(Some(sandbox.clone()), input.clone(), now) else {
            let may_be_refused = matches!(
                input,
                Create(_) | Resume(..) | Extend(_) | SetTimeout(_) | Traffic | Pause(_) | Capture(_)
            );
            prop_assert!(may_be_refused);
            continue;
        };
        prop_assert!(
            next == sandbox || matches!(action, Action::Write | Action::RollBack(_)),
            "a change is written"
        );
        sandbox = next;
        match action {
            Action::Nothing | Action::Write => {}
            Action::WakeFirst => {
                prop_assert!(wakes_at.is_some() && matches!(input, Pause(_) | Capture(_)));
                continue;
            }
            Action::Start(..) => prop_assert!(false, "a sandbox is created once"),
            Action::CaptureAndContinue(_) => prop_assert!(has_vm),
            Action::Restore(keep, deadline) => {
                let asked = matches!(input, Connect(_, asked) | Resume(_, asked) if asked == keep);
                prop_assert!(
                    !has_vm && (keep == Keep::Everything || asked),
                    "memory is never dropped unasked"
                );
                if let (State::Paused { kept, .. }, false) = (before, asked) {
                    prop_assert!(kept == Keep::Everything && sandbox.settings.auto_resume.is_some());
                }
                (sandbox.state, has_vm) = (deadline.running(now), true);
            }
            Action::CaptureAndStop(Suspension(next, _, sleep))
            | Action::Migrate(Some(Suspension(next, _, sleep)), _) => {
                prop_assert!(has_vm);
                (sandbox.state, sandbox.sleep, has_vm) = (next, sleep, false);
            }
            Action::Migrate(None, _) => prop_assert!(!has_vm),
            Action::RollBack(_) => has_vm = false,
            Action::Terminate(reason) => {
                let expired = !has_vm && sandbox.expires_at().is_some_and(|end| end <= now);
                let is_due = expired || (timed_out && sandbox.settings.on_timeout == OnTimeout::Kill);
                prop_assert!(matches!(
                    (input, reason, has_vm, is_due),
                    (Kill, Reason::Killed, ..)
                        | (Gone(_), Reason::Lost, ..)
                        | (VmExited, Reason::Lost, true, _)
                        | (Tick, Reason::Timeout, _, true)
                ));
                break;
            }
        }
        let state = sandbox.state;
        prop_assert_eq!(has_vm, matches!(state, State::Running { .. }));
        match (input, deadline_of(state)) {
            (Connect(time, _) | Resume(time, _) | Extend(time), Some(deadline)) => {
                prop_assert!(deadline >= after(now, time) && Some(deadline) >= deadline_of(before));
            }
            (SetTimeout(time), deadline) => prop_assert_eq!(deadline, Some(after(now, time))),
            (Evict | Idle(_) | Migrate(_) | RollBack(_), deadline) => {
                prop_assert!(!has_vm);
                prop_assert_eq!((deadline, state.is_paused()), (deadline_of(before), before.is_paused()));
            }
            (Connect(..) | Resume(..) | Extend(_) | Traffic, _) => prop_assert!(has_vm),
            (Wake, _) => prop_assert!(has_vm || state == before),
            (Pause(_), _) => {
                prop_assert!(matches!(state, State::Paused { .. }), "a pause must keep traffic out")
            }
            (Shutdown, _) => prop_assert!(!has_vm),
            (Park, deadline) => prop_assert!(!has_vm && (deadline.is_none() || timed_out)),
            (Tick, _) => {
                prop_assert_eq!(state != before, timed_out || wakes_at.is_some_and(|time| time <= now))
            }
            (Capture(_) | Look | VmExited, _) => prop_assert_eq!(state, before),
            (Create(_) | Kill | Gone(_), _) => prop_assert!(false, "these never leave a sandbox as it was"),
        }
    }
    Ok(())
}
