//! A card's primary context, and making it current around a call.

use std::ffi::c_int;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use super::api::{Api, CAPTURE_RELAXED, Handle, call};
use crate::Result;

/// Retained for the life of the process.
#[derive(Clone, Copy)]
pub(super) struct Context {
    pub api: &'static Api,
    handle: usize,
}

pub(super) fn handle(address: usize) -> Handle {
    with_exposed_provenance_mut(address)
}

impl Context {
    pub fn retain(api: &'static Api, device: c_int) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the pointer is valid.
        unsafe { call!(api, cuDevicePrimaryCtxRetain(&mut handle, device))? };
        Ok(Self { api, handle: handle.expose_provenance() })
    }

    /// Runs `action` in this context, and leaves the thread in the one that it had.
    pub fn enter<T>(self, action: impl FnOnce(&'static Api) -> Result<T>) -> Result<T> {
        let (api, mut previous) = (self.api, null_mut());
        // SAFETY: the pointer is valid.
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
            // SAFETY: the pointer is valid.
            let mut exchange = || unsafe { call!(api, cuThreadExchangeStreamCaptureMode(&mut mode)) };
            exchange()?;
            let result = action(api);
            exchange().and(result)
        })
    }
}
