//! Choosing and running convolution algorithms.

use crate::client::*;

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
struct Performance {
    algorithm: i32,
    status: i32,
    milliseconds: f32,
    workspace: usize,
    determinism: i32,
    math: i32,
    reserved: [i32; 3],
}

/// A 3x3 layer with padding 1 on square images, with x, w and y.
pub struct Layer {
    pub descs: [Opaque; 3],
    pub conv: Opaque,
    pub data: [Vec<f32>; 3],
    sizes: [usize; 4],
}

impl Layer {
    pub fn new(seed: u64, sizes @ [batch, channels, filters, side]: [usize; 4]) -> Self {
        let shapes = [[batch, channels, side, side], [filters, channels, 3, 3], [batch, filters, side, side]];
        let [x, w, y] = shapes.map(|shape| shape.map(|size| size as i32));
        let data = [0, 1, 2].map(|index| values(3 * seed + index as u64, shapes[index].iter().product()));
        Self { descs: [tensor(&x), filter(w), tensor(&y)], conv: convolution(1, 1), data, sizes }
    }

    /// What the pass that writes operand `out` gives.
    pub fn right(&self, out: usize) -> Vec<f32> {
        let ([batch, channels, filters, side], mut sums) = (self.sizes, vec![0.0; self.data[out].len()]);
        for index in testkit::indices(&[batch, filters, side, side, channels, 3, 3]) {
            let [n, k, row, column, c, r, s] = index[..] else { unreachable!() };
            let (i, j) = ((row + r).wrapping_sub(1), (column + s).wrapping_sub(1));
            if i < side && j < side {
                let x = ((n * channels + c) * side + i) * side + j;
                let at = [x, ((k * channels + c) * 3 + r) * 3 + s, ((n * filters + k) * side + row) * side + column];
                sums[at[out]] += (0..3).filter(|&one| one != out).map(|one| self.data[one][at[one]]).product::<f32>();
            }
        }
        sums
    }
}

macro_rules! pass_tests {
    ($pass:ident[$a:literal, $b:literal, $out:literal] of $total:literal:
        $run:ident, $workspace:ident, $count:ident, $rank:ident, $find_ex:ident, $prefer:ident) => {
        mod $pass {
            use super::*;

            fn run(handle: Opaque, layer: &Layer, algorithm: i32, size: usize) -> (i32, Vec<f32>) {
                let (Layer { descs, conv, data, .. }, mut space) = (layer, vec![0xffu8; size + 1]);
                let mut out = vec![f32::NAN; data[$out].len()];
                let status = raw!($run(
                    handle, ONE, descs[$a], data[$a].as_ptr(), descs[$b], data[$b].as_ptr(), *conv, algorithm,
                    space[1..].as_mut_ptr(), size, ZERO, descs[$out], out.as_mut_ptr(),
                ) -> i32);
                (status, out)
            }

            /// Checks that every algorithm is listed once, usable ones first and fastest first.
            fn usable(list: impl FnOnce(*mut i32, *mut Performance)) -> Vec<Performance> {
                let (mut count, mut results) = (0, [Performance::default(); 16]);
                list(&raw mut count, results.as_mut_ptr());
                let results = &results[..count as usize];
                let mut numbers = Vec::from_iter(results.iter().map(|result| result.algorithm));
                numbers.sort();
                assert_eq!(numbers, Vec::from_iter(0..$total));
                assert!(results.iter().all(|result| result.math == FMA_MATH && result.determinism == 1));
                let (usable, others) = results.split_at(results.partition_point(|result| result.status == 0));
                assert!(usable.is_sorted_by_key(|result| result.milliseconds), "{results:?}");
                assert!(others.iter().all(|result| result.status == NOT_SUPPORTED && result.milliseconds == -1.0));
                usable.to_vec()
            }

            #[test]
            fn every_ranked_algorithm_runs_in_its_workspace_and_in_no_less() {
                let (handle, layer) = (open("cpu"), Layer::new(1, [2, 5, 6, 7]));
                let ([a, b, out], conv) = ([$a, $b, $out].map(|index| layer.descs[index]), layer.conv);
                assert_eq!(ask!($count(handle) -> i32), $total);
                let ranked = usable(|count, results| call!($rank(handle, a, b, conv, out, 16, count, results)));
                assert!(ranked.len() >= $total - 2, "{ranked:?}");
                for Performance { algorithm, workspace, .. } in ranked {
                    assert_eq!(ask!($workspace(handle, a, b, conv, out, algorithm) -> usize), workspace);
                    assert_near(&run(handle, &layer, algorithm, workspace).1, &layer.right($out));
                    if workspace > 0 {
                        let (status, out) = run(handle, &layer, algorithm, workspace - 1);
                        assert!(status == BAD_PARAM && last_error().contains("workspace"));
                        assert!(out.iter().all(|value| value.is_nan()));
                    }
                }
            }

            #[test]
            fn only_the_non_fused_winograd_number_takes_a_stride() {
                let (handle, conv) = (open("cpu"), convolution(3, 2));
                let descs = [tensor(&[2, 3, 64, 64]), filter([32, 3, 7, 7]), tensor(&[2, 32, 32, 32])];
                let [a, b, out] = [$a, $b, $out].map(|index| descs[index]);
                let ranked = usable(|count, results| call!($rank(handle, a, b, conv, out, 16, count, results)));
                let is_offered = |algorithm| ranked.iter().any(|result| result.algorithm == algorithm);
                let winograd = if $out == 2 { 6 } else { 4 };
                assert_eq!([winograd, winograd + 1].map(is_offered), [false, true]);
            }

            #[test]
            fn the_winograd_number_takes_a_stride_along_the_depth() {
                let (handle, conv, w) = (open("cpu"), convolution(1, 1), filter([1; 4]));
                let (ones, stride, window) = ([1; 3], [2, 1, 1], [16, 16, 3, 3, 3]);
                call!(SetConvolutionNdDescriptor(conv, 3, ones.as_ptr(), stride.as_ptr(), ones.as_ptr(), 1, FLOAT));
                call!(SetFilterNdDescriptor(w, FLOAT, NCHW, 5, window.as_ptr()));
                let descs = [tensor(&[1, 16, 8, 12, 12]), w, tensor(&[1, 16, 4, 12, 12])];
                let [a, b, out] = [$a, $b, $out].map(|index| descs[index]);
                let ranked = usable(|count, results| call!($rank(handle, a, b, conv, out, 16, count, results)));
                assert!(ranked.iter().any(|result| result.algorithm == if $out == 2 { 6 } else { 4 }), "{ranked:?}");
            }

            #[test]
            fn searches_keep_within_the_workspace() {
                let (handle, layer) = (open("cpu"), Layer::new(2, [1, 16, 16, 8]));
                let ([a, b, out], conv) = ([$a, $b, $out].map(|index| layer.descs[index]), layer.conv);
                let best = usable(|count, results| call!($rank(handle, a, b, conv, out, 16, count, results)))[0];
                assert_eq!(ask!($prefer(handle, a, b, conv, out, 1, 0usize) -> i32), best.algorithm);
                for (preference, limit) in [(0, 0), (2, 20_000usize)] {
                    let algorithm = ask!($prefer(handle, a, b, conv, out, preference, limit) -> i32);
                    assert_near(&run(handle, &layer, algorithm, limit).1, &layer.right($out));

                    let (mut data, mut space) = (layer.data.clone(), vec![0u8; limit]);
                    let ([p, q, r], space) = ([$a, $b, $out].map(|index| data[index].as_mut_ptr()), space.as_mut_ptr());
                    let found = usable(|count, results| {
                        call!($find_ex(handle, a, p, b, q, conv, out, r, 16, count, results, space, limit))
                    });
                    assert!(found[0].milliseconds > 0.0 && found.iter().all(|result| result.workspace <= limit));
                }
            }

            #[test]
            fn algorithm_0_needs_no_workspace() {
                on_each_device(|handle| {
                    let layer = Layer::new(4, [3, 8, 8, 9]);
                    let ([a, b, out], conv) = ([$a, $b, $out].map(|index| layer.descs[index]), layer.conv);
                    assert_eq!(ask!($workspace(handle, a, b, conv, out, 0) -> usize), 0);
                    assert_near(&run(handle, &layer, 0, 0).1, &layer.right($out));
                });
            }

            #[test]
            fn an_empty_batch_gives_nothing_or_zeros() {
                on_each_device(|handle| {
                    let layer = Layer::new(3, [0, 2, 3, 4]);
                    assert_eq!(run(handle, &layer, 1, 0), (0, vec![0.0; layer.data[$out].len()]));
                });
            }
        }
    };
}

