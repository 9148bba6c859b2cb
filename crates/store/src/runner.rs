//! Runs asynchronous network clients for the blocking threads that read layers.

use std::io;
use std::sync::{Mutex, mpsc};

use aenv_sync::lock;
use tokio::runtime::{Builder, Runtime};

/// A private Tokio runtime. It can be used and dropped on any thread, even one of another runtime.
pub struct Runner(Option<Runtime>);

impl Runner {
    pub fn new() -> io::Result<Self> {
        Self::build(Builder::new_multi_thread().worker_threads(2).thread_name("remote").enable_all())
    }

    pub fn build(builder: &mut Builder) -> io::Result<Self> {
        Ok(Self(Some(builder.build()?)))
    }

    pub fn runtime(&self) -> &Runtime {
        self.0.as_ref().expect("only a drop takes it")
    }

    pub fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> io::Result<T> {
        self.start(work)()
    }

    /// Starts `work`, and returns a function that waits for its result.
    pub(crate) fn start<T: Send + 'static>(
        &self,
        work: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> Box<dyn FnOnce() -> io::Result<T>> {
        let (sender, outcome) = mpsc::channel();
        self.runtime().spawn(async move { sender.send(work.await) });
        Box::new(move || outcome.recv().map_err(io::Error::other)?)
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// Does `work` on each item with up to `width` threads, and stops at the first failure.
pub fn in_parallel<T>(
    items: impl IntoIterator<Item = T, IntoIter: Send>,
    width: usize,
    work: impl Fn(T) -> io::Result<()> + Sync,
) -> io::Result<()> {
    let items = items.into_iter();
    let width = items.size_hint().1.map_or(width, |count| count.min(width));
    let queue = Mutex::new(Some(items));
    let next = || lock(&queue).as_mut()?.next();
    let drain = || std::iter::from_fn(next).try_for_each(&work).inspect_err(|_| *lock(&queue) = None);
    std::thread::scope(|scope| {
        let helpers: Vec<_> = (1..width).map(|_| scope.spawn(drain)).collect();
        drain().and(helpers.into_iter().try_for_each(|helper| helper.join().expect("no work panics")))
    })
}
