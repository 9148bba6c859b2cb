//! When to ask a registry whether the tag of an image that was pulled on first use has moved.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use aenv_catalog::Catalog;
use aenv_sync::lock;
use aenv_types::{FollowedTag, Template, TemplateId};
use jiff::Timestamp;

use crate::Result;

pub(crate) struct TagChecks {
    catalog: Catalog,
    /// With `None`, tags are never checked.
    interval: Option<Duration>,
    /// When this node last looked at each template.
    looked_at: Mutex<HashMap<TemplateId, Instant>>,
}

impl TagChecks {
    pub(crate) fn new(catalog: Catalog, interval: Option<Duration>) -> Self {
        Self { catalog, interval, looked_at: Mutex::default() }
    }

    /// Returns the template's tag at most once in each interval. This asks the catalog nothing.
    pub(crate) fn due(&self, template: &Template) -> Option<FollowedTag> {
        let tag = template.followed.as_ref().filter(|tag| template.names.contains(&tag.name))?;
        let interval = self
            .interval
            .filter(|it| template.created_at.checked_add(*it).is_ok_and(|it| it < Timestamp::now()))?;
        let mut looked_at = lock(&self.looked_at);
        if looked_at.get(&template.id).is_some_and(|when| when.elapsed() < interval) {
            return None;
        }
        looked_at.retain(|_, when| when.elapsed() < interval);
        looked_at.insert(template.id.clone(), Instant::now());
        Some(tag.clone())
    }

    /// Of the nodes that find a tag due, one gets to check it.
    pub(crate) async fn take_turn(&self, template: &Template, tag: &FollowedTag) -> Result<bool> {
        let chore = format!("check tag {} {}", template.project, tag.name);
        Ok(self.catalog.take_chore(&chore, self.interval.unwrap_or_default(), Timestamp::now()).await?)
    }
}
