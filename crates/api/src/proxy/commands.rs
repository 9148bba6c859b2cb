//! Adds the commands of E2B's clients to the sandbox's record, as their calls pass.

use aenv_control::{Control, Guest};
use aenv_guest_protocol::connect::{self, Code, Decoder, End, Frame, MAX_MESSAGE};
use aenv_guest_protocol::environment::Variables;
use aenv_guest_protocol::keyed::Ending;
use aenv_guest_protocol::process::{Event, Report, Start};
use aenv_guest_protocol::results;
use aenv_sandbox::{CommandLog, NewCommand, ProjectSandboxes};
use aenv_types::SandboxId;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, HeaderValue};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{StreamExt, stream};

use crate::{Error, Result};

/// A call that follows a command.
pub(super) struct CommandCall {
    log: CommandLog,
    sandboxes: ProjectSandboxes,
    sandbox: SandboxId,
    /// The ID and the variables of the command, if this call starts it.
    started: Option<(String, Variables)>,
    /// The last frame that has passed. It is all that an older agent says of the result.
    last: Bytes,
}

impl CommandCall {
    /// Returns `None` for any other call.
    pub(super) async fn of(control: &Control, guest: &Guest, request: &mut Request) -> Result<Option<Self>> {
        let new = || {
            let (sandboxes, sandbox) =
                (control.sandboxes.of(&guest.sandbox.project), guest.sandbox.id.clone());
            let log = sandboxes.command_log(&sandbox, &guest.agent);
            Self { log, sandboxes, sandbox, started: None, last: Bytes::new() }
        };
        match request.uri().path() {
            "/process.Process/Connect" => return Ok(Some(new())),
            "/process.Process/Start" => {}
            _ => return Ok(None),
        }
        let body = axum::body::to_bytes(std::mem::take(request.body_mut()), 2 * MAX_MESSAGE)
            .await
            .map_err(Error::invalid)?;
        let mut decoder = Decoder::default();
        decoder.feed(&body);
        *request.body_mut() = body.into();
        // The guest tells the client what is wrong with any other request.
        let Ok(Some(Frame::Message(Start { process, .. }))) = decoder.take() else { return Ok(None) };

        let user = user_of(request.headers());
        let command = NewCommand::of("e2b", &process, user.as_deref());
        let id = command.id_in(&guest.sandbox);
        let call = new();
        call.log.start(&id, command);
        request
            .headers_mut()
            .insert(results::ID_HEADER, HeaderValue::try_from(&id).map_err(Error::internal)?);
        Ok(Some(Self { started: Some((id, process.envs)), ..call }))
    }

    /// Passes the guest's reply on, without the results in its last frame.
    pub(super) fn follow(self, reply: Body) -> Body {
        let state = Some((self, reply.into_data_stream(), Decoder::default()));
        Body::from_stream(stream::try_unfold(state, async |state| {
            let Some((mut call, mut chunks, mut decoder)) = state else { return Ok::<_, axum::Error>(None) };
            loop {
                match decoder.take_encoded().map_err(axum::Error::new)? {
                    Some(Frame::Message(frame)) => {
                        call.last = frame.clone();
                        return Ok(Some((frame, Some((call, chunks, decoder)))));
                    }
                    Some(Frame::End(end)) => return Ok(Some((call.finish(end), None))),
                    None => match chunks.next().await {
                        Some(Ok(chunk)) => decoder.feed(&chunk),
                        Some(Err(error)) => {
                            return Ok(Some((call.ending_of_sandbox().await.ok_or(error)?, None)));
                        }
                        None => return Ok(None),
                    },
                }
            }
        }))
    }

    /// The last frame for a call that has broken because its sandbox has ended. Older SDKs cannot find that out by themselves.
    async fn ending_of_sandbox(&self) -> Option<Bytes> {
        let Err(ended @ aenv_sandbox::Error::Ended(..)) = self.sandboxes.get(&self.sandbox).await else {
            return None;
        };
        let error = Some(connect::Error { code: Code::Unavailable, message: ended.to_string() });
        Some(Frame::<()>::End(End { error, results: None }).encode())
    }

    fn finish(self, End { error, results }: End) -> Bytes {
        match (&self.started, results, &error) {
            (Some((id, _)), None, Some(error)) if error.code == Code::DeadlineExceeded => {
                self.log.finish(id, None, Some(Ending { timed_out: true, ..Ending::default() }));
            }
            (Some((id, _)), None, None) => self.log.finish(id, None, ending_in(&self.last)),
            (Some((id, variables)), None, Some(error)) => self.log.refuse(id, &error.message, variables),
            (Some((id, _)), results, _) => self.log.finish(id, results, None),
            (None, results, _) => self.log.add(results.unwrap_or_default()),
        }
        Frame::<()>::End(End { error, results: None }).encode()
    }
}

fn ending_in(frame: &[u8]) -> Option<Ending> {
    let mut decoder = Decoder::default();
    decoder.feed(frame);
    let Frame::Message(Report { event: Event::End(exit) }) = decoder.take().ok()?? else { return None };
    Some(exit.into())
}

/// RPCs name their user as `Authorization: Basic base64("name:")`.
fn user_of(headers: &HeaderMap) -> Option<String> {
    let pair =
        BASE64_STANDARD.decode(headers.get(AUTHORIZATION)?.as_bytes().strip_prefix(b"Basic ")?).ok()?;
    Some(String::from_utf8(pair).ok()?.rsplit_once(':')?.0.into())
}
