//! Carries out what the lifecycle has decided.

use std::time::Duration;

use aenv_catalog::{Demand, Reservation};
use aenv_types::{Captures, Egress, Id, Keep, Sandbox, Settings, Snapshot, State, Template};
use anyhow::Context as _;
use jiff::Timestamp;

use super::Actor;
use crate::launch::Uplink;
use crate::lifecycle::{Request, Step, after, decide, rolled_back, time_until};
use crate::machine::identity;
use crate::node::Start;
use crate::orders::{Outcome, Source};
use crate::{Error, Result, quota};

impl Actor {
    pub(super) async fn apply(&mut self, request: Request) -> Result<Outcome> {
        let (mut sandbox, now) = (self.record().await?, Timestamp::now());
        let decide = |sandbox: &Sandbox| {
            decide(sandbox, request, now).map_err(|refusal| Error::Refused(sandbox.id.clone(), refusal))
        };
        let mut step = decide(&sandbox)?;
        if sandbox.node.is_none() && step != Step::Nothing {
            if matches!(step, Step::Restore { .. }) {
                self.context.node.refuse_if_draining()?;
            }
            sandbox = self.claim().await?;
            step = decide(&sandbox)?;
        }
        if matches!(request, Request::Shutdown) {
            self.evicted = None;
        }
        let mut checkpoint = None;
        match step {
            Step::Nothing => {}
            Step::Become(state) => self.write(Sandbox { state, ..sandbox.clone() }, None).await?,
            Step::Restore { deadline, keep } => {
                let _reservation = self.admit_resume(&sandbox).await?;
                // Its record was stored without them.
                if sandbox.fallbacks.is_empty() {
                    let pause = sandbox.snapshot.clone();
                    self.add_fallback(&mut sandbox, &pause);
                }
                let mut snapshot = self.context.node.manifest(&sandbox.snapshot).await?;
                snapshot.memory = snapshot.memory.filter(|_| keep == Keep::Everything);
                let event = if snapshot.memory.is_some() { "resumed" } else { "resumed from its disk alone" };
                self.restore(sandbox.clone(), Source::Snapshot(snapshot), time_until(deadline, now), event)
                    .await?;
            }
            Step::CaptureAndStop(state) => self.pause(sandbox.clone(), state, request).await?,
            Step::CaptureAndContinue(keep) => {
                let captured = self.capture(&mut sandbox, keep).await;
                self.proceed().await;
                self.timer.end("guest");
                checkpoint = Some(captured?);
                self.write(sandbox.clone(), Some("captured for a snapshot or a fork")).await?;
            }
            Step::Destroy => self.end(sandbox.clone(), request).await?,
        }
        // What it is unparked for must not find it asleep again.
        if let (Request::Unpark, Some(machine)) = (request, &self.machine) {
            machine.agent().note_call();
        }
        if let (Request::Traffic | Request::Connect(..), Some(machine)) = (request, &mut self.machine) {
            machine.agent().note_call();
            machine.proceed().await?;
        }
        sandbox = self.record.clone().unwrap_or(sandbox);
        let agent = self.machine.as_ref().map(|machine| machine.agent().clone());
        let timer = self.timer.take();
        Ok(Outcome { step, snapshot: checkpoint.unwrap_or(sandbox.snapshot.clone()), sandbox, agent, timer })
    }

    /// One that sleeps has counted as running all along.
    async fn admit_resume(&mut self, sandbox: &Sandbox) -> Result<Option<Reservation>> {
        if !sandbox.state.is_paused() {
            return Ok(None);
        }
        let catalog = self.context.catalog.of(&sandbox.project);
        let reservation = quota::admit(&catalog, &self.id, Demand::Resume(sandbox.settings.shape)).await?;
        self.timer.end("queue");
        Ok(Some(reservation))
    }

    pub(super) async fn restore(
        &mut self,
        mut sandbox: Sandbox,
        source: Source,
        timeout: Duration,
        event: &str,
    ) -> Result<()> {
        let (node, Settings { shape, egress, .. }) = (&self.context.node, &sandbox.settings);
        self.timer.end("store");
        let machine = match source {
            Source::Snapshot(snapshot) => {
                let uplink = self.evicted.as_ref().map_or(Uplink::New(egress), |it| Uplink::Kept(&it.link));
                let identity = identity(&sandbox, &snapshot);
                let start = Start { id: &self.id, project: Some(&sandbox.project), identity, uplink };
                node.restore(start, Snapshot { shape: *shape, ..snapshot }, &mut self.timer).await?
            }
            Source::Standby(machine) => {
                let identity = identity(&sandbox, &machine.origin);
                node.assign(machine, identity, egress, &mut self.timer).await?
            }
        };
        machine.eviction.allow();
        self.machine = Some(machine);
        node.spares.want((*shape).into());
        let deadline = match sandbox.state {
            State::Asleep { deadline } => deadline,
            // A slow start must not use up the sandbox's time.
            _ => after(Timestamp::now(), timeout),
        };
        sandbox.state = State::Running { deadline };
        if self.evicted.take().is_some() {
            // Its calls have gone on already, so it keeps running. A write that fails is repeated.
            self.remember(Some(sandbox.clone()));
            return self.write(sandbox, Some(event)).await;
        }
        let written = self.write(sandbox, Some(event)).await;
        if written.is_err() {
            self.stop().await;
        }
        written
    }

