//! Loading the library and calling it. The types of a call's arguments give the function its signature.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use kernite::DeviceKind;
use libloading::Library;

/// A handle or a descriptor.
pub type Opaque = usize;

pub const NULL: Opaque = 0;
pub const ONE: &f32 = &1.0;
pub const ZERO: &f32 = &0.0;
pub const BAD_PARAM: i32 = 2000;
pub const NOT_SUPPORTED: i32 = 3000;
pub const NCHW: i32 = 0;
pub const NHWC: i32 = 1;
pub const FLOAT: i32 = 0;
pub const DOUBLE: i32 = 1;
pub const HALF: i32 = 2;
pub const RELU: i32 = 1;
pub const FMA_MATH: i32 = 3;

pub static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    choose_device("cpu");
    // SAFETY: it is this crate's own library.
    unsafe { Library::new(library_path()) }.unwrap()
});

pub fn library_path() -> std::path::PathBuf {
    std::env::current_exe().unwrap().with_file_name(format!("{DLL_PREFIX}cudnn{DLL_SUFFIX}"))
}

fn choose_device(name: &str) {
    // SAFETY: only the first call adds the variable, before any device is open. Later ones swap one pointer.
    unsafe { std::env::set_var("KERNITE_DEVICE", name) }
}

macro_rules! infer {
    ($argument:expr) => {
        _
    };
}

/// What `cudnnName(..)` returns.
macro_rules! raw {
    ($name:ident($($argument:expr),* $(,)?) -> $result:ty) => {{
        let name = concat!("cudnn", stringify!($name));
        // SAFETY: each test passes what cuDNN declares.
        let function = unsafe { $crate::client::LIBRARY.get::<extern "C" fn($(infer!($argument)),*) -> $result>(name) };
        function.unwrap()($($argument),*)
    }};
}

/// Makes a call that must succeed.
macro_rules! call {
    ($name:ident $arguments:tt) => {
        assert_eq!(raw!($name $arguments -> i32), 0, "{}", $crate::client::last_error())
    };
}

/// Makes a call that must fail with `status`, and with `words` in its message.
macro_rules! refuse {
    ($status:expr, $words:expr, $name:ident $arguments:tt) => {{
        let (status, message) = (raw!($name $arguments -> i32), $crate::client::last_error());
        assert!(status == $status && message.contains($words), "status {status}: {message}");
    }};
}

/// What a function stores through its last argument.
macro_rules! ask {
    ($name:ident($($argument:expr),*) -> $result:ty) => {{
        let mut result = <$result>::default();
        call!($name($($argument,)* &raw mut result));
        result
    }};
}

pub fn last_error() -> String {
    let mut message = [0u8; 2048];
    raw!(GetLastErrorString(message.as_mut_ptr(), message.len()) -> ());
    std::ffi::CStr::from_bytes_until_nul(&message).unwrap().to_str().unwrap().into()
}

/// The status of `cudnnCreate`, and the handle.
pub fn try_open(device: &str) -> (i32, Opaque) {
    static CHOICE: Mutex<()> = Mutex::new(());
    let (_library, _turn, mut handle) = (&*LIBRARY, CHOICE.lock(), NULL);
    choose_device(device);
    (raw!(Create(&raw mut handle) -> i32), handle)
}

pub fn open(device: &str) -> Opaque {
    let (status, handle) = try_open(device);
    assert_eq!(status, 0, "{}", last_error());
    handle
}

/// Runs `test` with a handle on the CPU, and with one on OpenCL if that is under test.
pub fn on_each_device(test: impl Fn(Opaque)) {
    LazyLock::force(&LIBRARY);
    let opencl = testkit::devices().iter().find(|device| device.kind() == DeviceKind::OpenCl);
    for device in ["cpu"].into_iter().chain(opencl.map(|device| device.name())) {
        println!("on {device}");
        let handle = open(device);
        test(handle);
        call!(Destroy(handle));
    }
}

pub fn is_alone() -> bool {
    std::env::var_os("KERNITE_TEST_ALONE").is_some()
}

/// In a process of its own, runs `test` and gives `None`. Otherwise starts that process and gives its standard error.
pub fn alone(variables: &[(&str, &str)], test: impl FnOnce()) -> Option<String> {
    if is_alone() {
        test();
        return None;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    let output = command.env("KERNITE_TEST_ALONE", "1").envs(variables.iter().copied()).output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(String::from_utf8(output.stdout).unwrap().contains("1 passed"), "{errors}");
    Some(errors)
}

pub fn typed(data_type: i32, format: i32, sizes: &[i32]) -> Opaque {
    let desc = ask!(CreateTensorDescriptor() -> Opaque);
    call!(SetTensorNdDescriptorEx(desc, format, data_type, sizes.len() as i32, sizes.as_ptr()));
    desc
}

pub fn tensor(sizes: &[i32]) -> Opaque {
    typed(FLOAT, NCHW, sizes)
}

pub fn filter([k, c, h, w]: [i32; 4]) -> Opaque {
    let desc = ask!(CreateFilterDescriptor() -> Opaque);
    call!(SetFilter4dDescriptor(desc, FLOAT, NCHW, k, c, h, w));
    desc
}

pub fn convolution(padding: i32, stride: i32) -> Opaque {
    let desc = ask!(CreateConvolutionDescriptor() -> Opaque);
    call!(SetConvolutionMathType(desc, FMA_MATH));
    call!(SetConvolution2dDescriptor(desc, padding, padding, stride, stride, 1, 1, 1, FLOAT));
    desc
}

pub fn activation(mode: i32, coefficient: f64) -> Opaque {
    let desc = ask!(CreateActivationDescriptor() -> Opaque);
    call!(SetActivationDescriptor(desc, mode, 0, coefficient));
    desc
}

pub fn pooling(mode: i32, window: i32) -> Opaque {
    let desc = ask!(CreatePoolingDescriptor() -> Opaque);
    call!(SetPooling2dDescriptor(desc, mode, 0, 1, window, 0, 0, 1, window));
    desc
}

/// Multiples of 1/8, so that short sums of products are exact.
pub fn values(seed: u64, len: usize) -> Vec<f32> {
    let mut random = testkit::Random::new(seed);
    (0..len).map(|_| random.size(0..=32) as f32 / 8.0 - 2.0).collect()
}

#[track_caller]
pub fn assert_near(got: &[f32], right: &[f32]) {
    let bound = 2e-4 * right.iter().fold(1.0, |most: f32, value| most.max(value.abs()));
    let is_near = got.len() == right.len() && got.iter().zip(right).all(|(got, right)| (got - right).abs() <= bound);
    assert!(is_near, "got {got:?}, expected {right:?}");
}
