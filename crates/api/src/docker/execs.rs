//! More processes in a running container. The guest remembers them, so they outlast a reload of the server.

use aenv_api_types::docker::EXEC_OPTIONS;
use aenv_control::containers::{Container, Guest, State, long_id};
use aenv_guest_protocol::container::{EXEC_CREATE_PATH, EXEC_RESIZE_PATH, EXEC_START_PATH, EXEC_STATUS_PATH};
use aenv_guest_protocol::container::{Exec, ExecStatus, Program};
use aenv_guest_protocol::environment::{Variables, check_command};
use aenv_guest_protocol::process::Size;
use aenv_types::{Id, random_hex};
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use super::config::{Words, apply_variables};
use super::request::{Named, Parameters, conflict, parse_object, typed};
use super::streams::{self, Format, Upgrade};
use crate::extract::Buffered;
use crate::{Caller, Error, Result};

/// An exec's ID starts with its container's, so that any node can find it.
pub(super) fn container_of(exec: &str) -> &str {
    exec.get(..Id::RANDOM_DIGITS).unwrap_or_default()
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Options {
    cmd: Option<Words>,
    env: Vec<String>,
    user: String,
    working_dir: String,
    tty: bool,
    console_size: Option<(u16, u16)>,
    attach_stdin: bool,
    attach_stdout: bool,
    attach_stderr: bool,
    detach: bool,
}

impl Options {
    fn size(&self) -> Option<Size> {
        self.console_size.map(|(rows, cols)| Size { rows, cols })
    }
}

async fn running_guest(caller: &Caller, container: &Container) -> Result<Guest> {
    let state = match container.state() {
        State::Running => return Ok(Guest::of(caller, container).await?),
        State::Paused => "paused, unpause the container before exec",
        State::Restarting => "restarting, wait until the container is running",
        State::Created | State::Exited => {
            return Err(container.not_running().into());
        }
    };
    Err(conflict(format!("Container {} is {state}", container.name)))
}

pub(super) async fn create(
    caller: Caller,
    Named(container): Named,
    Buffered(call): Buffered,
) -> Result<impl IntoResponse> {
    let options: Options = typed(&parse_object(call.body())?)?;
    let argv = options.cmd.clone().map(Vec::from).filter(|argv| !argv.is_empty());
    let argv = argv.ok_or_else(|| Error::invalid("No exec command specified"))?;
    let mut env = Variables::new();
    apply_variables(&options.env, &mut env)?;
    let whole_env = container.record.spec.program.env.clone().into_iter().chain(env.clone()).collect();
    check_command(argv.iter().map(String::as_str), &whole_env).map_err(Error::invalid)?;
    let terminal = options.tty.then(|| options.size().unwrap_or_default());
    let Options { user, working_dir, attach_stdin, attach_stdout, attach_stderr, .. } = options;
    let program = Program { argv, env, user, working_dir, terminal, has_input: attach_stdin };
    let exec = Exec { program, has_stdout: attach_stdout, has_stderr: attach_stderr };
    let id = format!("{}{}", container.id(), random_hex(20));
    let guest = running_guest(&caller, &container).await?;
    guest.ask::<()>(EXEC_CREATE_PATH, &(&id, &exec)).await?;
    guest.record_start(&id, &container.record.spec, &exec.program);
    Ok((StatusCode::CREATED, Json(json!({"Id": id}))))
}

pub(super) async fn start(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
    upgrade: Upgrade,
    Buffered(call): Buffered,
) -> Result<Response> {
    let options: Options =
        typed(&parse_object(parameters.text(EXEC_OPTIONS).map_or(call.body(), str::as_bytes))?)?;
    let id = parameters.segment("exec");
    let guest = running_guest(&caller, &container).await?;
    if let Some(size) = options.size().filter(|_| options.tty) {
        guest.ask::<()>(EXEC_RESIZE_PATH, &(id, size)).await?;
    }
    guest.commands().expect(id);
    if options.detach {
        return Ok(guest.ask::<()>(EXEC_START_PATH, &id).await?.into_response());
    }
    // The guest leaves out the output that the exec did not ask for.
    let format = Format { has_stdout: true, has_stderr: true, is_raw: options.tty };
    let process = guest.upgrade(EXEC_START_PATH, &id).await?;
    Ok(streams::join(guest, process, None, format, upgrade))
}

pub(super) async fn resize(caller: Caller, Named(container): Named, parameters: Parameters) -> Result<()> {
    let request = (parameters.segment("exec"), streams::size(&parameters)?);
    Ok(Guest::of(&caller, &container).await?.ask(EXEC_RESIZE_PATH, &request).await?)
}

pub(super) async fn inspect(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
) -> Result<Json<Value>> {
    let id = parameters.segment("exec");
    let ExecStatus { exec, is_running, pid, exit_code } =
        Guest::of(&caller, &container).await?.ask(EXEC_STATUS_PATH, &id).await?;
    let Exec { program, has_stdout, has_stderr } = exec;
    let (name, arguments) = program.argv.split_first().unzip();
    Ok(Json(json!({
        "ID": id, "ContainerID": long_id(container.id()), "Running": is_running, "ExitCode": exit_code, "Pid": pid,
        "OpenStdin": program.has_input, "OpenStdout": has_stdout, "OpenStderr": has_stderr, "CanRemove": false, "DetachKeys": "",
        "ProcessConfig": {
            "entrypoint": name, "arguments": arguments, "user": program.user, "tty": program.terminal.is_some(), "privileged": false,
        },
    })))
}
