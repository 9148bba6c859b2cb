//! The last day's figures, by minute: for everything, for each node of a cluster, and for each project.
//!
//! Every figure is a sum over the nodes, so each node adds its share and no node has to read another's.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use aenv_sync::lock;
use aenv_types::{Id, NodeId, Project, Reason};
use jiff::Timestamp;

use crate::database::sql;
use crate::{Catalog, Error, Result, signed};

pub const HISTORY_MINUTES: u32 = 24 * 60;
const BATCH: usize = 1000;
/// Ends an insert into the table, whose rows are sums.
pub(crate) const ADD_TO_HISTORY: &str = "ON CONFLICT (scope, minute, series) DO UPDATE \
    SET samples = history.samples + excluded.samples, total = history.total + excluded.total, \
    largest = CASE WHEN excluded.largest > history.largest THEN excluded.largest ELSE history.largest END";

pub enum Scope {
    All,
    Node(NodeId),
    Project(Project),
}

/// Something that has a level at every moment. The history has each node's highest in each minute.
#[derive(Clone, Copy, PartialEq, Eq, Hash, strum::IntoStaticStr, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Gauge {
    Sandboxes,
    PromisedBytes,
    UsedBytes,
}

pub enum Series {
    Gauge(Gauge),
    /// Its samples are times in microseconds.
    Operation(String),
    /// By the name of the reason.
    Ending(String),
    ServerError,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Summary {
    pub samples: u64,
    pub total: u64,
    pub largest: u64,
}

/// The minute comes first, so that a backlog is written oldest first. All nodes lock rows in this one order.
type Rows = BTreeMap<(i64, String, String), Summary>;

/// The highest levels that have been added for one minute, by scope.
#[derive(Default)]
struct Peaks {
    minute: i64,
    levels: HashMap<(String, Gauge), u64>,
}

/// Gathers this process's figures until they are written.
pub struct History {
    catalog: Catalog,
    writer: Id,
    pending: Mutex<Rows>,
    peaks: Mutex<Peaks>,
    /// A batch that the catalog may or may not have taken.
    unconfirmed: tokio::sync::Mutex<Option<(Id, Rows)>>,
}

impl History {
    pub fn new(catalog: Catalog) -> Self {
        Self {
            catalog,
            writer: Id::random(),
            pending: Mutex::default(),
            peaks: Mutex::default(),
            unconfirmed: Default::default(),
        }
    }

    pub fn add_operation(&self, project: &Project, name: &str, time: Duration) {
        self.count(project, &Series::Operation(name.into()), time.as_micros().try_into().unwrap_or_default());
    }

    pub fn add_ending(&self, project: &Project, reason: Reason) {
        self.count(project, &Series::Ending(reason.name().into()), 0);
    }

    pub fn add_server_error(&self, project: &Project) {
        self.count(project, &Series::ServerError, 0);
    }

    /// Notes a level on this node: that of one project, or with `None` the whole node's.
    pub fn add_level(&self, project: Option<&Project>, gauge: Gauge, level: u64, at: Timestamp) {
        let minute = minute_of(at);
        let Peaks { minute: current, levels: peaks } = &mut *lock(&self.peaks);
        if minute > *current {
            *current = minute;
            peaks.clear();
        }
        let scopes =
            project.map_or_else(|| self.own_scopes(), |project| vec![Scope::Project(project.clone())]);
        for scope in scopes.iter().map(Scope::name) {
            let peak = peaks.get(&(scope.clone(), gauge)).copied();
            if peak.is_none_or(|peak| level > peak) {
                peaks.insert((scope.clone(), gauge), level);
                self.add((*current, scope, Series::Gauge(gauge).name()), level - peak.unwrap_or(0));
            }
        }
    }

    /// When this process may begin to add levels. Those of a minute that the node's last process has written would count twice.
    pub async fn levels_begin_at(&self) -> Result<Timestamp> {
        let last = sql("SELECT COALESCE(MAX(minute), 0) FROM history_writers WHERE node = $1 AND id <> $2");
        let last: i64 =
            last.bind(&self.catalog.node).bind(&self.writer).value(&self.catalog.database).await?;
        Ok(start_of(last.min(minute_of(Timestamp::now())) + 1))
    }

