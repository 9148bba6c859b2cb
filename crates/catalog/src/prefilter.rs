//! Lets the database pass over most of the records that a search cannot match, so that they are neither sent nor parsed.

use crate::database::{Database, Statement};
use crate::{Result, Window};

/// How many rows one statement looks at, so that none runs into the time limit.
const STRIDE: u32 = 20_000;
/// The start of a long text is selective enough, and so are the first few of many.
const MAX_LENGTH: usize = 200;
const MAX_FRAGMENTS: usize = 8;

/// Text that a record's JSON must contain, in any letter case. It lets more through than was asked for, so the caller
/// must test what it gets.
#[derive(Clone, Default)]
pub struct Prefilter {
    /// In each group, a record must match all the patterns of one choice.
    groups: Vec<Vec<Vec<String>>>,
}

/// A piece of a record's JSON.
pub enum Fragment<'a> {
    /// Part of any string.
    Text(&'a str),
    Key(&'a str),
    Pair(&'a str, &'a str),
    /// A field that is true.
    Flag(&'static str),
}

impl Fragment<'_> {
    /// Returns `None` for text that is not ASCII, because the databases fold the case of no other letters.
    fn pattern(&self) -> Option<String> {
        let quoted = |text: &str| serde_json::Value::from(text).to_string();
        let json = match self {
            Self::Text(text) => quoted(text).strip_prefix('"')?.strip_suffix('"')?.to_owned(),
            Self::Key(key) => format!("{}:", quoted(key)),
            Self::Pair(key, value) => format!("{}:{}", quoted(key), quoted(value)),
            Self::Flag(name) => format!("{}:true", quoted(name)),
        };
        json.is_ascii().then(|| containing(&json[..json.len().min(MAX_LENGTH)]))
    }
}

/// A pattern for `lower(…) LIKE … ESCAPE '!'`.
pub(crate) fn containing(text: &str) -> String {
    format!("%{}%", text.to_ascii_lowercase().replace('!', "!!").replace('%', "!%").replace('_', "!_"))
}

impl Prefilter {
    /// Also requires all of `fragments`.
    #[must_use]
    pub fn and<'a>(self, fragments: impl IntoIterator<Item = Fragment<'a>>) -> Self {
        self.and_any([fragments])
    }

    /// Also requires all the fragments of at least one of `choices`.
    #[must_use]
    pub fn and_any<'a, C: IntoIterator<Item = Fragment<'a>>>(
        mut self,
        choices: impl IntoIterator<Item = C>,
    ) -> Self {
        let patterns =
            |all: C| Vec::from_iter(all.into_iter().filter_map(|it| it.pattern()).take(MAX_FRAGMENTS));
        let choices = Vec::from_iter(choices.into_iter().map(patterns));
        if !choices.is_empty() && !choices.iter().any(Vec::is_empty) {
            self.groups.push(choices);
        }
        self
    }

    /// Reads rows of `window`, and returns none only if it has no more that pass. `select` makes a query for some columns
    /// that ends in a `WHERE` clause, and `read` runs one for the caller's `columns`.
    pub(crate) async fn scan<T, F: Future<Output = Result<Vec<T>>>>(
        &self,
        database: &Database,
        mut window: Window,
        (select, columns): (impl Fn(&'static str) -> Statement, &'static str),
        read: impl Fn(Statement) -> F,
    ) -> Result<Vec<T>> {
        if self.groups.is_empty() {
            return read(window.finish(select(columns), "started_at")).await;
        }
        loop {
            let mut last =
                Window { limit: 1, ..window.clone() }.finish(select("started_at, id"), "started_at");
            last.push(" OFFSET ").push_value(STRIDE);
            let last: Option<(i64, String)> = last.rows(database).await?.pop();
            let mut query = select(columns);
            if let Some((time, id)) = &last {
                query.push(if window.oldest_first {
                    " AND (started_at, id) <= ("
                } else {
                    " AND (started_at, id) >= ("
                });
                query.push_value(*time).push(", ").push_value(id).push(")");
            }
            self.add_to(&mut query);
            let rows = read(window.finish(query, "started_at")).await?;
            if !rows.is_empty() || last.is_none() {
                return Ok(rows);
            }
            window.after = last;
        }
    }

    fn add_to(&self, query: &mut Statement) {
        for choices in &self.groups {
            query.push(" AND (FALSE");
            for patterns in choices {
                query.push(" OR TRUE");
                for pattern in patterns {
                    query.push(" AND lower(record) LIKE ").push_value(pattern).push(" ESCAPE '!'");
                }
            }
            query.push(")");
        }
    }
}

#[cfg(test)]
mod tests {
    use aenv_types::{Sandbox, SandboxId};

    use super::*;
    use crate::database::sql;
    use crate::tests::{SANDBOX_V1, open};

    #[tokio::test]
    async fn any_text_is_found_as_it_is_however_far_down_it_lies() {
        const ODD: &str = "100%_!\\ \"Quoted\"\n";
        let (_place, catalog) = open().await;
        let mut sandbox = Sandbox { id: SandboxId::random(), ..serde_json::from_str(SANDBOX_V1).unwrap() };
        sandbox.settings.metadata.extend([(ODD.into(), ODD.into()), ("É".into(), "É".into())]);
        catalog.add_sandbox(&sandbox).await.unwrap();
        let others =
            sql("WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n < $2) \
             INSERT INTO sandboxes (id, record, started_at) SELECT 'f' || n, $1, $3 FROM numbers");
        others.bind(SANDBOX_V1).bind(STRIDE + 5).bind(i64::MAX).run(&catalog.database).await.unwrap();

        let own = catalog.of(&sandbox.project);
        let count =
            async |prefilter| own.sandboxes_in(Window::newest(3), None, &prefilter).await.unwrap().len();
        for (fragment, expected) in [
            (Fragment::Pair(ODD, ODD), 1),
            (Fragment::Key(ODD), 1),
            (Fragment::Text("\\ \"QUOTED"), 1),
            (Fragment::Text("1_0"), 0),
            (Fragment::Text("1%!"), 0),
            (Fragment::Text("é"), 3),
        ] {
            assert_eq!(count(Prefilter::default().and([fragment])).await, expected);
        }
        let (absent, odd) = (|| Fragment::Key("absent"), || Fragment::Key(ODD));
        assert_eq!(count(Prefilter::default().and([absent(), odd()])).await, 0);
        assert_eq!(count(Prefilter::default().and_any([[absent()], [odd()]])).await, 1);
    }
}
