//! The entry point's output over all of its runs, in a file on the disk.
//!
//! The file is a series of records: a time in nanoseconds, a channel and a length, and then whole lines. A line that is
//! too long, or that a run leaves unfinished, ends a record without a newline.

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_guest_protocol::container::Logs;
use aenv_guest_protocol::frames::{self, END, STDERR, STDOUT};
use aenv_sync::blocking;
use axum::body::Bytes;
use futures_util::{Stream, StreamExt, stream};
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::streams::Reader;
use crate::os::since_epoch;

const FILE: &str = "log";
const HEADER: usize = 13;
/// The same as Docker's.
const MAX_LINE: usize = 16 << 10;
/// This holds the largest record.
const READ_SIZE: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Log(watch::Sender<State>);

#[derive(Default)]
struct State {
    is_recording: bool,
    /// Output has been dropped, because the disk was full.
    has_gap: bool,
}

impl Log {
    /// Adds all that `output` gives to the log in `directory`. The task ends when the run has.
    pub(super) fn record(&self, directory: Option<PathBuf>, output: Reader) -> JoinHandle<()> {
        let state = self.0.clone();
        state.send_modify(|state| state.is_recording = true);
        tokio::spawn(async move {
            let write = async |channel, lines: Vec<u8>| {
                let Some(directory) = directory.clone().filter(|_| !lines.is_empty()) else { return };
                let outcome = blocking(move || append(&directory, channel, &lines)).await;
                state.send_modify(|state| state.has_gap |= outcome.is_err());
            };
            let mut unfinished = [Vec::new(), Vec::new()];
            while let Some((channel, bytes)) = output.next().await {
                let pending = &mut unfinished[usize::from(channel == STDERR)];
                pending.extend_from_slice(&bytes);
                let whole = pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
                let end = if pending.len() - whole >= MAX_LINE { pending.len() } else { whole };
                write(channel, pending.drain(..end).collect()).await;
            }
            for (channel, rest) in [STDOUT, STDERR].into_iter().zip(unfinished) {
                write(channel, rest).await;
            }
            state.send_modify(|state| state.is_recording = false);
        })
    }

    /// Returns once no one is reading the log.
    pub(super) async fn until_unread(&self) {
        self.0.closed().await;
    }

    /// Returns frames. A log that has a gap ends in an error, so that nobody takes it for all of the output.
    pub(super) fn read(
        &self,
        directory: &Path,
        request: Logs,
    ) -> impl Stream<Item = io::Result<Bytes>> + use<> {
        let cursor = Cursor { path: directory.join(FILE), offset: 0, lines_to_skip: None, request };
        let frames = stream::try_unfold((cursor, self.0.subscribe()), async |(mut cursor, mut state)| {
            loop {
                let State { is_recording, has_gap } = *state.borrow_and_update();
                let frames;
                (frames, cursor) = blocking(move || cursor.next().map(|frames| (frames, cursor))).await?;
                match frames {
                    Some(frames) => return Ok(Some((frames.into(), (cursor, state)))),
                    None if has_gap => return Err(io::Error::from(ErrorKind::StorageFull)),
                    None if is_recording && cursor.request.follow => drop(state.changed().await),
                    None => return Ok(None),
                }
            }
        });
        frames.chain(stream::iter([Ok(frames::encode(END, &[]))]))
    }
}

fn append(directory: &Path, channel: u8, lines: &[u8]) -> io::Result<()> {
    let time = u64::try_from(since_epoch().as_nanos()).unwrap_or(0).to_be_bytes();
    let length = u32::try_from(lines.len()).map_err(io::Error::other)?.to_be_bytes();
    std::fs::create_dir_all(directory)?;
    let file =
        std::fs::File::options().write(true).create(true).truncate(false).open(directory.join(FILE))?;
    let end = file.metadata()?.len();
    file.write_all_at(&[&time[..], &[channel], &length, lines].concat(), end)
        .inspect_err(|_| drop(file.set_len(end)))
}

struct Cursor {
    path: PathBuf,
    offset: u64,
    /// This is worked out at the first read.
    lines_to_skip: Option<u64>,
    request: Logs,
}

impl Cursor {
    /// The frames of the next records. At the end of the file there are none.
    fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Logs { since, until, has_timestamps, tail, .. } = self.request;
        let mut lines_to_skip = match (self.lines_to_skip, tail) {
            (None, Some(tail)) => count_lines(&self.path)?.saturating_sub(tail),
            (known, _) => known.unwrap_or(0),
        };
        let mut output = Vec::new();
        let read = read_lines(&self.path, self.offset, |time, channel, line| {
            if lines_to_skip > 0 {
                lines_to_skip -= 1;
            } else if time >= since && until.is_none_or(|until| time <= until) {
                let stamp = has_timestamps.then(|| format!("{:.9} ", Timestamp::UNIX_EPOCH + time));
                output
                    .extend(frames::encode(channel, &[stamp.unwrap_or_default().as_bytes(), line].concat()));
            }
        })?;
        self.lines_to_skip = Some(lines_to_skip);
        self.offset += read;
        Ok((read > 0).then_some(output))
    }
}

fn count_lines(path: &Path) -> io::Result<u64> {
    let (mut offset, mut count) = (0, 0);
    while let read @ 1.. = read_lines(path, offset, |_, _, _| count += 1)? {
        offset += read;
    }
    Ok(count)
}

/// Shows `visit` the lines of some whole records from `offset` on, and returns the size of those records.
fn read_lines(path: &Path, offset: u64, mut visit: impl FnMut(Duration, u8, &[u8])) -> io::Result<u64> {
    let mut buffer = vec![0; READ_SIZE];
    let length = match std::fs::File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => 0,
        file => file?.read_at(&mut buffer, offset)?,
    };
    let mut rest = &buffer[..length];
    while let Some((&[time @ .., channel, a, b, c, d], body)) = rest.split_first_chunk::<HEADER>()
        && let Some((lines, after)) = body.split_at_checked(u32::from_be_bytes([a, b, c, d]) as usize)
    {
        let time = Duration::from_nanos(u64::from_be_bytes(time));
        lines.split_inclusive(|byte| *byte == b'\n').for_each(|line| visit(time, channel, line));
        rest = after;
    }
    Ok((length - rest.len()) as u64)
}
