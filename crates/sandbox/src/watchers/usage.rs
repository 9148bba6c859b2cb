//! Measures each running sandbox from time to time, and fetches its kills for memory and the results of its commands in the
//! background.

use std::sync::Arc;
use std::time::Duration;

use aenv_types::SandboxId;
use tokio::time::sleep;

use crate::command::{Command, Outcome};
use crate::recorder::{CommandLog, Recorder};
use crate::registry::Registry;

/// A VM that dies takes up to this much of its usage with it.
const INTERVAL: Duration = Duration::from_secs(10);

pub(crate) async fn watch(registry: &Arc<Registry>, recorder: &Arc<Recorder>) {
    loop {
        let ids = registry.all_running(|sandbox| sandbox.id.clone());
        let count = u32::try_from(ids.len()).unwrap_or(u32::MAX);
        // They are spread over the interval, so that a full host feels no burst.
        for (id, place) in ids.into_iter().zip(1..) {
            tokio::spawn(measure(registry.clone(), recorder.clone(), id, INTERVAL / count * place));
        }
        sleep(INTERVAL).await;
    }
}

async fn measure(
    registry: Arc<Registry>,
    recorder: Arc<Recorder>,
    id: SandboxId,
    delay: Duration,
) -> Option<()> {
    sleep(delay).await;
    registry.running(&id, |_| ())?;
    let Outcome { sandbox, agent, .. } = registry.send(&id, Command::Measure).await.ok()?;
    let agent = agent?;
    CommandLog::new(recorder, sandbox.project, id, &agent).collect(agent).await;
    Some(())
}
