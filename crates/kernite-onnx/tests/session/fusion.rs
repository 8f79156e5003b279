//! Whole graphs give what their nodes give one by one.

use kernite::DeviceKind;
use kernite_onnx::Precision;
use kernite_onnx::proto::AttributeProto;

use crate::builder::{Builder, assert_close, cpu, int, ints};

type Image = (String, [usize; 4]);

/// Adds a random node or two after `x`, which may read any of `earlier` too.
fn grow(b: &mut Builder, (x, sizes): &Image, earlier: &[Image]) -> Image {
    let (axis, mut next) = (b.random.size(0..=3), *sizes);
    let alike = |skipped: usize| {
        let fits = |(_, other): &&Image| (0..4).all(|axis| axis == skipped || other[axis] == sizes[axis]);
        Vec::from_iter(earlier.iter().filter(fits).cloned())
    };
    let name = match b.random.size(0..=13) {
        0 => {
            let operator = b.random.pick(&["Relu", "Sigmoid", "Tanh", "Neg", "Identity"]);
            b.node(operator, &[x], &[])
        }
        1 | 2 => {
            let (operator, (other, _)) = (b.random.pick(&["Add", "Sub", "Mul", "Max"]), b.random.pick(&alike(4)));
            b.node(operator, &[&other, x], &[])
        }
        3 => {
            let stretched = sizes.map(|size| b.random.pick(&[1, size]));
            let other = b.weight(&stretched[axis..]);
            b.node("Mul", &[x, &other], &[])
        }
        4 | 5 => {
            let window = b.random.pick(&[1, 3]);
            next[1] = b.random.size(1..=9);
            let (w, bias) = (b.weight(&[next[1], sizes[1], window, window]), b.weight(&[next[1]]));
            b.node("Conv", &[x, &w, &bias], &[ints("pads", &[window as i64 / 2; 4])])
        }
        6 => {
            next[3] = b.random.size(1..=9);
            let w = b.weight(&[sizes[3], next[3]]);
            b.node("MatMul", &[x, &w], &[])
        }
        7 => {
            let order = b.random.permutation(4);
            next = std::array::from_fn(|axis| sizes[order[axis]]);
            b.node("Transpose", &[x], &[ints("perm", &Vec::from_iter(order.iter().map(|&axis| axis as i64)))])
        }
        8 => {
            next.swap(axis, b.random.size(0..=3));
            b.with_list("Reshape", x, &next.map(|size| size as i64))
        }
        9 | 10 => {
            let (other, other_sizes) = b.random.pick(&alike(axis));
            next[axis] += other_sizes[axis];
            b.node("Concat", &[&other, x], &[int("axis", axis as i64)])
        }
        11 => {
            let (start, step) = (b.random.size(0..=sizes[axis] - 1), b.random.pick(&[1, 2, -1i64]));
            next[axis] = if step < 0 { start + 1 } else { (sizes[axis] - start).div_ceil(step as usize) };
            let [start, end, axis, step] = [start as i64, 99 * step, axis as i64, step].map(|it| b.list(&[it]));
            b.node("Slice", &[x, &start, &end, &axis, &step], &[])
        }
        12 => {
            let (mut pads, mode) = ([0; 8], b.random.pick(&["constant", "reflect", "edge", "wrap"]));
            (pads[axis], pads[axis + 4], next[axis]) = (1, 2, next[axis] + 3);
            let pads = b.list(&pads);
            b.node("Pad", &[x, &pads], &[AttributeProto::from_text("mode", mode)])
        }
        _ => b.node("Softmax", &[x], &[int("axis", axis as i64)]),
    };
    (name, next)
}

