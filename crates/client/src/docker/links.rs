//! Looks after the containers that are linked to this machine by bind mounts or published ports.
//!
//! Several relays of one user may run at once, and any may end at any time. So the state is in [`Records`], and each step
//! takes the container's lock and reads its record anew.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_api_types::docker::{HostLinks, PortRequest, PublishedPort, Source};
use aenv_sync::lock;
use anyhow::{Context, Result};
use reqwest::Method;
use serde_json::Value;

use super::binds::{Bind, Guest};
use super::engine::{Engine, invalid};
use super::ports::Ports;
use super::records::{Record, Records, is_id};
use crate::connection::text;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Links {
    engine: Engine,
    records: Records,
    /// The running containers that this relay has started or adopted.
    watched: Mutex<HashMap<String, Watched>>,
}

struct Watched {
    ports: Ports,
    _claim: Option<File>,
}

/// A container's record, which no one else changes while this exists.
pub(super) struct Locked {
    id: String,
    record: Record,
    _lock: File,
}

impl Links {
    pub(super) fn new(engine: Engine, records: Records) -> Arc<Self> {
        Arc::new(Self { engine, records, watched: Mutex::default() })
    }

    /// Checks the sources of a create request's bind mounts.
    pub(super) fn binds_of(request: &HostLinks) -> Result<Vec<Bind>> {
        let points = request.mount_points().map_err(invalid)?.into_iter();
        let binds = points.filter_map(|point| match point.source {
            Source::Bind { path, volume, is_made } => {
                Some(Bind::new(&path, volume, is_made, point.is_read_only))
            }
            _ => None,
        });
        binds.collect()
    }

    pub(super) async fn add(
        &self,
        id: &str,
        sandbox: &str,
        request: &HostLinks,
        binds: Vec<Bind>,
    ) -> Result<()> {
        let view = if request.publishes_all_ports() { self.engine.inspect(id).await? } else { None }
            .unwrap_or_default();
        let exposed = view["Config"]["ExposedPorts"].as_object().into_iter().flat_map(|ports| ports.keys());
        let ports = request.ports(exposed).map_err(invalid)?;
        if binds.is_empty() && ports.is_empty() {
            Ok(())
        } else {
            self.records.add(id, sandbox, binds, ports)
        }
    }

    /// Returns the ID of the container that a client calls `name`, if it is linked to this machine.
    pub(super) async fn find(&self, name: &str) -> Option<String> {
        let id = match is_id(name) || self.records.ids().next().is_none() {
            true => Some(name.into()),
            // If this fails, so does the client's own request, and with the right status.
            false => self
                .engine
                .inspect(name)
                .await
                .ok()
                .flatten()
                .and_then(|view| view["Id"].as_str().map(String::from)),
        };
        id.filter(|id| self.records.has(id))
    }

    /// An exec's ID starts like its container's.
    pub(super) fn find_by_exec(&self, exec: &str) -> Option<String> {
        let start = exec.get(..aenv_types::Id::RANDOM_DIGITS)?;
        self.records.ids().find(|id| id.starts_with(start))
    }

    async fn lock(&self, id: &str) -> Result<Option<Locked>> {
        let Some(lock) = self.records.lock(id).await? else { return Ok(None) };
        Ok(self.records.read(id)?.map(|record| Locked { id: id.into(), record, _lock: lock }))
    }

    /// Copies the changes of a container's bind mounts both ways.
    pub(super) async fn sync(&self, id: &str) -> Result<()> {
        match self.lock(id).await? {
            Some(locked) => self.sync_locked(&locked).await,
            None => Ok(()),
        }
    }

    async fn sync_locked(&self, Locked { id, record, .. }: &Locked) -> Result<()> {
        let guest =
            Guest { engine: &self.engine, records: &self.records, container: id, sandbox: &record.sandbox };
        let mut outcome = Ok(());
        for bind in &record.binds {
            outcome = outcome.and(bind.sync(&guest).await);
        }
        outcome
    }

    /// Copies a container's files in, opens its ports, and calls `start` with them.
    pub(super) async fn start<T>(
        self: &Arc<Self>,
        id: &str,
        start: impl AsyncFnOnce(&[PublishedPort]) -> Result<T>,
    ) -> Result<T> {
        let mut locked = self.lock(id).await?.context("the container was removed")?;
        if !self.inspect(id).await?.is_some_and(|view| is_running(&view)) {
            self.unwatch(id).await;
            let ports = Ports::open(&self.engine, id, &locked.record.wanted_ports).await?;
            locked.record.ports = ports.published.clone();
            locked.record.is_started = true;
            self.records.write(id, &locked.record)?;
            // The watcher waits for the lock. If the start fails, it closes the ports again.
            self.watch(id, Watched { ports, _claim: self.records.claim(id) });
        }
        self.sync_locked(&locked).await?;
        start(&locked.record.ports).await
    }

