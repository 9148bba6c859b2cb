//! A simulation: the real task, on fake machines and records that fail, stall, and commit after reporting a failure.
//!
//! The clock is simulated too, so each seed always plays out the same way.

mod fakes;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_types::{Keep, NodeId, Reason, SandboxId, State};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::fakes::{Fault, World};
use super::{Context, Ownership, Task};
use crate::command::{Command, Outcome};
use crate::error::{Error, Result};
use crate::lifecycle::tests::new_sandbox;
use crate::lifecycle::{Checkpoint, Input, after};
use crate::queue::KILL_TIMEOUT;
use crate::registry::Registry;

const SEEDS: u64 = 500;
const KEEP_PAUSED: Duration = Duration::from_secs(1);
/// No sandbox reaches its deadline, and a command that takes this long hangs.
const FOREVER: Duration = Duration::from_secs(1 << 24);

/// One server process.
struct Server {
    registry: Arc<Registry>,
    crash: CancellationToken,
}

struct Simulation {
    world: World,
    ownership: Ownership,
    server: Server,
    id: SandboxId,
}

impl Server {
    fn start(world: &World, ownership: Ownership) -> Self {
        let began = Instant::now();
        let now = Box::new(move || after(jiff::Timestamp::UNIX_EPOCH, began.elapsed()));
        let context = Context {
            machines: world.clone().into(),
            records: Arc::new(world.clone()),
            ownership,
            keep_paused: KEEP_PAUSED,
            now,
        };
        let (context, crash) = (Arc::new(context), CancellationToken::new());
        let crashed = crash.clone();
        let registry = Registry::new(Box::new(move |registry, id, mut queue| {
            let context = context.clone();
            let running = async move { Task::new(context, registry, id).run(&mut queue).await };
            crashed.clone().run_until_cancelled_owned(running).map(drop).boxed()
        }));
        Self { registry, crash }
    }
}

impl Simulation {
    /// With one sandbox that runs.
    async fn start(seed: u64, ownership: Ownership) -> Self {
        let world = World::new(seed);
        let new = new_sandbox(FOREVER);
        let simulation =
            Self { server: Server::start(&world, ownership), world, ownership, id: new.id.clone() };
        simulation.send(Command::Create(new.into(), Box::new(()))).await.unwrap();
        simulation
    }

    async fn send(&self, command: Command) -> Result<Outcome> {
        timeout(FOREVER / 100, self.server.registry.send(&self.id, command))
            .await
            .expect("every command is answered")
    }

    async fn apply(&self, input: Input) -> Result<Outcome> {
        self.send(Command::Apply(input)).await
    }

    fn post(&self, command: Command) {
        drop(self.server.registry.post(&self.id, command));
    }

    /// Ends the server by a crash or a reload, and starts the next, whose first sweep finds the sandbox.
    async fn restart(&mut self, crashes: bool) {
        if crashes {
            self.server.crash.cancel()
        } else {
            self.server.registry.retire()
        }
        self.server.registry.finish().await;
        self.server = Server::start(&self.world, self.ownership);
        self.post(Command::Recover);
    }

    /// Ends the faults, and gives the task the time and the sweep to put things right.
    async fn settle(&self) {
        self.world.state().fault_rate = 0.0;
        self.post(Command::Recover);
        sleep(Duration::from_secs(600)).await;
    }
}

/// A client works in its sandbox, and in between everything that can happen to a sandbox happens.
async fn live(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let ownership = if random.bool() { Ownership::Permanent } else { Ownership::WhileNeeded };
    let mut simulation = Simulation::start(seed, ownership).await;
    let world = simulation.world.clone();
    world.state().fault_rate = 0.15;
    // The work that the guest may have. After a rollback that has failed there are two possibilities.
    let mut expected = BTreeSet::from([0]);
    let mut checkpoints = Vec::new();
    for step in 1..=40 {
        let pause = Input::Pause(Keep::Everything);
        match random.usize(..12) {
            0..=3 => {
                let connected = simulation.apply(Input::Connect(FOREVER, Keep::Everything)).await;
                if connected.is_ok() && simulation.apply(Input::Traffic).await.is_ok() {
                    let Some(found) = world.work(step) else { continue };
                    assert!(
                        expected.contains(&found),
                        "seed {seed}: the guest has {found}, not {expected:?}"
                    );
                    expected = [step].into();
                }
            }
            4 => drop(simulation.apply(pause).await),
            5 => checkpoints
                .extend(simulation.apply(Input::Capture(Keep::Everything)).await.map(|it| it.snapshot)),
            6 if let Some(manifest) = random.choice(&checkpoints).cloned() => {
                let work = world.state().captures[&manifest];
                let checkpoint =
                    Checkpoint { template: aenv_types::TemplateId::random(), manifest, memory: None };
                if simulation.apply(Input::RollBack(checkpoint.into())).await.is_ok() {
                    expected.clear();
                }
                expected.insert(work);
            }
            7 => world.request_eviction(),
            8 => simulation
                .post(Command::Apply(random.choice([pause, Input::Idle(None), Input::Wake]).unwrap())),
            9 => simulation.restart(true).await,
            10 => simulation.restart(false).await,
            _ => drop(simulation.send(Command::Configure(Box::new(|settings| settings.idle = None))).await),
        }
        sleep(Duration::from_millis(random.u64(..1500))).await;
        assert_eq!(world.state().termination, None, "seed {seed}: nothing has ended the sandbox");
    }

    simulation.settle().await;
    let state = world.state().row.as_ref().unwrap().state;
    assert_eq!(matches!(state, State::Running { .. }), world.has_vm(), "seed {seed}: {state:?}");

    world.state().fault_rate = 0.3;
    simulation.post(Command::Apply(Input::Capture(Keep::Everything)));
    let mut killed = simulation.apply(Input::Kill).await;
    // A kill that could not even read the record has done nothing.
    while matches!(killed, Err(Error::Failed(_))) && world.state().termination.is_none() {
        killed = simulation.apply(Input::Kill).await;
    }
    simulation.restart(true).await;
    simulation.settle().await;
    assert_eq!(world.state().termination, Some(Reason::Killed), "seed {seed}");
    assert!(!world.has_vm() && world.state().note.is_none(), "seed {seed}");
    assert!(simulation.server.registry.is_empty(), "seed {seed}: the task has ended");
}

