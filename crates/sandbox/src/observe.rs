//! A sandbox's record, its log, its use of resources, and why it is awake. Asking never wakes it.

use std::time::Duration;

use aenv_api_types::record::Record;
use aenv_guest_protocol::control::Usage;
use aenv_types::{Ended, Sandbox, SandboxId, State};
use jiff::Timestamp;

use crate::command::{Command, Outcome};
use crate::error::{Error, Result};
use crate::idle::{Verdict, judge};
use crate::lifecycle::{CREATED, Input, after};
use crate::project::ProjectSandboxes;
use crate::recorder;

pub struct LogEntry {
    pub at: Timestamp,
    pub is_warning: bool,
    pub from_guest: bool,
    pub message: String,
}

pub struct IdleState {
    pub sandbox: Sandbox,
    /// What keeps it from sleeping, if it has a VM and anything does.
    pub awake_because: Option<String>,
}

impl ProjectSandboxes {
    /// The sandbox may have ended. One that runs must be this node's.
    pub async fn record(&self, id: &SandboxId) -> Result<Record> {
        let (sandbox, termination) = match self.up_to_date(id).await {
            Ok(sandbox) => (sandbox, None),
            Err(error @ (Error::Ended(..) | Error::Interrupted(_))) => {
                let Ended { sandbox, termination } = self.catalog().ended(id).await?.ok_or(error)?;
                (sandbox, Some(termination))
            }
            Err(error) => return Err(error),
        };
        if !self.recorder().flush_for(id).await {
            let message =
                "the record's latest entries wait for the catalog, which is slow or has no room: try again";
            return Err(Error::Unavailable(message.into()));
        }
        recorder::read(self.catalog(), sandbox, termination).await
    }

    async fn up_to_date(&self, id: &SandboxId) -> Result<Sandbox> {
        let sandbox = self.get(id).await?;
        if !matches!(sandbox.state, State::Running { .. }) {
            return Ok(sandbox);
        }
        let Outcome { sandbox, agent, .. } = self.send(id, Command::Measure).await?;
        if let Some(agent) = agent {
            self.command_log(id, &agent).collect(agent).await;
        }
        Ok(sandbox)
    }

    /// This watches the guest for a second.
    pub async fn idle_state(&self, id: &SandboxId) -> Result<IdleState> {
        const SAMPLE_TIME: Duration = Duration::from_secs(1);
        let Outcome { sandbox, agent, .. } = self.apply(id, Input::Look).await?;
        let awake_because = match agent.map(|agent| (agent.calls(), agent.unnoticed())) {
            None => None,
            Some(_) if sandbox.settings.idle.is_none() => Some("it has no idle time".into()),
            Some((calls, _)) if calls.quiet_for().is_none() => Some("a call is open".into()),
            Some((_, agent)) => {
                let sampling = async {
                    let before = agent.activity().await?;
                    tokio::time::sleep(SAMPLE_TIME).await;
                    Ok(judge(&before, &agent.activity().await?, SAMPLE_TIME, self.can_advance_clock()))
                };
                match agent.while_running(sampling).await.filter(|_| !agent.has_stopped()) {
                    Some(Ok(Verdict::Awake(reason))) => Some(reason),
                    Some(Ok(Verdict::Sleep(_))) => None,
                    Some(Err(error)) => return Err(Error::Unresponsive(id.clone(), error)),
                    // It has fallen asleep or been paused meanwhile.
                    None => return Ok(IdleState { sandbox: self.get(id).await?, awake_because: None }),
                }
            }
        };
        Ok(IdleState { sandbox, awake_because })
    }

    /// Oldest first. The guest's entries are in its memory, so they show only while it runs.
    pub async fn log(&self, id: &SandboxId) -> Result<Vec<LogEntry>> {
        let Outcome { sandbox, agent, .. } = self.apply(id, Input::Look).await?;
        let own = |at, is_warning, message| LogEntry { at, is_warning, from_guest: false, message };
        let mut entries: Vec<_> =
            sandbox.history.into_iter().map(|(at, message)| own(at, false, message)).collect();
        match async { Some(agent?.journal().await) }.await {
            Some(Ok(lines)) => entries.extend(lines.into_iter().map(|line| LogEntry {
                at: moment(line.at),
                is_warning: line.is_warning,
                from_guest: true,
                message: line.message,
            })),
            Some(Err(error)) => {
                entries.push(own(Timestamp::now(), true, format!("the agent does not answer: {error:#}")))
            }
            None => {}
        }
        // Older entries came with the snapshot, and are an ancestor's.
        entries.retain(|entry| entry.at >= sandbox.started_at);
        // The guest's clock is behind by the time that setting it took.
        if let Some(created) = entries.first().filter(|first| first.message == CREATED).map(|first| first.at)
        {
            entries.iter_mut().for_each(|entry| entry.at = entry.at.max(created));
        }
        entries.sort_by_key(|entry| entry.at);
        Ok(entries)
    }

    /// Oldest first. A sandbox that does not run has none.
    pub async fn usage(&self, id: &SandboxId) -> Result<Vec<(Timestamp, Usage)>> {
        let Outcome { sandbox, agent: Some(agent), .. } = self.apply(id, Input::Look).await? else {
            return Ok(Vec::new());
        };
        let samples = agent.usage().await.map_err(|error| Error::Unresponsive(id.clone(), error))?;
        let dated = samples.into_iter().map(|sample| (moment(sample.at), sample));
        Ok(dated.filter(|(at, _)| *at >= sandbox.started_at).collect())
    }
}

/// A guest sets its own clock, and clients cannot parse every year.
pub(crate) fn moment(since_epoch: Duration) -> Timestamp {
    after(Timestamp::UNIX_EPOCH, since_epoch).min(Timestamp::now())
}
