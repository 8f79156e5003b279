//! Symbols, versions, handles, messages and the log.

use std::ffi::{CStr, c_char};

use crate::client::*;

#[test]
fn every_symbol_of_cudnn_9_is_exported() {
    let names: Vec<_> = include_str!("symbols.txt").split_whitespace().collect();
    // SAFETY: nothing is called.
    let missing: Vec<_> = names.iter().filter(|&&name| unsafe { LIBRARY.get::<usize>(name) }.is_err()).collect();
    assert_eq!((names.len(), missing), (243, vec![]));
}

#[test]
fn the_other_functions_say_that_they_are_not_implemented() {
    let mut place = 7usize;
    refuse!(NOT_SUPPORTED, "cudnnCreateFusedOpsPlan", CreateFusedOpsPlan(&raw mut place, 0));
    refuse!(NOT_SUPPORTED, "does not implement", CreateAttnDescriptor(&raw mut place));
    assert_eq!(place, 7);
}

#[test]
fn versions_agree() {
    let [major, minor, patch] = [0, 1, 2].map(|property| ask!(GetProperty(property) -> i32));
    assert_eq!((major, minor), (9, 29));
    assert_eq!(raw!(GetVersion() -> usize), 92_900 + patch as usize);
    assert_eq!((raw!(GetCudartVersion() -> usize), raw!(GetMaxDeviceVersion() -> usize)), (13_000, 1210));
    call!(GraphVersionCheck());
    call!(OpsVersionCheck());
    call!(CnnVersionCheck());
    call!(AdvVersionCheck());
}

#[test]
fn the_version_can_be_set() {
    let logs = ["9.31.2", "ten"].map(|version| {
        alone(&[("KERNITE_CUDNN_VERSION", version)], || {
            let (number, (status, _)) = (raw!(GetVersion() -> usize), try_open("cpu"));
            eprintln!("{number} {status} {}", last_error());
            assert!(status != 0 || ask!(GetProperty(1) -> i32) == 31);
        })
    });
    let [Some(good), Some(bad)] = logs else { return };
    assert!(good.contains("93102 0"), "{good}");
    assert!(bad.contains("92900 1001 cudnnCreate: KERNITE_CUDNN_VERSION says \"ten\""), "{bad}");
}

#[test]
fn a_file_beside_the_library_sets_its_version() {
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("libcudnn.so.9");
    std::fs::copy(library_path(), &copy).unwrap();
    std::fs::write(folder.path().join("kernite-cudnn-version"), "9.33\r\n").unwrap();
    // SAFETY: it is this crate's own library, and the function takes nothing.
    let version = unsafe {
        libloading::Library::new(copy).unwrap().get::<extern "C" fn() -> usize>("cudnnGetVersion").unwrap()()
    };
    assert_eq!(version, 93_300);
}

#[test]
fn the_callback_is_told_of_the_severities_in_its_mask() {
    extern "C" fn listen(severity: i32, heard: *mut Vec<String>, circumstances: *const [i32; 2], lines: *const c_char) {
        // SAFETY: the list is the test's own, and the others are valid during the call.
        unsafe { (*heard).push(format!("{severity} {} {:?}", (*circumstances)[1], CStr::from_ptr(lines))) };
        assert_eq!(raw!(GetProperty(8, NULL) -> i32), BAD_PARAM);
    }
    alone(&[], || {
        let (mut heard, mut set) = (Vec::<String>::new(), (0u32, NULL, NULL));
        for mask in [2u32, 8, 0] {
            call!(SetCallback(mask, &raw mut heard, listen as *const ()));
            assert_eq!(raw!(SetStream(NULL, NULL) -> i32), BAD_PARAM);
        }
        assert_eq!(heard, [r#"1 2000 "cudnnSetStream: the handle is null""#, r#"3 0 "cudnnSetStream is called""#]);
        call!(GetCallback(&raw mut set.0, &raw mut set.1, &raw mut set.2));
        assert_eq!(set, (0, (&raw mut heard).addr(), (listen as *const ()).addr()));
    });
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