#[tokio::test(start_paused = true)]
async fn no_fault_loses_work_leaks_a_vm_or_changes_why_a_sandbox_ended() {
    for seed in 0..SEEDS {
        live(seed).await;
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_pause_keeps_the_vm_and_only_for_a_moment() {
    let simulation = Simulation::start(0, Ownership::Permanent).await;
    let world = &simulation.world;
    let resume = async || {
        simulation.apply(Input::Connect(FOREVER, Keep::Everything)).await?;
        simulation.apply(Input::Traffic).await
    };
    for (input, wait, is_kept) in [
        (Input::Pause(Keep::Everything), Duration::ZERO, true),
        (Input::Pause(Keep::Everything), 2 * KEEP_PAUSED, false),
        (Input::Pause(Keep::DiskOnly), Duration::ZERO, false),
        (Input::Evict, Duration::ZERO, false),
    ] {
        resume().await.unwrap();
        simulation.apply(input).await.unwrap();
        sleep(wait).await;
        world.inject("acquire", Fault::Fail);
        assert_eq!(resume().await.is_ok(), is_kept);
        assert_eq!(world.has_vm(), is_kept);
    }
}

#[tokio::test(start_paused = true)]
async fn a_kill_cuts_short_a_capture_that_hangs() {
    let simulation = Simulation::start(0, Ownership::Permanent).await;
    simulation.world.inject("capture", Fault::Stall(FOREVER));
    let began = Instant::now();
    let (paused, killed) =
        tokio::join!(simulation.apply(Input::Pause(Keep::Everything)), simulation.apply(Input::Kill));
    assert!(matches!(paused, Err(Error::Interrupted(_))) && killed.is_ok());
    assert!(began.elapsed() < 2 * KILL_TIMEOUT && !simulation.world.has_vm());
}

#[tokio::test(start_paused = true)]
async fn a_create_that_fails_but_commits_leaves_no_sandbox() {
    let world = World::new(0);
    world.inject("write", Fault::FailAfterCommit);
    let server = Server::start(&world, Ownership::Permanent);
    let new = new_sandbox(FOREVER);
    assert!(server.registry.send(&new.id.clone(), Command::Create(new.into(), Box::new(()))).await.is_err());
    assert!(world.state().row.is_some());
    server.registry.finish().await;
    assert!(world.state().row.is_none() && !world.has_vm());
}

#[tokio::test(start_paused = true)]
async fn a_migration_gives_the_sandbox_away_only_once_it_is_in_the_store() {
    let simulation = Simulation::start(0, Ownership::WhileNeeded).await;
    let (world, target) = (&simulation.world, NodeId::random());
    world.work(7);
    world.inject("flush", Fault::Fail);
    assert!(matches!(simulation.apply(Input::Migrate(target.clone())).await, Err(Error::Unavailable(_))));
    assert_eq!(world.work(8), Some(7), "it runs on here");

    simulation.apply(Input::Migrate(target.clone())).await.unwrap();
    let row = world.state().row.clone().unwrap();
    assert!(matches!(row.state, State::Asleep { .. }) && row.node == Some(target) && !world.has_vm());
    assert_eq!(world.state().captures[&row.snapshot], 8);
    assert!(matches!(simulation.apply(Input::Traffic).await, Err(Error::Elsewhere(_))));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_has_lost_a_sandbox_ends_its_vm() {
    let simulation = Simulation::start(0, Ownership::WhileNeeded).await;
    simulation.world.state().row.as_mut().unwrap().node = Some(NodeId::random());
    assert!(matches!(simulation.apply(Input::SetTimeout(FOREVER)).await, Err(Error::Elsewhere(_))));
    assert!(
        !simulation.world.has_vm() && simulation.server.registry.running(&simulation.id, |_| ()).is_none()
    );
}
