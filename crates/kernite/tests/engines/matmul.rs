//! Matrix products.

use kernite::op::MatMul;
use kernite::{DType, PlanOptions, Result, TensorDesc};
use testkit::{Accuracy, Layout, Trial, check, reference};

use crate::conv::owned;
use crate::formulas::Operands;

/// Row-major or transposed as BLAS has them, unless the case's layout is arbitrary.
fn matrix(trial: &mut Trial, dtype: DType, batch: &[usize], rows: usize, columns: usize) -> Result<TensorDesc> {
    let (sizes, axes) = (|rows, columns| [batch, &[rows, columns]].concat(), batch.len());
    match trial.layout {
        Layout::Arbitrary => trial.desc(dtype, &sizes(rows, columns)),
        _ if trial.random.chance(0.6) => TensorDesc::new(dtype, &sizes(rows, columns)),
        _ => TensorDesc::new(dtype, &sizes(columns, rows))?
            .permute(&(0..axes).chain([axes + 1, axes]).collect::<Vec<_>>()),
    }
}

fn product(trial: &mut Trial, batch: usize, sizes: [usize; 3]) -> Result<()> {
    let batches: [[&[usize]; 2]; 5] = [[&[], &[]], [&[], &[]], [&[batch], &[batch]], [&[batch], &[]], [&[1], &[batch]]];
    let batches = trial.random.pick(&batches);
    batch_of(trial, batches, sizes)
}

/// Each operand has batch axes of the given sizes.
pub fn batch_of(trial: &mut Trial, [a_batch, b_batch]: [&[usize]; 2], [m, n, k]: [usize; 3]) -> Result<()> {
    let (dtype, tf32) = (trial.random.float_type(), trial.random.chance(0.35));
    let (a, b) = (matrix(trial, dtype, a_batch, m, k)?, matrix(trial, dtype, b_batch, k, n)?);
    let [a, b] = [("a", a), ("b", b)].map(|(name, desc)| trial.generated(name, &desc, |random| random.real(-1.0, 1.0)));
    let (sums, accuracy) = (reference::matmul(&a.values, &b.values), Accuracy::of_products(dtype, k, tf32));
    let c = matrix(trial, dtype, &sums.sizes[..sums.sizes.len() - 2], m, n)?;
    let c = trial.blended("c", &c);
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
    let packs = trial.random.chance(0.3);
    trial.run_with(&operation, &PlanOptions::new().packed_filter(packs), |plan, on| {
        let packed = packs.then(|| plan.pack(owned(plan.device(), on.read(&b))?)).transpose()?;
        plan.run_with(on.launch(), on.read(&a), packed.as_ref().map_or(on.read(&b), |it| it.view()), on.write(&c))
    });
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

#[test]
fn a_few_rows_or_columns_by_a_wide_matrix() {
    check("matmul thin by wide", 40, |trial| {
        let random = &mut trial.random;
        let (few, many) = (random.pick(&[1, 1, 2, 3, 8, 11]), random.pick(&[5, 64, 250, 512, 1001]));
        let depth = random.pick(&[7, 96, 515, 1024, 200_000 / many / 8 * 8]);
        let (sizes, batch) =
            (random.pick(&[[few, many, depth], [few, many, depth], [many, few, depth]]), random.size(1..=2));
        product(trial, batch, sizes)
    });
}

/// These look like a convolution's small groups, but a batch's matrices do not lie side by side as groups do.
#[test]
fn batches_of_small_square_factors() {
    check("small square factors", 24, |trial| {
        let (batch, rows) = (trial.random.size(2..=9), trial.random.size(2..=20));
        let side = trial.random.pick(&[2, 4, 8, 16]);
        batch_of(trial, [&[batch]; 2], [rows, side, side])
    });
}

#[test]
fn batch_axes_broadcast() {
    check("matmul broadcast", 80, |trial| {
        let random = &mut trial.random;
        let rank = random.size(1..=4);
        let whole = random.sizes(rank, 1..=3);
        let [a, b] = [(); 2].map(|()| {
            let lacking = if random.chance(0.3) { random.size(0..=rank) } else { 0 };
            whole[lacking..].iter().map(|&size| if random.chance(0.3) { 1 } else { size }).collect::<Vec<_>>()
        });
        let sizes = [(); 3].map(|()| random.pick(&[1, 3, 8, 16, 21]));
        batch_of(trial, [&a, &b], sizes)
    });
}

/// The long side crosses the buffers that the engines for a few rows keep.
#[test]
fn one_long_side() {
    check("matmul long", 24, |trial| {
        let mut sizes = [(); 3].map(|()| trial.random.pick(&[1, 1, 2, 5, 9, 19]));
        sizes[trial.random.size(0..=2)] = trial.random.size(1000..=9000);
        product(trial, 2, sizes)
    });
}
