//! The function that a caller has asked to be told of calls and errors.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, PoisonError, RwLock};
use std::time::{Instant, SystemTime};

#[derive(Clone, Copy)]
pub enum Severity {
    Error = 1,
    Info = 3,
}

/// `cudnnDebug_t`. The version, handle, stream and device are left 0.
#[derive(Default)]
#[repr(C)]
pub struct Circumstances {
    version: c_uint,
    status: c_int,
    seconds: c_uint,
    microseconds: c_uint,
    seconds_since_start: c_uint,
    handle: usize,
    stream: usize,
    process: u64,
    thread: u64,
    device: c_int,
    reserved: [c_int; 15],
}

pub type Callback = unsafe extern "C" fn(c_int, *mut c_void, *const Circumstances, *const c_char);

#[derive(Clone, Copy)]
pub struct Listener {
    /// A bit for each severity.
    pub mask: c_uint,
    pub data: usize,
    pub function: Option<Callback>,
}

static LISTENER: RwLock<Listener> = RwLock::new(Listener { mask: 0, data: 0, function: None });
/// The listener's mask, which every call looks at.
static MASK: AtomicU32 = AtomicU32::new(0);
static START: LazyLock<Instant> = LazyLock::new(Instant::now);

pub fn set(listener: Listener) {
    LazyLock::force(&START);
    let mut held = LISTENER.write().unwrap_or_else(PoisonError::into_inner);
    *held = listener;
    MASK.store(listener.mask, Relaxed);
}

pub fn get() -> Listener {
    *LISTENER.read().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
pub fn tell(severity: Severity, status: c_int, message: impl FnOnce() -> String) {
    if MASK.load(Relaxed) & (1 << severity as u32) != 0 {
        call(severity, status, message());
    }
}

#[cold]
fn call(severity: Severity, status: c_int, message: String) {
    static THREADS: AtomicU64 = AtomicU64::new(1);
    thread_local! {
        static THREAD: u64 = THREADS.fetch_add(1, Relaxed);
        /// The callback may call the library, and is not told of that.
        static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
    }
    let Listener { data, function: Some(function), .. } = get() else { return };
    if IS_INSIDE.replace(true) {
        return;
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let circumstances = Circumstances {
        status,
        seconds: now.as_secs() as c_uint,
        microseconds: now.subsec_micros(),
        seconds_since_start: START.elapsed().as_secs() as c_uint,
        process: std::process::id().into(),
        thread: THREAD.with(|&thread| thread),
        ..Circumstances::default()
    };
    // Each line ends with a 0, and the message with another.
    let (lines, data) = (message.replace('\n', "\0") + "\0\0", std::ptr::with_exposed_provenance_mut(data));
    // SAFETY: the caller gave a function of this type, and both pointers outlive the call.
    unsafe { function(severity as c_int, data, &circumstances, lines.as_ptr().cast()) };
    IS_INSIDE.set(false);
}
