//! The server's own commands in a guest: a build's steps, and a template's start command with its checks.

use aenv_guest_protocol::connect::{Decoder, End, Frame};
use aenv_guest_protocol::process::{Event, Exit, Output, Report, Start};
use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::AUTHORIZATION;
use hyper::{Request, StatusCode};

use super::Agent;

/// Nothing here has a time limit, because each caller has its own.
impl Agent {
    /// Starts a process as `user`, or else as the guest's default user.
    pub async fn start(&self, process: &Start, user: Option<&str>) -> Result<Running> {
        let credentials = BASE64_STANDARD.encode(format!("{}:", user.unwrap_or_default()));
        let request =
            Request::post("/process.Process/Start").header(AUTHORIZATION, format!("Basic {credentials}"));
        let events = self.send(request, Full::new(Frame::Message(process).encode())).await?;
        Ok(Running { events, decoder: Decoder::default() })
    }

    pub async fn accepts(&self, port: u16) -> bool {
        self.connect(port, true).await.is_ok()
    }

    pub async fn get(&self, port: u16, path: &str) -> Result<StatusCode> {
        let request = Request::get(path).header("host", format!("localhost:{port}")).body(String::new())?;
        Ok(self.exchange(self.connect(port, true).await?, request).await?.status())
    }
}

/// Dropping this leaves the process running.
pub struct Running {
    events: Incoming,
    decoder: Decoder,
}

impl Running {
    /// Shows `output` all that the process prints. It may be interrupted, and called again.
    pub async fn wait(&mut self, mut output: impl FnMut(Output)) -> Result<Exit> {
        const BROKEN: &str = "the guest stopped before the command ended";
        loop {
            match self.decoder.take::<Report>()? {
                Some(Frame::Message(Report { event: Event::Data(data) })) => output(data),
                Some(Frame::Message(Report { event: Event::End(exit) })) => return Ok(exit),
                Some(Frame::Message(_)) => {}
                Some(Frame::End(End { error, .. })) => {
                    bail!(error.map_or(BROKEN.into(), |error| error.message))
                }
                None => {
                    let frame = self.events.frame().await.context(BROKEN)?.context(BROKEN)?;
                    self.decoder.feed(&frame.into_data().unwrap_or_default());
                }
            }
        }
    }
}
