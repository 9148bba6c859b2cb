//! One server's share of the host's network.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use aenv_sync::blocking;
use aenv_types::{Policy, Ranges, Resolved};
use futures_util::future::join;
use ipnet::Ipv4Net;
use tokio::time::{sleep, timeout};

use crate::forwarding::{Changes, Restricted};
use crate::shares::{RateLimiter, Shares};
use crate::{Egress, Namespace, conntrack, firewall, neighbours, uplink};

/// With the interval below, a flush is noticed within a second.
const GUARD_INTERVAL: Duration = Duration::from_millis(900);
/// Each guest that starts changes the host's interfaces, and many may start at once.
const MIN_REPAIR_INTERVAL: Duration = Duration::from_millis(100);
/// For the chores that cost more than a few system calls.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

/// What the operator grants every guest.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    /// Guests may reach the host and private ranges only within these.
    pub opened: Vec<Ipv4Net>,
    /// The most bytes a second, each way. Zero is no limit.
    pub rate: u64,
}

#[derive(Clone)]
pub struct Network(Arc<Shared>);

struct Shared {
    /// The device group of this server's links.
    group: u32,
    table: String,
    terms: Terms,
    shares: Shares,
    lookups: RateLimiter,
    state: Mutex<State>,
    /// Whether a guest has been connected since the last upkeep.
    has_connected: AtomicBool,
}

#[derive(Default)]
struct State {
    /// The script that the host was last given.
    installed: String,
    /// A repair that began before the network was closed must not bring the rules back.
    is_closed: bool,
    /// Those that were in use at the last upkeep.
    slots: BTreeSet<u32>,
}

impl Network {
    /// Makes the host a gateway for guests. `server` tells this server's rules from others', and stays the same
    /// across its restarts. Guests that are running already notice nothing.
    pub fn open(server: u32, terms: Terms) -> io::Result<Self> {
        // Groups are signed in some tools, and every other device is in the zeroth.
        let group = server >> 1 | 1;
        let shares = Shares { table_size: conntrack::table_size()? };
        let network = Self(Arc::new(Shared {
            group,
            table: firewall::host_table(group),
            terms: Terms { opened: Ipv4Net::aggregate(&terms.opened), ..terms },
            shares,
            lookups: shares.lookups(),
            state: Mutex::default(),
            has_connected: AtomicBool::new(true),
        }));
        network.repair()?;
        Ok(network)
    }

    /// Keeps the host a gateway while its firewall is reloaded and its interfaces come and go.
    pub async fn guard(&self) -> Infallible {
        let changes =
            Changes::watch().inspect_err(|error| tracing::warn!("cannot watch interfaces: {error}"));
        let repairs = async {
            loop {
                sleep(MIN_REPAIR_INTERVAL).await;
                match &changes {
                    Ok(changes) => _ = timeout(GUARD_INTERVAL, changes.next()).await,
                    Err(_) => sleep(GUARD_INTERVAL).await,
                }
                self.run(Self::repair).await;
            }
        };
        let upkeep = async {
            loop {
                sleep(UPKEEP_INTERVAL).await;
                self.run(Self::upkeep).await;
            }
        };
        join(repairs, upkeep).await.0
    }

    /// Has [`Self::guard`] apply the rules again. Another process of this server may have replaced them.
    pub fn reinstall(&self) {
        self.state().installed.clear();
    }

    /// Removes the rules. No guest of this server may be left.
    pub fn close(&self) -> io::Result<()> {
        let table = &self.0.table;
        self.state().is_closed = true;
        neighbours::withdraw(table);
        firewall::apply(&format!("add table ip {table}\ndelete table ip {table}\n"))?;
        if firewall::has_host_tables()? { Ok(()) } else { Restricted::find()?.disable() }
    }

    /// Gives `namespace` its way out, or takes over the one that an earlier server gave it.
    pub async fn connect(
        &self,
        namespace: Arc<Namespace>,
        policy: Policy,
        resolved: Resolved,
    ) -> io::Result<Egress> {
        // The rules first, so that no packet ever leaves unjudged.
        let egress = Egress::start(namespace.clone(), self.clone(), policy, resolved).await?;
        let group = self.0.group;
        blocking(move || uplink::join(&namespace, group)).await?;
        self.0.has_connected.store(true, Ordering::Relaxed);
        Ok(egress)
    }

    pub(crate) fn sandbox_rules(&self, ranges: &Ranges, capture_dns: bool) -> String {
        firewall::for_sandbox(ranges, &self.0.terms, self.0.shares, capture_dns)
    }

    pub(crate) fn lookups(&self) -> &RateLimiter {
        &self.0.lookups
    }

    async fn run(&self, chore: fn(&Self) -> io::Result<()>) {
        let network = self.clone();
        if let Err(error) = blocking(move || chore(&network)).await {
            tracing::error!("cannot maintain the host's network for guests: {error}");
        }
    }

    /// Installs the rules if they are gone or out of date, and then lets the host forward for guests.
    fn repair(&self) -> io::Result<()> {
        let Shared { group, table, terms, shares, .. } = &*self.0;
        let mut state = self.state();
        if state.is_closed {
            return Ok(());
        }
        let restricted = Restricted::find()?;
        let script =
            firewall::for_host(*group, &terms.opened, *shares, &Vec::from_iter(restricted.indexes()));
        let is_current = state.installed == script;
        if !is_current || !firewall::is_installed(table)? {
            firewall::apply(&script)?;
            state.installed = script;
            neighbours::ask_for_passage(table);
            if is_current {
                tracing::warn!("the firewall was flushed; its rules are back");
            }
        }
        restricted.enable()
    }

    fn upkeep(&self) -> io::Result<()> {
        let slots = uplink::slots()?;
        let mut state = self.state();
        if state.is_closed {
            return Ok(());
        }
        // Docker, for one, starts to drop forwarded packets whenever it is started.
        neighbours::ask_for_passage(&self.0.table);
        let has_left = !state.slots.is_subset(&slots);
        state.slots = slots;
        drop(state);
        // A guest may also have come and gone since the last time.
        if self.0.has_connected.swap(false, Ordering::Relaxed) || has_left {
            uplink::forget_free_slots()?;
        }
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Builds a guest's network between two scratch namespaces, which leaves the host's alone.
pub fn check_support() -> io::Result<()> {
    let (host, sandbox) = (Namespace::create()?, Namespace::create()?);
    let network = host.enter(|| Network::open(0, Terms::default()))?;
    let nothing = Ranges { allowed: Vec::new(), denied: Vec::new() };
    sandbox.enter(|| firewall::apply(&network.sandbox_rules(&nothing, true)))?;
    host.enter(|| uplink::join(&sandbox, network.0.group))
}
