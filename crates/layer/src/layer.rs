//! One sealed layer.

use std::io;
use std::sync::Arc;

use crate::extent::Extent;
use crate::{Source, lsmt, zfile};

pub struct Layer {
    /// The LSMT file, inside whatever wrappers the blob had.
    pub(crate) file: Arc<dyn Source>,
    pub(crate) extents: Vec<Extent>,
    pub(crate) disk_size: u64,
}

impl Layer {
    /// Opens a blob of the form tar(ZFile(LSMT)), where both wrappers are optional.
    pub fn open(blob: impl Source + 'static) -> io::Result<Self> {
        Self::of(zfile::unwrap(Arc::new(blob))?.file)
    }

    /// Opens a bare LSMT file.
    pub fn of(file: Arc<dyn Source>) -> io::Result<Self> {
        let (extents, disk_size) = lsmt::read_index(&*file)?;
        Ok(Self { file, extents, disk_size })
    }

    pub fn disk_size(&self) -> u64 {
        self.disk_size
    }

    /// The layer as a bare LSMT file.
    pub fn file(&self) -> &dyn Source {
        &*self.file
    }
}
