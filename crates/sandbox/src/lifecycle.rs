//! What an input does to a sandbox, as a pure function.
//!
//! ```text
//!                             create
//!            pause, timeout     ▼      shutdown
//!   Paused ◀──────────────── Running ─────────────────────▶ Parked
//!     │    ────────────────▶    │    ◀─────────────────────
//!     │    connect; traffic,    │    connect, traffic, new timeout
//!     │    if it auto-resumes   │
//!     ▼                         ▼
//!   kill, retention's end     kill, timeout, the VM's exit
//! ```
//!
//! To its user, a sandbox that is `Asleep` is running. Idleness, an eviction, a migration or a rollback puts it to sleep,
//! and traffic or a timer of its guest's wakes it.

use std::time::Duration;

use aenv_machine::Source;
use aenv_types::{
    Captures, Keep, ManifestId, Memory, NodeId, OnTimeout, Project, Reason, Sandbox, SandboxId, Settings,
    Sleep, State, TemplateId,
};
use jiff::Timestamp;

/// The first entry of every sandbox's history.
pub(crate) const CREATED: &str = "created";

#[derive(Clone, Debug)]
pub(crate) enum Input {
    Create(Box<NewSandbox>),
    /// Run for at least this long from now.
    Connect(Duration, Keep),
    /// Like `Connect`, but refused if the sandbox runs.
    Resume(Duration, Keep),
    /// Like `Connect`, but refused if its user has paused the sandbox.
    Extend(Duration),
    /// Run for exactly this long from now.
    SetTimeout(Duration),
    /// A call is on its way to the guest.
    Traffic,
    /// The next input needs the guest, unless its user has paused the sandbox.
    Wake,
    /// Changes nothing.
    Look,
    Pause(Keep),
    /// For a snapshot or a fork.
    Capture(Keep),
    RollBack(Box<Checkpoint>),
    /// Pass to this node, and sleep until it wakes the sandbox.
    Migrate(NodeId),
    Kill,
    /// The deadline, the retention or the time to wake may have passed.
    Tick,
    /// The host needs the VM's memory.
    Evict,
    /// The guest has nothing to do until this time, or with `None` until its next call.
    Idle(Option<Timestamp>),
    VmExited,
    /// The sandbox was found without its VM or its capture, or with a termination that is still to be recorded.
    Gone(Reason),
    /// The server is stopping.
    Shutdown,
    /// Like `Shutdown`, but no other node can wake the sandbox, so its time stops even if it is asleep.
    Park,
}

#[derive(Clone, Debug)]
pub(crate) struct NewSandbox {
    pub(crate) id: SandboxId,
    pub(crate) project: Project,
    pub(crate) settings: Settings,
    pub(crate) access_token: String,
    pub(crate) traffic_token: Option<String>,
    pub(crate) manifest: ManifestId,
    pub(crate) source: Source,
    /// If so, its template lacks some of what it starts with, and would be a poor thing to leave after a loss.
    pub(crate) differs_from_template: bool,
    pub(crate) timeout: Duration,
}

/// What a rollback goes back to.
#[derive(Clone, Debug)]
pub(crate) struct Checkpoint {
    pub(crate) template: TemplateId,
    pub(crate) manifest: ManifestId,
    pub(crate) memory: Option<Memory>,
}

/// What the task must do. Each action comes with the record to do it to.
#[derive(Debug)]
pub(crate) enum Action {
    Nothing,
    /// Only the record has changed.
    Write,
    /// Get the first VM, and then write the new record.
    Start(Box<Source>, Deadline),
    Restore(Keep, Deadline),
    /// Wake the sandbox, and then decide again.
    WakeFirst,
    CaptureAndStop(Suspension),
    CaptureAndContinue(Keep),
    /// Write the changed record, and then drop any VM.
    RollBack(Box<Checkpoint>),
    /// Capture and stop any VM, and then give the record to the node.
    Migrate(Option<Suspension>, NodeId),
    /// A fault or the VM's exit may turn out to be the real reason.
    Terminate(Reason),
}

/// The state that a capture leads to if it succeeds, the entry for the sandbox's history, and its sleep if it is idle.
#[derive(Debug)]
pub(crate) struct Suspension(pub(crate) State, pub(crate) &'static str, pub(crate) Option<Sleep>);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Deadline {
    At(Timestamp),
    /// Counted from when the VM is ready, so that a slow start does not use up the sandbox's time.
    After(Duration),
}

