//! A statement and its values, which either database takes.

use std::borrow::Cow;

use aenv_types::{Id, NodeId, Project, SandboxId, TemplateId, VolumeId};
use serde::de::DeserializeOwned;
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{Arguments, AssertSqlSafe, Encode, FromRow, Postgres, Sqlite, Type};

use super::postgres::with_timeout;
use super::{Database, Transaction};
use crate::Result;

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

pub(crate) trait Row:
    for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin
{
}

impl<T: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin> Row for T {}

pub(crate) fn sql(text: &'static str) -> Statement {
    Statement { text: text.into(), values: Vec::new() }
}

/// Awaits `$work` for whichever database the target is, with the statement's parts in that one's types.
macro_rules! on {
    ($target:expr, $statement:expr, |$executor:ident, $text:ident, $values:ident| $work:expr) => {{
        let ($text, values) = (AssertSqlSafe($statement.text), $statement.values);
        match $target {
            Target::Alone(Database::Sqlite($executor)) => {
                let $values = arguments::<Sqlite>(values)?;
                Ok($work?)
            }
            Target::Within(Transaction::Sqlite(transaction)) => {
                let ($executor, $values) = (&mut **transaction, arguments::<Sqlite>(values)?);
                Ok($work?)
            }
            Target::Alone(Database::Postgres(pool)) => {
                let mut connection = pool.take().await?;
                let ($executor, $values) = (&mut connection.raw, arguments::<Postgres>(values)?);
                with_timeout(async { $work }).await.inspect(|_| connection.give_back())
            }
            Target::Within(Transaction::Postgres(connection)) => {
                let ($executor, $values) = (&mut connection.raw, arguments::<Postgres>(values)?);
                with_timeout(async { $work }).await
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
        on!(target.into(), self, |executor, text, values| {
            sqlx::query_with(text, values).execute(executor).await.map(|done| done.rows_affected() > 0)
        })
    }

    pub(crate) async fn rows<T: Row>(self, target: impl Into<Target<'_>>) -> Result<Vec<T>> {
        on!(target.into(), self, |executor, text, values| {
            sqlx::query_as_with(text, values).fetch_all(executor).await
        })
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

fn arguments<D: sqlx::Database>(values: Vec<Value>) -> Result<D::Arguments>
where
    Option<String>: for<'q> Encode<'q, D> + Type<D>,
    Option<i64>: for<'q> Encode<'q, D> + Type<D>,
    bool: for<'q> Encode<'q, D> + Type<D>,
{
    let mut arguments = D::Arguments::default();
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
