//! This node's figures, in Prometheus's text format. No label holds a user's text.

use std::fmt::{Display, Write};

use aenv_api_types::{Histogram, Info};
use aenv_types::Reason;
use axum::extract::State;
use axum::response::IntoResponse;

use crate::{Api, Shared};

pub(crate) const PATH: &str = "/metrics";

/// Read this node's metrics; the key may also be a bearer token
#[utoipa::path(get, path = "/metrics",
    responses((status = 200, description = "For Prometheus", body = String, content_type = "text/plain")))]
pub(crate) async fn scrape(State(api): Shared) -> impl IntoResponse {
    let mut page = Page::default();
    page.of_sandboxes(&api);
    page.of_storage(&api).await;
    page.of_timings(api.control.timings.histograms());
    ([("content-type", "text/plain; version=0.0.4")], page.0)
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn of_sandboxes(&mut self, api: &Api) {
        let Info { version, vmm, emulated, .. } = &api.settings.info;
        let labels = format!(r#"version="{version}",vmm="{vmm}",emulated="{emulated}""#);
        self.heading("info", "gauge", "What the server runs.");
        self.sample("info", &labels, 1);

        let node = api.control.node.status();
        self.gauge("vms", "VMs of sandboxes, builds and diffs.", node.vms);
        self.gauge("spares", "VMMs that wait for a sandbox.", node.pooled_vmms);
        self.gauge("standbys", "Restored machines that wait for a sandbox.", node.pooled_vms);
        self.gauge("memory_promised_bytes", "The sizes of the VMs.", node.promised_bytes);
        self.gauge("memory_private_bytes", "What the VMs use and do not share.", node.private_bytes);
        self.gauge("memory_server_bytes", "What the server and the storage daemon use.", node.server_bytes);
        self.gauge("memory_left_bytes", "What VMs may take before any is put to sleep.", node.bytes_left);

        self.heading("sandboxes_ended_total", "counter", "Sandboxes that have ended here.");
        for reason in Reason::ALL {
            let count = api.control.sandboxes.count_ended(reason);
            self.sample("sandboxes_ended_total", &format!(r#"reason="{}""#, reason.name()), count);
        }
        self.heading("requests_total", "counter", "Clients' control requests that reached this node first.");
        for (status, count) in api.requests.by_status() {
            self.sample("requests_total", &format!(r#"status="{status}""#), count);
        }
    }

    async fn of_storage(&mut self, api: &Api) {
        let status = api.control.node.storage_status().await.ok();
        self.gauge("volume_server_up", "Whether the storage daemon answers.", u8::from(status.is_some()));
        if let Some(status) = status {
            let cache = status.cache;
            self.gauge("cache_bytes", "Copies of remote layers.", cache.held_bytes);
            self.counter(
                "cache_fetched_bytes_total",
                "Read from the store or a registry.",
                cache.fetched_bytes,
            );
            self.counter("cache_waits_total", "Reads that had to wait for a fetch.", cache.waits);
            self.gauge(
                "unsealed_bytes",
                "Written by sandboxes since their last capture.",
                status.unsealed_bytes,
            );
        }
        let uploads = api.control.node.upload_status();
        self.gauge("staged_bytes", "Captured, and not yet in the store.", uploads.staged_bytes);
        if let Ok(waiting) = uploads.waiting {
            self.gauge("uploads_waiting", "Changes that are not yet durable.", waiting);
        }
        self.gauge("uploads_failing", "Whether uploads fail.", u8::from(uploads.error.is_some()));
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

    fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.heading(name, "gauge", help);
        self.sample(name, "", value);
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.heading(name, "counter", help);
        self.sample(name, "", value);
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
