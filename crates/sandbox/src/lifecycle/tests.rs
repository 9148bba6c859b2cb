use aenv_types::Retention;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestCaseResult, TestRunner};

use super::Request::*;
use super::*;

const RECORD: &str = r#"{"id":"a","snapshot":"b","state":{"running":{"deadline":"1970-01-01T00:01:00Z"}},
    "access_token":"","started_at":"1970-01-01T00:00:00Z","settings":{"template":"c","metadata":{},"env":{},
    "shape":{"vcpus":1,"memory_mib":256,"disk_mib":64},"on_timeout":"kill"}}"#;

fn time() -> impl Strategy<Value = Duration> {
    prop_oneof![9 => 0..100u64, 1 => Just(u64::MAX)].prop_map(Duration::from_secs)
}

fn sandbox() -> impl Strategy<Value = Sandbox> {
    let on_timeout = select(vec![OnTimeout::Kill, OnTimeout::Pause, OnTimeout::PauseDiskOnly]);
    (on_timeout, prop::option::of(time()), prop::option::of(time())).prop_map(
        |(on_timeout, auto_resume, retention)| {
            let mut sandbox: Sandbox = serde_json::from_str(RECORD).unwrap();
            (sandbox.settings.on_timeout, sandbox.settings.auto_resume) = (on_timeout, auto_resume);
            sandbox.settings.retention =
                retention.map(|time| Retention { time, set_at: Timestamp::UNIX_EPOCH });
            sandbox
        },
    )
}

fn request() -> impl Strategy<Value = Request> {
    (time(), select(vec![Keep::Everything, Keep::DiskOnly])).prop_flat_map(|(time, keep)| {
        let timed = [Connect(time, keep), Resume(time, keep), Extend(time), SetTimeout(time)];
        let others = [
            Traffic,
            Unpark,
            Look,
            Pause(keep),
            Capture(keep),
            Tick,
            Tick,
            Sleep,
            Idle,
            Depart,
            Shutdown,
            Park,
        ];
        prop_oneof![60 => select([&timed[..], &others].concat()), 1 => select(vec![Kill, VmExited])]
    })
}

#[test]
fn the_record_and_the_vm_always_agree() {
    let config = ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let lives = (sandbox(), prop::collection::vec((0..20u64, request()), 1..40));
    TestRunner::new(config).run(&lives, |(sandbox, history)| live(sandbox, history)).unwrap();
}

fn deadline_of(state: State) -> Option<Timestamp> {
    if let State::Running { deadline } | State::Asleep { deadline } = state { Some(deadline) } else { None }
}

/// Each request comes some seconds after the one before.
fn live(mut sandbox: Sandbox, history: Vec<(u64, Request)>) -> TestCaseResult {
    let (mut now, mut has_vm) = (Timestamp::UNIX_EPOCH, true);
    for (seconds, request) in history {
        now = after(now, Duration::from_secs(seconds));
        let before = sandbox.state;
        let timed_out = deadline_of(before).is_some_and(|deadline| deadline <= now);
        let Ok(step) = decide(&sandbox, request, now) else {
            prop_assert!(
                !matches!(
                    request,
                    Connect(..) | Kill | Look | Tick | Sleep | Idle | Depart | Shutdown | Park
                ),
                "never refused"
            );
            continue;
        };
        match step {
            Step::Nothing => {}
            Step::Become(next) => sandbox.state = next,
            Step::CaptureAndContinue(_) => prop_assert!(has_vm),
            Step::Restore { deadline, keep } => {
                let asked = matches!(request, Connect(_, asked) | Resume(_, asked) if asked == keep);
                prop_assert!(
                    !has_vm && (keep == Keep::Everything || asked),
                    "memory is never dropped unasked"
                );
                if let (State::Paused { kept, .. }, false) = (before, asked) {
                    prop_assert!(kept == Keep::Everything && sandbox.settings.auto_resume.is_some());
                }
                (sandbox.state, has_vm) = (State::Running { deadline }, true);
            }
            Step::CaptureAndStop(next) => {
                prop_assert!(has_vm);
                (sandbox.state, has_vm) = (next, false);
            }
            Step::Destroy => {
                let expired = !has_vm && sandbox.expires_at().is_some_and(|end| end <= now);
                let is_due = expired || (timed_out && sandbox.settings.on_timeout == OnTimeout::Kill);
                prop_assert!(matches!(
                    (request, has_vm, is_due),
                    (Kill, ..) | (VmExited, true, _) | (Tick, _, true)
                ));
                break;
            }
        }
        let state = sandbox.state;
        prop_assert_eq!(has_vm, matches!(state, State::Running { .. }));
        match (request, deadline_of(state)) {
            (Connect(time, _) | Resume(time, _) | Extend(time), Some(deadline)) => {
                prop_assert!(deadline >= after(now, time) && Some(deadline) >= deadline_of(before));
            }
            (SetTimeout(time), deadline) => prop_assert_eq!(deadline, Some(after(now, time))),
            (Sleep | Idle | Depart, deadline) => {
                prop_assert!(!has_vm);
                prop_assert_eq!((deadline, state.is_paused()), (deadline_of(before), before.is_paused()));
            }
            (Connect(..) | Resume(..) | Extend(_) | Traffic, _) => prop_assert!(has_vm),
            (Unpark, _) => prop_assert!(has_vm || state == before),
            (Pause(_), _) => {
                prop_assert!(matches!(state, State::Paused { .. }), "a pause must keep traffic out")
            }
            (Shutdown, _) => prop_assert!(!has_vm),
            (Park, deadline) => prop_assert!(!has_vm && (deadline.is_none() || timed_out)),
            (Tick, _) => prop_assert_eq!(state != before, timed_out),
            (Capture(_) | Look | VmExited, _) => prop_assert_eq!(state, before),
            (Kill, _) => prop_assert!(false, "a kill always destroys"),
        }
    }
    Ok(())
}
