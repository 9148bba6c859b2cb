//! A Docker engine that the image has installed.

mod data;
mod engine;
mod socket;

pub(crate) use self::data::{is_data, prepare};
pub(crate) use self::socket::{grant_to_docker_group, listen};