impl Deadline {
    /// The state of a sandbox whose VM is ready at `now`.
    pub(crate) fn running(self, now: Timestamp) -> State {
        match self {
            Self::At(deadline) => State::Running { deadline },
            Self::After(time) => State::Running { deadline: after(now, time) },
        }
    }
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
    #[error("has not been created")]
    NotCreated,
}

pub(crate) fn after(now: Timestamp, time: Duration) -> Timestamp {
    now.checked_add(time).unwrap_or(Timestamp::MAX)
}

pub(crate) fn time_until(deadline: Timestamp, now: Timestamp) -> Duration {
    deadline.duration_since(now).try_into().unwrap_or_default()
}

/// `current` is the sandbox's record, unless it has none yet.
pub(crate) fn decide(
    current: Option<Sandbox>,
    input: Input,
    now: Timestamp,
) -> Result<(Sandbox, Action), Refusal> {
    use {Input::*, Keep::*, State::*};
    let Some(mut sandbox) = current else {
        return if let Create(new) = input { Ok(create(*new, now)) } else { Err(Refusal::NotCreated) };
    };
    let (state, expires_at) = (sandbox.state, sandbox.expires_at());
    let wakes_at = sandbox.wakes_at();
    let time_left = sandbox.time_left(now).unwrap_or_default();
    let Settings { on_timeout, auto_resume, has_containers, .. } = sandbox.settings;
    let mut change_to = |state| {
        sandbox.state = state;
        Action::Write
    };
    let restore = |time, keep| Action::Restore(keep, Deadline::After(time));
    let suspend = |state, event| Action::CaptureAndStop(Suspension(state, event, None));
    let paused = |kept| Paused { since: now, kept, time_left };
    let parked = |deadline| Parked { since: now, time_left: time_until(deadline, now) };
    let action = match (state, input) {
        (_, Create(_)) | (Running { .. } | Asleep { .. }, Resume(..)) => return Err(Refusal::AlreadyRunning),
        (_, Look) => Action::Nothing,
        (_, Kill) => Action::Terminate(Reason::Killed),
        (_, Gone(reason)) => Action::Terminate(reason),
        (_, RollBack(checkpoint)) => {
            return Ok((roll_back(sandbox, &checkpoint, now), Action::RollBack(checkpoint)));
        }

        (Running { deadline }, Connect(time, _) | Extend(time)) if after(now, time) > deadline => {
            change_to(Running { deadline: after(now, time) })
        }
        (Running { .. }, SetTimeout(time)) => change_to(Running { deadline: after(now, time) }),
        (Running { .. }, Pause(keep)) => suspend(paused(keep), "paused"),
        (Running { .. }, Capture(keep)) => Action::CaptureAndContinue(keep),
        (Running { .. }, VmExited) => Action::Terminate(Reason::Lost),
        (Running { deadline }, Tick) if deadline <= now => match on_timeout {
            OnTimeout::Kill => Action::Terminate(Reason::Timeout),
            OnTimeout::Pause => suspend(paused(Everything), "paused at its deadline"),
            OnTimeout::PauseDiskOnly => suspend(paused(DiskOnly), "paused at its deadline"),
        },
        (Running { deadline }, Shutdown | Park) => {
            suspend(parked(deadline), "paused, because the server stopped")
        }
        (Running { deadline }, Evict) => {
            suspend(Asleep { deadline }, "put to sleep, because the host ran short of memory")
        }
        (Running { deadline }, Idle(until)) => {
            let sleep = Some(Sleep { since: now, until });
            Action::CaptureAndStop(Suspension(
                Asleep { deadline },
                "put to sleep, because it was idle",
                sleep,
            ))
        }
        (Running { deadline }, Migrate(target)) => Action::Migrate(
            Some(Suspension(Asleep { deadline }, "stored, to wake on another node", None)),
            target,
        ),
        (Running { .. }, Connect(..) | Extend(_) | Traffic | Wake | Tick) => Action::Nothing,

        (Asleep { deadline }, Connect(time, _) | Extend(time)) => {
            change_to(Asleep { deadline: deadline.max(after(now, time)) })
        }
        (Asleep { .. }, SetTimeout(time)) => change_to(Asleep { deadline: after(now, time) }),
        (Asleep { deadline }, Traffic | Wake) => Action::Restore(Everything, Deadline::At(deadline)),
        (Asleep { deadline }, Park) if deadline > now => change_to(parked(deadline)),
        (Asleep { deadline }, Tick) if deadline <= now => match on_timeout {
            OnTimeout::Kill => Action::Terminate(Reason::Timeout),
            OnTimeout::Pause | OnTimeout::PauseDiskOnly => change_to(paused(Everything)),
        },
        (Asleep { deadline }, Tick) if wakes_at.is_some_and(|time| time <= now) => {
            Action::Restore(Everything, Deadline::At(deadline))
        }
        // The capture that it sleeps in is from before the time that its timers have run since.
        (Asleep { .. }, Pause(_) | Capture(_)) if wakes_at.is_some() => Action::WakeFirst,

        // A container has no deadline, and must not get one from the default timeout of a resume.
        (Paused { .. } | Parked { .. }, Connect(_, keep) | Resume(_, keep)) if has_containers => {
            restore(Duration::MAX, keep)
        }
        (Paused { .. }, Connect(time, keep) | Resume(time, keep)) => restore(time, keep),
        // Without its memory the sandbox would have none of the services that the traffic is for.
        (Paused { kept: Everything, .. }, Traffic) if let Some(time) = auto_resume => {
            restore(time.max(time_left), Everything)
        }
        (Paused { .. }, Tick) if expires_at.is_some_and(|end| end <= now) => {
            Action::Terminate(Reason::Timeout)
        }
        (Paused { .. }, SetTimeout(_) | Extend(_) | Traffic) => return Err(Refusal::Paused),
        (Paused { .. }, Pause(_)) => return Err(Refusal::AlreadyPaused),

        (Parked { time_left, .. }, Connect(time, keep) | Resume(time, keep)) => {
            restore(time.max(time_left), keep)
        }
        (Parked { time_left, .. }, Extend(time)) => restore(time.max(time_left), Everything),
        (Parked { .. }, SetTimeout(time)) => restore(time, Everything),
        (Parked { time_left, .. }, Traffic | Wake) => restore(time_left, Everything),
        (Parked { .. } | Asleep { .. }, Pause(_)) => change_to(paused(Everything)),

        (Paused { kept: Everything, .. } | Parked { .. } | Asleep { .. }, Capture(DiskOnly)) => {
            return Err(Refusal::DiskIncomplete);
        }
        (Paused { .. } | Parked { .. } | Asleep { .. }, Migrate(target)) => Action::Migrate(None, target),
        // A capture needs no work, because the snapshot that the sandbox was paused to serves as one.
        (
            Paused { .. } | Parked { .. } | Asleep { .. },
            Capture(_) | Wake | Tick | Evict | Idle(_) | VmExited | Shutdown | Park,
        ) => Action::Nothing,
    };
    Ok((sandbox, action))
}

