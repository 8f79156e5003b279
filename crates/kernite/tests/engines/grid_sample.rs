//! The grid sampler and the affine grid.

use kernite::op::{AffineGrid, AffineGridBackward, GridPadding, GridSample};
use kernite::{DType, Result};
use testkit::{Accuracy, Operand, Trial, check, reference};

/// A sampler, its reference, an image and a grid.
fn any(trial: &mut Trial) -> Result<(GridSample, reference::GridSample, Operand, Operand)> {
    let random = &mut trial.random;
    let (dtype, align_corners, nearest) = (random.float_type(), random.chance(0.5), random.chance(0.2));
    let padding = random.pick(&[GridPadding::Zeros, GridPadding::Zeros, GridPadding::Border, GridPadding::Reflection]);
    let (batch, channels) = (random.size(1..=3), random.pick(&[1, 2, 3, 8, 12, 16, 37]));
    let sizes = [vec![batch, channels], random.sizes(2, 1..=19)].concat();
    let widest = random.pick(&[9, 30, 300]);
    let points = [batch, random.size(1..=11), random.size(1..=widest), 2];
    // Sixty-fourths lie exactly where they should in every type, on the pixels' centres and edges too. A small spread
    // crowds the points onto a few pixels.
    let (spread, strays) = (random.pick(&[0.05, 1.0, 1.3, 3.9]), random.pick(&[0.0, 0.0, 0.02]));
    let far: &[f64] =
        if padding == GridPadding::Reflection { &[f64::NAN, 100.0] } else { &[f64::NAN, f64::INFINITY, -6e4] };
    let x = trial.input("x", dtype, &sizes)?;
    let grid = trial.input_from("grid", dtype, &points, |random| match random.chance(strays) {
        true => random.pick(far),
        false => (random.real(-spread, spread) * 64.0).round() / 64.0,
    })?;
    let sampler = GridSample::new().align_corners(align_corners).padding(padding).nearest(nearest);
    Ok((sampler, reference::GridSample { align_corners, padding, nearest }, x, grid))
}

#[test]
fn forward() {
    check("grid sample forward", 120, |trial| {
        let (sampler, reference, x, grid) = any(trial)?;
        let (dtype, result) = (x.desc.dtype(), reference.forward(&x.values, &grid.values));
        let y = trial.output("y", dtype, &result.sizes)?;
        trial.expect(&y, &result, Accuracy::of_largest(dtype, 0.5));
        let operation = sampler.forward(&x.desc, &grid.desc)?.with_output(&y.desc)?;
        trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&x), on.read(&grid), on.write(&y)));
        Ok(())
    });
}

#[test]
fn backward() {
    check("grid sample backward", 120, |trial| {
        let (sampler, reference, x, grid) = any(trial)?;
        let (dtype, sizes) = (x.desc.dtype(), x.desc.sizes());
        let dy = trial.input("dy", dtype, sampler.forward(&x.desc, &grid.desc)?.output().sizes())?;
        let (of_image, of_grid) = reference.backward(&x.values, &grid.values, &dy.values);
        let dx = trial.output("dx", dtype, sizes)?;
        trial.expect(&dx, &of_image, Accuracy::of_largest(dtype, (grid.desc.len() as f64).sqrt() / 8.0));
        let mut operation = sampler.backward(&x.desc, &grid.desc, &dy.desc)?.with_output(&dx.desc)?;
        let dgrid = trial.random.chance(0.8).then(|| trial.blended("dgrid", &grid.desc.contiguous()));
        match &dgrid {
            Some(dgrid) => trial.expect(dgrid, &of_grid, Accuracy::of_largest(dtype, 1.0)),
            None => operation = operation.without_grid_gradient(),
        }
        trial.run(&operation, |plan, on| {
            let dgrid = dgrid.as_ref().map(|it| on.write(it));
            plan.run_with(on.launch(), on.read(&x), on.read(&grid), on.read(&dy), on.write(&dx), dgrid)
        });
        Ok(())
    });
}

/// A type, the sizes of a grid, and whether corners are aligned.
fn any_grid(trial: &mut Trial) -> (DType, [usize; 4], bool) {
    let (most, random) = (trial.random.pick(&[2, 12, 90]), &mut trial.random);
    (random.float_type(), [random.size(1..=4), random.size(1..=most), random.size(1..=most), 2], random.chance(0.5))
}

#[test]
fn affine() {
    check("affine grid", 40, |trial| {
        let (dtype, sizes @ [batch, height, width, _], align_corners) = any_grid(trial);
        let (theta, grid) = (trial.input("theta", dtype, &[batch, 2, 3])?, trial.output("grid", dtype, &sizes)?);
        let expected = reference::affine_grid(&theta.values, [height, width], align_corners);
        trial.expect(&grid, &expected, Accuracy::of_largest(dtype, 1.0));
        let operation = AffineGrid::new(&theta.desc, [height, width], align_corners)?.with_output(&grid.desc)?;
        trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&theta), on.write(&grid)));
        Ok(())
    });
}

#[test]
fn affine_backward() {
    check("affine grid backward", 40, |trial| {
        let (dtype, sizes @ [batch, height, width, _], align_corners) = any_grid(trial);
        let (dgrid, dtheta) = (trial.input("dgrid", dtype, &sizes)?, trial.output("dtheta", dtype, &[batch, 2, 3])?);
        let expected = reference::affine_grid_backward(&dgrid.values, align_corners);
        trial.expect(&dtheta, &expected, Accuracy::of_products(dtype, height * width, false));
        let operation = AffineGridBackward::new(&dgrid.desc, align_corners)?.with_output(&dtheta.desc)?;
        trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&dgrid), on.write(&dtheta)));
        Ok(())
    });
}
