//! Puts a sandbox's record together.

use std::collections::HashMap;

use aenv_api_types::record::{CommandResult, Event, EventKind, Record, RecordedCommand};
use aenv_catalog::{EntryKind, ProjectCatalog};
use aenv_types::{Reason, Sandbox, Termination};

use super::MAX_ENTRIES;
use crate::error::{Result, in_words};

const REPORTED_BY_GUEST: [&str; 11] = [
    "commands.exitCode",
    "commands.status",
    "commands.timedOut",
    "commands.exceeded",
    "commands.seconds",
    "commands.cpuSeconds",
    "commands.peakMemoryBytes",
    "commands.output",
    "commands.outputBytes",
    "commands.repeated",
    "detail",
];

pub(crate) async fn read(
    catalog: &ProjectCatalog,
    sandbox: Sandbox,
    termination: Option<Termination>,
) -> Result<Record> {
    let id = &sandbox.id;
    let mut requests = catalog.record_entries(id, EntryKind::Command, MAX_ENTRIES + 1).await?;
    let mut truncated = keep_newest(&mut requests);
    let results = catalog.record_entries::<CommandResult>(id, EntryKind::Result, 2 * MAX_ENTRIES).await?;
    let mut results: HashMap<_, _> = results.into_iter().map(|(id, _, result)| (id, result)).collect();
    let with_result =
        |(id, _, request)| RecordedCommand { request, result: results.remove(&id).unwrap_or_default() };
    let commands = requests.into_iter().rev().map(with_result).collect();

    let mut events = Vec::new();
    for kind in [EntryKind::Transition, EntryKind::Incident] {
        let mut entries = catalog.record_entries::<Event>(id, kind, MAX_ENTRIES + 1).await?;
        truncated |= keep_newest(&mut entries);
        events.extend(entries.into_iter().rev().map(|(_, at, event)| Event { at, ..event }));
    }
    // A guest also remembers the kills in the sandboxes that it comes from.
    events.retain(|event| !event.reported_by_guest || event.at >= sandbox.started_at);
    truncated |= events.iter().any(|event| event.kind == EventKind::Refused && event.subject.is_none());
    events.sort_by_key(|event| event.at);
    // A guest can crash, and say that it had no memory. It cannot make the host lose it.
    let is_guests = |reason| matches!(reason, Reason::GuestCrash | Reason::GuestOutOfMemory);
    let reported_by_guest = termination.as_ref().is_some_and(|it| is_guests(it.reason));
    events.extend(termination.as_ref().map(|&Termination { reason, at, .. }| Event {
        at,
        reported_by_guest,
        ..Event::new(EventKind::Ended, in_words(reason))
    }));

    let state = sandbox.state_name(termination.is_some());
    Ok(Record {
        id: id.to_string(),
        template: sandbox.settings.public_template_id().into(),
        state: state.into(),
        started_at: sandbox.started_at,
        ended_at: termination.as_ref().map(|it| it.at),
        reason: termination.as_ref().map(|it| it.reason.name().into()),
        detail: termination.map_or(sandbox.fault, |it| it.detail),
        usage: (&*sandbox.usage).into(),
        metadata: sandbox.settings.metadata,
        reported_by_guest: REPORTED_BY_GUEST
            .into_iter()
            .chain(reported_by_guest.then_some("reason"))
            .map(Into::into)
            .collect(),
        commands,
        events,
        truncated,
    })
}

/// Returns whether there were more.
fn keep_newest<T>(entries: &mut Vec<T>) -> bool {
    entries.drain(entries.len().min(MAX_ENTRIES as usize)..).count() > 0
}
