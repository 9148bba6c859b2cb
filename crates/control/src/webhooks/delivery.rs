//! Sends events to webhooks, each at least once. What is owed is in the catalog, so any node may send it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{Attempt, Delivery, Webhook};
use aenv_types::SandboxId;
use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use futures_util::future::try_join_all;
use jiff::Timestamp;
use reqwest::redirect::Policy;
use reqwest::{Client, Url};
use ring::digest::{SHA256, digest};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::Payload;
use crate::{Control, Result, address};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const BATCH: u32 = 32;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// An attempt whose server has died is made again after this long.
const LEASE: Duration = Duration::from_secs(15);
/// The first retries come as E2B's do. The delay then doubles, for as long as the event is kept.
const FIRST_DELAY: Duration = Duration::from_secs(10);
const QUICK_RETRIES: i64 = 3;
const MAX_DELAY: Duration = Duration::from_secs(6 * 3600);
const EVENT_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);
const FORGET_INTERVAL: Duration = Duration::from_secs(600);

/// Runs for as long as this process serves. Each webhook has a task, so that a slow one holds up no other.
pub async fn deliver(control: Arc<Control>) {
    let mut tasks = HashMap::<String, AbortOnDropHandle<Result<()>>>::new();
    let mut forgotten = Instant::now();
    loop {
        sleep(POLL_INTERVAL).await;
        tasks.retain(|_, task| !task.is_finished());
        if !control.catalog.has_polling_turn() {
            continue;
        }
        // Failures of the catalog are met again in the next round.
        for id in control.catalog.webhooks_with_due_deliveries().await.unwrap_or_default() {
            let start = || AbortOnDropHandle::new(tokio::spawn(send_due(control.clone(), id.clone())));
            tasks.entry(id.clone()).or_insert_with(start);
        }
        if forgotten.elapsed() > FORGET_INTERVAL {
            forgotten = Instant::now();
            let _ = control.catalog.forget_lifecycle_events(Timestamp::now() - EVENT_LIFETIME).await;
        }
    }
}

async fn send_due(control: Arc<Control>, id: String) -> Result<()> {
    let catalog = &control.catalog;
    while let Some((webhook, secret)) = catalog.webhook(&id).await?.filter(|(webhook, _)| webhook.is_enabled)
    {
        // One sandbox's events go in order.
        let mut by_sandbox = HashMap::<SandboxId, Vec<Delivery>>::new();
        for delivery in catalog.due_deliveries(&id, BATCH).await? {
            by_sandbox.entry(delivery.event.sandbox.clone()).or_default().push(delivery);
        }
        if by_sandbox.is_empty() {
            break;
        }
        let secret = control.cipher.decrypt(&webhook.project, &secret);
        let sender = Sender::new(&control, &webhook, secret).await.map_err(|error| format!("{error:#}"));
        let in_order = |deliveries| attempt_all(&control, &webhook, &sender, deliveries);
        try_join_all(by_sandbox.into_values().map(in_order)).await?;
    }
    Ok(())
}

async fn attempt_all(
    control: &Control,
    webhook: &Webhook,
    sender: &std::result::Result<Sender, String>,
    deliveries: Vec<Delivery>,
) -> Result<()> {
    for delivery in deliveries {
        if !control.catalog.claim_delivery(&delivery, LEASE).await? {
            continue;
        }
        let (id, at, began) = (uuid::Uuid::new_v4().to_string(), Timestamp::now(), Instant::now());
        let outcome = match sender {
            Ok(sender) => sender.post(&delivery, &id).await.map_err(|error| format!("{error:#}")),
            Err(cause) => Err(cause.clone()),
        };
        let attempt = Attempt {
            id,
            event: delivery.event.id.clone(),
            at,
            url: webhook.url.clone(),
            millis: began.elapsed().as_millis().try_into().unwrap_or(u32::MAX),
            status: outcome.as_ref().ok().copied(),
            error: match outcome {
                Ok(200..300) => None,
                Ok(status) => Some(format!("the reply had the status {status}")),
                Err(cause) => Some(cause),
            },
        };
        let retry = attempt.error.as_ref().map(|_| delay_after(delivery.attempts + 1));
        control.catalog.note_attempt(&delivery, &attempt, retry).await?;
    }
    Ok(())
}

fn delay_after(attempts: i64) -> Duration {
    MAX_DELAY.min(FIRST_DELAY * (1 << (attempts - QUICK_RETRIES).clamp(0, 16)))
}

struct Sender {
    client: Client,
    url: Url,
    secret: Vec<u8>,
}

impl Sender {
    async fn new(control: &Control, webhook: &Webhook, secret: Option<Vec<u8>>) -> anyhow::Result<Self> {
        let secret = secret
            .context("its secret was encrypted under an API key that this server never had: set it again")?;
        let (url, addresses) = address::of_url(control.machines.network().config(), &webhook.url).await?;
        // The request goes only to the addresses that were checked: not to a second lookup's, a redirect's or a proxy's.
        let client =
            aenv_image::http_client(&url).no_proxy().redirect(Policy::none()).timeout(REQUEST_TIMEOUT);
        let client = client.resolve_to_addrs(url.host_str().unwrap_or_default(), &addresses);
        let client = tokio::task::spawn_blocking(|| client.build()).await??;
        Ok(Self { client, url, secret })
    }

    /// Returns the reply's status.
    async fn post(&self, delivery: &Delivery, attempt: &str) -> anyhow::Result<u16> {
        let body = serde_json::to_vec(&Payload::from(&delivery.event))?;
        let signature = BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, &[&self.secret[..], &body].concat()));
        let request = self.client.post(self.url.clone()).header("content-type", "application/json");
        let request = request.header("e2b-webhook-id", &delivery.webhook).header("e2b-delivery-id", attempt);
        let request = request.header("e2b-signature-version", "v1").header("e2b-signature", signature);
        Ok(request.body(body).send().await.map_err(reqwest::Error::without_url)?.status().as_u16())
    }
}
