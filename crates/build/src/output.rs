//! A command's output, as lines for a log.

use std::collections::VecDeque;

use aenv_guest_protocol::process::{Blob, Output};
use anyhow::{Result, anyhow};

const MAX_BYTES: usize = 1 << 20;
/// Each line counts for this much more than its text, so that empty lines reach the limit too.
const LINE_COST: usize = 32;
const MAX_LINE: usize = 4096;
const LINES_IN_FAILURE: usize = 20;

pub(crate) struct Transcript<'a> {
    say: &'a (dyn Fn(String) + Sync),
    /// The unfinished lines of standard output and standard error.
    partial: [Vec<u8>; 2],
    bytes: usize,
    last_lines: VecDeque<String>,
}

impl<'a> Transcript<'a> {
    pub(crate) fn new(say: &'a (dyn Fn(String) + Sync)) -> Self {
        Self { say, partial: Default::default(), bytes: 0, last_lines: VecDeque::new() }
    }

    pub(crate) fn add(&mut self, output: Output) {
        let (stream, Blob(bytes)) = match output {
            Output::Stdout(blob) | Output::Pty(blob) => (0, blob),
            Output::Stderr(blob) => (1, blob),
        };
        for byte in bytes {
            let starts_character = byte & 0xC0 != 0x80;
            if byte == b'\n' || self.partial[stream].len() >= MAX_LINE - usize::from(starts_character) * 4 {
                self.end_line(stream);
            }
            self.partial[stream].extend((byte != b'\n').then_some(byte));
        }
    }

    /// Logs a line of the server's own, after all of the command's output so far.
    pub(crate) fn line(&mut self, text: String) {
        self.end_lines();
        (self.say)(text);
    }

    /// Ends the transcript. An error gets the last lines of output, even if the log had no room for them.
    pub(crate) fn conclude<T>(mut self, outcome: Result<T>) -> Result<T> {
        self.end_lines();
        match Vec::from(self.last_lines).join("\n") {
            tail if tail.is_empty() => outcome,
            tail => outcome.map_err(|error| anyhow!("{error:#}. Its last output:\n{tail}")),
        }
    }

    fn end_lines(&mut self) {
        for stream in 0..self.partial.len() {
            if !self.partial[stream].is_empty() {
                self.end_line(stream);
            }
        }
    }

    fn end_line(&mut self, stream: usize) {
        let bytes = std::mem::take(&mut self.partial[stream]);
        let text = String::from_utf8_lossy(&bytes);
        // A progress bar redraws itself with carriage returns. Only its last state is kept, as on a terminal.
        let line = text.trim_end_matches('\r').rsplit('\r').next().unwrap_or_default().to_owned();
        let had_room = self.bytes <= MAX_BYTES;
        self.bytes += line.len() + LINE_COST;
        if self.bytes <= MAX_BYTES {
            (self.say)(line.clone());
        } else if had_room {
            (self.say)("(the log keeps only the first 1 MiB of a step's output)".into());
        }
        self.last_lines.push_back(line);
        if self.last_lines.len() > LINES_IN_FAILURE {
            self.last_lines.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    /// The log, and the message of a failure.
    fn transcribe(outputs: impl IntoIterator<Item = Output>) -> (Vec<String>, String) {
        let lines = Mutex::new(Vec::new());
        let say = |line| lines.lock().unwrap().push(line);
        let mut transcript = Transcript::new(&say);
        outputs.into_iter().for_each(|output| transcript.add(output));
        let failure = transcript.conclude::<()>(Err(anyhow!("failed"))).unwrap_err();
        (lines.into_inner().unwrap(), failure.to_string())
    }

    fn stdout(bytes: impl Into<bytes::Bytes>) -> Output {
        Output::Stdout(Blob(bytes.into()))
    }

    #[test]
    fn lines_stay_whole_across_chunks_and_streams() {
        let warning = Output::Stderr(Blob("1%\r99%\r\n".into()));
        let (lines, _) = transcribe([stdout(&b"caf\xC3"[..]), warning, stdout(&b"\xA9\n\nend"[..])]);
        assert_eq!(lines, ["99%", "café", "", "end"]);
    }

    #[test]
    fn an_endless_line_is_broken_between_characters() {
        let text = "€".repeat(5000);
        let (lines, _) = transcribe([stdout(text.clone())]);
        assert!(lines.iter().all(|line| line.len() <= MAX_LINE));
        assert_eq!(lines.concat(), text);
    }

    #[test]
    fn a_failure_shows_the_end_of_what_the_log_cut_off() {
        let (lines, failure) = transcribe([stdout("\n".repeat(100_000)), stdout("the cause")]);
        assert_eq!(lines.len(), MAX_BYTES / LINE_COST + 1);
        assert!(failure.ends_with("\nthe cause"));
    }
}
