//! What a request does to a sandbox, as a pure function.
//!
//! ```text
//!            pause, timeout                    shutdown
//!   Paused ◀──────────────── Running ─────────────────────▶ Parked
//!     │    ────────────────▶    │    ◀─────────────────────
//!     │    connect; traffic,    │    connect, traffic, new timeout
//!     │    if it auto-resumes   │
//!     ▼                         ▼
//!   kill, retention's end     kill, timeout, the VM's exit
//! ```
//!
//! `Asleep` is to its user the same as `Running`. Idleness, a shortage of memory, a move or a rollback leads there, and
//! traffic back.

use std::time::Duration;

use aenv_types::{Keep, OnTimeout, Sandbox, State};
use jiff::Timestamp;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Request {
    /// Run for at least this long from now.
    Connect(Duration, Keep),
    /// The same, for a sandbox that does not run.
    Resume(Duration, Keep),
    /// The same, for one that its user has not paused.
    Extend(Duration),
    /// Run for exactly this long from now.
    SetTimeout(Duration),
    /// A call is on its way to the guest.
    Traffic,
    /// The next request needs the guest, unless its user has paused it.
    Unpark,
    /// Changes nothing.
    Look,
    Pause(Keep),
    /// For a checkpoint or a fork.
    Capture(Keep),
    Kill,
    /// The deadline or the retention may have passed.
    Tick,
    /// The host needs its memory.
    Sleep,
    /// It has nothing to do.
    Idle,
    /// It is to wake on another node.
    Depart,
    VmExited,
    Shutdown,
    /// No server will be there to wake it, so its time must not run on.
    Park,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    Nothing,
    /// Only the record changes.
    Become(State),
    Restore {
        deadline: Timestamp,
        keep: Keep,
    },
    CaptureAndStop(State),
    CaptureAndContinue(Keep),
    Destroy,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("is already paused")]
    AlreadyPaused,
    #[error("is already running")]
    AlreadyRunning,
    #[error(
        "is paused, and some of its files are in its memory alone: resume it, or snapshot it with its memory"
    )]
    DiskIncomplete,
    #[error("is paused: connect to it first, or run `aenv resume`")]
    Paused,
}

pub(crate) fn after(now: Timestamp, time: Duration) -> Timestamp {
    now.checked_add(time).unwrap_or(Timestamp::MAX)
}

pub(crate) fn time_until(deadline: Timestamp, now: Timestamp) -> Duration {
    deadline.duration_since(now).try_into().unwrap_or_default()
}

/// The state that it has once its snapshot is another, and any VM has been dropped. To its user it is the same.
pub(crate) fn rolled_back(state: State, kept: Keep) -> State {
    match state {
        State::Running { deadline } => State::Asleep { deadline },
        State::Paused { since, .. } => State::Paused { since, kept },
        State::Asleep { .. } | State::Parked { .. } => state,
    }
}

pub(crate) fn decide(sandbox: &Sandbox, request: Request, now: Timestamp) -> Result<Step, Refusal> {
    use {Keep::*, Request::*, State::*};
    let running_for = |time| Step::Become(Running { deadline: after(now, time) });
    let restore = |time, keep| Step::Restore { deadline: after(now, time), keep };
    let pause = |kept| Step::CaptureAndStop(Paused { since: now, kept });
    let asleep_until = |deadline| Step::Become(Asleep { deadline });
    let stay_paused = Step::Become(Paused { since: now, kept: Everything });
    Ok(match (sandbox.state, request) {
        (_, Kill) | (Running { .. }, VmExited) => Step::Destroy,
        (_, Look) => Step::Nothing,

        (Running { deadline }, Connect(time, _) | Extend(time)) if after(now, time) > deadline => {
            running_for(time)
        }
        (Running { .. }, SetTimeout(time)) => running_for(time),
        (Running { .. } | Asleep { .. }, Resume(..)) => return Err(Refusal::AlreadyRunning),
        (Running { .. }, Pause(keep)) => pause(keep),
        (Running { .. }, Capture(keep)) => Step::CaptureAndContinue(keep),
        (Running { deadline }, Tick) if deadline <= now => match sandbox.settings.on_timeout {
            OnTimeout::Kill => Step::Destroy,
            OnTimeout::Pause => pause(Everything),
            OnTimeout::PauseDiskOnly => pause(DiskOnly),
        },
        (Running { deadline }, Shutdown | Park) => {
            Step::CaptureAndStop(Parked { since: now, time_left: time_until(deadline, now) })
        }
        (Running { deadline }, Sleep | Idle | Depart) => Step::CaptureAndStop(Asleep { deadline }),
        (Running { .. }, Connect(..) | Extend(_) | Traffic | Unpark | Tick) => Step::Nothing,

        (Asleep { deadline }, Connect(time, _) | Extend(time)) => {
            asleep_until(deadline.max(after(now, time)))
        }
        (Asleep { .. }, SetTimeout(time)) => asleep_until(after(now, time)),
        (Asleep { deadline }, Traffic | Unpark) => Step::Restore { deadline, keep: Everything },
        (Asleep { deadline }, Park) if deadline > now => {
            Step::Become(Parked { since: now, time_left: time_until(deadline, now) })
        }
        (Asleep { deadline }, Tick) if deadline <= now => match sandbox.settings.on_timeout {
            OnTimeout::Kill => Step::Destroy,
            OnTimeout::Pause | OnTimeout::PauseDiskOnly => stay_paused,
        },

        (Paused { .. }, Connect(time, keep) | Resume(time, keep)) => restore(time, keep),
        // Without its memory it would have none of the services that the traffic is for.
        (Paused { kept: Everything, .. }, Traffic) if let Some(time) = sandbox.settings.auto_resume => {
            restore(time, Everything)
        }
        (Paused { .. }, Tick) if sandbox.expires_at().is_some_and(|end| end <= now) => Step::Destroy,
        (Paused { .. }, SetTimeout(_) | Extend(_) | Traffic) => return Err(Refusal::Paused),
        (Paused { .. }, Pause(_)) => return Err(Refusal::AlreadyPaused),

        (Parked { time_left, .. }, Connect(time, keep) | Resume(time, keep)) => {
            restore(time.max(time_left), keep)
        }
        (Parked { time_left, .. }, Extend(time)) => restore(time.max(time_left), Everything),
        (Parked { .. }, SetTimeout(time)) => restore(time, Everything),
        (Parked { time_left, .. }, Traffic | Unpark) => restore(time_left, Everything),
        (Parked { .. } | Asleep { .. }, Pause(_)) => stay_paused,

        (Paused { kept: Everything, .. } | Parked { .. } | Asleep { .. }, Capture(DiskOnly)) => {
            return Err(Refusal::DiskIncomplete);
        }
        // The snapshot that it was paused to is the capture.
        (
            Paused { .. } | Parked { .. } | Asleep { .. },
            Capture(_) | Unpark | Tick | Sleep | Idle | Depart | VmExited | Shutdown | Park,
        ) => Step::Nothing,
    })
}

#[cfg(test)]
mod tests;
