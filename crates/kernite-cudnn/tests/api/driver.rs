//! Other people's CUDA installations, played by `stand_in.c`.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use kernite::op::MatMul;
use kernite::{DType, Device, DeviceKind, PlanOptions, Stream, Tensor, TensorDesc};

use crate::backend::{self, ENGINE, INT64, configurations, convolve, floats, graph, pack, plan, read, read_links};
use crate::client::*;

const NOT_INITIALIZED: i32 = 1001;

static FOLDER: LazyLock<String> = LazyLock::new(|| {
    let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/stand-in");
    std::fs::create_dir_all(folder).unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/api/stand_in.c");
    for (name, role) in
        [("libcuda.so.1", "-DDRIVER"), ("libnvrtc.so.12", "-DNVRTC=12"), ("libnvrtc.so.13", "-DNVRTC=13")]
    {
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-w", role, source, "-o"]).arg(Path::new(folder).join(name));
        assert!(compiler.status().unwrap().success());
    }
    folder.into()
});

/// Runs `test` in a process of its own for each of `settings`, and gives what each wrote to standard error.
fn with_driver(settings: &[&[(&str, &str)]], test: impl Fn()) -> Vec<String> {
    if is_alone() {
        test();
        return Vec::new();
    }
    // What the stand-in compiles must not reach the real cache.
    let usual = [("LD_LIBRARY_PATH", &**FOLDER), ("KERNITE_CACHE_DIR", &FOLDER), ("KERNITE_CAP", "")];
    settings.iter().filter_map(|settings| alone(&[&usual, *settings].concat(), || ())).collect()
}

#[track_caller]
fn assert_each_says(logs: Vec<String>, words: &[&str]) {
    logs.iter().zip(words).for_each(|(log, words)| assert!(log.contains(words), "no {words:?} in {log}"));
}

fn bytes(len: usize) -> TensorDesc {
    TensorDesc::new(DType::U8, &[len]).unwrap()
}

#[test]
fn a_card_that_cannot_be_used_is_an_error_and_no_reason_to_take_the_cpu() {
    let settings: [&[_]; 6] = [
        &[("STAND_IN_VERSION", "11040")],
        &[("STAND_IN_STATUS", "803")],
        &[("STAND_IN_CONTEXT_STATUS", "46")],
        &[("STAND_IN_COMPUTE", "990")],
        &[("STAND_IN_COMPUTE", "990"), ("STAND_IN_VERSION", "12080")],
        &[("STAND_IN_COMPUTE", "30")],
    ];
    let logs = with_driver(&settings, || {
        let (status, handle) = try_open("auto");
        assert!(status != 0 && handle == NULL);
        eprintln!("{status} {}", last_error());
    });
    let too_old = format!("{NOT_INITIALIZED} cudnnCreate: cuda: the driver for CUDA 11.4 is too old");
    let cu12 = "nvidia-cuda-nvrtc-cu12";
    assert_each_says(logs, &[&too_old, "(803)", "(46)", "nvidia-cuda-nvrtc==13.*", cu12, cu12]);
}

#[test]
fn a_driver_without_a_card_leaves_the_cpu() {
    let no_card = [("KERNITE_LOG", "1"), ("STAND_IN_STATUS", "100"), ("STAND_IN_VERSION", "11040")];
    let logs = with_driver(&[&no_card, &[("KERNITE_LOG", "1"), ("STAND_IN_STATUS", "34")]], || _ = open("auto"));
    assert_each_says(logs, &["a new handle on cpu"; 2]);
}

#[test]
fn nvrtc_suits_the_card_and_the_driver() {
    let settings: [&[_]; 3] = [&[], &[("STAND_IN_COMPUTE", "70")], &[("STAND_IN_VERSION", "12020")]];
    let logs = with_driver(&settings, || eprintln!("{:?}", Device::open("cuda").unwrap().capabilities()));
    assert_each_says(logs, &["NVRTC 13.0", "NVRTC 12.0", "NVRTC 12.0"]);
}

