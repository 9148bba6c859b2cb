//! One page of a list that is ordered by age.

use crate::database::Statement;

#[derive(Clone, Default)]
pub struct Window {
    pub oldest_first: bool,
    /// The last item of the previous page: its time in Unix nanoseconds, and its ID.
    pub after: Option<(i64, String)>,
    pub limit: u32,
}

impl Window {
    pub fn newest(limit: u32) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Adds the page's bounds, order and limit to a query that ends in a `WHERE` clause. `time` names a column.
    pub(crate) fn finish(&self, mut query: Statement, time: &'static str) -> Statement {
        let (beyond, order) = if self.oldest_first { (", id) > (", " ASC") } else { (", id) < (", " DESC") };
        if let Some((last_time, last_id)) = &self.after {
            query.push(" AND (").push(time).push(beyond);
            query.push_value(*last_time).push(", ").push_value(last_id).push(")");
        }
        query.push(" ORDER BY ").push(time).push(order).push(", id").push(order);
        query.push(" LIMIT ").push_value(self.limit);
        query
    }
}
