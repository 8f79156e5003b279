//! Pooling in every direction.

use kernite::{DType, Device, Result, TensorDesc, op};
use testkit::reference::Pool;
use testkit::{Accuracy, Array, Operand, Trial, check};

use crate::shapes;

/// A layer, and the sizes of its input and output.
fn layer(trial: &mut Trial, is_max: bool) -> (Pool, Vec<usize>, Vec<usize>) {
    let random = &mut trial.random;
    let rank = random.pick(&[1, 2, 2, 2, 3]);
    let (mut x, window, stride, padding);
    if random.chance(0.45) {
        x = shapes::image(random, rank);
        let usual = random.pick(&[[2, 2, 0], [2, 2, 0], [3, 2, 1], [3, 2, 0], [3, 1, 1], [5, 1, 2], [0, 1, 0]]);
        let [side, steps, pads] = usual.map(|setting| vec![setting; rank]);
        (window, stride, padding) = (if usual[0] == 0 { x[2..].to_vec() } else { side }, steps, pads);
    } else {
        x = [
            vec![random.size(1..=3), random.pick(&[1, 2, 5, 16, 35, 70])],
            random.sizes(rank, 1..=[80, 16, 7][rank - 1]),
        ]
        .concat();
        (window, stride) = (random.sizes(rank, 1..=[9, 5, 3][rank - 1]), random.sizes(rank, 1..=4));
        padding = window.iter().map(|&side| random.size(0..=side - 1)).collect();
    }
    (0..rank).for_each(|axis| x[axis + 2] = x[axis + 2].max(window[axis].saturating_sub(2 * padding[axis])));
    let [ceil, count_padding, propagate_nan] = [0.3, 0.5, 0.6].map(|chance| random.chance(chance));
    let pool = Pool { is_max, window, stride, padding, ceil, count_padding, propagate_nan };
    let y = pool.output_sizes(&x);
    (pool, x, y)
}

fn awkward_input(trial: &mut Trial, dtype: DType, sizes: &[usize]) -> Result<Operand> {
    let value = shapes::awkward(&mut trial.random, 1.0);
    trial.input_from("x", dtype, sizes, value)
}

/// The positions of some maxima, a few of which are moved: within their window, past it, or off the image.
fn indices(trial: &mut Trial, pool: &Pool, x: &[usize], y: &[usize]) -> Result<Operand> {
    let (desc, random) = (trial.desc(DType::I32, y)?, &mut trial.random);
    let found = pool.indices(&Array::filled(x, 0.0).map(|_| random.real(0.0, 1.0)));
    let moved = found.map(|at| if random.chance(0.1) { at + random.pick(&[1.0, -1.0, 7.0, 1e9, -1e9]) } else { at });
    Ok(trial.given("indices", &desc, &moved))
}

/// A 2x2 or 3x3 maximum at stride 2, with rows that end anywhere in a vector.
fn halving(trial: &mut Trial) -> (Pool, Vec<usize>, Vec<usize>) {
    let random = &mut trial.random;
    let is_tiled = random.chance(0.2);
    let (side, padding) = if is_tiled { (2, vec![0; 2]) } else { (random.size(2..=3), random.sizes(2, 0..=1)) };
    let [height, width] = [(0, 9), (1, 100)].map(|(axis, most)| {
        let most = random.pick(&[3, most, most]);
        random.size(1..=most).max(side - side.min(2 * padding[axis])).next_multiple_of(1 + usize::from(is_tiled))
    });
    let x = vec![random.size(1..=3), random.pick(&[1, 5, 16, 35]), height, width];
    let [ceil, propagate_nan] = [0.4, 0.5].map(|chance| random.chance(chance));
    let (window, stride) = (vec![side; 2], vec![2; 2]);
    let pool = Pool { is_max: true, window, stride, padding, ceil, count_padding: false, propagate_nan };
    let y = pool.output_sizes(&x);
    (pool, x, y)
}

/// Long windows that overlap, on lines that are sometimes cut into stretches and batches that take several rounds.
fn wide(trial: &mut Trial, is_max: bool) -> (Pool, Vec<usize>, Vec<usize>) {
    let (mut pool, ..) = layer(trial, is_max);
    let random = &mut trial.random;
    let (x, most) = random.pick(&[
        (&[2, 3, 1300][..], 90),
        (&[1, 19, 3, 600], 9),
        (&[1, 1, 530, 19], 9),
        (&[2, 2, 37, 41], 19),
        (&[71, 1, 45, 45], 2),
    ]);
    pool.window = x[2..].iter().map(|&side| random.size(most.min(side) / 2..=most.min(side))).collect();
    pool.stride = x[2..].iter().map(|_| random.pick(&[1, 1, 1, 2, 3])).collect();
    pool.padding = pool.window.iter().map(|&side| random.pick(&[0, side / 2, side - 1])).collect();
    let y = pool.output_sizes(x);
    (pool, x.into(), y)
}

fn run_forward(trial: &mut Trial, dtype: DType, (pool, x, y): (Pool, Vec<usize>, Vec<usize>)) -> Result<()> {
    let (x, y) = (awkward_input(trial, dtype, &x)?, trial.output("y", dtype, &y)?);
    let accuracy = if pool.is_max { Accuracy::EXACT } else { Accuracy::of_each(dtype, 0.2) };
    trial.expect(&y, &pool.forward(&x.values), accuracy);
    let operation = pool.operation().forward(&x.desc)?.with_output(&y.desc)?;
    trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&x), on.write(&y)));
    Ok(())
}

