//! One connection to PostgreSQL, or to a pooler such as PgBouncer.
//!
//! A pooler may give each transaction another of its connections. So nothing here depends on a session's state, except
//! for prepared statements, which are used only if the connection is direct or the pooler keeps track of them.

use std::collections::HashMap;
use std::error::Error as StdError;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::error::SqlState;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row, Statement};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::either::Either;
use tokio_util::task::AbortOnDropHandle;

use super::PostgresUrl;
use crate::database::Value;
use crate::{Error, Result};

/// Limits getting a connection, and each statement.
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PREPARED: usize = 200;

pub(crate) struct Session {
    pub(super) client: Client,
    /// `None` if a statement might not outlast its transaction.
    prepared: Option<HashMap<String, Statement>>,
    /// Closes the socket when it is dropped, even if the server has vanished. That rolls back any transaction.
    _driver: AbortOnDropHandle<std::result::Result<(), tokio_postgres::Error>>,
}

impl Session {
    /// Fails if the server takes no writes.
    pub(super) async fn open(url: &PostgresUrl, place @ (host, port): &(String, u16)) -> Result<Self> {
        let unreachable = |error| Error::Unavailable(format!("{host}: {error}"));
        let (stream, ends) = if host.starts_with('/') {
            (
                Either::Left(
                    UnixStream::connect(format!("{host}/.s.PGSQL.{port}")).await.map_err(unreachable)?,
                ),
                None,
            )
        } else {
            let stream = TcpStream::connect((host.as_str(), *port)).await.map_err(unreachable)?;
            stream.set_nodelay(true).map_err(unreachable)?;
            let ends = stream.local_addr().ok().map(|own| (own, i32::from(*port)));
            (Either::Right(stream), ends)
        };
        let mut tls = MakeRustlsConnect::new(url.tls().map_err(|error| Error::Refused(error.to_string()))?);
        let Ok(tls) = MakeTlsConnect::<Either<UnixStream, TcpStream>>::make_tls_connect(&mut tls, host);
        let (client, driver) = url.config_for(place).connect_raw(stream, tls).await?;
        let _driver = AbortOnDropHandle::new(tokio::spawn(driver));

        let about = "SELECT current_setting('transaction_read_only') = 'on', inet_client_addr(), inet_client_port(), \
             inet_server_port()";
        let about = client.query_typed_one(about, &[]).await?;
        if about.try_get(0)? {
            return Err(Error::Unavailable(format!("{host} takes no writes")));
        }
        let seen = || {
            let client =
                SocketAddr::new(about.try_get(1).ok()?, about.try_get::<_, i32>(2).ok()?.try_into().ok()?);
            Some((client, about.try_get(3).ok()?))
        };
        let is_direct = ends.is_some() && ends == seen();
        let can_prepare = is_direct || pooler_tracks_statements(&client).await?;
        Ok(Self { client, prepared: can_prepare.then(HashMap::new), _driver })
    }

    pub(crate) async fn query(&mut self, text: &str, values: &[Value]) -> Result<Vec<Row>> {
        let typed = Vec::from_iter(values.iter().map(parameter));
        with_timeout(async {
            Ok(match self.prepare(text, &typed).await? {
                Some(statement) => self.client.query(&statement, &untyped(&typed)).await?,
                None => self.client.query_typed(text, &typed).await?,
            })
        })
        .await
    }

    /// Returns how many rows it changed.
    pub(crate) async fn execute(&mut self, text: &str, values: &[Value]) -> Result<u64> {
        let typed = Vec::from_iter(values.iter().map(parameter));
        with_timeout(async {
            Ok(match self.prepare(text, &typed).await? {
                Some(statement) => self.client.execute(&statement, &untyped(&typed)).await?,
                None => self.client.execute_typed(text, &typed).await?,
            })
        })
        .await
    }

    /// Runs statements that take no values, in one round trip.
    pub(crate) async fn batch(&self, text: &str) -> Result<()> {
        with_timeout(async { Ok(self.client.batch_execute(text).await?) }).await
    }

    async fn prepare(&mut self, text: &str, values: &[Parameter<'_>]) -> Result<Option<Statement>> {
        let Some(prepared) = &mut self.prepared else { return Ok(None) };
        let types = || values.iter().map(|(_, kind)| kind);
        if let Some(known) = prepared.get(text).filter(|known| known.params().iter().eq(types())) {
            return Ok(Some(known.clone()));
        }
        if prepared.len() == MAX_PREPARED {
            prepared.clear();
        }
        let statement = self.client.prepare_typed(text, &Vec::from_iter(types().cloned())).await?;
        prepared.insert(text.into(), statement.clone());
        Ok(Some(statement))
    }
}

/// PgBouncer 1.21 and later can, and then gives each statement a name of its own.
async fn pooler_tracks_statements(client: &Client) -> Result<bool> {
    let is_renamed =
        "SELECT FROM pg_prepared_statements WHERE statement = current_query() AND name LIKE 'PGBOUNCER%'";
    // Within one transaction the statement is prepared, run and closed on the same connection, behind any pooler.
    client.batch_execute("BEGIN").await?;
    let found = client.query(is_renamed, &[]).await;
    client.batch_execute("ROLLBACK").await?;
    Ok(found.is_ok_and(|rows| !rows.is_empty()))
}

type Parameter<'a> = (&'a (dyn ToSql + Sync), Type);

fn parameter(value: &Value) -> Parameter<'_> {
    match value {
        Value::Text(text) => (text, Type::TEXT),
        Value::Integer(number) => (number, Type::INT8),
        Value::Flag(flag) => (flag, Type::BOOL),
    }
}

fn untyped<'a>(values: &[Parameter<'a>]) -> Vec<&'a (dyn ToSql + Sync)> {
    values.iter().map(|(value, _)| *value).collect()
}

/// Awaits `work` for at most [`QUERY_TIMEOUT`].
pub(super) fn with_timeout<T>(work: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
    // These futures take kilobytes, which every caller's future would otherwise grow by.
    let work = Box::pin(work);
    async {
        let silent = |_| Error::Unavailable(format!("no answer within {QUERY_TIMEOUT:?}"));
        tokio::time::timeout(QUERY_TIMEOUT, work).await.map_err(silent)?
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        // The SQLSTATE classes of a lost connection, a deadlock, a lack of resources, a shutdown and an unpromoted standby.
        const TRANSIENT: [&str; 5] = ["08", "40", "53", "57", "25"];
        let cause = error.source().map_or(error.to_string(), |cause| format!("{error}: {cause}"));
        match error.as_db_error() {
            Some(it) if TRANSIENT.iter().any(|class| it.code().code().starts_with(class)) => {
                Self::Unavailable(it.message().into())
            }
            Some(it) if *it.code() == SqlState::INVALID_CATALOG_NAME => {
                Self::Refused(format!("{}: create it with `createdb`", it.message()))
            }
            // The details are left out, because they quote rows.
            Some(it) => Self::Postgres { code: it.code().clone(), message: it.message().into() },
            None if aenv_tls::is_rejection(&error) => Self::Refused(format!(
                "{cause}: name its authority in sslrootcert, and use a name that it has"
            )),
            None if error.is_closed() || error.source().is_some_and(|it| it.is::<std::io::Error>()) => {
                Self::Unavailable(cause)
            }
            None => Self::Refused(cause),
        }
    }
}
