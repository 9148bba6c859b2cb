//! `aenv exec`: a program in a sandbox, joined to this terminal or these pipes.

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use aenv_guest_protocol::connect::{Decoder, End, Frame, STREAM_CONTENT_TYPE};
use aenv_guest_protocol::process::{
    Blob, Config, Event, Input, Output, Pty, Report, Select, Selector, SendInput, SendSignal, Signal, Size,
    Start, Update,
};
use anyhow::{Context, Result, bail};
use reqwest::Response;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

use crate::agent::Agent;
use crate::cli::Exec;
use crate::connection::Connection;
use crate::local::variable;

pub(super) async fn exec(server: &Connection, request: Exec) -> Result<ExitCode> {
    let agent = Agent::of(server, &request.sandbox).await?;
    let with_input = request.interactive || !(request.no_stdin || std::io::stdin().is_terminal());
    let (program, arguments) = request.command.split_first().context("name a program to run")?;
    let terminal_type =
        request.tty.then(|| ("TERM".into(), variable("TERM").unwrap_or_else(|| "xterm".into())));
    let envs = terminal_type.into_iter().chain(request.variables()).collect();
    let start = Start {
        process: Config { cmd: program.clone(), args: arguments.to_vec(), envs, cwd: request.cwd },
        pty: request.tty.then(terminal),

        stdin: Some(with_input),
        ..Start::default()
    };
    let mut call =
        agent.rpc("Start").header("content-type", STREAM_CONTENT_TYPE).body(Frame::Message(start).encode());
    if let Some(user) = request.user {
        call = call.basic_auth(user, Some(""));
    }
    let mut events = Events { response: server.send(call).await?, decoder: Decoder::default() };
    let Event::Start { pid } = events.next().await? else {
        bail!("the sandbox did not report the program's start")
    };

    let _raw_mode = (request.tty && with_input).then(RawMode::enter);
    if with_input {
        tokio::spawn(forward_input(agent.clone(), pid));
    }
    tokio::spawn(forward_signals(agent, pid, request.tty));
    loop {
        match events.next().await? {
            Event::Data(output) => show(&output)?,
            Event::End(exit) => return Ok(exit.shell_status().into()),
            Event::Start { .. } | Event::Keepalive {} => {}
        }
    }
}

pub(super) fn show(output: &Output) -> std::io::Result<()> {
    match output {
        Output::Stderr(bytes) => std::io::stderr().write_all(&bytes.0),
        Output::Stdout(bytes) | Output::Pty(bytes) => {
            std::io::stdout().write_all(&bytes.0).and_then(|()| std::io::stdout().flush())
        }
    }
}

struct Events {
    response: Response,
    decoder: Decoder,
}

impl Events {
    async fn next(&mut self) -> Result<Event> {
        const BROKEN: &str = "the sandbox or the server stopped before the program ended";
        loop {
            match self.decoder.take::<Report>()? {
                Some(Frame::Message(report)) => return Ok(report.event),
                Some(Frame::End(End { error, .. })) => {
                    bail!(error.map_or(BROKEN.into(), |error| error.message))
                }
                None => self.decoder.feed(&self.response.chunk().await.ok().flatten().context(BROKEN)?),
            }
        }
    }
}

/// Errors are not shown: a program may close its input, and a lost sandbox shows in the output stream.
async fn forward_input(agent: Agent, pid: u32) -> Result<()> {
    let mut stdin = tokio::io::stdin();
    let process = Selector::Pid(pid);
    loop {
        let mut chunk = bytes::BytesMut::with_capacity(256 << 10);
        if stdin.read_buf(&mut chunk).await? == 0 {
            return agent.call("CloseStdin", &Select { process }).await;
        }
        let input = Input::Stdin(Blob(chunk.freeze()));
        agent.call("SendInput", &SendInput { process: process.clone(), input }).await?;
    }
}

/// The first interrupt asks the program to end, and the next kills it.
async fn forward_signals(agent: Agent, pid: u32, on_terminal: bool) -> Result<()> {
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let mut resizes = signal(SignalKind::window_change())?;
    // Catch SIGHUP only with a terminal, because a handler would undo `nohup`.
    let mut hangups = on_terminal.then(|| signal(SignalKind::hangup())).transpose()?;
    // An interactive shell ignores SIGTERM.
    let mut next = if on_terminal { Signal::Kill } else { Signal::Terminate };
    loop {
        let process = Selector::Pid(pid);
        tokio::select! {
            _ = interrupts.recv() => {}
            _ = terminations.recv() => {}
            Some(()) = async { hangups.as_mut()?.recv().await } => {}
            _ = resizes.recv(), if on_terminal => {
                let _ = agent.call("Update", &Update { process, pty: Some(terminal()) }).await;
                continue;
            }
        }
        let signal = std::mem::replace(&mut next, Signal::Kill);
        let _ = agent.call("SendSignal", &SendSignal { process, signal }).await;
    }
}

fn terminal() -> Pty {
    let window = termios::tcgetwinsize(std::io::stdout()).ok().filter(|window| window.ws_col > 0);
    let (cols, rows) = window.map_or((80, 24), |window| (window.ws_col, window.ws_row));
    Pty { size: Size { cols, rows } }
}

/// Passes every key to the sandbox, until dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Option<Self> {
        let before = termios::tcgetattr(std::io::stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(std::io::stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(std::io::stdin(), OptionalActions::Now, &self.0);
    }
}
