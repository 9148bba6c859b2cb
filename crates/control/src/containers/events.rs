//! What has happened to a project's containers, images, networks and volumes in the last hour.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use futures_util::{Stream, TryStreamExt, stream};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::lookup::long_id;
use super::record::Container;
use crate::{ProjectControl, Result};

pub(super) const LIFETIME: Duration = Duration::from_secs(3600);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// An event reaches the catalog within this time, whichever node has it, and whatever that node's clock says.
const MAX_DELAY: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    /// `container`, `image`, `network` or `volume`.
    pub kind: String,
    pub action: String,
    pub id: String,
    pub attributes: BTreeMap<String, String>,
}

impl Event {
    pub fn new(kind: &str, action: &str, id: &str) -> Self {
        Self {
            time: Timestamp::now(),
            kind: kind.into(),
            action: action.into(),
            id: id.into(),
            attributes: BTreeMap::new(),
        }
    }

    pub(super) fn of(container: &Container, action: &str) -> Self {
        let event = Self::new("container", action, &long_id(container.id()));
        Self { attributes: container.record.labels.clone(), ..event }
            .with("name", &container.name)
            .with("image", &container.record.image)
    }

    #[must_use]
    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.attributes.insert(name.into(), value.to_string());
        self
    }

    /// The event is stored in the background, so that no request waits for it.
    pub fn announce(self, project: &ProjectControl) {
        let catalog = project.records.catalog.clone();
        tokio::spawn(async move {
            if let Err(error) = catalog.add_container_event(self.time, &self).await {
                tracing::warn!("the event {} of {} is lost: {error}", self.action, self.id);
            }
        });
    }
}

/// Streams the events from `since` on. It ends at `until`, if that is given.
pub fn follow_events(
    project: &ProjectControl,
    since: Timestamp,
    until: Option<Timestamp>,
) -> impl Stream<Item = Result<Event>> + use<> {
    let start = (project.records.catalog.clone(), Some(since), HashSet::<Event>::new());
    let batches = stream::try_unfold(start, move |(catalog, from, mut sent)| async move {
        let Some(from) = from else { return Result::Ok(None) };
        tokio::time::sleep(POLL_INTERVAL).await;
        let now = Timestamp::now();
        let mut events = Vec::<Event>::new();
        while let batch @ [.., _] = &catalog
            .container_events(events.last().map_or(from, |last| last.time + Duration::from_nanos(1)))
            .await?[..]
        {
            events.extend_from_slice(batch);
        }
        events.retain(|event| until.is_none_or(|until| event.time <= until) && sent.insert(event.clone()));
        // The last seconds are read again, because events do not arrive in order.
        let from = from.max(now - MAX_DELAY);
        sent.retain(|event| event.time >= from);
        let next = until.is_none_or(|until| until > now).then_some(from);
        Ok(Some((stream::iter(events.into_iter().map(Ok)), (catalog, next, sent))))
    });
    batches.try_flatten()
}
