//! Unusual layers get an engine whose estimate follows their useful work. Nothing here is timed.

use kernite::op::{Conv, MatMul, Operation};
use kernite::{PlanOptions, Result, TensorDesc};

use super::{cpu, floats};

/// How many times what a large product and a pass over the tensors take. Padding and gaps came to thousands.
const MOST_SLOWDOWN: f64 = 5.0;

/// What starting the work on many threads may add.
const FIXED_SECONDS: f64 = 2e-4;

fn first_choice(operation: &impl Operation) -> (String, f64) {
    let first = cpu().candidates(operation, &PlanOptions::new()).remove(0);
    (first.engine().into(), first.estimate().unwrap().as_secs_f64())
}

fn follows_the_work(operation: &impl Operation, products: usize, tensors: [&TensorDesc; 3]) -> Result<()> {
    let square = floats(&[4096, 4096]);
    let per_product = first_choice(&MatMul::new(&square, &square)?).1 / 4096f64.powi(3);
    let per_element = first_choice(&MatMul::new(&floats(&[1, 4096]), &square)?).1 / 4096f64.powi(2);
    let elements: usize = tensors.iter().map(|tensor| tensor.len()).sum();
    let (ideal, (engine, estimate)) =
        (products as f64 * per_product + elements as f64 * per_element, first_choice(operation));
    assert!(
        estimate < MOST_SLOWDOWN * ideal + FIXED_SECONDS,
        "{engine} takes {estimate} s for {ideal} s of {operation}"
    );
    Ok(())
}

#[test]
fn data_gradients_of_filters_that_span_their_input() -> Result<()> {
    let layers: [(Conv, &[usize], &[usize]); 4] = [
        (Conv::new(), &[64, 1, 100, 300], &[100, 1, 5, 300]),
        (Conv::new(), &[4, 3, 64, 64], &[32, 3, 64, 64]),
        (Conv::new().dilation([12; 3]), &[2, 2, 76, 76, 76], &[64, 2, 7, 7, 7]),
        (Conv::new().stride([1, 256]), &[2, 1, 1, 100_000], &[1026, 1, 1, 1024]),
    ];
    layers.into_iter().try_for_each(|(conv, x, w)| {
        let (x, w) = (floats(x), floats(w));
        let y = *conv.forward(&x, &w)?.output();
        follows_the_work(&conv.backward_data(&y, &w, &x)?, y.len() * w.len() / w.sizes()[0], [&x, &w, &y])
    })
}

#[test]
fn a_depthwise_layer_with_a_large_window() -> Result<()> {
    let (x, w) = (floats(&[1, 21, 544, 544]).channels_last(), floats(&[21, 1, 64, 64]));
    let conv = Conv::new().stride([32, 32]).groups(21).forward(&x, &w)?;
    follows_the_work(&conv, conv.output().len() * 64 * 64, [&x, &w, conv.output()])
}

#[test]
fn taps_that_meet_only_padding_cost_nothing() -> Result<()> {
    let (x, w) = (floats(&[1, 512, 33, 33]).channels_last(), floats(&[256, 512, 3, 3]).channels_last());
    let conv = Conv::new().dilation([36, 36]).padding([36, 36]).forward(&x, &w)?;
    follows_the_work(&conv, conv.output().len() * 512, [&x, &w, conv.output()])
}

#[test]
fn one_row_streams_the_other_matrix_as_it_lies() -> Result<()> {
    for b in [floats(&[768, 50_000]), floats(&[50_000, 768]).permute(&[1, 0])?] {
        assert_eq!(first_choice(&MatMul::new(&floats(&[1, 768]), &b)?).0, "few-rows");
    }
    Ok(())
}
