//! Matrix products.

use kernite::op::MatMul;
use kernite::{DType, Result, TensorDesc};
use testkit::{Accuracy, Layout, Trial, check, reference};

use crate::formulas::Operands;

/// Row-major or transposed as BLAS has them, unless the case's layout is arbitrary.
fn matrix(trial: &mut Trial, dtype: DType, batch: Option<usize>, rows: usize, columns: usize) -> Result<TensorDesc> {
    let sizes = |rows, columns| batch.into_iter().chain([rows, columns]).collect::<Vec<_>>();
    match trial.layout {
        Layout::Arbitrary => trial.desc(dtype, &sizes(rows, columns)),
        _ if trial.random.chance(0.6) => TensorDesc::new(dtype, &sizes(rows, columns)),
        _ => TensorDesc::new(dtype, &sizes(columns, rows))?.permute(if batch.is_some() { &[0, 2, 1] } else { &[1, 0] }),
    }
}

fn product(trial: &mut Trial, batch: usize, sizes: [usize; 3]) -> Result<()> {
    let batches = [(None, None), (None, None), (Some(batch), Some(batch)), (Some(batch), None), (Some(1), Some(batch))];
    let batches = trial.random.pick(&batches);
    batch_of(trial, batches.into(), sizes)
}

/// Each operand has a batch axis of the given size, or none.
pub fn batch_of(trial: &mut Trial, [a_batch, b_batch]: [Option<usize>; 2], [m, n, k]: [usize; 3]) -> Result<()> {
    let (dtype, tf32) = (trial.random.float_type(), trial.random.chance(0.35));
    let (a, b) = (matrix(trial, dtype, a_batch, m, k)?, matrix(trial, dtype, b_batch, k, n)?);
    let c = matrix(trial, dtype, a_batch.max(b_batch), m, n)?;
    let [a, b] = [("a", a), ("b", b)].map(|(name, desc)| trial.generated(name, &desc, |random| random.real(-1.0, 1.0)));
    let c = trial.blended("c", &c);
    let (sums, accuracy) = (reference::matmul(&a.values, &b.values), Accuracy::of_products(dtype, k, tf32));
    let operation = MatMul::new(&a.desc, &b.desc)?.allow_tf32(tf32).with_output(&c.desc)?;
    if trial.random.chance(0.35) {
        let mut operands = Operands::new(c.desc.sizes());
        let (epilogue, largest) = operands.epilogue(trial, dtype, &c.blend(&sums))?;
        trial.expect_stored(&c, epilogue.array(c.desc.sizes()), accuracy.at_least(largest));
        trial.run(&operation.then(&epilogue.expression, &operands.descs())?, |plan, on| {
            plan.run_with(on.launch(), on.read(&a), on.read(&b), &operands.views(on), &operands.scalars, on.write(&c))
        });
        return Ok(());
    }
    trial.expect(&c, &sums, accuracy);
    trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&a), on.read(&b), on.write(&c)));
    Ok(())
}

#[test]
fn arbitrary() {
    check("matmul arbitrary", 120, |trial| {
        let random = &mut trial.random;
        let sizes = [(); 3].map(|()| if random.chance(0.3) { random.size(1..=3) } else { random.size(1..=75) });
        let batch = random.size(1..=5);
        product(trial, batch, sizes)
    });
}

#[test]
fn large() {
    check("matmul large", 40, |trial| {
        let random = &mut trial.random;
        let mut sizes = [(); 3].map(|()| random.pick(&[1, 10, 32, 64, 96, 128, 128, 136, 200, 256, 259]));
        // One long side crosses the cache blocks and has sums split, while the reference stays quick.
        let (long, batch) = (random.size(0..=5), random.size(1..=3));
        if long < 3 {
            sizes = sizes.map(|size| size.min(128));
            sizes[long] = random.pick(&[520, 1024, 1111, 3136]) / batch;
        }
        product(trial, batch, sizes)
    });
}

/// These look like a convolution's small groups, but a batch's matrices do not lie side by side as groups do.
#[test]
fn batches_of_small_square_factors() {
    check("small square factors", 24, |trial| {
        let (batch, rows) = (trial.random.size(2..=9), trial.random.size(2..=20));
        let side = trial.random.pick(&[2, 4, 8, 16]);
        batch_of(trial, [Some(batch); 2], [rows, side, side])
    });
}
