//! What a request does to a sandbox, as a pure function.
//!
//! ```text
//!            pause, timeout                    shutdown
//!   Paused ◀──────────────── Running ─────────────────────▶ Parked
//!          ────────────────▶    │    ◀─────────────────────
//!               connect         │    connect, traffic, new timeout
//!                               ▼
//!                 kill, timeout, the VM's exit
//! ```

use std::time::Duration;

use aenv_catalog::{OnTimeout, State};
use jiff::Timestamp;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Request {
    /// Run for at least this long from now.
    Connect(Duration),
    /// Run for exactly this long from now.
    SetTimeout(Duration),
    /// A call is on its way to the agent.
    Traffic,
    Pause,
    /// For a checkpoint or a fork.
    Capture,
    Kill,
    /// The deadline may have passed.
    Tick,
    VmExited,
    Shutdown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    Nothing,
    /// Only the record changes.
    Become(State),
    Restore {
        deadline: Timestamp,
    },
    CaptureAndStop(State),
    CaptureAndContinue,
    Destroy,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("is already paused")]
    AlreadyPaused,
    #[error("is paused: connect to it first, or run `aenv resume`")]
    Paused,
}

pub(crate) fn after(now: Timestamp, time: Duration) -> Timestamp {
    now.checked_add(time).unwrap_or(Timestamp::MAX)
}

pub(crate) fn time_until(deadline: Timestamp, now: Timestamp) -> Duration {
    deadline.duration_since(now).try_into().unwrap_or_default()
}

pub(crate) fn decide(
    state: State,
    on_timeout: OnTimeout,
    request: Request,
    now: Timestamp,
) -> Result<Step, Refusal> {
    use {Request::*, State::*};
    let running_for = |time| Running { deadline: after(now, time) };
    let restore_for = |time| Step::Restore { deadline: after(now, time) };
    Ok(match (state, request) {
        (_, Kill) | (Running { .. }, VmExited) => Step::Destroy,

        (Running { deadline }, Connect(time)) if after(now, time) > deadline => {
            Step::Become(running_for(time))
        }
        (Running { .. }, SetTimeout(time)) => Step::Become(running_for(time)),
        (Running { .. }, Pause) => Step::CaptureAndStop(Paused { since: now }),
        (Running { .. }, Capture) => Step::CaptureAndContinue,
        (Running { deadline }, Tick) if deadline <= now => match on_timeout {
            OnTimeout::Kill => Step::Destroy,
            OnTimeout::Pause => Step::CaptureAndStop(Paused { since: now }),
        },
        (Running { deadline }, Shutdown) => {
            Step::CaptureAndStop(Parked { since: now, time_left: time_until(deadline, now) })
        }
        (Running { .. }, Connect(_) | Traffic | Tick) => Step::Nothing,

        (Paused { .. }, Connect(time)) => restore_for(time),
        (Paused { .. }, SetTimeout(_) | Traffic) => return Err(Refusal::Paused),
        (Paused { .. }, Pause) => return Err(Refusal::AlreadyPaused),

        (Parked { time_left, .. }, Connect(time)) => restore_for(time.max(time_left)),
        (Parked { .. }, SetTimeout(time)) => restore_for(time),
        (Parked { time_left, .. }, Traffic) => restore_for(time_left),
        (Parked { since, .. }, Pause) => Step::Become(Paused { since }),

        // The snapshot that it was paused to is the capture.
        (Paused { .. } | Parked { .. }, Capture | Tick | VmExited | Shutdown) => Step::Nothing,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::Request::*;
    use super::*;

    fn request() -> impl Strategy<Value = Request> {
        let time = || prop_oneof![9 => 0..100u64, 1 => Just(u64::MAX)].prop_map(Duration::from_secs);
        prop_oneof![
            8 => time().prop_map(Connect),
            8 => time().prop_map(SetTimeout),
            40 => prop::sample::select(vec![Traffic, Pause, Capture, Tick, Shutdown]),
            1 => prop::sample::select(vec![Kill, VmExited]),
        ]
    }

    proptest! {
            #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

            #[test]
            fn the_record_and_the_vm_always_agree(
                on_timeout in prop::sample::select(vec![OnTimeout::Kill, OnTimeout::Pause]),
                history in prop::collection::vec((0..20u64, request()), 1..40),
            ) {
                let mut now = Timestamp::UNIX_EPOCH;
                let (mut state, mut has_vm) = (State::Running { deadline: after(now, Duration::from_secs(60)) }, true);
                for (seconds, request) in history {
                    now = after(now, Duration::from_secs(seconds));
                    let before = state;
                    let expired = matches!(before, State::Running { deadline } if deadline <= now);
                    let Ok(step) = decide(before, on_timeout, request, now) else {
                        prop_assert!(matches!(before, State::Paused { .. }), "only its user's pause makes a sandbox refuse");
                        continue;
                    };
                    match step {
                        Step::Nothing => {}
                        Step::Become(next) => state = next,
                        Step::CaptureAndContinue => prop_assert!(has_vm),
                        Step::Restore { deadline } => {
                            prop_assert!(!has_vm);
                            (state, has_vm) = (State::Running { deadline }, true);
                        }
                        Step::CaptureAndStop(next) => {
                            prop_assert!(has_vm);
                            (state, has_vm) = (next, false);
                        }
                        Step::Destroy => {
                            let timed_out = matches!(request, Tick) && expired && on_timeout == OnTimeout::Kill;
                            prop_assert!(matches!(request, Kill) || (matches!(request, VmExited) && has_vm) || timed_out);
                            break;
                        }
                    }
                    prop_assert_eq!(has_vm, matches!(state, State::Running { .. }));
                    match (request, before, state) {
                        (Connect(time), _, State::Running { deadline }) => {
                            prop_assert!(deadline >= after(now, time));
                            let shortened = matches!(before, State::Running { deadline: earlier } if earlier > deadline);
    prop_assert!(!shortened);
                        }
                        (SetTimeout(time), _, _) => prop_assert_eq!(state, State::Running { deadline: after(now, time) }),
                        (Connect(_) | Traffic, ..) => prop_assert!(has_vm),
                        (Pause, ..) => prop_assert!(matches!(state, State::Paused { .. }), "a pause must keep traffic out"),
                        (Shutdown, ..) => prop_assert!(!has_vm),
                        (Tick, ..) => prop_assert_eq!(state != before, expired),
                        (Capture | VmExited, ..) => prop_assert_eq!(state, before),
                        (Kill, ..) => prop_assert!(false, "a kill always destroys"),
                    }
                }
            }
        }
}
