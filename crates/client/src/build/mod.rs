//! The commands that build. Each makes a plan, which the server carries out, and returns the template's name.

mod code_interpreter;
mod dockerfile;
mod follow;
mod image;
mod remote;
mod secrets;
mod startup;

pub(super) use self::code_interpreter::code_interpreter;
pub(super) use self::dockerfile::{Source, dockerfile, for_container};
pub(super) use self::follow::{to_standard_error, until_cancelled, until_interrupted, watch};
pub(super) use self::image::on_image;
pub(super) use self::startup::apply_startup;
