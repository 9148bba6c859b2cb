//! Records the commands of one VM. The host notes each request itself, and the guest supplies the result.

use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::CommandExit;
use aenv_api_types::record::{CommandRequest, CommandResult, Event, EventKind};
use aenv_catalog::EntryKind;
use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::environment::Variables;
use aenv_guest_protocol::keyed::{self, Ending};
use aenv_guest_protocol::process::Config;
use aenv_guest_protocol::redact::{self, redact_start};
use aenv_guest_protocol::results::{self, MAX_OOM_KILLS, OUTPUT_KEPT, OomKill, Results};
use aenv_guest_protocol::service;
use aenv_machine::{Agent, AgentError, OpenCommands};
use aenv_types::{Id, Project, Sandbox, SandboxId};
use jiff::Timestamp;
use tokio::time::timeout;

use super::{MAX_ENTRIES, Recorder};
use crate::observe::moment;

const MAX_ARGV: usize = 4 << 10;
/// The limit for a directory, a name or a status.
const MAX_TEXT: usize = 512;
const IDS_AT_ONCE: usize = 50;
const MAX_REPLY: usize = 4 << 20;
/// A pause or a kill waits no longer for a guest's results.
const COLLECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct NewCommand<'a> {
    /// `e2b`, `docker` or `aenv`.
    pub api: &'static str,
    pub argv: Vec<&'a str>,
    /// Those that it gets besides the sandbox's. They are only used to take their values out.
    pub variables: Option<&'a Variables>,
    pub cwd: Option<&'a str>,
    pub user: Option<&'a str>,
    pub key: Option<&'a str>,
    pub service: Option<&'a str>,
}

impl<'a> NewCommand<'a> {
    pub fn of(api: &'static str, Config { cmd, args, envs, cwd }: &'a Config, user: Option<&'a str>) -> Self {
        Self {
            api,
            argv: [cmd].into_iter().chain(args).map(String::as_str).collect(),
            variables: Some(envs),
            cwd: cwd.as_deref(),
            user,
            key: envs.get(keyed::VARIABLE).map(String::as_str),
            service: envs.get(service::VARIABLE).map(String::as_str),
        }
    }

    /// Repeats of a request with a key get the same ID, until a rollback lets the key run again.
    pub fn id_in(&self, sandbox: &Sandbox) -> String {
        let Some(key) = self.key else { return Id::random().to_string() };
        let rollback = sandbox.rolled_back.as_ref().map(|(time, _)| time.to_string()).unwrap_or_default();
        let request = serde_json::json!([key, self.argv, self.cwd, self.user, self.variables]).to_string();
        Id::derived(&[sandbox.id.as_str(), &rollback, &request].map(str::as_bytes)).to_string()
    }
}

/// Holding this does not keep the sandbox awake.
#[derive(Clone)]
pub struct CommandLog {
    recorder: Arc<Recorder>,
    project: Project,
    sandbox: SandboxId,
    open: Arc<OpenCommands>,
}

impl CommandLog {
    pub(crate) fn new(recorder: Arc<Recorder>, project: Project, sandbox: SandboxId, agent: &Agent) -> Self {
        Self { recorder, project, sandbox, open: agent.commands().clone() }
    }

    /// Comes before the request goes to the guest, so that the record also has a command that crashes it.
    pub fn start(&self, id: &str, command: NewCommand<'_>) {
        let variables = self.variables(command.variables);
        let text =
            |text: Option<&str>| Some(redact_start(text.filter(|it| !it.is_empty())?, MAX_TEXT, &variables));
        let mut request = CommandRequest {
            started_at: Timestamp::now(),
            api: command.api.into(),
            cwd: text(command.cwd),
            user: text(command.user),
            key: text(command.key),
            service: command.service.map(|name| cut(name, MAX_TEXT)),
            ..CommandRequest::default()
        };
        let mut room = MAX_ARGV;
        for argument in command.argv {
            request.argv.push(redact_start(argument, room, &variables));
            // Each also counts for its quotes and its comma.
            let Some(left) = room.checked_sub(argument.len() + 3) else {
                request.argv_truncated = true;
                break;
            };
            room = left;
        }
        self.expect(id);
        self.recorder.add(
            (&self.project, &self.sandbox),
            (EntryKind::Command, id),
            request.started_at,
            true,
            &request,
        );
    }

    /// For a command that was recorded a while ago, and starts now.
    pub fn expect(&self, id: &str) {
        self.open.add(id);
    }

    /// For a command that the guest has refused. A later request with its ID may succeed.
    pub fn refuse(&self, id: &str, reason: &str, variables: &Variables) {
        let status = Some(redact_start(reason, MAX_TEXT, &self.variables(Some(variables))));
        self.open.close(id);
        self.add_result(id, false, &CommandResult { status, ..CommandResult::default() });
    }

