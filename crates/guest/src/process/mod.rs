//! Commands and terminals.

mod acks;
mod backlog;
mod keys;
mod kill;
mod launch;
mod login;
mod output;
mod reaper;
mod running;
mod service;
mod table;

pub(crate) use self::acks::Socket;
pub(crate) use self::service::routes;
pub(crate) use self::table::Processes;
