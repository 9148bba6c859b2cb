//! Memory for templates that have none, but are started often: a blank that has mounted them already.
//!
//! Their sandboxes skip the mount, and share the pages that it wrote. This is only a cache, which a restart empties.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use aenv_guest_protocol::control::Identity;
use aenv_sync::lock;
use aenv_types::{Defaults, Egress, GcRoot, Holder, Id, Keep, Shape, Snapshot};
use anyhow::Result;

use crate::launch::Uplink;
use crate::node::Start;
use crate::{Node, PhaseTimer};

/// A template is hot after this many starts within a lifetime.
const STARTS: u32 = 3;
pub(crate) const LIFETIME: Duration = Duration::from_secs(3600);
const MAX_TRACKED: usize = 4096;

#[derive(Default)]
pub(crate) struct Warm(Mutex<HashMap<(Id, Shape), Heat>>);

struct Heat {
    since: Instant,
    starts: u32,
    warm: Option<(Id, Snapshot)>,
}

impl Warm {
    /// The manifest to start from in place of `template`'s.
    pub(crate) fn find(&self, template: &Id, shape: Shape) -> Option<(Id, Snapshot)> {
        let all = lock(&self.0);
        all.get(&(template.clone(), shape)).filter(|heat| heat.since.elapsed() < LIFETIME)?.warm.clone()
    }

    /// Counts a start. This is true once in each lifetime.
    pub(crate) fn has_become_hot(&self, template: &Id, shape: Shape) -> bool {
        let mut all = lock(&self.0);
        // Most templates are started once, and must not crowd out those that are warm.
        let is_crowded = all.len() >= MAX_TRACKED;
        all.retain(|_, heat| heat.since.elapsed() < LIFETIME && (!is_crowded || heat.starts >= STARTS));
        let new = Heat { since: Instant::now(), starts: 0, warm: None };
        let heat = all.entry((template.clone(), shape)).or_insert(new);
        heat.starts += 1;
        heat.starts == STARTS
    }
}

/// For a machine that is no sandbox's yet.
pub(crate) fn identity(template: &Snapshot) -> Identity {
    let Defaults { env, user, working_dir, .. } = template.image.defaults.clone();
    Identity { env, user, working_dir, has_services: true }
}

impl Node {
    pub(crate) async fn warm_up(self: Arc<Self>, template: Id, cold: Snapshot) {
        let key = (template, cold.shape);
        match self.capture_mounted(cold).await {
            Ok(warm) => _ = lock(&self.warm.0).entry(key).and_modify(|heat| heat.warm = Some(warm)),
            Err(error) => tracing::warn!("the template {} stays cold: {error:#}", key.0),
        }
    }

    async fn capture_mounted(&self, cold: Snapshot) -> Result<(Id, Snapshot)> {
        let timer = &mut PhaseTimer::start();
        let uplink = Uplink::New(&Egress::offline());
        let start = Start { id: &Id::random(), project: None, identity: identity(&cold), uplink };
        let mut machine = self.restore(start, cold, timer).await?;
        let captured = self.capture(&mut machine, Keep::Everything, timer).await;
        self.stop(machine).await;

        let warm = captured?;
        let (manifest, until) = (self.store.put_manifest(&warm)?, SystemTime::now() + LIFETIME);
        let root = GcRoot { manifests: vec![manifest.clone()], holder: Holder::RunningSandbox { until } };
        self.store.put_root(&manifest, &root)?;
        Ok((manifest, warm))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_becomes_hot_once_however_many_others_pass() {
        let (warm, hot, shape) = (Warm::default(), Id::random(), Shape::default());
        let start = |template: &Id| warm.has_become_hot(template, shape);
        assert_eq!([(); 4].map(|()| start(&hot)), [false, false, true, false]);
        assert!((0..MAX_TRACKED).all(|_| !start(&Id::random())));
        assert!(lock(&warm.0).len() < MAX_TRACKED);
        assert_eq!([(); 4].map(|()| start(&hot)), [false; 4]);
    }
}
