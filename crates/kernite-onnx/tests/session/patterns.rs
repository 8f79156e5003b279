//! What exporters spell out becomes one step, and what only looks like it does not.

use kernite_onnx::Array;

use crate::builder::{Builder, int, ints};

#[test]
fn gelu_is_found_only_with_its_own_constants() {
    for (divisor, operator) in [(2f32.sqrt(), "Gelu"), (1.4, "Mul")] {
        let mut b = Builder::new(0);
        let x = b.input(&[3, 5]);
        let scaled = b.with_number("Div", &x, divisor);
        let erf = b.node("Erf", &[&scaled], &[]);
        let gate = b.with_number("Add", &erf, 1.0);
        let doubled = b.node("Mul", &[&x, &gate], &[]);
        let half = b.constant(&Array::from_vec(&[1, 1, 1], vec![0.5f32]).unwrap());
        let y = b.node("Mul", &[&half, &doubled], &[]);
        assert_eq!(b.steps(&y), [operator]);
    }
}

#[test]
fn the_tanh_form_of_gelu_and_a_clipped_hard_swish_are_found() {
    let mut b = Builder::new(0);
    let x = b.input(&[7]);
    let cube = b.with_number("Pow", &x, 3.0);
    let term = b.with_number("Mul", &cube, 0.044_715);
    let sum = b.node("Add", &[&x, &term], &[]);
    let scaled = b.with_number("Mul", &sum, 0.797_884_6);
    let tanh = b.node("Tanh", &[&scaled], &[]);
    let (gate, half) = (b.with_number("Add", &tanh, 1.0), b.with_number("Mul", &x, 0.5));
    let gelu = b.node("Mul", &[&half, &gate], &[]);
    assert_eq!(b.steps(&gelu), ["Gelu"]);

    let (shifted, low, high) = (b.with_number("Add", &x, 3.0), b.number(0.0), b.number(6.0));
    let clipped = b.node("Clip", &[&shifted, &low, &high], &[]);
    let product = b.node("Mul", &[&x, &clipped], &[]);
    let swish = b.with_number("Div", &product, 6.0);
    assert_eq!(b.steps(&swish), ["HardSwish"]);
}

#[test]
fn layer_and_rms_norm_are_one_step_with_their_parameters() {
    for is_centered in [true, false] {
        let mut b = Builder::new(0);
        let mut x = b.input(&[2, 6, 5]);
        if is_centered {
            let mean = b.with_list("ReduceMean", &x, &[1]);
            x = b.node("Sub", &[&x, &mean], &[]);
        }
        let squares = b.with_number("Pow", &x, 2.0);
        let variance = b.with_list("ReduceMean", &squares, &[1]);
        let sum = b.with_number("Add", &variance, 1e-3);
        let spread = b.node("Sqrt", &[&sum], &[]);
        let (normal, scale) = (b.node("Div", &[&x, &spread], &[]), b.weight(&[6, 1]));
        let y = b.node("Mul", &[&normal, &scale], &[]);
        assert_eq!(b.steps(&y), ["kernite.Normalization"]);
    }
}

#[test]
fn a_convolution_takes_in_padding_and_batch_norm() {
    let mut b = Builder::new(0);
    let (x, w) = (b.input(&[2, 3, 7, 6]), b.weight(&[4, 3, 3, 3]));
    let padded = b.with_list("Pad", &x, &[0, 0, 0, 1, 0, 0, 1, 2]);
    let conv = b.node("Conv", &[&padded, &w], &[ints("strides", &[2, 2]), ints("pads", &[1, 0, 0, 0])]);
    let [scale, bias, mean] = [(); 3].map(|()| b.weight(&[4]));
    let variance = b.constant(&Array::from_vec(&[4], vec![0.5f32, 1.0, 2.0, 4.0]).unwrap());
    let y = b.node("BatchNormalization", &[&conv, &scale, &bias, &mean, &variance], &[]);
    assert_eq!(b.steps(&y), ["Conv"]);
}

#[test]
fn attention_is_fused_with_its_scales_and_masks() {
    let cases: [(&str, &[&str]); 4] = [
        ("none", &["Attention"]),
        ("added", &["Attention"]),
        ("chosen", &["Attention"; 2]),
        ("both", &["Attention"; 2]),
    ];
    for (mask, steps) in cases {
        let mut b = Builder::new(0);
        let [q, k, v] = [(5, [0, 2, 1, 3]), (7, [0, 2, 3, 1]), (7, [0, 2, 1, 3])].map(|(length, order)| {
            let x = b.input(&[2, length, 24]);
            let heads = b.with_list("Reshape", &x, &[0, 0, 3, 8]);
            b.node("Transpose", &[&heads], &[ints("perm", &order)])
        });
        let q = b.with_number("Mul", &q, 1.5);
        let mut scores = b.node("MatMul", &[&q, &k], &[]);
        if matches!(mask, "added" | "both") {
            let bias = if mask == "both" { b.input(&[3, 5, 7]) } else { b.input(&[2, 1, 1, 7]) };
            scores = b.node("Add", &[&bias, &scores], &[]);
        }
        if mask != "added" {
            scores = b.with_number("Div", &scores, 3.0);
        }
        if matches!(mask, "chosen" | "both") {
            // The first row keeps nothing, which gives every key the same weight.
            let kept = Vec::from_iter((0..35).map(|place| u8::from(place % 7 < place / 7)));
            let kept = b.given(Array::from_bytes(kernite_onnx::ElementType::Bool, &[5, 7], kept).unwrap());
            let least = b.number(f32::MIN);
            scores = b.node("Where", &[&kept, &scores, &least], &[]);
        }
        let weights = b.node("Softmax", &[&scores], &[int("axis", -1)]);
        let (is_nan, zero) = (b.node("IsNaN", &[&weights], &[]), b.number(0.0));
        let weights = b.node("Where", &[&is_nan, &zero, &weights], &[]);
        let heads = b.node("MatMul", &[&weights, &v], &[]);
        let rows = b.node("Transpose", &[&heads], &[ints("perm", &[0, 2, 1, 3])]);
        let y = b.with_list("Reshape", &rows, &[0, 0, -1]);
        assert_eq!(b.steps(&y), steps, "{mask}");
    }
}
