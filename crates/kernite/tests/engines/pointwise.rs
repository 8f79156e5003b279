//! The pointwise expression by itself. Those of convolutions, products and norms are tested with them.

use std::collections::HashSet;

use kernite::op::{self, BatchNorm, Conv, Expression, MatMul, Pointwise};
use kernite::{DType, Device, Element, ErrorKind, Result, Tensor, TensorDesc};
use testkit::reference::{Activation, Domain, FUNCTIONS, Formula, Function, Number};
use testkit::{Accuracy, Array, DTYPES, Random, Trial, check, devices};

use crate::formulas::Operands;
use crate::map::broadcast;
use crate::shapes;

/// Runs `formula` into a new output, or now and then over its first input.
fn run(trial: &mut Trial, operands: &Operands, formula: &Formula, dtype: DType, accuracy: Accuracy) -> Result<()> {
    let Operands { sizes, inputs, scalars } = operands;
    let in_place = inputs.first().filter(|first| {
        let is_whole = first.desc.sizes() == sizes && first.desc == first.desc.contiguous();
        is_whole && first.desc.dtype() == dtype && first.alpha == 1.0 && trial.random.chance(0.5)
    });
    let out = in_place.cloned().map_or_else(|| trial.output("out", dtype, sizes), Ok)?;
    trial.expect(&out, &formula.array(sizes), accuracy);
    trial.run(&Pointwise::new(&formula.expression, &operands.descs(), &out.desc)?, |plan, on| {
        if in_place.is_none() {
            return plan.run_with(on.launch(), &operands.views(on), scalars, on.write(&out));
        }
        let others: Vec<_> = inputs[1..].iter().map(|input| on.read(input)).collect();
        plan.run_in_place_with(on.launch(), on.write(&out), &others, scalars)
    });
    Ok(())
}

#[test]
fn random_expressions() {
    check("random expressions", 240, |trial| {
        let mut operands = Operands::new(&shapes::any(&mut trial.random, 0..=5));
        let usual = if trial.random.chance(0.75) { trial.random.float_type() } else { trial.random.pick(&DTYPES[4..]) };
        let steps = trial.random.size(1..=10);
        let formula = operands.exact(trial, usual, steps)?;
        let dtype = if trial.random.chance(0.7) { usual } else { trial.random.pick(&DTYPES) };
        run(trial, &operands, &formula, dtype, Accuracy::EXACT)
    });
}

