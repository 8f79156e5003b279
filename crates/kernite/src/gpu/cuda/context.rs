//! A card's primary context, and making it current around a call.

use std::ffi::c_int;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{Mutex, PoisonError};

use super::api::{Api, CAPTURE_RELAXED, Handle, call};
use crate::error::{Result, ensure};

/// The handle and the card of each context that was retained. The driver no longer tells the card after a reset.
static RETAINED: Mutex<Vec<(usize, c_int)>> = Mutex::new(Vec::new());

/// Retained for the life of the process. `cudaDeviceReset` ends it, with all its memory, streams and kernels.
#[derive(Clone, Copy)]
pub(super) struct Context {
    api: &'static Api,
    handle: usize,
    /// The context that follows a reset has the same handle, but another of these.
    id: u64,
}

pub(super) fn handle(address: usize) -> Handle {
    with_exposed_provenance_mut(address)
}

/// The card of the calling thread's context, or the first if it has none.
pub(super) fn current_card(api: &Api) -> Result<c_int> {
    let (mut context, mut card) = (null_mut(), 0);
    // SAFETY: the pointer is to a local.
    unsafe { call!(api, cuCtxGetCurrent(&mut context))? };
    let retained = RETAINED.lock().unwrap_or_else(PoisonError::into_inner);
    match retained.iter().find(|&&(handle, _)| handle == context.addr()) {
        Some(&(_, card)) => Ok(card),
        // A query without a context would be an error in a sanitizer's report.
        None if context.is_null() => Ok(0),
        // SAFETY: the pointer is to a local.
        None => Ok(unsafe { call!(api, cuCtxGetDevice(&mut card)) }.map_or(0, |()| card)),
    }
}

impl Context {
    pub fn retain(api: &'static Api, card: c_int) -> Result<Self> {
        let (mut handle, mut id) = (null_mut(), 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(api, cuDevicePrimaryCtxRetain(&mut handle, card))?;
            call!(api, cuCtxGetId(handle, &mut id))?;
        }
        RETAINED.lock().unwrap_or_else(PoisonError::into_inner).push((handle.addr(), card));
        Ok(Self { api, handle: handle.expose_provenance(), id })
    }

    pub fn was_reset(self) -> bool {
        let mut id = 0;
        // SAFETY: the handle of a primary context outlives a reset, and the pointer is to a local.
        unsafe { (self.api.cuCtxGetId)(handle(self.handle), &mut id) != 0 || id != self.id }
    }

    /// Runs `action` in this context, and leaves the thread in the one that it had.
    ///
    /// It fails after a reset, so `action` may take as live whatever was made in the context and not destroyed.
    pub fn enter<T>(self, action: impl FnOnce(&'static Api) -> Result<T>) -> Result<T> {
        ensure!(Driver: !self.was_reset(), "the card was reset or has failed; open the device or make a handle again");
        let (api, mut previous) = (self.api, null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { call!(api, cuCtxGetCurrent(&mut previous))? };
        if previous.addr() == self.handle {
            return action(api);
        }
        // SAFETY: the context is retained.
        unsafe { call!(api, cuCtxSetCurrent(handle(self.handle)))? };
        let result = action(api);
        // SAFETY: this is the thread's own context, or null for none.
        unsafe { call!(api, cuCtxSetCurrent(previous))? };
        result
    }

    /// As `enter`, for allocating and loading, which would otherwise break a graph that the caller is capturing.
    pub fn enter_relaxed<T>(self, action: impl FnOnce(&'static Api) -> Result<T>) -> Result<T> {
        self.enter(|api| {
            let mut mode = CAPTURE_RELAXED;
            // SAFETY: the pointer is to a local.
            let mut exchange = || unsafe { call!(api, cuThreadExchangeStreamCaptureMode(&mut mode)) };
            exchange()?;
            let result = action(api);
            exchange().and(result)
        })
    }
}
