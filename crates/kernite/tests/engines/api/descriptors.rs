//! Shapes, layouts and element types.

use kernite::{DType, TensorDesc};
use testkit::{DTYPES, Random, indices};

use super::{floats, invalid};

fn offsets(desc: &TensorDesc) -> Vec<usize> {
    indices(desc.sizes()).map(|index| index.iter().zip(desc.strides()).map(|(at, stride)| at * stride).sum()).collect()
}

#[test]
fn layouts_have_the_usual_strides() {
    let nchw = floats(&[2, 3, 4, 5]);
    assert_eq!((nchw.strides(), nchw.channels_last().strides()), (&[60, 20, 5, 1][..], &[60, 1, 15, 3][..]));
    assert_eq!(nchw.channels_last().permute(&[0, 2, 3, 1]).unwrap(), floats(&[2, 4, 5, 3]));
    assert_eq!(nchw.channels_last().contiguous(), nchw);
    assert_eq!(floats(&[2, 1, 4, 5]).channels_last(), floats(&[2, 1, 4, 5]));
    assert_eq!(floats(&[3, 1]).broadcast_to(&[2, 3, 4]).unwrap().strides(), [0, 1, 0]);
    assert_eq!(nchw.channels_last().to_string(), "f32[2, 3, 4, 5] channels-last");
}

#[test]
fn spans_count_gaps_and_not_repeats() {
    let measures = |sizes: &[usize], strides: &[usize]| {
        let desc = TensorDesc::strided(DType::F16, sizes, strides).unwrap();
        (desc.len(), desc.span(), desc.span_bytes(), desc.is_contiguous())
    };
    assert_eq!(measures(&[2, 3], &[10, 2]), (6, 15, 30, false));
    assert_eq!(measures(&[4, 3], &[0, 1]), (12, 3, 6, false));
    assert_eq!(measures(&[0, 3], &[9, 2]), (0, 0, 0, true));
    assert_eq!(measures(&[], &[]), (1, 1, 2, true));
}

#[test]
fn a_reshape_keeps_every_element_in_its_place_and_is_refused_only_if_it_cannot() {
    let mut random = Random::new(0);
    let mut factored = |factors: &[usize]| {
        let mut sizes = vec![1; random.size(1..=4)];
        let last = sizes.len() - 1;
        factors.iter().for_each(|factor| sizes[random.size(0..=last)] *= factor);
        (sizes, random.sizes(4, 0..=9))
    };
    for _ in 0..2000 {
        let ((sizes, gaps), (wanted, _)) = (factored(&[2, 2, 3, 3]), factored(&[2, 2, 3, 3]));
        let mut strides = vec![1; sizes.len()];
        (1..sizes.len()).rev().for_each(|axis| strides[axis - 1] = strides[axis] * sizes[axis] + gaps[axis] / 7);
        let desc = TensorDesc::strided(DType::F32, &sizes, &strides).unwrap();
        // The only strides that could work are the offsets of the first step along each axis.
        let places = offsets(&desc);
        let needed: Vec<_> = floats(&wanted).strides().iter().map(|&step| places[step]).collect();
        let only =
            Some(TensorDesc::strided(DType::F32, &wanted, &needed).unwrap()).filter(|only| offsets(only) == places);
        assert_eq!(desc.reshape(&wanted).ok(), only, "{desc} to {wanted:?}");
    }
}

#[test]
fn bad_shapes_are_refused() {
    invalid(TensorDesc::new(DType::F32, &[2; 9]), "the limit is 8");
    invalid(TensorDesc::new(DType::F32, &[usize::MAX, 2]), "past the limit");
    invalid(TensorDesc::new(DType::F32, &[0, 1 << 40, 1 << 40]), "past the limit");
    invalid(TensorDesc::strided(DType::F32, &[3], &[usize::MAX]), "past the limit");
    invalid(TensorDesc::strided(DType::F32, &[3, 2], &[1]), "strides has 1 axes");
    invalid(floats(&[2, 3]).permute(&[0, 0]), "each of the 2 axes once");
    invalid(floats(&[2, 3]).reshape(&[7]), "counts differ");
    invalid(floats(&[2, 3]).broadcast_to(&[3]), "cannot broadcast");
    invalid(floats(&[2, 3]).broadcast_to(&[4, 3]), "cannot broadcast");
}

#[test]
fn element_types_parse_from_their_names() {
    for dtype in DTYPES {
        assert_eq!(format!(" {dtype}\n").to_uppercase().parse::<DType>().unwrap(), dtype);
    }
    invalid("float".parse::<DType>(), "expected f32, f64");
}
