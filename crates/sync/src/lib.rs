//! Small tools for tasks and threads.

mod fair;
mod in_use;

use std::sync::{Mutex, MutexGuard};

pub use fair::{FairPermit, FairSemaphore};
pub use in_use::InUse;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no thread panics while it holds a lock")
}

/// Runs `work` on a thread that may block. A panic in it becomes an error.
pub async fn blocking<T, E>(work: impl FnOnce() -> Result<T, E> + Send + 'static) -> Result<T, E>
where
    T: Send + 'static,
    E: From<std::io::Error> + Send + 'static,
{
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::from)?
}