    /// What fails to be written is kept for the next call.
    pub async fn flush(&self) -> Result<()> {
        let mut unconfirmed = self.unconfirmed.lock().await;
        let oldest = minute_of(Timestamp::now()) - i64::from(HISTORY_MINUTES);
        lock(&self.pending).retain(|(minute, ..), _| *minute >= oldest);
        let mut is_last = false;
        while !is_last {
            if unconfirmed.is_none() {
                let pending = &mut *lock(&self.pending);
                let rows = Rows::from_iter(std::iter::from_fn(|| pending.pop_first()).take(BATCH));
                is_last = pending.is_empty();
                *unconfirmed = (!rows.is_empty()).then(|| (Id::random(), rows));
            }
            if let Some((batch, rows)) = &*unconfirmed {
                self.write(batch, rows).await?;
            }
            *unconfirmed = None;
        }
        Ok(())
    }

    async fn write(&self, batch: &Id, rows: &Rows) -> Result<()> {
        let Catalog { database, node, .. } = &self.catalog;
        if !database.has_room_to_spare() {
            return Err(Error::Unavailable("its disk is nearly full".into()));
        }
        let claim = sql("INSERT INTO history_writers VALUES ($1, $2, $3, $4) \
             ON CONFLICT (id) DO UPDATE SET batch = $3, minute = $4 WHERE history_writers.batch <> $3 RETURNING id");
        let claim = claim.bind(&self.writer).bind(node).bind(batch).bind(minute_of(Timestamp::now()));
        let mut add = sql("INSERT INTO history SELECT given.* FROM changed, (VALUES ");
        for (index, ((minute, scope, series), summary)) in rows.iter().enumerate() {
            add.push(if index == 0 { "(" } else { ", (" }).push_value(scope);
            add.push(", ").push_value(*minute).push(", ").push_value(series);
            for value in [summary.samples, summary.total, summary.largest] {
                add.push(", ").push_value(signed(value));
            }
            add.push(")");
        }
        add.push(") AS given WHERE TRUE ").push(ADD_TO_HISTORY);
        claim.rows_with::<(String,)>(vec![add], database).await.map(drop)
    }

    /// Returns the figures of the last `minutes`, oldest first, each with the start of its minute.
    pub async fn read(&self, scope: &Scope, minutes: u32) -> Result<Vec<(Timestamp, Series, Summary)>> {
        let query = sql("SELECT minute, series, samples, total, largest FROM history \
             WHERE scope = $1 AND minute >= $2 ORDER BY minute");
        let query = query.bind(scope.name()).bind(minute_of(Timestamp::now()) - i64::from(minutes));
        // A newer node may write series that this one does not know.
        let parse = |(minute, series, samples, total, largest): (i64, String, i64, i64, i64)| {
            let [samples, total, largest] = [samples, total, largest].map(i64::unsigned_abs);
            Some((start_of(minute), Series::parse(&series)?, Summary { samples, total, largest }))
        };
        Ok(query.rows(&self.catalog.database).await?.into_iter().filter_map(parse).collect())
    }

    /// Deletes what is over a day old at `now`.
    pub async fn forget_old(&self, now: Timestamp) -> Result<()> {
        let oldest = minute_of(now) - i64::from(HISTORY_MINUTES);
        for forget in
            ["DELETE FROM history WHERE minute < $1", "DELETE FROM history_writers WHERE minute < $1"]
        {
            sql(forget).bind(oldest).run(&self.catalog.database).await?;
        }
        Ok(())
    }

    fn count(&self, project: &Project, series: &Series, value: u64) {
        let minute = minute_of(Timestamp::now());
        for scope in self.own_scopes().into_iter().chain([Scope::Project(project.clone())]) {
            self.add((minute, scope.name(), series.name()), value);
        }
    }

    fn add(&self, row: (i64, String, String), value: u64) {
        let pending = &mut *lock(&self.pending);
        let Summary { samples, total, largest } = pending.entry(row).or_default();
        *samples += 1;
        *total = total.saturating_add(value);
        *largest = value.max(*largest);
    }

