//! The relay: a private Unix socket on which Docker's clients reach the server's Engine API.
//!
//! It adds the key to each request. It also does what needs the client's machine: it opens published ports, keeps bind
//! mounts in step with their copies in the guest, and reads the files of builds and loads.

mod binds;
mod command;
mod engine;
mod images;
mod links;
mod ports;
mod records;
mod routes;
mod socket;
mod streams;

pub(crate) use self::binds::check_source as check_bind_source;
pub(crate) use self::command::{serve_socket, with_docker};