fn create(new: NewSandbox, now: Timestamp) -> (Sandbox, Action) {
    let deadline = Deadline::After(new.timeout);
    let sandbox = Sandbox {
        id: new.id,
        project: new.project,
        fallbacks: new.differs_from_template.then(|| new.manifest.clone()).into_iter().collect(),
        snapshot: new.manifest,
        state: deadline.running(now),
        access_token: new.access_token,
        was_stuck: false,
        resumed_at: None,
        traffic_token: new.traffic_token,
        started_at: now,
        settings: new.settings,
        history: Vec::new(),
        captures: Captures::default(),
        fault: None,
        rolled_back: None,
        sleep: None,
        usage: Default::default(),
        has_open_commands: false,
        node: None,
    };
    (sandbox, Action::Start(new.source.into(), deadline))
}

/// To its user, the sandbox stays running or paused as it was.
fn roll_back(sandbox: Sandbox, checkpoint: &Checkpoint, now: Timestamp) -> Sandbox {
    let kept = if checkpoint.memory.is_some() { Keep::Everything } else { Keep::DiskOnly };
    Sandbox {
        state: match sandbox.state {
            State::Running { deadline } => State::Asleep { deadline },
            State::Paused { since, time_left, .. } => State::Paused { since, kept, time_left },
            state @ (State::Asleep { .. } | State::Parked { .. }) => state,
        },
        snapshot: checkpoint.manifest.clone(),
        captures: Captures::default(),
        fallbacks: vec![checkpoint.manifest.clone()],
        rolled_back: Some((now, checkpoint.template.clone())),
        sleep: None,
        ..sandbox
    }
}

#[cfg(test)]
pub(crate) mod tests;
