//! Tensors and the views of their parts.

#![allow(unsafe_code)]

use kernite::op::{Activation, BatchNorm, Dropout, Fill};
use kernite::{DType, Device, ErrorKind, Result, Tensor, TensorDesc, View, ViewMut};
use testkit::devices;

use super::{cpu, filled, floats, invalid, refused, tensor, values};

const COUNTING: [f32; 12] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11.];

#[test]
fn values_are_row_major_whatever_the_strides() -> Result<()> {
    for device in devices() {
        let stored = Tensor::from_slice(device, &floats(&[1, 3, 4]).channels_last(), &COUNTING)?;
        assert_eq!(values(&stored), COUNTING);
        assert_eq!(stored.view().part(&floats(&[4]), 1)?.to_vec::<f32>()?, [4.0, 8.0, 1.0, 5.0]);
        assert_eq!(stored.view().narrow(2, 1, 2)?.narrow(1, 2, 1)?.to_vec::<f32>()?, [9.0, 10.0]);
        assert_eq!(values(&Tensor::zeros(device, &floats(&[5]))?), [0.0; 5]);
        assert_eq!(values(&Tensor::zeros(device, &floats(&[0, 5]))?), [0.0; 0]);
    }
    Ok(())
}

#[test]
fn writing_a_part_leaves_the_rest() -> Result<()> {
    for device in devices() {
        let mut whole = tensor(device, &[3, 4], &COUNTING);
        whole.view_mut().narrow(1, 1, 1)?.write(&[-1f32, -2.0, -3.0])?;
        let (head, tail) = whole.view_mut().split_at(0, 2)?;
        for (part, value) in [(head.narrow(1, 3, 1)?, 50.0), (tail.narrow(1, 2, 2)?, 60.0)] {
            device.plan(&Fill::new(part.desc(), value)?)?.run(part)?;
        }
        assert_eq!(values(&whole), [0., -1., 2., 50., 4., -2., 6., 50., 8., -3., 60., 60.]);
    }
    Ok(())
}

#[test]
fn views_stay_within_their_memory() -> Result<()> {
    let mut whole = tensor(&cpu(), &[3, 4], &COUNTING);
    invalid(whole.view().narrow(1, 3, 2), "reach past axis 1");
    invalid(whole.view().narrow(0, usize::MAX, 2), "reach past axis 0");
    invalid(whole.view().narrow(2, 0, 1), "axis is 2");
    invalid(whole.view().part(&floats(&[4]), 9), "past the end");
    invalid(whole.view().part(&floats(&[4]), usize::MAX), "past the end");
    invalid(whole.view().part(&floats(&[4]).with_dtype(DType::F64), 0), "types differ");
    invalid(whole.view_mut().split_at(1, 2), "interleave");
    invalid(whole.view_mut().split_at(0, 4), "reach past axis 0");
    invalid(whole.view_mut().write(&[1f32; 11]), "has 12");
    invalid(whole.view_mut().write_bytes(cpu().stream(), &[0; 49]), "spans 48");
    invalid(whole.to_vec::<i32>(), "holds i32");
    invalid(View::from_slice(&floats(&[13]), &COUNTING), "spans 13");
    invalid(ViewMut::from_slice(&floats(&[2]), &mut [0f64; 2]), "holds f64");
    assert_eq!(values(&whole), COUNTING);
    Ok(())
}

#[test]
fn raw_pointers_must_be_aligned_and_not_null() {
    let (device, desc) = (cpu(), floats(&[2]));
    // SAFETY: neither view is made.
    unsafe {
        invalid(View::from_raw(&device, &desc, std::ptr::null()), "null");
        invalid(View::from_raw(&device, &desc, COUNTING.as_ptr().cast::<u8>().add(1)), "not aligned");
    }
}

#[test]
fn an_output_may_be_exactly_its_input() -> Result<()> {
    let (device, desc) = (cpu(), floats(&[40, 24, 9, 9]).channels_last());
    let (ones, counter) = (filled(&device, &[24], 1.0), TensorDesc::new(DType::I64, &[2])?);
    let norm =
        device.plan(&BatchNorm::new().activation(Activation::relu()).training(&desc)?.without_saved_statistics())?;
    let dropout = device.plan(&Dropout::new(&desc, 0.5)?)?;
    type Run<'a> = &'a dyn Fn(View<'_>, ViewMut<'_>) -> Result<()>;
    let runs: [Run<'_>; 2] = [&|x, y| norm.run(x, ones.view(), ones.view(), None, y, None, None), &|x, y| {
        let (mut state, mut mask) =
            (Tensor::zeros(&device, &counter)?, Tensor::zeros(&device, &desc.with_dtype(DType::U8))?);
        dropout.run(x, state.view_mut(), y, mask.view_mut())
    }];
    for run in runs {
        let mut data: Vec<_> = (0..desc.len()).map(|at| (at as f32).sin()).collect();
        let mut apart = data.clone();
        run(View::from_slice(&desc, &data)?, ViewMut::from_slice(&desc, &mut apart)?)?;
        let pointer = data.as_mut_ptr().cast();
        // SAFETY: `data` outlives the run, and both operations may write over their input.
        unsafe { run(View::from_raw(&device, &desc, pointer)?, ViewMut::from_raw(&device, &desc, pointer)?)? };
        assert!(data == apart);
    }
    Ok(())
}

#[test]
fn devices_open_by_name() {
    assert_eq!(Device::open(" CPU:0 ").unwrap(), cpu());
    for device in devices().iter().chain(Device::list().iter().flatten()) {
        assert_eq!(Device::open(device.name()).unwrap(), *device);
        assert!(!device.model().is_empty() && !device.capabilities().is_empty());
    }
    for name in ["", "gpu", "cpu:1", "cuda:x", "cuda:-1"] {
        invalid(Device::open(name), "unknown device");
    }
    invalid(Device::open("cpu@sm80"), "expected avx2 or portable");
    for name in ["cuda:999", "opencl:999"] {
        refused(Device::open(name), ErrorKind::DeviceUnavailable, "");
    }
}
