//! Commands and terminals.

mod acks;
mod backlog;
mod keys;
mod kill;
mod launch;
mod limits;
mod login;
mod output;
mod reaper;
mod results;
mod running;
mod service;
mod table;

pub(crate) use self::acks::Socket;
pub(crate) use self::launch::{Streams, attach_pipes, attach_terminal, become_account};
pub(crate) use self::limits::Enforcer;
pub(crate) use self::output::{Listener, Next};
pub(crate) use self::reaper::Reaper;
pub(crate) use self::results::ResultLog;
pub(crate) use self::running::Process;
pub(crate) use self::service::routes;
pub(crate) use self::table::Processes;
