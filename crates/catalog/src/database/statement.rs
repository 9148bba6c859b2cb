//! A statement and its values, which either database takes.

use std::borrow::Cow;

use aenv_types::{Id, NodeId, Project, SandboxId, TemplateId, VolumeId};
use serde::de::DeserializeOwned;
use sqlx::sqlite::{SqliteArguments, SqliteRow};
use sqlx::{Arguments, AssertSqlSafe, FromRow};
use tokio_postgres::types::FromSqlOwned;

use super::{Database, Transaction};
use crate::{Error, Result};

/// A statement's text is made only of constants, so no user's input can become SQL.
#[derive(Clone)]
pub(crate) struct Statement {
    text: Cow<'static, str>,
    values: Vec<Value>,
}

/// PostgreSQL wants to know the type even of a null.
#[derive(Clone)]
pub(crate) enum Value {
    Text(Option<String>),
    Integer(Option<i64>),
    Flag(bool),
}

pub(crate) enum Target<'a> {
    Alone(&'a Database),
    Within(&'a mut Transaction),
}

/// A tuple of columns.
pub(crate) trait Row: for<'r> FromRow<'r, SqliteRow> + Send + Unpin {
    fn from_postgres(row: &tokio_postgres::Row) -> Result<Self>;
}

macro_rules! rows {
    ($(($($type:ident $index:tt),*))*) => {$(
        impl<$($type: FromSqlOwned),*> Row for ($($type,)*)
        where
            Self: for<'r> FromRow<'r, SqliteRow> + Send + Unpin,
        {
            fn from_postgres(row: &tokio_postgres::Row) -> Result<Self> {
                Ok(($(row.try_get($index)?,)*))
            }
        }
    )*};
}

rows! {
    (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
}

pub(crate) fn sql(text: &'static str) -> Statement {
    Statement { text: text.into(), values: Vec::new() }
}

/// Runs the statement with `$sqlite`, or with the PostgreSQL session's `$method` and then `$convert`.
macro_rules! on {
    ($target:expr, $statement:expr, |$executor:ident, $query:ident, $values:ident| $sqlite:expr, $method:ident, $convert:expr) => {{
        let Statement { text, values } = $statement;
        match $target {
            Target::Alone(Database::Sqlite($executor)) => {
                let ($query, $values) = (AssertSqlSafe(text), arguments(values)?);
                Ok($sqlite?)
            }
            Target::Within(Transaction::Sqlite(transaction)) => {
                let ($executor, $query, $values) =
                    (&mut **transaction, AssertSqlSafe(text), arguments(values)?);
                Ok($sqlite?)
            }
            Target::Alone(Database::Postgres(pool)) => {
                let mut connection = pool.take().await?;
                let outcome = connection.session.$method(&text, &values).await;
                match outcome {
                    Err(Error::Unavailable(_)) => pool.close_idle(),
                    _ => connection.give_back(),
                }
                outcome.and_then($convert)
            }
            Target::Within(Transaction::Postgres(connection)) => {
                connection.session.$method(&text, &values).await.and_then($convert)
            }
        }
    }};
}

impl Statement {
    /// Binds the next of `$1`, `$2` and so on.
    pub(crate) fn bind(mut self, value: impl Into<Value>) -> Self {
        self.values.push(value.into());
        self
    }

    pub(crate) fn push(&mut self, text: &'static str) -> &mut Self {
        self.text.to_mut().push_str(text);
        self
    }

    pub(crate) fn push_value(&mut self, value: impl Into<Value>) -> &mut Self {
        self.values.push(value.into());
        self.text.to_mut().push_str(&format!("${}", self.values.len()));
        self
    }

    /// Appends `IN (...)`. The list starts with a null, which matches nothing, because it may not be empty.
    pub(crate) fn push_in(&mut self, values: impl IntoIterator<Item: Into<Value>>) -> &mut Self {
        self.push(" IN (NULL");
        for value in values {
            self.push(", ").push_value(value);
        }
        self.push(")")
    }

    /// Runs the statement, and returns whether it changed any row.
    pub(crate) async fn run(self, target: impl Into<Target<'_>>) -> Result<bool> {
        on!(
            target.into(),
            self,
            |executor, text, values| {
                sqlx::query_with(text, values).execute(executor).await.map(|done| done.rows_affected() > 0)
            },
            execute,
            |count| Ok(count > 0)
        )
    }

    pub(crate) async fn rows<T: Row>(self, target: impl Into<Target<'_>>) -> Result<Vec<T>> {
        on!(
            target.into(),
            self,
            |executor, text, values| { sqlx::query_as_with(text, values).fetch_all(executor).await },
            query,
            |rows| rows.iter().map(T::from_postgres).collect()
        )
    }

    /// Runs this statement and, if it changes a row, its `followers`: all of them or none. Returns this one's rows, so
    /// it must end in `RETURNING`. Each follower must depend on the table `changed`, which then has one row.
    ///
    /// On PostgreSQL they are one statement, which saves the round trips of a transaction.
    pub(crate) async fn rows_with<T: Row>(self, followers: Vec<Self>, database: &Database) -> Result<Vec<T>> {
        if database.is_shared() {
            let mut all = sql("WITH changed AS (");
            all.append(self);
            for (number, follower) in followers.into_iter().enumerate() {
                all.text.to_mut().push_str(&format!("), follower{number} AS ("));
                all.append(follower);
            }
            all.push(") SELECT * FROM changed");
            return all.rows(database).await;
        }
        let mut transaction = database.begin().await?;
        let rows = self.rows(&mut transaction).await?;
        for follower in followers.into_iter().filter(|_| !rows.is_empty()) {
            let mut statement = sql("WITH changed AS (SELECT 1) ");
            statement.append(follower);
            statement.run(&mut transaction).await?;
        }
        transaction.commit().await.map(|()| rows)
    }

    /// Appends `other`, whose placeholders get the next numbers.
    fn append(&mut self, other: Self) {
        let mut pieces = other.text.split('$');
        self.text.to_mut().extend(pieces.next());
        for piece in pieces {
            let rest = piece.trim_start_matches(|it: char| it.is_ascii_digit());
            let number: usize =
                piece[..piece.len() - rest.len()].parse().expect("a dollar starts a placeholder");
            self.text.to_mut().push_str(&format!("${}{rest}", number + self.values.len()));
        }
        self.values.extend(other.values);
    }

    pub(crate) async fn column<T>(self, target: impl Into<Target<'_>>) -> Result<Vec<T>>
    where
        (T,): Row,
    {
        Ok(self.rows(target).await?.into_iter().map(|(value,)| value).collect())
    }

    /// Returns the one value of a query that always has one, such as a count.
    pub(crate) async fn value<T>(self, target: impl Into<Target<'_>>) -> Result<T>
    where
        (T,): Row,
    {
        Ok(self.column(target).await?.pop().ok_or(sqlx::Error::RowNotFound)?)
    }

    /// Parses a column of IDs or projects.
    pub(crate) async fn ids<T: DeserializeOwned>(self, target: impl Into<Target<'_>>) -> Result<Vec<T>> {
        self.column(target).await?.into_iter().map(crate::parse).collect()
    }

    /// Parses a column of JSON records.
    pub(crate) async fn records<T: DeserializeOwned>(self, target: impl Into<Target<'_>>) -> Result<Vec<T>> {
        self.column::<String>(target).await?.iter().map(|row| Ok(serde_json::from_str(row)?)).collect()
    }

    /// Parses rows of a JSON record and a node's ID. The ID is stored in the field that `place` returns.
    pub(crate) async fn records_with_node<T: DeserializeOwned>(
        self,
        target: impl Into<Target<'_>>,
        place: fn(&mut T) -> &mut Option<NodeId>,
    ) -> Result<Vec<T>> {
        let parse = |(record, node): (String, Option<String>)| {
            let mut record = serde_json::from_str(&record)?;
            *place(&mut record) = node.map(crate::parse).transpose()?;
            Ok(record)
        };
        self.rows(target).await?.into_iter().map(parse).collect()
    }
}

fn arguments(values: Vec<Value>) -> Result<SqliteArguments> {
    let mut arguments = SqliteArguments::default();
    for value in values {
        let added = match value {
            Value::Text(text) => arguments.add(text),
            Value::Integer(number) => arguments.add(number),
            Value::Flag(flag) => arguments.add(flag),
        };
        added.map_err(sqlx::Error::Encode)?;
    }
    Ok(arguments)
}

impl<'a> From<&'a Database> for Target<'a> {
    fn from(database: &'a Database) -> Self {
        Self::Alone(database)
    }
}

impl<'a> From<&'a mut Transaction> for Target<'a> {
    fn from(transaction: &'a mut Transaction) -> Self {
        Self::Within(transaction)
    }
}

macro_rules! values {
    ($($type:ty: |$it:ident| $value:expr;)*) => {$(
        impl From<$type> for Value {
            fn from($it: $type) -> Self {
                $value
            }
        }
    )*};
}

values! {
    // PostgreSQL refuses NUL. Nothing stored has one, so a search for it must find nothing.
    Option<&str>: |text| Self::Text(text.map(|text| text.replace('\0', "\u{FFFD}")));
    &str: |text| Some(text).into();
    &String: |text| text.as_str().into();
    String: |text| text.as_str().into();
    &Id: |id| id.as_str().into();
    &SandboxId: |id| id.as_str().into();
    &TemplateId: |id| id.as_str().into();
    &VolumeId: |id| id.as_str().into();
    &NodeId: |id| id.as_str().into();
    Option<&NodeId>: |id| id.map(|id| id.as_str()).into();
    Option<&SandboxId>: |id| id.map(|id| id.as_str()).into();
    Option<&TemplateId>: |id| id.map(|id| id.as_str()).into();
    &Project: |project| project.as_str().into();
    Option<i64>: |number| Self::Integer(number);
    i64: |number| Some(number).into();
    u32: |number| i64::from(number).into();
    u64: |number| crate::signed(number).into();
    bool: |flag| Self::Flag(flag);
}
