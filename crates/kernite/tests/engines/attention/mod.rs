//! Fused attention.

mod case;
mod limits;

use case::{Case, Kind};
use kernite::Result;
use testkit::{Accuracy, Array, Trial, check, rounded};

/// Statistics of ragged queries may be ragged or not.
fn stored_statistics(trial: &mut Trial, case: &Case, dense: &Array) -> Array {
    if trial.random.chance(0.5) { case.queries.stored(dense) } else { dense.clone() }
}

fn check_forward(trial: &mut Trial, kind: Kind) -> Result<()> {
    let case = Case::new(trial, kind)?;
    let (result, [q, k, v]) = (case.reference.forward(case.dense.each_ref()), &case.operands);
    let stored = case.queries.stored(&result.out);
    let desc = case.layout(trial, &stored.sizes)?;
    let out = trial.blank("out", &desc);
    trial.expect(&out, &stored, Accuracy::of_largest(case.dtype, 0.1));
    let mut operation = case.settings.forward(&q.desc, &k.desc, &v.desc)?.with_output(&out.desc)?;
    let mut statistics = None;
    if trial.random.chance(0.6) {
        let stored = stored_statistics(trial, &case, &result.statistics);
        let desc = trial.desc(case.dtype.accumulator(), &stored.sizes)?;
        let saved = statistics.insert(trial.blank("statistics", &desc));
        trial.expect(saved, &stored, Accuracy::of_each(case.dtype, 1.0));
        operation = operation.with_statistics(&desc)?;
    }
    trial.run(&operation, |plan, on| {
        plan.run_with(on.launch(), &case.inputs(on), on.write(&out), statistics.as_ref().map(|it| on.write(it)))
    });
    Ok(())
}

#[test]
fn forward() {
    check("attention forward", 160, |trial| check_forward(trial, Kind::Forward));
}

#[test]
fn decoding() {
    check("attention decoding", 80, |trial| check_forward(trial, Kind::Decoding));
}

#[test]
fn backward() {
    check("attention backward", 120, |trial| {
        let case = Case::new(trial, Kind::Backward)?;
        let (dtype, dense, [q, k, v]) = (case.dtype, case.dense.each_ref(), &case.operands);
        let mut forward = case.reference.forward(dense);
        forward.out = forward.out.map(|value| rounded(dtype, value));
        let dense_dout = forward.out.map(|_| rounded(dtype, trial.random.real(-1.0, 1.0)));
        let [dq, dk, dv, dscores] = case.reference.backward(dense, &forward, &dense_dout);

        let mut input = |name, dense: &Array| {
            let stored = case.queries.stored(&case.queries.poisoned(dense));
            case.layout(trial, &stored.sizes).map(|desc| trial.given(name, &desc, &stored))
        };
        let (out, dout) = (input("out", &forward.out)?, input("dout", &dense_dout)?);
        let stored = stored_statistics(trial, &case, &case.queries.poisoned(&forward.statistics));
        let desc = trial.desc(dtype.accumulator(), &stored.sizes)?;
        let statistics = trial.given("statistics", &desc, &stored);

        // A score's gradient is a difference of two products of rows, which may cancel, times its probability.
        let (squares, product) = (forward.probabilities.map(|it| it * it), (dense[2].sizes[3] as f64).sqrt() / 4.0);
        let terms = |sizes: &[usize]| product * squares.sum(sizes).magnitude().sqrt();
        let (scores, scale) = (&squares.sizes, case.reference.scale.abs());
        let [of_query, of_key] = [[scores[2], 1], [1, scores[3]]].map(|kept| terms(&[&scores[..2], &kept].concat()));
        let mut output = |name, stored: Array, terms| {
            let desc = case.layout(trial, &stored.sizes)?;
            let gradient = trial.blank(name, &desc);
            trial.expect(&gradient, &stored, Accuracy::of_largest(dtype, terms));
            Result::<_>::Ok(gradient)
        };
        let dq = output("dq", case.queries.stored(&dq), scale * of_query / 2.0)?;
        let dk = output("dk", case.keys.stored(&dk), scale * of_key / 2.0)?;
        let dv = output("dv", case.keys.stored(&dv), of_key / product / 4.0)?;
        let operation = case.settings.backward(&q.desc, &k.desc, &v.desc, &out.desc, &dout.desc, &statistics.desc)?;
        let (mut operation, mut dbias) = (operation.with_gradients(&dq.desc, &dk.desc, &dv.desc)?, None);
        if let Some(bias) = case.bias.as_ref().filter(|_| trial.random.chance(0.7)) {
            let sizes = [&[1; 4][bias.desc.rank()..], bias.desc.sizes()].concat();
            let desc = trial.desc(bias.desc.dtype(), bias.desc.sizes())?;
            let gradient = dbias.insert(trial.blank("dbias", &desc));
            trial.expect(
                gradient,
                &dscores.sum(&sizes).reshaped(desc.sizes()),
                Accuracy::of_largest(dtype, terms(&sizes)),
            );
            operation = operation.with_bias_gradient(&desc)?;
        }
        trial.run(&operation, |plan, on| {
            let ([out, dout, statistics], dbias) = ([&out, &dout, &statistics].map(|it| on.read(it)), dbias.as_ref());
            let [dq, dk, dv] = [&dq, &dk, &dv].map(|it| on.write(it));
            plan.run_with(
                on.launch(),
                &case.inputs(on),
                out,
                dout,
                statistics,
                dq,
                dk,
                dv,
                dbias.map(|it| on.write(it)),
            )
        });
        Ok(())
    });
}
