//! A part of a list that is in order of age.

use sqlx::{QueryBuilder, Sqlite};

#[derive(Clone, Default)]
pub struct Window {
    pub oldest_first: bool,
    /// The last of the part before: its time in Unix nanoseconds, and its ID.
    pub after: Option<(i64, String)>,
    pub limit: u32,
}

impl Window {
    pub fn newest(limit: u32) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Ends a query whose `WHERE` has begun. `time` is a column.
    pub(crate) fn finish(self, sql: &mut QueryBuilder<Sqlite>, time: &'static str) {
        let (beyond, order) = if self.oldest_first { (">", "ASC") } else { ("<", "DESC") };
        if let Some((last_time, last_id)) = self.after {
            sql.push(format!(" AND ({time}, id) {beyond} (")).push_bind(last_time);
            sql.push(", ").push_bind(last_id).push(")");
        }
        sql.push(format!(" ORDER BY {time} {order}, id {order} LIMIT ")).push_bind(i64::from(self.limit));
    }
}