    /// For the end of the call that has followed the command `id`. An older agent gives no `results`.
    pub fn finish(&self, id: &str, results: Option<Results>, ending: Option<Ending>) {
        let repeated = results.as_ref().is_some_and(|results| results.commands.iter().all(|it| it.id != id));
        let earlier = results.as_ref().and_then(|results| results.commands.first()?.ending.clone());
        self.expect(id);
        results.into_iter().for_each(|results| self.add(results));
        if self.open.close(id) {
            let ending = ending.or(earlier).map(|ending| Ending { usage: None, ..ending });
            self.add_result(id, true, &CommandResult { repeated, ..result_of(ending) });
        }
    }

    /// Takes only the results that are awaited, so that a guest cannot fill the catalog.
    pub fn add(&self, Results { commands, oom_kills }: Results) {
        let mut is_news = false;
        for results::CommandResult { id, ending, output, output_bytes } in commands {
            let is_final = ending.is_some();
            if if is_final { self.open.close(&id) } else { self.open.note_output(&id, output_bytes) } {
                // Names of variables may have made it longer.
                let output =
                    output[output.ceil_char_boundary(output.len().saturating_sub(2 * OUTPUT_KEPT))..].into();
                self.add_result(&id, is_final, &CommandResult { output, output_bytes, ..result_of(ending) });
                is_news = true;
            }
        }
        if is_news {
            self.add_oom_kills(&oom_kills);
        }
    }

    /// Asks the guest about the commands that no call has followed to their end, if there may be any.
    pub(crate) async fn collect_open(&self, agent: Agent) {
        if self.open.may_have_any() {
            self.collect(agent).await;
        }
    }

    pub(crate) async fn collect(&self, agent: Agent) {
        let agent = agent.unnoticed();
        // A failure is met again in the next round.
        let _ = timeout(COLLECT_TIMEOUT, agent.while_running(self.ask(&agent))).await;
    }

    async fn ask(&self, agent: &Agent) -> anyhow::Result<()> {
        if self.open.is_incomplete() {
            anyhow::ensure!(self.recorder.flush_for(&self.sandbox).await, "the catalog lacks some commands");
            self.open.complete(
                self.recorder.catalog.of(&self.project).open_commands(&self.sandbox, MAX_ENTRIES).await?,
            );
        }
        let ids = self.open.ids();
        // Even with no command to ask about, the reply tells of kills for memory.
        for batch in ids.chunks(IDS_AT_ONCE).chain(ids.is_empty().then_some(&[][..])) {
            let results: Results = match agent.ask(results::PATH, &batch, Duration::MAX, MAX_REPLY).await {
                Err(error) if AgentError::within(&error).is_some_and(|it| it.code == Code::Unimplemented) => {
                    Results::default()
                }
                results => results?,
            };
            let is_unknown = |id: &&String| results.commands.iter().all(|result| result.id != **id);
            batch.iter().filter(is_unknown).for_each(|id| self.open.note_unknown(id));
            self.add_oom_kills(&results.oom_kills);
            self.add(results);
        }
        Ok(())
    }

    fn add_oom_kills(&self, kills: &[OomKill]) {
        if !kills.last().is_some_and(|last| self.open.note_last_oom_kill(last.at)) {
            return;
        }
        for &OomKill { at, count } in kills.iter().take(MAX_OOM_KILLS) {
            let message = format!("the kernel killed {count} of its processes for lack of memory");
            let event =
                Event { at: moment(at), count: Some(count), ..Event::new(EventKind::OutOfMemory, message) };
            let id = at.as_nanos().to_string();
            self.recorder.add(
                (&self.project, &self.sandbox),
                (EntryKind::Incident, &id),
                event.at,
                true,
                &event,
            );
        }
    }

    fn add_result(&self, id: &str, is_final: bool, result: &CommandResult) {
        self.recorder.add(
            (&self.project, &self.sandbox),
            (EntryKind::Result, id),
            Timestamp::now(),
            is_final,
            result,
        );
    }

    fn variables(&self, own: Option<&Variables>) -> Arc<Variables> {
        let mut all = self.open.variables();
        let is_users =
            |(name, _): &(&String, _)| ![keyed::VARIABLE, service::VARIABLE].contains(&name.as_str());
        if let Some(own) = own.filter(|own| !own.is_empty()) {
            redact::include(Arc::make_mut(&mut all), own.iter().filter(is_users));
        }
        all
    }
}

fn result_of(ending: Option<Ending>) -> CommandResult {
    let Some(CommandExit { code, status, timed_out, exceeded, usage }) = ending.map(CommandExit::from) else {
        return CommandResult::default();
    };
    let status = Some(cut(&status, MAX_TEXT));
    CommandResult { exit_code: Some(code), status, timed_out, exceeded, usage, ..CommandResult::default() }
}

fn cut(text: &str, limit: usize) -> String {
    text[..text.floor_char_boundary(limit)].into()
}