#[test]
fn the_override_keeps_f32_off_the_tensor_cores() {
    let logs = with_driver(&[&[("NVIDIA_TF32_OVERRIDE", "0")], &[("NVIDIA_TF32_OVERRIDE", "1")]], || {
        let (device, matrix) = (Device::open("cuda").unwrap(), TensorDesc::new(DType::F32, &[512, 512]).unwrap());
        let [allowed, strict] = [true, false].map(|tf32| MatMul::new(&matrix, &matrix).unwrap().allow_tf32(tf32));
        let engines = |product| format!("{:?}", device.candidates(product, &PlanOptions::new()));
        eprintln!("strict: {}", engines(&allowed) == engines(&strict));
    });
    assert_each_says(logs, &["strict: true", "strict: false"]);
}

#[test]
fn a_card_lists_tf32_first_and_strict_engines_too_and_executes_without_loading_allocating_or_waiting() {
    for log in with_driver(&[&[]], || {
        let (handle, image) = (open("cuda"), |id| floats(id, &[8, 64, 32, 32]));
        let graph = graph(handle, &[convolve(image(b'x'), floats(b'w', &[64, 64, 3, 3]), image(b'y'))]).done();
        for mode in 0..4 {
            let engines =
                Vec::from_iter(configurations(graph, mode).into_iter().map(|it| read_links(it, 300, ENGINE)[0]));
            let notes = Vec::from_iter(engines.iter().map(|&engine| read::<i32>(engine, 1303, 11)));
            assert!(notes[0].contains(&0) && notes.contains(&vec![]), "{notes:?}");
            assert!(engines.iter().all(|&engine| read::<i64>(engine, 1301, INT64) != [5]));
        }
        let plans = [plan(configurations(graph, 0)[0]), backend::stored(handle, crate::graph::STORED_GRADIENTS).done()];
        eprintln!("executing");
        let mut numbers = [1f32, f32::NEG_INFINITY];
        let by_value = [(b'1', backend::address(&mut numbers[..1])), (b'-', backend::address(&mut numbers[1..]))];
        // As the frontend's warm-up does, give every tensor one address.
        let pack = pack(&[&b"xwyqkvodsQKV".map(|id| (id, 0x1000))[..], &by_value].concat(), 0x1004);
        plans.into_iter().for_each(|plan| call!(BackendExecute(handle, plan, pack)));
    }) {
        let (before, after) = log.split_once("executing").unwrap();
        assert!(before.contains("driver: load") && !after.contains("driver:"), "{log}");
    }
}

#[test]
fn gradients_are_compiled_ahead_only_once_the_client_trains() {
    let logs = with_driver(&[&[], &[("TRAINS", "1")]], || {
        let (handle, image, filter) = (open("cuda"), |id| floats(id, &[8, 64, 32, 32]), floats(b'w', &[64, 64, 3, 3]));
        let forward = convolve(image(b'x'), filter, image(b'y'));
        let build = |pass| plan(configurations(graph(handle, &[pass]).done(), 0)[0]);
        let gradient = |kind, first: i32| {
            let settings = read_links(forward, 702, 1)[0];
            let links = [(first, settings), (first + 1, filter), (first + 2, image(b'x')), (first + 3, image(b'y'))];
            backend::Open::new(kind).links(&links).done()
        };
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let before = threads();
        build(forward);
        if std::env::var("TRAINS").is_ok() {
            build(gradient(12, 708));
        }
        while threads() > before {
            std::thread::yield_now();
        }
        eprintln!("the last pass");
        build(gradient(11, 714));
    });
    let has_spare_core = std::thread::available_parallelism().unwrap().get() > 1;
    for (log, is_ahead) in logs.iter().zip([false, has_spare_core]) {
        assert_eq!(!log.split_once("the last pass").unwrap().1.contains("driver: load"), is_ahead, "{log}");
    }
}

#[test]
fn opening_one_card_touches_no_other() {
    for log in with_driver(&[&[("CARD", "auto")], &[("CARD", "cuda:2")]], || {
        assert_eq!(Device::count(DeviceKind::Cuda).unwrap(), 4);
        Device::open(&std::env::var("CARD").unwrap()).unwrap();
    }) {
        assert_eq!(log.matches("context on").count(), 1, "{log}");
    }
}