    /// If the container has stopped, brings its changes back and closes its ports. Returns whether it has.
    pub(super) async fn settle(&self, id: &str) -> Result<bool> {
        let locked = self.lock(id).await?;
        let view = self.inspect(id).await?;
        if view.as_ref().is_some_and(is_running) {
            return Ok(false);
        }
        self.unwatch(id).await;
        if let (Some(mut locked), Some(view)) = (locked.filter(|locked| locked.record.is_started), view) {
            self.sync_locked(&locked).await?;
            locked.record.is_started = false;
            self.records.write(id, &locked.record)?;
            // The server leaves this to the relay if there were files to fetch.
            if view["HostConfig"]["AutoRemove"] == true {
                self.engine.0.exchange(self.engine.request(Method::DELETE, id, &[])).await?;
                self.records.forget(id);
            }
        }
        Ok(true)
    }

    /// Saves the changes of a container that may be about to be removed. No guest can prevent its removal this way.
    pub(super) async fn rescue(&self, id: &str) {
        if self.records.read(id).is_ok_and(|record| record.is_some_and(|record| record.is_started))
            && let Err(error) = self.sync(id).await
        {
            eprintln!("aenv: {error:#}");
        }
    }

    pub(super) async fn forget(&self, id: &str) {
        self.unwatch(id).await;
        self.records.forget(id);
    }

    /// Also forgets a container that is gone.
    async fn inspect(&self, id: &str) -> Result<Option<Value>> {
        let view = self.engine.inspect(id).await?;
        if view.is_none() && self.records.read(id)?.is_some_and(|record| self.records.is_own(&record)) {
            self.records.forget(id);
        }
        Ok(view)
    }

    async fn unwatch(&self, id: &str) {
        let watched = lock(&self.watched).remove(id);
        if let Some(watched) = watched {
            watched.ports.close().await;
        }
    }

    fn watch(self: &Arc<Self>, id: &str, watched: Watched) {
        lock(&self.watched).insert(id.into(), watched);
        let (this, id) = (self.clone(), id.to_owned());
        tokio::spawn(async move {
            while lock(&this.watched).contains_key(&id) {
                let wait = async || {
                    anyhow::Ok(
                        this.engine
                            .0
                            .send(this.engine.request(Method::POST, &id, &["wait"]))
                            .await?
                            .json::<Value>()
                            .await?,
                    )
                };
                match this.settle(&id).await {
                    Ok(true) => return,
                    Ok(false) if wait().await.is_ok() => {}
                    _ => tokio::time::sleep(RETRY_INTERVAL).await,
                }
            }
        });
    }

    /// Takes over from the relays that have ended: opens their containers' ports again, and fetches what is left.
    pub(super) async fn adopt(self: &Arc<Self>) -> Result<()> {
        let own = |id: String| {
            Some((
                self.records.read(&id).ok()?.filter(|record| self.records.is_own(record))?,
                self.records.claim(&id)?,
                id,
            ))
        };
        let orphans = Vec::from_iter(self.records.ids().filter_map(own));
        if orphans.is_empty() {
            return Ok(());
        }
        let all = self.engine.0.send(
            self.engine.0.request(Method::GET, &["docker", "containers", "json"]).query(&[("all", "1")]),
        );
        let all: Vec<Value> = all.await?.json().await?;
        let existing: HashSet<_> =
            all.iter().map(|container| text(container, "Id")).collect::<Result<_>>()?;
        for (record, claim, id) in orphans {
            if !existing.contains(id.as_str()) {
                self.records.forget(&id);
            } else if record.is_started
                && let Err(error) = self.adopt_one(&id, &record.ports, claim).await
            {
                eprintln!("aenv: the container {} is cut off from this machine: {error:#}", &id[..12]);
            }
        }
        Ok(())
    }

    async fn adopt_one(self: &Arc<Self>, id: &str, ports: &[PublishedPort], claim: File) -> Result<()> {
        if !self.settle(id).await? {
            let same = |PublishedPort { port, host }: &_| PortRequest {
                port: *port,
                address: host.ip(),
                host_ports: host.port()..=host.port(),
            };
            let ports = Ports::open(&self.engine, id, &Vec::from_iter(ports.iter().map(same))).await?;
            self.watch(id, Watched { ports, _claim: Some(claim) });
        }
        Ok(())
    }

    /// Brings back what the running containers have written so far, before the relay ends.
    pub(super) async fn finish(&self) {
        let ids = Vec::from_iter(lock(&self.watched).keys().cloned());
        for id in ids {
            if !self.settle(&id).await.unwrap_or(false) {
                self.rescue(&id).await;
            }
        }
    }
}

fn is_running(view: &Value) -> bool {
    view["State"]["Running"] == true
}