    fn own_scopes(&self) -> Vec<Scope> {
        let node = self.catalog.is_shared().then(|| Scope::Node(self.catalog.node.clone()));
        node.into_iter().chain([Scope::All]).collect()
    }
}

impl Scope {
    fn name(&self) -> String {
        match self {
            Self::All => String::new(),
            Self::Node(node) => format!("node {node}"),
            Self::Project(project) => format!("project {project}"),
        }
    }
}

impl Series {
    fn name(&self) -> String {
        match self {
            Self::Gauge(gauge) => format!("gauge {}", <&str>::from(gauge)),
            Self::Operation(name) => format!("operation {name}"),
            Self::Ending(reason) => format!("ending {reason}"),
            Self::ServerError => "error server".into(),
        }
    }

    fn parse(name: &str) -> Option<Self> {
        match name.split_once(' ')? {
            ("gauge", gauge) => gauge.parse().ok().map(Self::Gauge),
            ("operation", name) => Some(Self::Operation(name.into())),
            ("ending", reason) => Some(Self::Ending(reason.into())),
            ("error", "server") => Some(Self::ServerError),
            _ => None,
        }
    }
}

fn minute_of(time: Timestamp) -> i64 {
    time.as_second().div_euclid(60)
}

fn start_of(minute: i64) -> Timestamp {
    Timestamp::from_second(minute.saturating_mul(60)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::{another_node, open};

    /// The sum over all minutes, because a test may cross from one into the next.
    async fn sum(history: &History, scope: &Scope, series: &Series) -> Summary {
        let rows = history.read(scope, 5).await.unwrap();
        let own = rows.into_iter().filter(|(_, own, _)| own.name() == series.name());
        own.fold(Summary::default(), |sum, (.., it)| Summary {
            samples: sum.samples + it.samples,
            total: sum.total + it.total,
            largest: sum.largest.max(it.largest),
        })
    }

    #[tokio::test]
    async fn nodes_add_up_and_a_batch_that_is_sent_again_counts_once() {
        let (_place, catalog) = open().await;
        let nodes = [another_node(&catalog).await, catalog.clone()].map(History::new);
        let (red, now) = (Project::try_from("red".to_owned()).unwrap(), Timestamp::now());
        for (history, project, micros) in [(&nodes[0], &red, 7), (&nodes[1], &Project::default(), 5)] {
            history.add_operation(project, "create", Duration::from_micros(micros));
            for level in [2, 3, 1] {
                history.add_level(None, Gauge::Sandboxes, level, now);
                history.flush().await.unwrap();
            }
        }
        let [history, _] = &nodes;
        let create = Series::Operation("create".into());
        assert_eq!(sum(history, &Scope::All, &create).await, Summary { samples: 2, total: 12, largest: 7 });
        assert_eq!(sum(history, &Scope::Project(red.clone()), &create).await.total, 7);
        assert_eq!(sum(history, &Scope::All, &Series::Gauge(Gauge::Sandboxes)).await.total, 6);

        history.add_ending(&red, Reason::Lost);
        let unconfirmed = (Id::random(), std::mem::take(&mut *lock(&history.pending)));
        history.write(&unconfirmed.0, &unconfirmed.1).await.unwrap();
        *history.unconfirmed.lock().await = Some(unconfirmed);
        history.add_ending(&red, Reason::Lost);
        history.flush().await.unwrap();
        assert_eq!(sum(history, &Scope::All, &Series::Ending("lost".into())).await.samples, 2);

        assert!(History::new(catalog).levels_begin_at().await.unwrap() > now, "this minute is taken");
        history.forget_old(now + Duration::from_secs(23 * 3600)).await.unwrap();
        assert_eq!(sum(history, &Scope::All, &create).await.samples, 2);
        history.forget_old(now + Duration::from_secs(25 * 3600)).await.unwrap();
        assert!(history.read(&Scope::All, HISTORY_MINUTES).await.unwrap().is_empty());
    }
}
