//! Resizing.

use kernite::op::{Resize, Rounding};
use kernite::{DType, Result, TensorDesc};
use testkit::reference::{self, Interpolation};
use testkit::{Accuracy, Array, Random, Trial, check};

use crate::shapes;

const ROUNDINGS: [Rounding; 4] = [Rounding::Down, Rounding::Up, Rounding::HalfDown, Rounding::HalfUp];

/// A resizing, its reference, and the sizes of its input and its result.
fn any(random: &mut Random) -> (Resize, reference::Resize, [Vec<usize>; 2]) {
    let rank = random.pick(&[1, 2, 2, 2, 3]);
    let leading = vec![random.size(1..=3), random.pick(&[1, 2, 3, 8, 12, 16, 37, 64, 600])];
    let most = ((random.pick(&[2000, 60_000]) / (leading[0] * leading[1])) as f64).powf(1.0 / rank as f64) as usize;
    let most = most.clamp(2, 900);
    let input = random.sizes(rank, 1..=most);
    let resized = |&size: &usize| {
        let any = random.size(1..=most);
        random.pick(&[size, 2 * size, size.div_ceil(2), any, any])
    };
    let output = Vec::from_iter(input.iter().map(resized));

    let choices = [Interpolation::Nearest(random.pick(&ROUNDINGS)), Interpolation::Cubic(random.pick(&[-0.75, -0.5]))];
    let interpolation = if random.chance(0.35) { Interpolation::Linear } else { random.pick(&choices) };
    let (mode, excludes_outside, antialias) = (random.size(0..=3), random.chance(0.3), random.chance(0.3));
    let along = |(&input, &output): (&usize, &usize)| match (mode, input as i64, output as i64) {
        (0, input, output) => [2 * input, input - output, 2 * output],
        (1, _, 1) => [0, 0, 1],
        (1, input, output) => [input - 1, 0, output - 1],
        (2, input, output) => [input, 0, output],
        // A crop, which may be flipped and may reach outside.
        (_, input, output) => {
            let [from, to] = [0; 2].map(|_| random.size(0..=8 * input as usize) as i64 - 2 * input);
            [to - from, from * output, 4 * output]
        }
    };
    let coordinates = Vec::from_iter(input.iter().zip(&output).map(along));
    let resize = match interpolation {
        Interpolation::Nearest(rounding) => Resize::nearest(rounding),
        Interpolation::Linear => Resize::linear(),
        Interpolation::Cubic(coefficient) => Resize::cubic(coefficient),
    };
    let pairs = Vec::from_iter(coordinates.iter().map(|&[a, b, c]| (a as f64 / c as f64, b as f64 / c as f64)));
    let resize = if mode < 2 { resize.align_corners(mode == 1) } else { resize.coordinates(pairs) };
    let sizes = [input, output].map(|spatial| [leading.clone(), spatial].concat());
    let reference = reference::Resize { interpolation, coordinates, excludes_outside, antialias };
    (resize.exclude_outside(excludes_outside).antialias(antialias), reference, sizes)
}

#[test]
fn forward() {
    check("resize forward", 160, |trial| {
        let (dtype, (resize, reference, [input, output])) = (trial.random.float_type(), any(&mut trial.random));
        let is_nearest = matches!(reference.interpolation, Interpolation::Nearest(_));
        let awkward = shapes::awkward(&mut trial.random, 1.0);
        let x = if is_nearest {
            trial.input_from("x", dtype, &input, awkward)?
        } else {
            trial.input("x", dtype, &input)?
        };
        let y = trial.output("y", dtype, &output)?;
        let accuracy = if is_nearest && y.beta == 0.0 { Accuracy::EXACT } else { Accuracy::of_largest(dtype, 1.0) };
        trial.expect(&y, &reference.forward(&x.values, &output[2..]), accuracy);
        let operation = resize.forward(&x.desc, &output[2..])?.with_output(&y.desc)?;
        trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&x), on.write(&y)));
        Ok(())
    });
}

#[test]
fn backward() {
    check("resize backward", 120, |trial| {
        let (dtype, (resize, reference, [input, output])) = (trial.random.float_type(), any(&mut trial.random));
        let (dy, dx) = (trial.input("dy", dtype, &output)?, trial.output("dx", dtype, &input)?);
        let terms = (dy.desc.len() as f64 / dx.desc.len() as f64).sqrt().max(1.0);
        trial.expect(&dx, &reference.backward(&dy.values, &input[2..]), Accuracy::of_largest(dtype, terms));
        let operation = resize.backward(&dx.desc, &dy.desc)?.with_output(&dx.desc)?;
        trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&dy), on.write(&dx)));
        Ok(())
    });
}

/// Resizes a line of `input` pixels that counts from 0 to 15, over and over.
fn ramp(trial: &mut Trial, resize: &Resize, input: usize, expected: &Array, accuracy: Accuracy) -> Result<()> {
    let desc = TensorDesc::new(DType::F32, &[1, 1, input])?;
    let x = trial.given("x", &desc, &Array::from_fn(desc.sizes(), |at| (at[2] % 16) as f64));
    let operation = resize.forward(&desc, &expected.sizes[2..])?;
    let y = trial.blank("y", operation.output());
    trial.expect(&y, expected, accuracy);
    trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&x), on.write(&y)));
    Ok(())
}

#[test]
fn coordinates_keep_their_fraction_along_a_long_line() {
    let (input, output) = (300_001, 49 * 3001);
    let floor = Resize::nearest(Rounding::Down).coordinates([(100.0 / 49.0, 0.0)]);
    let expected = Array::from_fn(&[1, 1, output], |at| ((at[2] * 100 / 49).min(input - 1) % 16) as f64);
    check("long nearest resize", 1, |trial| ramp(trial, &floor, input, &expected, Accuracy::EXACT));

    let linear = Resize::linear().coordinates([(100.0 / 49.0, 0.0)]);
    let expected = Array::from_fn(&[1, 1, output], |at| {
        let [before, after] = [0, 1].map(|step| ((at[2] * 100 / 49 + step).min(input - 1) % 16) as f64);
        before + (after - before) * (at[2] * 100 % 49) as f64 / 49.0
    });
    check("long linear resize", 1, |trial| {
        ramp(trial, &linear, input, &expected, Accuracy::of_largest(DType::F32, 1.0))
    });
}
