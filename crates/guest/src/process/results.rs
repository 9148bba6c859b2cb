//! The results of the commands that the host has given an ID, kept until it has surely had the time to ask.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use aenv_guest_protocol::environment::Variables;
use aenv_guest_protocol::keyed::Ending;
use aenv_guest_protocol::process::Exit;
use aenv_guest_protocol::redact::{before_unfinished_value, margin, redact, redact_start};
use aenv_guest_protocol::results::{CommandResult, OUTPUT_KEPT, Results};
use aenv_sync::lock;

use super::output::Transcript;
use crate::oom::OomKills;

const MAX_ENDED: usize = 1024;

#[derive(Clone)]
pub(crate) struct ResultLog {
    state: Arc<Mutex<State>>,
    oom_kills: OomKills,
}

#[derive(Default)]
struct State {
    /// Each has its output, and the variables whose values must not show in its result.
    running: HashMap<String, (Transcript, Variables)>,
    /// Oldest first.
    ended: VecDeque<CommandResult>,
}

impl ResultLog {
    pub(crate) fn new(oom_kills: OomKills) -> Self {
        Self { state: Arc::default(), oom_kills }
    }

    pub(crate) fn begin(&self, id: &str, transcript: &Transcript, variables: Variables) {
        lock(&self.state).running.insert(id.into(), (transcript.clone(), variables));
    }

    /// Must be called before the transcript ends, so that its readers find the result.
    pub(crate) fn end(&self, id: &str, ending: &Ending) {
        // The kernel may not have logged the kill yet.
        if ending.exit.exit_code != 0 {
            self.oom_kills.check();
        }
        let mut state = lock(&self.state);
        if let Some(running) = state.running.remove(id) {
            state.add(result_of(id, &running, Some(ending)));
        }
    }

    /// For a command that could not start, and has the reason as its output.
    pub(crate) fn fail(&self, id: &str, exit_code: u8, reason: &str, variables: &Variables) {
        lock(&self.state).add(CommandResult {
            id: id.into(),
            ending: Some(Exit::with_code(exit_code.into()).into()),
            output: redact_start(reason, OUTPUT_KEPT, variables),
            output_bytes: reason.len() as u64,
        });
    }

    pub(crate) fn of(&self, ids: impl IntoIterator<Item = String>) -> Results {
        let State { running, ended } = &*lock(&self.state);
        let result = |id: String| match running.get(&id) {
            Some(running) => Some(result_of(&id, running, None)),
            None => ended.iter().rfind(|result| result.id == id).cloned(),
        };
        Results { commands: ids.into_iter().filter_map(result).collect(), oom_kills: self.oom_kills.latest() }
    }
}

impl State {
    fn add(&mut self, result: CommandResult) {
        if self.ended.len() == MAX_ENDED {
            self.ended.pop_front();
        }
        self.ended.push_back(result);
    }
}

fn result_of(
    id: &str,
    (transcript, variables): &(Transcript, Variables),
    ending: Option<&Ending>,
) -> CommandResult {
    let tail = transcript.tail(OUTPUT_KEPT + margin(variables));
    let is_whole = ending.is_some_and(|ending| ending.effective_exit().exited);
    let end = if is_whole { tail.len() } else { before_unfinished_value(&tail, variables) };
    let output = redact(&tail, tail.len().saturating_sub(OUTPUT_KEPT).min(end)..end, variables);
    CommandResult { id: id.into(), ending: ending.cloned(), output, output_bytes: transcript.length() }
}
