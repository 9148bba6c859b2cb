//! A Docker engine that the image has installed.

mod data;
mod engine;
mod socket;

pub(crate) use self::data::{is_data, prepare};
pub(crate) use self::socket::{admit_group, listen};

/// Where clients look for the engine.
const SOCKET: &str = "/var/run/docker.sock";
