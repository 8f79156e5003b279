//! Many threads, and many shapes.

use crate::client::*;
use crate::conv::Layer;

fn forward(handle: Opaque, [x, w, y]: [Opaque; 3], conv: Opaque, data: [&[f32]; 2], out: &mut [f32]) {
    let size = ask!(GetConvolutionForwardWorkspaceSize(handle, x, w, conv, y, 1) -> usize);
    let (mut space, [input, weights], out) = (vec![0u8; size], data.map(<[f32]>::as_ptr), out.as_mut_ptr());
    call!(ConvolutionForward(handle, ONE, x, input, w, weights, conv, 1, space.as_mut_ptr(), size, ZERO, y, out));
}

#[test]
fn eight_threads_with_a_handle_each_get_right_answers() {
    let work = |seed: u64| {
        on_each_device(|handle| {
            let layer = Layer::new(seed, [2, 8, 8, 6 + seed as usize % 2]);
            let right = layer.right(2);
            for _ in 0..25 {
                let mut y = vec![f32::NAN; right.len()];
                forward(handle, layer.descs, layer.conv, [&layer.data[0], &layer.data[1]], &mut y);
                assert_eq!(y, right);
            }
        })
    };
    std::thread::scope(|scope| (0..8).for_each(|seed| _ = scope.spawn(move || work(seed))));
}

#[cfg(target_os = "linux")]
#[test]
fn memory_stays_flat_over_ten_thousand_shapes() {
    fn resident_kib() -> usize {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }
    let report = alone(&[], || {
        let (handle, conv, pool) = (open("cpu"), convolution(1, 1), pooling(0, 1));
        let (image, w, ones, mut y) = (tensor(&[1, 1]), filter([2, 2, 3, 3]), vec![1.0; 20_000], vec![1.0; 20_000]);
        let mut run = |shapes: std::ops::Range<i32>| {
            for shape in shapes {
                // A multiplier with no factor in common with 10,000 spreads large and small shapes evenly.
                let shape = shape * 3_001 % 10_000;
                call!(SetTensor4dDescriptor(image, NHWC, FLOAT, 1, 2, 1 + shape / 100, 1 + shape % 100));
                forward(handle, [image, w, image], conv, [&ones, &ones], &mut y);
                call!(PoolingForward(handle, pool, ONE, image, ones.as_ptr(), ZERO, image, y.as_mut_ptr()));
            }
            resident_kib()
        };
        let (warm, last) = (run(0..2_000), run(2_000..10_000));
        eprintln!("{warm} KiB after 2,000 shapes and {last} KiB after 10,000");
        assert!(last < warm + 2_048);
    });
    println!("{}", report.unwrap_or_default());
}
