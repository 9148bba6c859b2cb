//! Progress bars, on standard error if that is a terminal. Each disappears when it is dropped.

use std::io;
use std::time::Duration;

use aenv_guest_protocol::archive::Chunks;
use futures_util::{StreamExt, TryStreamExt};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::Response;
use tokio_util::io::{StreamReader, SyncIoBridge};

const BYTES: &str = "{spinner} {msg} {bytes} {bytes_per_sec}";
const BYTES_OF_TOTAL: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}";

pub(super) fn spinner(message: &str) -> ProgressBar {
    show(message, None, "{spinner} {msg} {elapsed}")
}

pub(super) async fn during<T>(message: &str, work: impl Future<Output = T>) -> T {
    let _spinner = spinner(message);
    work.await
}

pub(super) fn bytes(message: &str, total: Option<u64>) -> ProgressBar {
    show(message, total, if total.is_some() { BYTES_OF_TOTAL } else { BYTES })
}

/// Turns a spinner into a bar that counts bytes.
pub(super) fn switch_to_bytes(bar: &ProgressBar) {
    bar.set_style(style(BYTES_OF_TOTAL));
    bar.set_length(0);
}

pub(super) fn count(message: &str, total: usize) -> ProgressBar {
    show(message, Some(total as u64), "{msg} {wide_bar} {pos}/{len} {eta}")
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates here are well formed")
}

/// Advances `bar` as the chunks pass.
pub(super) fn counted(chunks: Chunks, bar: &ProgressBar) -> Chunks {
    let bar = bar.downgrade();
    chunks.inspect_ok(move |chunk| bar.upgrade().iter().for_each(|bar| bar.inc(chunk.len() as u64))).boxed()
}

/// Lets a thread that may block read a response's body. `broken` is the error if the body breaks off.
pub(super) fn reader(response: Response, bar: &ProgressBar, broken: &'static str) -> impl io::Read + use<> {
    let chunks = response.bytes_stream().map_err(move |_| io::Error::other(broken));
    SyncIoBridge::new(StreamReader::new(counted(chunks.boxed(), bar)))
}

fn show(message: &str, total: Option<u64>, template: &str) -> ProgressBar {
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style(template));
    let bar = bar.with_message(message.to_owned()).with_finish(ProgressFinish::AndClear);
    bar.tick();
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}
