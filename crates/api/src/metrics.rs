//! This node's figures, in Prometheus's text format. No label holds a user's text.

use std::fmt::{Display, Write};

use aenv_types::Reason;
use axum::extract::State;
use axum::response::IntoResponse;

use crate::storage::volumes_status;
use crate::timing::Histogram;
use crate::{Api, Shared};

pub(crate) const PATH: &str = "/metrics";

/// Read this node's metrics; the key may also be a bearer token
#[utoipa::path(get, path = "/metrics",
    responses((status = 200, description = "For Prometheus", body = String, content_type = "text/plain")))]
pub(crate) async fn scrape(State(api): Shared) -> impl IntoResponse {
    let mut page = Page::default();
    page.of_sandboxes(&api);
    page.of_storage(&api).await;
    page.of_timings(api.timings.histograms());
    ([("content-type", "text/plain; version=0.0.4")], page.0)
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn of_sandboxes(&mut self, api: &Api) {
        let (memory, spares, info) = (api.node.memory_use(), api.node.count_spares(), &api.info);
        let labels = format!(r#"version="{}",vmm="{}",emulated="{}""#, info.version, info.vmm, info.emulated);
        self.family("info", "gauge", "What the server runs.", [(labels, 1)]);
        self.single("vms", "gauge", "VMs of sandboxes, builds and diffs.", memory.vms);
        self.single("spares", "gauge", "VMMs that wait for a sandbox.", spares.vmms);
        self.single("standbys", "gauge", "Restored machines that wait for a sandbox.", spares.standbys);
        self.single("memory_promised_bytes", "gauge", "The sizes of the VMs.", memory.promised);
        self.single("memory_private_bytes", "gauge", "What the VMs use and do not share.", memory.private);
        self.single(
            "memory_server_bytes",
            "gauge",
            "What the server and the volume server use.",
            memory.servers,
        );
        self.single(
            "memory_left_bytes",
            "gauge",
            "What VMs may take before any is put to sleep.",
            memory.left,
        );

        let ended = Reason::ALL
            .map(|reason| (format!(r#"reason="{}""#, reason.name()), api.sandboxes.count_ended(reason)));
        self.family("sandboxes_ended_total", "counter", "Sandboxes that have ended here.", ended);
        let requests = api
            .requests
            .by_status()
            .into_iter()
            .map(|(status, count)| (format!(r#"status="{status}""#), count));
        self.family(
            "requests_total",
            "counter",
            "Clients' control requests that reached this node first.",
            requests,
        );
    }

    async fn of_storage(&mut self, api: &Api) {
        let status = volumes_status(api).await.ok();
        self.single(
            "volume_server_up",
            "gauge",
            "Whether the volume server answers.",
            u8::from(status.is_some()),
        );
        if let Some(status) = status {
            self.single("cache_bytes", "gauge", "Copies of far layers.", status.cache.held_bytes);
            self.single(
                "cache_fetched_bytes_total",
                "counter",
                "Read from the store or a registry.",
                status.cache.fetched_bytes,
            );
            self.single(
                "cache_waits_total",
                "counter",
                "Reads that had to wait for a fetch.",
                status.cache.waits,
            );
            self.single(
                "unsealed_bytes",
                "gauge",
                "Written by sandboxes since their last capture.",
                status.draft_bytes,
            );
        }
        self.single("staged_bytes", "gauge", "Captured, and not yet in the store.", api.store.staged_bytes());
        if let Ok(waiting) = api.store.waiting() {
            self.single("uploads_waiting", "gauge", "Changes that are not yet durable.", waiting);
        }
        self.single(
            "uploads_failing",
            "gauge",
            "Whether uploads fail.",
            u8::from(api.store.trouble().is_some()),
        );
    }

    fn of_timings(&mut self, histograms: Vec<Histogram>) {
        self.heading(
            "operation_seconds",
            "histogram",
            "Starts and captures, by phase; `total` is the sum of the others.",
        );
        for Histogram { operation, phase, count, sum_ms, buckets } in histograms {
            let labels = format!(r#"operation="{operation}",phase="{phase}""#);
            let buckets =
                buckets.iter().map(|bucket| ((bucket.at_most_ms / 1000.0).to_string(), bucket.count));
            for (bound, count) in buckets.chain([("+Inf".into(), count)]) {
                self.sample("operation_seconds_bucket", &format!(r#"{labels},le="{bound}""#), count);
            }
            self.sample("operation_seconds_sum", &labels, sum_ms / 1000.0);
            self.sample("operation_seconds_count", &labels, count);
        }
    }

    fn single(&mut self, name: &str, kind: &str, help: &str, value: impl Display) {
        self.family(name, kind, help, [(String::new(), value)]);
    }

    fn family<T: Display>(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        samples: impl IntoIterator<Item = (String, T)>,
    ) {
        self.heading(name, kind, help);
        samples.into_iter().for_each(|(labels, value)| self.sample(name, &labels, value));
    }

    fn heading(&mut self, name: &str, kind: &str, help: &str) {
        let _ = writeln!(self.0, "# HELP aenv_{name} {help}\n# TYPE aenv_{name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        let _ = match labels {
            "" => writeln!(self.0, "aenv_{name} {value}"),
            _ => writeln!(self.0, "aenv_{name}{{{labels}}} {value}"),
        };
    }
}
