//! Symbols, versions, handles, messages and the log.

use std::ffi::{CStr, c_char};

use crate::client::*;

#[test]
fn every_symbol_of_cudnn_9_is_exported() {
    let names: Vec<_> = include_str!("symbols.txt").split_whitespace().collect();
    // SAFETY: nothing is called.
    let missing: Vec<_> = names.iter().filter(|&&name| unsafe { LIBRARY.get::<usize>(name) }.is_err()).collect();
    assert_eq!((names.len(), missing), (220, vec![]));
}

#[test]
fn the_other_functions_say_that_they_are_not_implemented() {
    let mut place = 7usize;
    refuse!(NOT_SUPPORTED, "cudnnBackendCreateDescriptor", BackendCreateDescriptor(0, &raw mut place));
    refuse!(NOT_SUPPORTED, "does not implement", CreateRNNDescriptor(&raw mut place));
    assert_eq!(place, 7);
}

#[test]
fn versions_agree() {
    let [major, minor, patch] = [0, 1, 2].map(|property| ask!(GetProperty(property) -> i32));
    assert_eq!((major, minor), (9, 19));
    assert_eq!(raw!(GetVersion() -> usize), 91_900 + patch as usize);
    assert_eq!((raw!(GetCudartVersion() -> usize), raw!(GetMaxDeviceVersion() -> usize)), (13_000, 1210));
    call!(GraphVersionCheck());
    call!(OpsVersionCheck());
    call!(CnnVersionCheck());
    call!(AdvVersionCheck());
}

#[test]
fn statuses_have_names() {
    let name = |status: i32| {
        let text = raw!(GetErrorString(status) -> *const c_char);
        // SAFETY: the strings are static.
        unsafe { CStr::from_ptr(text) }
    };
    let names = [c"CUDNN_STATUS_SUCCESS", c"CUDNN_STATUS_BAD_PARAM", c"CUDNN_UNKNOWN_STATUS"];
    assert_eq!([0, 2000, -1].map(name), names);
}

#[test]
fn the_last_error_is_cut_to_fit_and_read_once_by_its_own_thread() {
    assert_eq!(raw!(GetProperty(9, NULL) -> i32), BAD_PARAM);
    assert_eq!(std::thread::spawn(last_error).join().unwrap(), "");
    let mut message = [b'#'; 10];
    raw!(GetLastErrorString(message.as_mut_ptr(), 9usize) -> ());
    assert_eq!((&message, last_error().as_str()), (b"cudnnGet\0#", ""));
}

#[test]
fn a_handle_remembers_its_stream() {
    on_each_device(|handle| {
        assert_eq!(ask!(GetStream(handle) -> usize), 0);
        call!(SetStream(handle, 0x1230usize));
        assert_eq!(ask!(GetStream(handle) -> usize), 0x1230);
        let mut status = -1;
        call!(QueryRuntimeError(handle, &raw mut status, 2, NULL));
        assert_eq!(status, 0);
    });
    refuse!(BAD_PARAM, "the handle is null", SetStream(NULL, NULL));
}

#[test]
fn an_unknown_device_is_named() {
    assert_eq!(try_open("abacus"), (BAD_PARAM, NULL));
    assert!(last_error().contains("abacus"));
}

#[test]
fn the_log_shows_each_call_and_why_engines_declined() {
    let log = alone(&[("KERNITE_LOG", "1")], || {
        let (handle, x, w, y) = (open("cpu"), tensor(&[1, 1, 5, 5]), filter([1, 1, 3, 3]), tensor(&[1, 1, 2, 2]));
        let (conv, ones, mut out) = (convolution(0, 2), [1.0f32; 25], [0.0f32; 4]);
        for _ in 0..2 {
            call!(ConvolutionForward(handle, ONE, x, &ones, w, &ones, conv, 0, NULL, 0usize, ZERO, y, &raw mut out));
        }
        refuse!(BAD_PARAM, "null", ScaleTensor(handle, y, NULL, ONE));
    });
    let Some(log) = log else { return };
    assert_eq!(log.matches("kernite: conv forward").count(), 2, "{log}");
    for words in ["x f32[1, 1, 5, 5]", "on cpu", "declines: ", "cudnnScaleTensor: y is null"] {
        assert!(log.contains(words), "no {words:?} in {log}");
    }
}