#[test]
fn random_graphs_agree_with_their_nodes() {
    for seed in 0..300 {
        let mut b = Builder::new(seed);
        let sizes = [(); 4].map(|()| b.random.size(1..=5));
        let mut images = vec![(b.input(&sizes), sizes)];
        for _ in 0..10 {
            let x = b.random.pick(&images[images.len().saturating_sub(2)..]);
            images.push(grow(&mut b, &x, &images));
        }
        let outputs = [&*images[10].0, &images[b.random.size(0..=10)].0];
        let outputs = &outputs[..if outputs[0] == outputs[1] { 1 } else { 2 }];
        let right = Vec::from_iter(outputs.iter().map(|output| b.one_by_one(output)));
        // On a GPU nearly every graph compiles kernels.
        let share =
            |kind| [(DeviceKind::Cpu, 300), (DeviceKind::Cuda, 20)].iter().find(|it| it.0 == kind).map_or(3, |it| it.1);
        for device in testkit::devices().iter().filter(|device| seed < share(device.kind())) {
            let session = b.session(device, Precision::F32, outputs);
            // A GPU runs first directly, then while recording, and then from the recording.
            for _ in 0..3 {
                for (got, right) in session.run(b.feeds.clone()).unwrap().iter().zip(&right) {
                    assert_close(got, right, 1e-3, &format!("seed {seed} on {device:?}"));
                }
            }
        }
    }
}

fn conv(b: &mut Builder, x: &str, [filters, channels]: [usize; 2]) -> String {
    let (w, bias) = (b.weight(&[filters, channels, 3, 3]), b.weight(&[filters]));
    b.node("Conv", &[x, &w, &bias], &[ints("pads", &[1; 4])])
}

#[test]
fn a_block_with_a_residual_and_a_join_is_its_convolutions_alone() {
    let mut b = Builder::new(0);
    let x = b.input(&[1, 3, 6, 5]);
    let first = conv(&mut b, &x, [8, 3]);
    let gate = b.node("Sigmoid", &[&first], &[]);
    let first = b.node("Mul", &[&first, &gate], &[]);
    let second = conv(&mut b, &first, [8, 8]);
    let sum = b.node("Add", &[&second, &first], &[]);
    let second = b.node("Relu", &[&sum], &[]);
    let both = b.node("Concat", &[&first, &second], &[int("axis", 1)]);
    let y = conv(&mut b, &both, [4, 16]);
    assert_eq!(b.steps(&y), ["Conv"; 3]);

    let right = b.one_by_one(&y);
    for device in testkit::devices() {
        let narrow = b.session(device, Precision::F16, &[&y]).run(b.feeds.clone()).unwrap();
        assert_close(&narrow[0], &right, 4e-3, device.name());
        assert_ne!(narrow[0], right, "f16 changed nothing");
    }
}

/// Whole vectors of channels let the CPU's products add and limit their sums in registers.
#[test]
fn common_epilogues_on_whole_vectors_agree_with_their_nodes() {
    for (seed, last) in (0..).zip(["Identity", "Relu", "Clip", "HardSwish", "PRelu"].repeat(2)) {
        let mut b = Builder::new(seed);
        let (depth, is_product) = (b.random.pick(&[16, 1300]), seed >= 5);
        let (x, residual) = (b.input(&[1, 5, 7, depth]), b.input(&[1, 5, 7, 48]));
        let sums = if is_product {
            let w = b.weight(&[depth, 48]);
            b.node("MatMul", &[&x, &w], &[])
        } else {
            let (planes, w) =
                (b.node("Transpose", &[&x], &[ints("perm", &[0, 3, 1, 2])]), b.weight(&[48, depth, 1, 1]));
            let sums = b.node("Conv", &[&planes, &w], &[]);
            b.node("Transpose", &[&sums], &[ints("perm", &[0, 2, 3, 1])])
        };
        let (bias, low, high) = (b.weight(&[48]), b.number(0.0), b.number(1.5));
        let biased = b.node("Add", &[&sums, &bias], &[]);
        let sum = b.node("Add", &[&residual, &biased], &[]);
        let y = match last {
            "Clip" => b.node(last, &[&sum, &low, &high], &[]),
            "PRelu" => b.node(last, &[&sum, &bias], &[]),
            _ => b.node(last, &[&sum], &[]),
        };
        assert_eq!(b.steps_on(&[cpu()], &y).len(), 1, "{last}");
    }
}

#[test]
fn prelu_scales_only_what_is_below_zero() {
    let mut b = Builder::new(0);
    let array = |values: [f32; 4]| kernite_onnx::Array::from_vec(&[4], values.to_vec()).unwrap();
    let (x, slope) = (b.given(array([-2.0, 3.0, 0.0, -1.0])), b.constant(&array([0.25, 5.0, 7.0, -4.0])));
    let y = b.node("PRelu", &[&x, &slope], &[]);
    assert_eq!(b.one_by_one(&y), array([-0.5, 3.0, 0.0, 4.0]));
}
