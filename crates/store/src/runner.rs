//! Network clients are asynchronous, and those who read layers are threads that wait.

use std::io;
use std::sync::{Mutex, mpsc};

use aenv_sync::lock;
use tokio::runtime::{Builder, Runtime};

/// A runtime of its own, so that it works from any thread, even one of another runtime.
pub struct Runner(Option<Runtime>);

impl Runner {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Some(
            Builder::new_multi_thread().worker_threads(2).thread_name("remote").enable_all().build()?,
        )))
    }

    pub fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> io::Result<T> {
        self.start(work)()
    }

    /// Returns a function that waits for the outcome.
    pub(crate) fn start<T: Send + 'static, F: Future<Output = io::Result<T>> + Send + 'static>(
        &self,
        work: F,
    ) -> Box<dyn FnOnce() -> io::Result<T>> {
        let (sender, outcome) = mpsc::channel();
        self.0.as_ref().expect("only a drop takes it").spawn(async move { sender.send(work.await) });
        Box::new(move || outcome.recv().map_err(io::Error::other)?)
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// HTTP clients need this before they are built.
pub fn install_tls() {
    // An error means that it is installed already.
    let _ = tls_provider().install_default();
}

pub fn tls_provider() -> rustls::crypto::CryptoProvider {
    #[allow(deprecated, reason = "the alternative, aws-lc, adds minutes of C to every cold build")]
    rustls::crypto::ring::default_provider()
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