    /// A failure leaves the sandbox running.
    async fn pause(&mut self, mut sandbox: Sandbox, state: State, cause: Request) -> Result<()> {
        let keep = if let State::Paused { kept, .. } = state { kept } else { Keep::Everything };
        let event = match cause {
            Request::Shutdown => "paused, because the server stopped",
            Request::Sleep => "put to sleep, because the host ran short of memory",
            Request::Idle => "put to sleep, because it was idle",
            Request::Depart => "stored, to wake on another node",
            Request::Tick => "paused at its deadline",
            _ => "paused",
        };
        let paused = match self.capture(&mut sandbox, keep).await {
            Ok(snapshot) => {
                let (captures, harm) = (Captures::default(), self.harm().await.or(sandbox.fault));
                self.write(Sandbox { state, snapshot, captures, fault: harm, ..sandbox }, Some(event)).await
            }
            Err(error) => Err(error),
        };
        match paused {
            Ok(()) => self.spent = self.machine.take(),
            Err(_) => self.proceed().await,
        }
        paused
    }

    /// Leaves it with no VM, and says whether it had one. The record changes first, so after a crash the sandbox is either
    /// as it was or asleep at the snapshot.
    pub(super) async fn roll_back(&mut self, (template, target): (Template, Snapshot)) -> Result<bool> {
        let (old, was_running) = (self.claim().await?, self.machine.is_some());
        if was_running || !self.context.catalog.is_shared() {
            target.memory.iter().try_for_each(|memory| self.context.node.check_platform(memory))?;
        }
        let kept = if target.memory.is_some() { Keep::Everything } else { Keep::DiskOnly };
        let (state, event) = (rolled_back(old.state, kept), format!("rolled back to {}", template.id));
        let mut sandbox = Sandbox {
            state,
            snapshot: template.snapshot.clone(),
            captures: Captures::default(),
            fallbacks: Vec::new(),
            rolled_back: Some((Timestamp::now(), template.id)),
            ..old
        };
        self.add_fallback(&mut sandbox, &template.snapshot);
        self.write(sandbox, Some(&event)).await?;
        self.evicted = None;
        self.stop().await;
        self.timer.end("vmm");
        Ok(was_running)
    }

    pub(super) async fn harm(&self) -> Option<String> {
        self.context.node.harm_to(&self.machine.as_ref()?.id).await
    }

    /// After a failure either the old rules or the new are in force, until a call succeeds.
    pub(super) async fn set_egress(&mut self, egress: Egress) -> Result<()> {
        let mut sandbox = self.claim().await?;
        let kept = self.evicted.as_ref().map(|evicted| &evicted.link);
        if let Some(link) = self.machine.as_ref().map(|machine| &machine.link).or(kept) {
            link.egress.enforce(egress.policy()).await.context("change the firewall")?;
        }
        sandbox.settings.egress = Egress { resolved: sandbox.settings.egress.resolved, ..egress };
        self.write(sandbox, Some("network rules changed")).await
    }

    /// The record names the capture from now on, even if writing it fails, because the VM builds on its layers.
    async fn capture(&mut self, sandbox: &mut Sandbox, keep: Keep) -> Result<Id> {
        let node = &self.context.node;
        let machine = self.machine.as_mut().ok_or_else(|| Error::NotFound(self.id.to_string()))?;
        let snapshot = node.capture(machine, keep, &mut self.timer).await?;
        let manifest = node.store.put_manifest(&snapshot).context("store the manifest")?;
        self.timer.end("store");
        self.add_fallback(sandbox, &manifest);
        match keep {
            Keep::Everything => sandbox.captures.whole = Some(manifest.clone()),
            Keep::DiskOnly => sandbox.captures.disk_only = Some(manifest.clone()),
        }
        self.record = Some(sandbox.clone());
        Ok(manifest)
    }

    /// A failure here takes nothing from the capture before it, so it is only logged. The next caller tries again.
    pub(super) async fn proceed(&mut self) {
        if let Some(machine) = &mut self.machine
            && let Err(error) = machine.proceed().await
        {
            tracing::error!("sandbox {} did not continue: {error:#}", self.id);
        }
    }

    async fn stop(&mut self) {
        if let Some(machine) = self.machine.take() {
            self.context.node.stop(machine).await;
        }
    }
}
