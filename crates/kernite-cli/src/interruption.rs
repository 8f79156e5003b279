//! Ctrl-C and SIGTERM: they end the process at once, until there is work to save.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

pub struct Interruption {
    is_fatal: Arc<AtomicBool>,
    has_come: Arc<AtomicBool>,
}

impl Interruption {
    /// Call this before opening any device. An OpenCL driver's LLVM adds a handler that hands the signal back to
    /// whichever came before it, and that would otherwise be the default, which kills.
    pub fn watch() -> io::Result<Self> {
        let (is_fatal, has_come) = (Arc::new(AtomicBool::new(true)), Arc::new(AtomicBool::new(false)));
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, is_fatal.clone())?;
            flag::register(signal, has_come.clone())?;
        }
        Ok(Self { is_fatal, has_come })
    }

    /// From now on a signal is only noted.
    pub fn defer(&self) {
        self.is_fatal.store(false, Ordering::SeqCst);
    }

    pub fn has_come(&self) -> bool {
        self.has_come.load(Ordering::Relaxed)
    }
}
