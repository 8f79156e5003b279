//! Whatever numbers a caller puts into descriptors, queries answer or refuse them, and never fail inside.

use crate::client::*;

/// Whether the call succeeded.
#[track_caller]
fn took(status: i32) -> bool {
    assert!([0, BAD_PARAM, NOT_SUPPORTED].contains(&status), "status {status}: {}", last_error());
    status == 0
}

#[test]
fn fuzz_c_descriptors() {
    let (handle, conv, pool) = (open("cpu"), convolution(0, 1), pooling(0, 1));
    let (x, y, w) = (tensor(&[1, 1]), tensor(&[1, 1]), filter([1; 4]));
    testkit::fuzz("C descriptors", 3000, |random| {
        let mut eight = |least, most| [(); 8].map(|()| random.wild(least..=most, 0.03) as i32);
        let (mut sizes, strides, mut window, pad) = (eight(1, 9), eight(0, 90), eight(1, 3), eight(0, 1));
        let (step, dilation, [axes, ..], [groups, ..]) = (eight(1, 2), eight(1, 2), eight(3, 5), eight(1, 2));
        let ([kind, mode, algorithm, ..], [format, flip, ..]) = (eight(0, 2), eight(0, 1));
        (sizes[1], window[0]) = (window[1].wrapping_mul(groups), window[0].wrapping_mul(groups));
        let (spatial, mut output, mut bytes) = (axes.wrapping_sub(2), [0i32; 8], 0usize);
        macro_rules! all {
            ($($name:ident $arguments:tt),+ $(,)?) => { $(took(raw!($name $arguments -> i32)))&&+ };
        }
        let has_input =
            all!(SetTensorNdDescriptor(x, kind, axes, &sizes, &strides), GetTensorSizeInBytes(x, &raw mut bytes),);
        let pools = all!(
            SetPoolingNdDescriptor(pool, mode, flip, spatial, &window, &pad, &step),
            GetPoolingNdForwardOutputDim(pool, x, axes, &raw mut output),
        );
        let convolves = all!(
            SetFilterNdDescriptor(w, kind, format, axes, &window),
            SetConvolutionNdDescriptor(conv, spatial, &pad, &step, &dilation, flip, kind),
            SetConvolutionGroupCount(conv, groups),
            GetConvolutionNdForwardOutputDim(conv, x, w, axes, &raw mut output),
            SetTensorNdDescriptorEx(y, format, kind, axes, &output),
            GetConvolutionForwardWorkspaceSize(handle, x, w, conv, y, algorithm, &raw mut bytes),
            GetConvolutionBackwardFilterWorkspaceSize(handle, x, y, conv, w, algorithm, &raw mut bytes),
            GetConvolutionBackwardDataWorkspaceSize(handle, w, y, conv, x, algorithm, &raw mut bytes),
        );
        has_input && (pools || convolves)
    });
}
