//! How many requests a key may make of this server. A second's worth may come at once.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use aenv_sync::lock;
use aenv_types::Id;
use axum::http::StatusCode;

use crate::{Error, Result};

const SECOND: Duration = Duration::from_secs(1);

pub(crate) struct Rates {
    per_second: Option<NonZeroU32>,
    /// When each key's requests so far would end, if they were evenly spaced. The server's own key has no ID.
    busy_until: Mutex<HashMap<Option<Id>, Instant>>,
}

impl Rates {
    /// Zero is no limit.
    pub(crate) fn new(per_second: u32) -> Self {
        Self { per_second: NonZeroU32::new(per_second), busy_until: Mutex::default() }
    }

    pub(crate) fn admit(&self, key: Option<&Id>, now: Instant) -> Result<()> {
        let Some(rate) = self.per_second else { return Ok(()) };
        let mut busy_until = lock(&self.busy_until);
        let own = busy_until.entry(key.cloned()).or_insert(now);
        let with_this = now.max(*own) + SECOND / rate.get();
        if with_this > now + SECOND {
            let message = format!(
                "this key is over the limit of {rate} requests a second: slow down, or have --request-rate raised"
            );
            return Err(Error::new(StatusCode::TOO_MANY_REQUESTS, message).retry_after(1));
        }
        *own = with_this;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_gets_a_burst_and_then_its_rate() {
        let (rates, start, key) = (Rates::new(10), Instant::now(), Id::random());
        let admitted = |key, at| (0..100).filter(|_| rates.admit(key, at).is_ok()).count();
        assert_eq!(admitted(None, start), 10);
        assert_eq!(admitted(Some(&key), start), 10);
        assert_eq!(admitted(None, start + SECOND / 2), 5);
        assert_eq!(admitted(None, start + 60 * SECOND), 10);
    }
}