#[test]
fn a_handle_made_after_a_reset_works() {
    for log in with_driver(&[&[]], || {
        let (old, x, data) = (open("cuda"), tensor(&[1, 1, 2, 2]), 0x1000usize);
        let device = Device::open("cuda").unwrap();
        let (before, stream) = (Tensor::from_slice(&device, &bytes(1), &[1u8]).unwrap(), Stream::new(&device).unwrap());
        call!(ScaleTensor(old, x, data, ONE));
        // SAFETY: the stand-in's function takes nothing.
        unsafe {
            let driver = libloading::Library::new("libcuda.so.1").unwrap();
            driver.get::<extern "C" fn() -> i32>("cuDevicePrimaryCtxReset_v2").unwrap()();
        }
        call!(ScaleTensor(open("cuda"), x, data, ONE));
        refuse!(5000, "was reset", ScaleTensor(old, x, data, ONE));
        call!(Destroy(old));
        assert!(before.to_vec::<u8>().is_err() && stream.synchronize().is_err());
        let after = Tensor::from_slice(&Device::open("cuda").unwrap(), &bytes(1), &[2u8]).unwrap();
        assert_eq!(after.to_vec::<u8>().unwrap(), [2]);
    }) {
        assert_eq!(log.matches("driver: load").count(), 2, "{log}");
    }
}

#[test]
fn a_source_may_change_while_its_copy_is_in_flight() {
    with_driver(&[&[]], || {
        let (device, mut source) = (Device::open("cuda").unwrap(), vec![0u8; 3 << 19]);
        let upload = |value| {
            source.fill(value);
            Tensor::from_slice(&device, &bytes(source.len()), &source).unwrap()
        };
        for (value, tensor) in (0..).zip(Vec::from_iter((0..20).map(upload))) {
            assert!(tensor.to_vec::<u8>().unwrap() == vec![value; 3 << 19]);
        }
    });
}

#[test]
fn memory_is_reused_in_order_with_no_zeroing_and_no_wait() {
    for log in with_driver(&[&[]], || {
        let device = Device::open("cuda").unwrap();
        (0..10).for_each(|value| drop(Tensor::from_slice(&device, &bytes(64), &[value as u8; 64]).unwrap()));
    }) {
        assert_eq!(log, "driver: context on 0\ndriver: allocate\n");
    }
}

#[test]
fn memory_that_a_stream_may_still_write_goes_to_no_other() {
    with_driver(&[&[]], || {
        let (device, desc) = (Device::open("cuda").unwrap(), bytes(4));
        let other = Stream::new(&device).unwrap();
        // SAFETY: null is the legacy stream, which is always live.
        let foreign = unsafe { Stream::from_cuda(&device, std::ptr::null_mut()) }.unwrap();
        let streams = [device.stream(), &other, &foreign];
        for (first, home, user) in
            testkit::indices(&[2, 3, 3]).map(|at| (streams[at[0]], streams[at[1]], streams[at[2]]))
        {
            let mut dropped = Tensor::unfilled(&device, &desc, Some(first)).unwrap();
            dropped.view_mut().write_bytes(first, &[1; 4]).unwrap();
            drop(dropped);
            let zeros = Tensor::zeros(&device, &desc).unwrap();
            let mut reused = Tensor::unfilled(&device, &desc, Some(home)).unwrap();
            reused.view_mut().write_bytes(user, &[2; 4]).unwrap();
            [user, first].iter().for_each(|stream| stream.synchronize().unwrap());
            assert_eq!([zeros, reused].map(|tensor| tensor.to_vec::<u8>().unwrap()), [[0; 4], [2; 4]]);
        }
    });
}

#[test]
fn kept_memory_is_given_up_when_the_card_is_full() {
    with_driver(&[&[]], || {
        let device = Device::open("cuda").unwrap();
        drop(Tensor::unfilled(&device, &bytes(1 << 20), None).unwrap());
        let all = Tensor::unfilled(&device, &bytes(device.memory().unwrap()), None).unwrap();
        assert_eq!(Tensor::zeros(all.device(), &bytes(1)).unwrap_err().kind(), kernite::ErrorKind::OutOfMemory);
    });
}
