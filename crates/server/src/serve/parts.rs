//! Opening what a server is made of, some of which an earlier server may have left running.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_catalog::Catalog;
use aenv_client::local::{read_text, variable, write_private};
use aenv_control::{CatalogVault, Cipher};
use aenv_egress::EgressClient;
use aenv_machine::{Grant, Machines};
use aenv_net::Network;
use aenv_storaged::StorageClient;
use aenv_store::Store;
use aenv_template::Logins;
use aenv_types::{Id, Image};
use aenv_vmm::{Jail, Vmm};
use aenv_volume::{Volumes, nfs};
use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;

use crate::config::{Config, Storage};
use crate::home::Home;
use crate::host::Assets;

/// How long a start waits for PostgreSQL, which may be starting too.
const CATALOG_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) async fn open_machines(
    home: &Home,
    config: &Config,
    store: &Store,
    logins: Logins,
    vault: CatalogVault,
    volumes: Volumes,
    vmm: Arc<dyn Vmm>,
) -> Result<Machines> {
    let scratch = home.run("scratch");
    let cores = std::thread::available_parallelism()?;
    // Read now: once an upgrade has replaced the file, this names a deleted one.
    let program = std::env::current_exe()?;
    let helper = |role| {
        let mut helper = Command::new(&program);
        helper
            .arg(role)
            .arg("--home")
            .arg(home.root())
            // By default glibc has eight arenas for each core, and each slowly fills with megabytes that were freed.
            .env("MALLOC_ARENA_MAX", variable("MALLOC_ARENA_MAX").unwrap_or(cores.to_string()))
            .env_remove("AENV_CATALOG")
            .env_remove("PGPASSWORD")
            .env_remove("AENV_API_KEY")
            .env_remove("E2B_API_KEY");
        helper
    };
    let mut storage_daemon = helper("volume-server");
    // Any user can read arguments, and a mirror's URL may hold a password.
    storage_daemon.env("AENV_VOLUME_SETTINGS", serde_json::to_string(&config.storage)?);
    let mut egress_process = helper("egress-server");
    egress_process.env_remove("AWS_SECRET_ACCESS_KEY").env_remove("AWS_SESSION_TOKEN");
    // Tells what this server puts on the host from what others do.
    let fingerprint =
        Id::derived(&[home.root().canonicalize()?.as_os_str().as_encoded_bytes()]).as_str()[..8].to_owned();
    let jail = Jail::new(&*vmm, &fingerprint, &scratch)?;
    let network = open_network(&fingerprint, config)?;
    let guest = Assets::of(home).guest(home.run("initramfs"), config.returns_memory)?;
    let egress =
        EgressClient::open(network.clone(), Arc::new(vault), home.run("egress"), egress_process).await?;
    let serve_volumes = move |grant: &Grant, listener| {
        nfs::Server::new(&volumes, &grant.project, grant.sandbox.clone(), &grant.volumes)
            .serve(listener)
            .boxed()
    };
    Machines::open(aenv_machine::Config {
        node: home.id()?,
        store: store.clone(),
        fetch_logins: Box::new(move |image| fetch_logins(logins.clone(), image).boxed()),
        jail,
        vmm,
        network,
        egress,
        serve_volumes: Arc::new(serve_volumes),
        disk_rate: config.disk_rate,
        guest,
        vms: home.run("vms"),
        scratch,
        locks: home.run("locks"),
        pool_size: config.spares.into(),
        memory_limit: config.memory_limit,
        storage_daemon: (home.run("volumes"), storage_daemon),
    })
    .await
}

/// If the API key has changed, this also encrypts the catalog's secrets under the new one, for nodes that never had the old.
pub(super) async fn open_cipher(home: &Home, key: &str, catalog: &Catalog) -> Result<Cipher> {
    let earlier = home.earlier_keys(key)?;
    let cipher = Cipher::new(key, &Vec::from_iter(earlier.iter().map(String::as_str)));
    if !earlier.is_empty() {
        catalog.reencrypt(|project, text| cipher.renew(project, text)).await?;
    }
    Ok(cipher)
}

async fn fetch_logins(logins: Logins, image: Image) -> aenv_machine::Result<()> {
    logins.fetch(&image).await.map_err(|error| match error {
        aenv_template::Error::Catalog(cause @ aenv_catalog::Error::Unavailable(_)) => {
            aenv_machine::Error::Unavailable(cause.to_string())
        }
        other => anyhow::Error::from(other).into(),
    })
}

/// VMs that a catalog does not know are ended, so it must not change under them.
pub(super) async fn open_catalog(home: &Home, config: &Config) -> Result<Catalog> {
    let (record, kind) = (home.run("catalog"), if config.membership.is_some() { "cluster" } else { "own" });
    let is_as_before = read_text(&record).as_deref().unwrap_or("own") == kind;
    ensure!(
        is_as_before || !StorageClient::live_in(&home.run("volumes")).await?,
        "sandboxes of another catalog may still run: start the server with its earlier --catalog, and stop it first"
    );
    let (location, began) = (config.catalog(home), Instant::now());
    let catalog = loop {
        match Catalog::open(&location, home.id()?).await {
            Err(error @ aenv_catalog::Error::Unavailable(_)) if began.elapsed() < CATALOG_TIMEOUT => {
                tracing::warn!("waiting: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            outcome => break outcome?,
        }
    };
    if !is_as_before {
        write_private(&record, kind)?;
    }
    Ok(catalog)
}

/// A storage daemon that has outlived the last API server keeps its settings, and the two must agree on the store.
pub(super) async fn open_store(home: &Home, storage: &mut Storage) -> Result<Store> {
    let record = home.run("store");
    if !StorageClient::live_in(&home.run("volumes")).await? {
        write_private(&record, &storage.store)?;
        return store_at(&storage.store, home);
    }
    if let Ok(running) = read_text(&record)
        && running != storage.store
    {
        tracing::warn!("the store stays {running} until the server is stopped and started");
        storage.store = running;
    }
    store_at(&storage.store, home)
}

fn store_at(location: &str, home: &Home) -> Result<Store> {
    Ok(Store::open(location, &home.staging())?.with_metadata_cache(home.metadata_cache()))
}

fn open_network(fingerprint: &str, config: &Config) -> Result<Network> {
    let network = Network::open(u32::from_str_radix(fingerprint, 16)?, config.network.clone());
    let network = network.context("cannot set up NAT for guests: run `aenv setup`, and see `aenv doctor`")?;
    if let Err(problem) = aenv_net::check_unknown_firewalls() {
        tracing::warn!("{problem}");
    }
    Ok(network)
}

pub(crate) fn volume_server(home: &Home, settings: &str) -> Result<()> {
    let Storage { store, cache_size, staging_size, disk_export, registries } =
        serde_json::from_str(settings)?;
    let filesystem = rustix::fs::statvfs(home.root())?;
    // This program, even after an upgrade has replaced its file.
    let mut fd_holder = Command::new("/proc/self/exe");
    fd_holder.arg0("aenv").arg("volume-keeper").arg("--home").arg(home.root()).env_clear();
    let config = aenv_storaged::DaemonConfig {
        directory: home.run("volumes"),
        store: store_at(&store, home)?,
        cache: (home.cache(), cache_size),
        staging_size: staging_size.unwrap_or(filesystem.f_blocks * filesystem.f_frsize / 2),
        registries,
        export: disk_export.into(),
        fd_holder,
    };
    Ok(aenv_storaged::serve(config)?)
}
