//! Limits on guests' use of the host's conntrack table. When that table is full, the host can open no connection.
//!
//! Open connections are counted. Closed ones stay in the table for a while uncounted, so the rate of new connections
//! is limited too. Heavy users must also fit into a smaller pool, which leaves room for the other guests.

use std::sync::Mutex;
use std::time::{Duration, Instant};

/// How fast one guest may open connections.
pub(crate) const GUEST_RATE: Rate = Rate { per_second: 250, burst: 2000 };
/// A guest that opens more connections in a second is a heavy user.
const MAX_LIGHT_RATE: u32 = 10;
/// For each new connection, `ct count` walks a list of those that it has counted, so no list may be very long.
const MAX_PER_GUEST: u32 = 16_384;
const MAX_PER_SHARD: u32 = 512;
/// How long the table keeps a guest's closed TCP connection. By default that is two minutes.
const CLOSED_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(crate) struct Rate {
    per_second: u32,
    burst: u32,
}

impl Rate {
    /// An nftables expression that matches the packets that exceed this rate.
    pub(crate) fn exceeded(self) -> String {
        format!("limit rate over {}/second burst {} packets", self.per_second, self.burst)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ConnectionLimits {
    /// `nf_conntrack_max`
    pub(crate) table_size: u32,
}

impl ConnectionLimits {
    pub(crate) fn of_host() -> std::io::Result<Self> {
        Ok(Self { table_size: crate::conntrack::table_size()? })
    }

    /// The most connections that one guest may have open.
    pub(crate) fn per_guest(self) -> u32 {
        (self.table_size / 64).clamp(16, MAX_PER_GUEST)
    }

    /// The sets and chains that admit a guest's new connection on the host. They start at the chain `share`.
    ///
    /// The counts are in named sets, because those keep their content when the rules are replaced.
    pub(crate) fn rules(self) -> String {
        let per_guest = self.per_guest();
        let light = per_guest / 16;
        let often = Rate { per_second: MAX_LIGHT_RATE, burst: light }.exceeded();
        let heavy = self.pool("heavy", 1);
        let total = self.pool("total", 2);
        let closed = CLOSED_TIMEOUT.as_secs();
        format!(
            "ct timeout brief {{
                protocol tcp; l3proto ip; policy = {{ time_wait: {closed}, close: {closed} }}
            }}
            set per_guest {{ type ipv4_addr; size 65535; flags dynamic; }}
            set many {{ type ipv4_addr; size 65535; flags dynamic; }}
            set often {{ type ipv4_addr; size 65535; flags dynamic,timeout; timeout 2m; }}
            {heavy}
            {total}
            chain weigh {{
                add @many {{ ip saddr ct count over {light} }} goto heavy
                update @often {{ ip saddr {often} }} goto heavy
            }}
            chain share {{
                meta l4proto tcp ct timeout set \"brief\"
                add @per_guest {{ ip saddr ct count over {per_guest} }} goto refuse
                jump weigh
                goto total
            }}"
        )
    }

    /// A chain that admits connections until they fill the given number of `quarters` of the table.
    fn pool(self, name: &str, quarters: u32) -> String {
        let size = self.table_size / 4 * quarters;
        // Connections are dealt to the shards in turn.
        let shards = size.div_ceil(MAX_PER_SHARD).clamp(1, 65_535);
        let per_shard = size / shards;
        let rate = Rate {
            per_second: (size / 128).max(quarters * GUEST_RATE.per_second),
            burst: (size / 16).max(quarters * GUEST_RATE.burst),
        };
        format!(
            "set {name} {{ typeof numgen inc mod 2; size 65535; flags dynamic; }}
            chain {name} {{
                {} drop
                add @{name} {{ numgen inc mod {shards} ct count over {per_shard} }} goto refuse
            }}",
            rate.exceeded()
        )
    }
}

/// Delays callers that exceed a rate, and serves them in order of arrival.
pub struct RateLimiter {
    interval: Duration,
    /// When the last caller so far would be admitted if there were no bursts.
    admitted_at: Mutex<Instant>,
}

impl RateLimiter {
    /// A burst may be as large as what the rate allows in this time.
    const BURST: Duration = Duration::from_secs(4);

    /// Limits the DNS queries that the host forwards for guests. Each stays in the table for half a minute.
    pub fn for_lookups() -> std::io::Result<Self> {
        Ok(Self::new((ConnectionLimits::of_host()?.table_size / 512).max(GUEST_RATE.per_second)))
    }

    fn new(per_second: u32) -> Self {
        Self { interval: Duration::from_secs(1) / per_second, admitted_at: Mutex::new(Instant::now()) }
    }

    pub async fn wait(&self) {
        let delay = self.reserve(Instant::now());
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
    }

    fn reserve(&self, now: Instant) -> Duration {
        let mut admitted_at = aenv_sync::lock(&self.admitted_at);
        *admitted_at = now.max(*admitted_at) + self.interval;
        (*admitted_at - now).saturating_sub(Self::BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lookups_beyond_a_burst_wait_and_quiet_time_saves_up_only_one_burst() {
        let limiter = RateLimiter::new(100);
        for now in [Instant::now(), Instant::now() + Duration::from_secs(3600)] {
            let delays: Vec<_> = (0..500).map(|_| limiter.reserve(now)).collect();
            assert_eq!((delays[399], delays[499]), (Duration::ZERO, Duration::from_secs(1)));
        }
    }
}
