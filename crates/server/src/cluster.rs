//! `aenv serve` as a node of a cluster.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use aenv_build::Builds;
use aenv_catalog::Catalog;
use aenv_client::local::{read_text, variable, write_private};
use aenv_cluster::{Address, Cluster, Profile, Report, key_hash};
use aenv_machine::Machines;
use aenv_sandbox::Sandboxes;
use aenv_store::Store;
use aenv_sync::blocking;
use aenv_template::{Logins, Templates};
use aenv_types::Id;
use anyhow::{Context, Result, ensure};

use crate::config::Membership;
use crate::home::Home;

/// Regular reconciling catches what no heartbeat reveals, such as a claim of a sandbox whose answer was lost.
const RECONCILE_INTERVAL: Duration = Duration::from_secs(60);
const RECONCILE_RETRY_DELAY: Duration = Duration::from_secs(2);
const STORE_TIMEOUT: Duration = Duration::from_secs(2);
const OTHER_STORE: &str = "this is not the cluster's store: give every node the same --store";

/// How other nodes reach this server, and what it checks keys against.
pub(crate) struct Door<'a> {
    pub(crate) listening_on: SocketAddr,
    pub(crate) certificate: Option<Id>,
    pub(crate) key: &'a str,
}

impl Door<'_> {
    fn address(&self, advertise: Option<&str>) -> Result<Address> {
        ensure!(
            advertise.is_some() || !self.listening_on.ip().is_unspecified(),
            "other nodes must know where to reach this one: give --advertise http://HOST:PORT"
        );
        let authority = advertise.map_or_else(|| self.listening_on.to_string(), Into::into);
        Ok(Address { authority, certificate: self.certificate.clone() })
    }
}

/// Checks, before anything is started, that this node's address, key and store fit the cluster.
pub(crate) async fn check(
    membership: &Membership,
    door: &Door<'_>,
    catalog: &Catalog,
    store: &Store,
    home: &Home,
) -> Result<()> {
    door.address(membership.advertise.as_deref())?;
    let heartbeats = catalog.heartbeats::<Report>().await?;
    let others = heartbeats.into_iter().filter(|it| it.node != *catalog.node());
    if others.flat_map(|other| other.report).any(|other| other.profile.key_hash != key_hash(door.key)) {
        // A different key that was given explicitly means that the operator is changing it, node by node.
        ensure!(
            variable("AENV_API_KEY").is_some(),
            "the cluster has another API key: set AENV_API_KEY to it"
        );
        tracing::warn!("other nodes have another AENV_API_KEY, and each takes only its own");
    }
    // A node that has passed the check before does not wait for a store that is down.
    let record = home.root().join("catalog/store-mark");
    let mark = catalog.fact("store").await?;
    if let Some(mark) = mark.filter(|mark| read_text(&record).is_ok_and(|own| own == *mark)) {
        let looking = tokio::time::timeout(STORE_TIMEOUT, has_mark(store, mark)).await;
        ensure!(!matches!(looking, Ok(Ok(false))), OTHER_STORE);
        return Ok(());
    }
    write_private(&record, &check_store(catalog, store).await?)
}

/// Nodes may name one store in different ways, so the first leaves a mark in it that the others look for.
/// Returns that mark.
pub(crate) async fn check_store(catalog: &Catalog, store: &Store) -> Result<String> {
    let mark = match catalog.fact("store").await? {
        Some(mark) => mark,
        None => {
            let mark = Id::random();
            tokio::task::block_in_place(|| store.mark(&mark)).context("cannot write to the store")?;
            catalog.agree_on("store", mark.as_str()).await?
        }
    };
    ensure!(has_mark(store, mark.clone()).await?, OTHER_STORE);
    Ok(mark)
}

async fn has_mark(store: &Store, mark: String) -> Result<bool> {
    let store = store.clone();
    let mark = mark.try_into()?;
    let found = blocking(move || store.root(&mark)).await;
    Ok(found.context("cannot read the store")?.is_some())
}

pub(crate) async fn join(
    membership: &Membership,
    door: &Door<'_>,
    catalog: &Catalog,
    machines: &Arc<Machines>,
) -> Result<Arc<Cluster>> {
    let profile = Profile {
        name: membership.name.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        address: door.address(membership.advertise.as_deref())?,
        platform: machines.platform().clone(),
        lease: membership.lease,
        key_hash: key_hash(door.key),
    };
    let measured = machines.clone();
    let cluster = Cluster::join(catalog.clone(), profile, move || measured.load()).await?;
    let asked = cluster.clone();
    machines.storage().relay_reads(move |layer, range| {
        let cluster = asked.clone();
        async move { cluster.read_layer(&layer, range).await }
    })?;
    tracing::info!("joined the cluster as {} ({})", membership.name, cluster.id());
    Ok(cluster)
}

/// Takes over what this node has inherited from a dead one, and gives up what it lost while it was cut off.
pub(crate) async fn keep_reconciling(
    cluster: Arc<Cluster>,
    sandboxes: Sandboxes,
    builds: Arc<Builds>,
    templates: Templates,
    logins: Logins,
) {
    loop {
        let outcomes = [
            sandboxes.reconcile().await.map_err(anyhow::Error::from),
            builds.reconcile().await.map_err(Into::into),
            templates.reconcile().await.map_err(Into::into),
            logins.refresh().await.map_err(Into::into),
        ];
        let mut wait = RECONCILE_INTERVAL;
        if let Some(error) = outcomes.into_iter().find_map(Result::err) {
            tracing::warn!("cannot compare this node with the catalog yet: {error}");
            wait = RECONCILE_RETRY_DELAY;
        }
        let _ = tokio::time::timeout(wait, cluster.ownership_changed()).await;
    }
}