pass_tests! {
    forward[0, 1, 2] of 8: ConvolutionForward, GetConvolutionForwardWorkspaceSize,
    GetConvolutionForwardAlgorithmMaxCount, GetConvolutionForwardAlgorithm_v7,
    FindConvolutionForwardAlgorithmEx, GetConvolutionForwardAlgorithm
}

pass_tests! {
    backward_data[1, 2, 0] of 6: ConvolutionBackwardData, GetConvolutionBackwardDataWorkspaceSize,
    GetConvolutionBackwardDataAlgorithmMaxCount, GetConvolutionBackwardDataAlgorithm_v7,
    FindConvolutionBackwardDataAlgorithmEx, GetConvolutionBackwardDataAlgorithm
}

pass_tests! {
    backward_filter[0, 2, 1] of 7: ConvolutionBackwardFilter, GetConvolutionBackwardFilterWorkspaceSize,
    GetConvolutionBackwardFilterAlgorithmMaxCount, GetConvolutionBackwardFilterAlgorithm_v7,
    FindConvolutionBackwardFilterAlgorithmEx, GetConvolutionBackwardFilterAlgorithm
}

#[test]
fn the_fused_call_takes_every_forward_algorithm_and_reads_no_z_when_alpha2_is_0() {
    let (handle, layer, bias) = (open("cpu"), Layer::new(4, [1, 3, 2, 4]), [0.5f32, -1.0]);
    let Layer { descs: [x, w, y], conv, ref data, .. } = layer;
    let right = Vec::from_iter(layer.right(2).iter().enumerate().map(|(index, sum)| sum + bias[index / 16]));
    let (bias_desc, identity) = (tensor(&[1, 2, 1, 1]), activation(5, 0.0));
    for algorithm in 0..8 {
        let size = ask!(GetConvolutionForwardWorkspaceSize(handle, x, w, conv, y, algorithm) -> usize);
        let (mut space, z) = (vec![0u8; size], [f32::NAN; 32]);
        let got = ask!(ConvolutionBiasActivationForward(
            handle, ONE, x, data[0].as_ptr(), w, data[1].as_ptr(), conv, algorithm, space.as_mut_ptr(), size,
            ZERO, y, &z, bias_desc, &bias, identity, y
        ) -> [f32; 32]);
        assert_near(&got, &right);
    }
}
