//! The parts of sandboxes' records: commands, their results, and events.

use aenv_types::{Project, SandboxId};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::database::sql;
use crate::{Catalog, Error, ProjectCatalog, Result, nanoseconds};

/// Each kind is limited by itself, so that a flood of one pushes out no other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum EntryKind {
    Command,
    /// It has the ID of its command.
    Result,
    /// What happened to the sandbox.
    Transition,
    /// An event that the guest can cause at will.
    Incident,
}

impl EntryKind {
    fn name(self) -> &'static str {
        match self {
            Self::Command => "command",
            Self::Result => "result",
            Self::Transition => "transition",
            Self::Incident => "incident",
        }
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EntryKey {
    pub sandbox: SandboxId,
    pub kind: EntryKind,
    pub id: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RecordEntry {
    pub project: Project,
    pub at: Timestamp,
    /// Whether it stays when another comes with the same key. The time of the first stays in any case.
    pub is_final: bool,
    pub json: String,
}

impl Catalog {
    /// No two may have the same key. Those of a sandbox that has been forgotten are dropped.
    pub async fn add_record_entries(&self, entries: &[(EntryKey, RecordEntry)]) -> Result<()> {
        if !self.database.has_room_to_spare() {
            return Err(Error::Unavailable("its disk is nearly full".into()));
        }
        let mut insert = sql("INSERT INTO record_entries SELECT * FROM (VALUES ");
        for (index, (key, entry)) in entries.iter().enumerate() {
            insert.push(if index == 0 { "(" } else { ", (" }).push_value(&key.sandbox);
            insert.push(", ").push_value(key.kind.name()).push(", ").push_value(&key.id);
            insert.push(", ").push_value(&entry.project).push(", ").push_value(nanoseconds(entry.at));
            insert.push(", ").push_value(entry.is_final).push(", ").push_value(&entry.json).push(")");
        }
        insert.push(
            ") AS given WHERE EXISTS (SELECT 1 FROM sandboxes WHERE sandboxes.id = given.column1) \
             OR EXISTS (SELECT 1 FROM endings WHERE endings.id = given.column1) \
             ON CONFLICT (sandbox, kind, id) DO UPDATE SET is_final = excluded.is_final, entry = excluded.entry \
             WHERE NOT record_entries.is_final",
        );
        insert.run(&self.database).await.map(drop)
    }

    /// Deletes all but the newest `kept` entries of the key's sandbox and kind.
    pub async fn trim_record(&self, EntryKey { sandbox, kind, .. }: &EntryKey, kept: u32) -> Result<()> {
        let delete = sql("DELETE FROM record_entries WHERE sandbox = $1 AND kind = $2 AND id NOT IN \
             (SELECT id FROM record_entries WHERE sandbox = $1 AND kind = $2 ORDER BY happened_at DESC LIMIT $3)");
        delete.bind(sandbox).bind(kind.name()).bind(kept).run(&self.database).await.map(drop)
    }
}

impl ProjectCatalog {
    /// Returns the newest entries first, each with its ID and its first time.
    pub async fn record_entries<T: DeserializeOwned>(
        &self,
        sandbox: &SandboxId,
        kind: EntryKind,
        limit: u32,
    ) -> Result<Vec<(String, Timestamp, T)>> {
        let query = sql("SELECT id, happened_at, entry FROM record_entries \
             WHERE sandbox = $1 AND kind = $2 AND project = $3 ORDER BY happened_at DESC LIMIT $4");
        let query = query.bind(sandbox).bind(kind.name()).bind(&self.project).bind(limit);
        let parse = |(id, at, entry): (String, i64, String)| {
            Ok((id, Timestamp::from_nanosecond(at.into()).unwrap_or_default(), serde_json::from_str(&entry)?))
        };
        query.rows(&self.database).await?.into_iter().map(parse).collect()
    }

    /// The IDs of the newest commands that have no final result.
    pub async fn open_commands(&self, sandbox: &SandboxId, limit: u32) -> Result<Vec<String>> {
        let query = sql("SELECT id FROM record_entries AS commands \
             WHERE sandbox = $1 AND kind = 'command' AND project = $2 AND NOT EXISTS (SELECT 1 FROM record_entries \
             WHERE sandbox = $1 AND kind = 'result' AND id = commands.id AND is_final) \
             ORDER BY happened_at DESC LIMIT $3");
        query.bind(sandbox).bind(&self.project).bind(limit).column(&self.database).await
    }
}

#[cfg(test)]
mod tests {
    use aenv_types::{Reason, Sandbox, Termination};

    use super::*;
    use crate::tests::{SANDBOX_V1, open};

    #[tokio::test]
    async fn a_record_keeps_final_entries_is_bounded_and_goes_with_its_ending() {
        let (_directory, catalog) = open().await;
        let sandbox: Sandbox = serde_json::from_str(SANDBOX_V1).unwrap();
        catalog.add_sandbox(&sandbox).await.unwrap();
        let own = catalog.of(&sandbox.project);
        let entry = |kind, second: i64, is_final, value: u32| {
            let key = EntryKey { sandbox: sandbox.id.clone(), kind, id: second.to_string() };
            let at = Timestamp::from_second(second).unwrap();
            (key, RecordEntry { project: sandbox.project.clone(), at, is_final, json: value.to_string() })
        };
        let read = async |catalog: &ProjectCatalog, kind| -> Vec<u32> {
            let entries = catalog.record_entries(&sandbox.id, kind, 9).await.unwrap();
            entries.into_iter().map(|(.., value)| value).collect()
        };
        let commands =
            [1, 2, 3].map(|second| entry(EntryKind::Command, second, true, second.try_into().unwrap()));
        catalog.add_record_entries(&commands).await.unwrap();
        for value in [10, 20] {
            let results =
                [entry(EntryKind::Result, 1, true, value), entry(EntryKind::Result, 2, false, value)];
            catalog.add_record_entries(&results).await.unwrap();
        }
        assert_eq!(read(&own, EntryKind::Result).await, [20, 10]);
        assert_eq!(own.open_commands(&sandbox.id, 9).await.unwrap(), ["3", "2"]);
        let other = catalog.of(&"other".to_owned().try_into().unwrap());
        assert!(read(&other, EntryKind::Command).await.is_empty());

        let at = Timestamp::UNIX_EPOCH;
        let termination = Termination { reason: Reason::Killed, at, detail: None, last_snapshot: None };
        catalog.end_sandbox(&sandbox, termination).await.unwrap();
        catalog.trim_record(&commands[0].0, 2).await.unwrap();
        assert_eq!(read(&own, EntryKind::Command).await, [3, 2]);

        catalog.forget_terminations(Timestamp::now()).await.unwrap();
        catalog.add_record_entries(&commands).await.unwrap();
        assert!(read(&own, EntryKind::Command).await.is_empty());
    }
}
