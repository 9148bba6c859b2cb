//! One server's rules and settings on the host, and the tasks that keep them in place.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use aenv_sync::blocking;
use aenv_types::{Destination, Ranges, Targets};
use futures_util::future::join;
use tokio::time::{sleep, timeout};

use crate::firewall::{self, Firewall, NetworkConfig};
use crate::forwarding::{Changes, Restricted};
use crate::namespace::Namespace;
use crate::{other_firewalls, uplink};

/// This and [`MIN_REPAIR_INTERVAL`] add up to a second, so a flushed ruleset is noticed within that time.
const GUARD_INTERVAL: Duration = Duration::from_millis(900);
/// Each guest that starts changes the host's interfaces, and many may start at once.
const MIN_REPAIR_INTERVAL: Duration = Duration::from_millis(100);
/// How often to do the maintenance that costs more than a few system calls.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Network(Arc<Shared>);

struct Shared {
    /// The device group of this server's links.
    group: u32,
    table: String,
    firewall: Firewall,
    state: Mutex<State>,
    /// Whether a guest has been connected since the last upkeep.
    has_connected: AtomicBool,
}

#[derive(Default)]
struct State {
    /// The nftables script that was last applied on the host.
    installed: String,
    /// A repair that began before the network was closed must not bring the rules back.
    is_closed: bool,
    /// The slots that were in use at the last upkeep.
    slots: BTreeSet<u32>,
}

impl Network {
    /// Makes the host a gateway for guests. `server` distinguishes this server's rules, and must stay the same
    /// across its restarts. Guests that are running already notice nothing.
    pub fn open(server: u32, config: NetworkConfig) -> io::Result<Self> {
        // Some tools read a group as a signed number, and all other devices are in group 0.
        let group = server >> 1 | 1;
        let network = Self(Arc::new(Shared {
            group,
            table: firewall::host_table(group),
            firewall: Firewall::new(config)?,
            state: Mutex::default(),
            has_connected: AtomicBool::new(true),
        }));
        network.repair()?;
        Ok(network)
    }

    /// Repairs the host's rules and settings whenever its firewall is reloaded or its interfaces change.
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

    /// Makes [`Self::guard`] apply the rules again. Another process of this server may have replaced them.
    pub fn reinstall(&self) {
        self.state().installed.clear();
    }

    /// Removes the rules. No guest of this server may be left.
    pub fn close(&self) -> io::Result<()> {
        let table = &self.0.table;
        self.state().is_closed = true;
        other_firewalls::remove_rules(table);
        firewall::apply(&format!("add table ip {table}\ndelete table ip {table}\n"))?;
        if firewall::has_host_tables()? {
            return Ok(());
        }
        other_firewalls::leave_firewalld();
        Restricted::find()?.disable()
    }

    pub fn config(&self) -> &NetworkConfig {
        self.0.firewall.config()
    }

    /// Gives `namespace` its uplink, unless it has one. It must have its rules, so that no packet ever leaves unchecked.
    pub async fn connect(&self, namespace: Arc<Namespace>) -> io::Result<()> {
        let group = self.0.group;
        blocking(move || uplink::join(&namespace, group)).await?;
        self.0.has_connected.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Gives `namespace` rules and an uplink, for a check of the host.
    pub(crate) fn join(&self, namespace: &Namespace, ranges: &Ranges) -> io::Result<()> {
        self.0.firewall.sandbox_rules(ranges).install(namespace)?;
        uplink::join(namespace, self.0.group)
    }

    async fn run(&self, operation: fn(&Self) -> io::Result<()>) {
        let network = self.clone();
        if let Err(error) = blocking(move || operation(&network)).await {
            tracing::error!("cannot maintain the host's network for guests: {error}");
        }
    }

    /// Installs the rules if they are gone or out of date, and then lets the host forward for guests.
    fn repair(&self) -> io::Result<()> {
        let Shared { group, table, .. } = &*self.0;
        let mut state = self.state();
        if state.is_closed {
            return Ok(());
        }
        let restricted = Restricted::find()?;
        let script = self.0.firewall.host_rules(*group, &Vec::from_iter(restricted.indexes()));
        let is_current = state.installed == script;
        if !is_current || !firewall::is_installed(table)? {
            firewall::apply(&script)?;
            state.installed = script;
            other_firewalls::allow_guests(table);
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
        // Docker, for example, makes iptables drop forwarded packets each time it starts.
        other_firewalls::allow_guests(&self.0.table);
        let has_left = !state.slots.is_subset(&slots);
        state.slots = slots;
        drop(state);
        // A guest may also have come and gone since the last time.
        if self.0.has_connected.swap(false, Ordering::Relaxed) || has_left {
            uplink::delete_stale_connections()?;
        }
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Checks that the host can build a guest's network. It uses two temporary namespaces, so the host is not changed.
pub fn check_support() -> io::Result<()> {
    let host = Namespace::create()?;
    let sandbox = Namespace::create()?;
    let network = host.enter(|| Network::open(0, NetworkConfig::default()))?;
    let judged = Targets::of(&[Destination::everywhere()]);
    host.enter(|| network.join(&sandbox, &Ranges { judged, captures_dns: true, ..Ranges::default() }))
}