fn run_backward(trial: &mut Trial, dtype: DType, (pool, sizes, y): (Pool, Vec<usize>, Vec<usize>)) -> Result<()> {
    let (x, dy) = (awkward_input(trial, dtype, &sizes)?, trial.input("dy", dtype, &y)?);
    let dx = trial.output("dx", dtype, &sizes)?;
    let accuracy = Accuracy::of_largest(dtype, if pool.is_max { 1.0 } else { 0.01 });
    trial.expect(&dx, &pool.backward(&x.values, &dy.values), accuracy);
    let operation = pool.operation().backward(&x.desc, &dy.desc)?.with_output(&dx.desc)?;
    trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&x), on.read(&dy), on.write(&dx)));
    Ok(())
}

#[test]
fn forward() {
    check("pool forward", 120, |trial| {
        let (is_max, dtype) = (trial.random.chance(0.5), trial.random.float_type());
        let layer = layer(trial, is_max);
        run_forward(trial, dtype, layer)
    });
}

#[test]
fn backward() {
    check("pool backward", 120, |trial| {
        let (is_max, dtype) = (trial.random.chance(0.5), trial.random.float_type());
        let layer = layer(trial, is_max);
        run_backward(trial, dtype, layer)
    });
}

#[test]
fn maxima_at_stride_2() {
    for (name, run) in
        [("halving forward", run_forward as fn(&mut Trial, _, _) -> _), ("halving backward", run_backward)]
    {
        check(name, 100, |trial| {
            let (layer, dtype) = (halving(trial), trial.random.pick(&[DType::F32, DType::F64]));
            run(trial, dtype, layer)
        });
    }
}

#[test]
fn long_windows() {
    for (name, run) in [("long forward", run_forward as fn(&mut Trial, _, _) -> _), ("long backward", run_backward)] {
        check(name, 20, |trial| {
            let (is_max, dtype) = (trial.random.chance(0.6), trial.random.float_type());
            let layer = wide(trial, is_max);
            run(trial, dtype, layer)
        });
    }
}

#[test]
fn the_cpus_work_does_not_grow_with_the_window() -> Result<()> {
    let (cpu, x) = (Device::open("cpu")?, TensorDesc::new(DType::F32, &[1, 2, 700, 700])?);
    for side in [15, 31, 301] {
        for pool in [op::Pool::max([side; 2]), op::Pool::average([side; 2])].map(|pool| pool.stride([1, 1])) {
            let forward = pool.forward(&x)?;
            assert_eq!(cpu.plan(&forward)?.engine(), "pool-separable");
            assert_eq!(cpu.plan(&pool.backward(&x, forward.output())?)?.engine(), "pool-separable");
        }
        let pool = op::Pool::max([side; 2]).stride([1, 1]);
        let indexed = pool.with_indices(&x)?;
        assert_eq!(cpu.plan(&pool.unpool(indexed.output(), indexed.indices(), &x)?)?.engine(), "pool-indexed");
    }
    Ok(())
}

#[test]
fn averages_of_whole_images() {
    check("global average", 30, |trial| {
        let random = &mut trial.random;
        let rank = random.size(1..=3);
        let (window, channels) = (random.sizes(rank, 1..=[40, 8, 4][rank - 1]), random.pick(&[1, 19, 64, 1100, 2100]));
        let x = [vec![random.size(1..=3), channels], window.clone()].concat();
        let (stride, padding) = (vec![1; rank], vec![0; rank]);
        let pool =
            Pool { is_max: false, window, stride, padding, ceil: false, count_padding: true, propagate_nan: true };
        let (y, dtype) = (pool.output_sizes(&x), random.pick(&[DType::F32, DType::F64]));
        run_forward(trial, dtype, (pool, x, y))
    });
}

#[test]
fn with_indices() {
    check("pool with indices", 40, |trial| {
        let ((pool, x, y), dtype) = (layer(trial, true), trial.random.float_type());
        let (x, y) = (awkward_input(trial, dtype, &x)?, trial.output("y", dtype, &y)?);
        let operation = pool.operation().with_indices(&x.desc)?.with_output(&y.desc)?;
        let indices = trial.blank("indices", operation.indices());
        trial.expect(&y, &pool.forward(&x.values), Accuracy::EXACT);
        trial.expect(&indices, &pool.indices(&x.values), Accuracy::EXACT);
        trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&x), on.write(&y), on.write(&indices)));
        Ok(())
    });
}

#[test]
fn unpool() {
    check("unpool", 40, |trial| {
        let ((pool, x, y), dtype) = (layer(trial, true), trial.random.float_type());
        let indices = indices(trial, &pool, &x, &y)?;
        let (y, x) = (trial.input("y", dtype, &y)?, trial.output("x", dtype, &x)?);
        trial.expect(&x, &pool.unpool(&y.values, &indices.values, x.desc.sizes()), Accuracy::of_largest(dtype, 1.0));
        let operation = pool.operation().unpool(&y.desc, &indices.desc, &x.desc)?;
        trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&y), on.read(&indices), on.write(&x)));
        Ok(())
    });
}

#[test]
fn select() {
    check("pool select", 40, |trial| {
        let ((pool, x, y), dtype) = (layer(trial, true), trial.random.float_type());
        let indices = indices(trial, &pool, &x, &y)?;
        let (x, y) = (awkward_input(trial, dtype, &x)?, trial.output("y", dtype, &y)?);
        trial.expect(&y, &pool.select(&x.values, &indices.values), Accuracy::EXACT);
        let operation = pool.operation().select(&x.desc, &indices.desc)?.with_output(&y.desc)?;
        trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&x), on.read(&indices), on.write(&y)));
        Ok(())
    });
}