/// Both signs, far into the tails, and the values at which functions are singular.
fn spread(random: &mut Random) -> f64 {
    let special = [0.0, 1.0, -1.0, 0.5, 2.5, f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
    if random.chance(0.1) {
        random.pick(&special)
    } else {
        random.real(-1.0, 1.0) * random.pick(&[1e-3, 1.0, 4.0, 12.0])
    }
}

/// The formula that `choice` numbers. Functions are tested several at once, since a GPU compiles each expression.
fn one_of(formulas: &[Formula], choice: &Formula) -> Formula {
    let (equal, select) = (Function::named("equal"), Function::named("select"));
    formulas.iter().enumerate().skip(1).fold(formulas[0].clone(), |others, (place, formula)| {
        let values = vec![Number::Integer(place as i64); choice.values.len()];
        let place = Formula { expression: Expression::integer(place as i64), values };
        select.of(&[&equal.of(&[choice, &place]), formula, &others])
    })
}

#[test]
fn each_function_of_reals() {
    let functions: Vec<_> = FUNCTIONS.iter().filter(|function| function.domain != Domain::Integers).collect();
    for (group, dtype) in functions.chunks(5).flat_map(|group| [(group, DType::F32), (group, DType::F64)]) {
        let names: Vec<_> = group.iter().map(|function| function.name).collect();
        check(&format!("{names:?} of {dtype}"), 2, |trial| {
            let mut operands = Operands::new(&[group.len(), trial.random.size(500..=900)]);
            let desc = trial.desc(dtype, &operands.sizes)?;
            let leaves = ["a", "b", "c"].map(|name| operands.input(trial.generated(name, &desc, spread)));
            let rows = Array::from_fn(&[group.len(), 1], |index| index[0] as f64);
            let row = operands.input(trial.given("row", &TensorDesc::new(dtype, &rows.sizes)?, &rows));
            let formulas: Vec<_> =
                group.iter().map(|function| function.of(&leaves.each_ref()[..function.arity])).collect();
            // The reference's error function is a difference from 1.
            let accuracy = Accuracy::of_each(dtype, if names.contains(&"erf") { 1e-3 } else { 0.0 });
            run(trial, &operands, &one_of(&formulas, &row), dtype, accuracy)
        });
    }
}

#[test]
fn activations_of_sums_and_their_gradients() {
    check("activations in expressions", 60, |trial| {
        let (activation, dtype) = (trial.random.pick(&Activation::ALL), trial.random.float_type());
        let mut operands = Operands::new(&shapes::any(&mut trial.random, 1..=4));
        let x = operands.exact(trial, dtype, 2)?;
        let dy = broadcast(trial, "dy", dtype, &operands.sizes, |random| random.real(-1.0, 1.0))?;
        let dy = operands.input(dy);
        let formula = if trial.random.chance(0.5) { x.activate(activation) } else { x.gradient(activation, &dy) };
        run(trial, &operands, &formula, dtype, Accuracy::of_each(dtype, 0.5))
    });
}

/// `expression` of lists of one length.
fn evaluated<T: Element, U: Element>(device: &Device, expression: &Expression, inputs: &[&[T]]) -> Result<Vec<U>> {
    let desc = TensorDesc::new(T::DTYPE, &[inputs[0].len()])?;
    let inputs = inputs.iter().map(|values| Tensor::from_slice(device, &desc, values)).collect::<Result<Vec<_>>>()?;
    let mut out = Tensor::zeros(device, &desc.with_dtype(U::DTYPE))?;
    let plan = device.plan(&Pointwise::new(expression, &vec![desc; inputs.len()], out.desc())?)?;
    plan.run(&Vec::from_iter(inputs.iter().map(Tensor::view)), &[], out.view_mut())?;
    out.to_vec()
}

#[test]
fn each_function_of_extreme_integers() -> Result<()> {
    let edges = [i64::MIN, i64::MIN + 1, -(1 << 53) - 1, -64, -7, -2, -1, 0, 1, 2, 3, 63, 64, 300, 1 << 31, i64::MAX];
    let pairs = || edges.into_iter().flat_map(|a| edges.map(|b| [a, b, a ^ b]));
    let lists: [Vec<_>; 3] = std::array::from_fn(|place| pairs().map(|pair| pair[place]).collect());
    let leaves = [0, 1, 2].map(|place| Formula {
        expression: Expression::input(place),
        values: lists[place].iter().map(|&value| Number::Integer(value)).collect(),
    });
    let formulas = FUNCTIONS.iter().map(|function| function.of(&leaves.each_ref()[..function.arity]));
    let formulas: Vec<_> = formulas.filter(|formula| !formula.is_real()).collect();
    assert!(formulas.len() > 30);
    for (device, group) in devices().iter().flat_map(|device| formulas.chunks(5).map(move |group| (device, group))) {
        let whole = one_of(group, &Formula { expression: Expression::input(3), ..leaves[0].clone() }).expression;
        for (place, Formula { expression, values }) in group.iter().enumerate() {
            let inputs = [&lists[0][..], &lists[1], &lists[2], &vec![place as i64; values.len()]];
            let got = evaluated::<i64, i64>(device, &whole, &inputs)?;
            for ((got, want), pair) in got.into_iter().zip(values).zip(pairs()) {
                assert_eq!(Number::Integer(got), *want, "{expression:?} of {pair:?} on {}", device.name());
            }
        }
    }
    Ok(())
}

#[test]
fn casts_saturate_and_exp_and_ln_reach_the_ends_of_the_range() -> Result<()> {
    let x = || Expression::input(0);
    let reals = [f32::NAN, f32::INFINITY, -3e38, 3e9, 255.5, 2.5, -0.5];
    for device in devices() {
        let cast = |dtype| evaluated::<f32, i64>(device, &(x().cast(dtype) ^ Expression::integer(0)), &[&reals]);
        assert_eq!(cast(DType::U8)?, [0, 255, 0, 255, 255, 2, 0]);
        assert_eq!(cast(DType::I32)?, [0, i32::MAX, i32::MIN, i32::MAX, 256, 2, 0].map(i64::from));
        assert_eq!(cast(DType::I64)?, [0, i64::MAX, i64::MIN, 3_000_000_000, 256, 2, 0]);
        assert_eq!(evaluated::<f32, u8>(device, &x().cast(DType::U8), &[&reals])?, [0, 255, 0, 255, 255, 2, 0]);

        let ends = [88.7f32, -87.0];
        for (got, x) in evaluated::<f32, f32>(device, &x().exp(), &[&ends])?.into_iter().zip(ends) {
            assert!((got / x.exp() - 1.0).abs() < 1e-5, "exp({x}) is {got} on {}", device.name());
        }
        let ends = [f32::MAX, f32::MIN_POSITIVE];
        for (got, x) in evaluated::<f32, f32>(device, &x().ln(), &[&ends])?.into_iter().zip(ends) {
            assert!((got / x.ln() - 1.0).abs() < 1e-6, "ln({x}) is {got} on {}", device.name());
        }
    }
    Ok(())
}

/// Large enough that the CPU's stores pass the cache.
#[test]
fn a_large_output() {
    check("large expression", 1, |trial| {
        let mut operands = Operands::new(&[1031, 2050]);
        let values = Array::from_fn(&operands.sizes, |index| (index[0] + 3 * index[1]) as f64);
        let desc = TensorDesc::new(DType::F64, &operands.sizes)?;
        trial.aligned = true;
        let x = operands.input(trial.given("x", &desc, &values));
        let out = trial.blank("out", &desc);
        trial.expect(&out, &values.map(|x| x * x - x), Accuracy::EXACT);
        let expression = x.expression.clone() * x.expression.clone() - x.expression;
        let operation = Pointwise::new(&expression, &[desc], &desc)?;
        trial.run(&operation, |plan, on| plan.run_with(on.launch(), &operands.views(on), &[], on.write(&out)));
        Ok(())
    });
}

#[test]
fn equal_expressions_hash_alike() -> Result<()> {
    let desc = TensorDesc::new(DType::F32, &[4])?;
    let scaled = |factor: f64| Expression::input(0) * Expression::real(factor);
    let leaky = |slope: f64| scaled(1.0).activate(op::Activation::leaky_relu(slope));
    let all = || [scaled(0.0), scaled(-0.0), scaled(f64::NAN), leaky(0.1), leaky(0.2), scaled(0.0).exp()];
    assert_eq!(all().into_iter().chain(all()).collect::<HashSet<_>>().len(), 6);
    let operations = all().into_iter().chain(all()).map(|expression| Pointwise::new(&expression, &[desc], &desc));
    assert_eq!(operations.map(|operation| Ok(operation?.to_string())).collect::<Result<HashSet<_>>>()?.len(), 6);
    Ok(())
}

#[test]
fn faults_are_named() -> Result<()> {
    use ErrorKind::{InvalidArgument, Unsupported};
    #[track_caller]
    fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
        let error = outcome.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
    let (desc, x) = (TensorDesc::new(DType::F32, &[2, 2, 2])?, || Expression::input(0));
    let alone = |expression: Expression| Pointwise::new(&expression, &[desc], &desc);
    assert_refused(alone(Expression::input(1)), InvalidArgument, "input 1, but there are 1");
    assert_refused(alone(Expression::scalar(usize::MAX)), Unsupported, "limit is 8 scalars");
    assert_refused(alone(Expression::result()), InvalidArgument, "no epilogue");
    assert_refused(alone(x() & x()), Unsupported, "needs integers");
    assert_refused(alone(x().activate(op::Activation::elu(f64::NAN))), InvalidArgument, "coefficient");
    assert_refused(Pointwise::new(&x(), &[desc; 9], &desc), Unsupported, "limit is 8");
    assert_refused(Pointwise::new(&x(), &[TensorDesc::new(DType::F32, &[3])?], &desc), InvalidArgument, "input 0");
    // As a tree, the longest of these would have 2^100000 leaves.
    let squared = |times: usize| (0..times).fold(x(), |value, _| value.clone() * value);
    alone(squared(47))?;
    assert_refused(alone(squared(48)), Unsupported, "limit of 48 steps");
    assert_refused(alone(squared(100_000)), Unsupported, "limit of 48 steps");
    assert_refused(alone((0..15).fold(x(), |value, _| value.cast(DType::U8).sqrt())), Unsupported, "limit of 48 steps");

    let (conv, sum) = (|| Conv::new().forward(&desc, &desc), Expression::result() + x());
    let one = TensorDesc::new(DType::F32, &[])?;
    assert_refused(conv()?.then(&x(), &[one]), InvalidArgument, "never uses");
    assert_refused(conv()?.then(&sum, &[one.with_dtype(DType::F64)]), Unsupported, "no f64");
    let norm = BatchNorm::new().activation(op::Activation::relu()).inference(&desc)?;
    assert_refused(norm.then(&sum, &[one]), InvalidArgument, "activation already");
    let (a, b) = (TensorDesc::new(DType::F32, &[2, 0])?, TensorDesc::new(DType::F32, &[0, 2])?);
    assert_refused(MatMul::new(&a, &b)?.then(&sum, &[one]), Unsupported, "k is 0");

    let device = Device::open("cpu")?;
    let (input, mut out) = (Tensor::zeros(&device, &desc)?, Tensor::zeros(&device, &desc)?);
    let plan = device.plan(&alone(x() * Expression::scalar(0))?)?;
    assert_refused(plan.run(&[input.view()], &[], out.view_mut()), InvalidArgument, "0 scalars, but takes 1");
    assert_refused(plan.run(&[], &[1.0], out.view_mut()), InvalidArgument, "0 inputs, but takes 1");
    Ok(())
}
