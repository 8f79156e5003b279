//! Recurrent networks.

use kernite::op::{self, Dropout, RnnCell, RnnDirection, RnnParameter};
use kernite::{DType, DeviceKind, Launch, Result, Tensor, TensorDesc};
use testkit::reference::{Rnn, Sequences, Unrolled, dropout_mask};
use testkit::{Accuracy, Array, Operand, Random, Trial, check, devices};

const TRAINED: [RnnCell; 6] = [RnnCell::Lstm, RnnCell::Lstm, RnnCell::Gru, RnnCell::Gru, RnnCell::Tanh, RnnCell::Relu];

/// A network, and the steps and examples to run it on. Most are small, and a few are long, wide or many.
fn shape(random: &mut Random, cell: RnnCell) -> (Rnn, usize, usize) {
    let [hidden, steps, batch] = match random.size(0..=12) {
        12 => [random.size(65..=130), random.size(5..=6), random.size(2..=5)],
        0 => [random.size(130..=if cell == RnnCell::Lstm { 200 } else { 540 }), 2, random.size(1..=3)],
        1 => [random.size(1..=9), random.size(2..=3), random.size(65..=140)],
        2 => [random.size(1..=20), random.size(20..=60), random.size(1..=2)],
        3 | 4 => [random.pick(&[16, 32, 48, 64]), random.size(1..=5), random.pick(&[1, 1, 4])],
        _ => [random.size(1..=37), random.size(1..=7), random.size(1..=9)],
    };
    let rnn = Rnn {
        cell,
        inputs: random.pick(&[1, 3, 8, 16, 21]),
        hidden,
        projection: (cell == RnnCell::Lstm && random.chance(0.4)).then(|| random.size(1..=hidden + 2)),
        layers: if hidden > 64 { 1 } else { random.pick(&[1, 1, 2, 3]) },
        direction: random.pick(&[RnnDirection::Forward, RnnDirection::Reverse, RnnDirection::Both, RnnDirection::Both]),
        biases: [random.chance(0.8), random.chance(0.8)],
    };
    (rnn, steps, batch)
}

struct Case {
    rnn: Rnn,
    settings: op::Rnn,
    dtype: DType,
    tf32: bool,
    steps: usize,
    lengths: Vec<usize>,
    given_lengths: Option<Operand>,
    is_packed: bool,
    padding: f64,
    weights: Operand,
}

/// The operands at one end of a network.
struct End {
    values: Operand,
    states: [Option<Operand>; 2],
}

impl End {
    fn descs(&self) -> [Option<&TensorDesc>; 2] {
        self.states.each_ref().map(|state| state.as_ref().map(|state| &state.desc))
    }

    fn states<T>(&self, view: impl Fn(&Operand) -> T) -> (Option<T>, Option<T>) {
        self.states.each_ref().map(|state| state.as_ref().map(&view)).into()
    }
}

impl Case {
    fn new(trial: &mut Trial, cell: RnnCell, dtype: DType) -> Result<Self> {
        let random = &mut trial.random;
        let ((rnn, steps, batch), form) = (shape(random, cell), random.size(0..=2));
        let (is_packed, padding, index) =
            (form == 2, random.pick(&[0.0, -3.0]), random.pick(&[DType::I32, DType::I64]));
        let mut lengths = random.sizes(batch, if form == 0 { steps } else { 0 }..=steps);
        if is_packed {
            lengths[0] = lengths[0].max(1);
            lengths.sort_by(|a, b| b.cmp(a));
        }
        let (desc, values) = (trial.desc(index, &[batch])?, Array::from_fn(&[batch], |at| lengths[at[0]] as f64));
        let given_lengths = (form > 0).then(|| trial.given("lengths", &desc, &values));
        // TF32 is a rounding like that of the half types, which would change ReLU's gradient outright.
        let tf32 = dtype == DType::F32 && cell != RnnCell::Relu && trial.random.chance(0.5);
        let settings = rnn.operation().padding(padding).allow_tf32(tf32);
        let settings = [settings, settings.lengths(&desc), settings.packed(&desc, steps)][form];
        let range = (rnn.hidden.max(rnn.inputs) as f64).powf(-0.5);
        let weights = trial.generated("weights", &settings.weights(dtype)?, |random| random.real(-range, range));
        Ok(Self { rnn, settings, dtype, tf32, steps, lengths, given_lengths, is_packed, padding, weights })
    }

    /// The time and the example of each row of an operand.
    fn rows(&self) -> Vec<[usize; 2]> {
        let all = (0..self.steps).flat_map(|time| (0..self.lengths.len()).map(move |example| [time, example]));
        all.filter(|&[time, example]| !self.is_packed || time < self.lengths[example]).collect()
    }

    /// Padded sequences as an operand holds them, with `padding` past their lengths.
    fn stored(&self, padded: &Array, padding: f64) -> Array {
        let (rows, (leading, features)) = (self.rows(), padded.sizes.split_at(2));
        let (width, count) = (features.iter().product::<usize>(), [rows.len()]);
        let values = rows.iter().flat_map(|&[time, example]| {
            let row = &padded.values[(time * self.lengths.len() + example) * width..][..width];
            row.iter().map(move |&value| if time < self.lengths[example] { value } else { padding })
        });
        Array { sizes: [if self.is_packed { &count } else { leading }, features].concat(), values: values.collect() }
    }

    fn state_sizes(&self) -> [[usize; 3]; 2] {
        let [directions, outputs] = self.rnn.directions();
        [outputs, self.rnn.hidden].map(|width| [self.rnn.layers * directions, self.lengths.len(), width])
    }

    fn has_state(&self, trial: &mut Trial, which: usize) -> bool {
        trial.random.chance(0.7) && (which == 0 || self.rnn.cell == RnnCell::Lstm)
    }

    /// Random inputs, whose padding is NaN.
    fn inputs(&self, trial: &mut Trial, name: &'static str, features: &[usize]) -> Result<(End, Sequences)> {
        let sizes = [&[self.steps, self.lengths.len()], features].concat();
        let values = Array::from_fn(&sizes, |_| testkit::rounded(self.dtype, trial.random.real(-1.0, 1.0)));
        let stored = self.stored(&values, f64::NAN);
        let desc = trial.desc(self.dtype, &stored.sizes)?;
        let mut end = End { values: trial.given(name, &desc, &stored), states: [None, None] };
        let mut states = self.state_sizes().map(|sizes| Array::filled(&sizes, 0.0));
        for (which, state) in states.iter_mut().enumerate() {
            if self.has_state(trial, which) {
                let given = end.states[which].insert(trial.input("a state", self.dtype, &state.sizes)?);
                *state = given.values.clone();
            }
        }
        Ok((end, Sequences { values, states }))
    }

    fn outputs(&self, trial: &mut Trial, names: [&'static str; 3], expected: &Sequences, padding: f64) -> Result<End> {
        let output = |trial: &mut Trial, name, expected: &Array| -> Result<Operand> {
            let output = trial.output(name, self.dtype, &expected.sizes)?;
            trial.expect(&output, expected, self.accuracy(expected));
            Ok(output)
        };
        let mut end =
            End { values: output(trial, names[0], &self.stored(&expected.values, padding))?, states: [None, None] };
        for which in 0..2 {
            if self.has_state(trial, which) {
                end.states[which] = Some(output(trial, names[1 + which], &expected.states[which])?);
            }
        }
        Ok(end)
    }

    /// A GPU rounds to a half type what goes into each of a layer's two products, besides the result.
    fn accuracy(&self, expected: &Array) -> Accuracy {
        let roundings = if self.dtype.size() == 2 { 1 + 2 * self.rnn.layers } else { 1 };
        let magnitude = expected.magnitude().max(1.0) * (roundings as f64).sqrt();
        Accuracy::of_products(self.dtype, 0, self.tf32).at_least(magnitude)
    }

    /// The inputs, the outputs, the settings for both, and the reference's pass.
    fn forward(&self, trial: &mut Trial, kept: Option<&Array>) -> Result<(End, End, op::Rnn, Unrolled)> {
        let (x, inputs) = self.inputs(trial, "x", &[self.rnn.inputs])?;
        let unrolled = self.rnn.forward(&inputs, &self.weights.values, &self.lengths, kept);
        let y = self.outputs(trial, ["y", "the last h", "the last c"], &unrolled.outputs, self.padding)?;
        let settings = self.between(&x, &y);
        Ok((x, y, settings, unrolled))
    }

    fn between(&self, first: &End, last: &End) -> op::Rnn {
        let ([h0, c0], [h, c]) = (first.descs(), last.descs());
        self.settings.initial(h0, c0).last(h, c)
    }
}

#[test]
fn inference() {
    check("rnn inference", 80, |trial| {
        let cell = if trial.random.chance(0.2) { RnnCell::GruResetFirst } else { trial.random.pick(&TRAINED) };
        let dtype = trial.random.float_type();
        let case = Case::new(trial, cell, dtype)?;
        let (x, y, settings, _) = case.forward(trial, None)?;
        trial.run(&settings.dropout(0.5).inference(&x.values.desc)?.with_output(&y.values.desc)?, |plan, on| {
            let (lengths, weights) = (case.given_lengths.as_ref().map(|it| on.read(it)), on.read(&case.weights));
            let (initial, last) = (x.states(|it| on.read(it)), y.states(|it| on.write(it)));
            plan.run_with(on.launch(), on.read(&x.values), weights, lengths, initial, on.write(&y.values), last)
        });
        Ok(())
    });
}

/// All three passes. Each engine of one of them is forced, and must share its reserve with the best of the others.
#[test]
fn training() {
    check("rnn training", 80, |trial| {
        let (cell, dtype) = (trial.random.pick(&TRAINED), trial.random.float_type());
        // A rounding that takes a sum across 0 would change ReLU's gradient outright.
        let case = Case::new(trial, cell, if cell == RnnCell::Relu && dtype.size() == 2 { DType::F32 } else { dtype })?;
        let (probability, seed) = (trial.random.pick(&[0.0, 0.0, 0.3, 0.5, 1.0]), trial.random.bits() >> 12);
        let (pair, features) =
            (|count| Array { sizes: vec![2], values: vec![seed as f64, count] }, case.rnn.directions());
        let state = trial.given("the dropout state", &TensorDesc::new(DType::I64, &[2])?, &pair(7.0));
        trial.expect(&state, &pair(if probability > 0.0 { 8.0 } else { 7.0 }), Accuracy::EXACT);
        let sizes = [case.rnn.layers - 1, case.steps, case.lengths.len(), features[0] * features[1]];
        let kept = dropout_mask(&sizes, probability, seed, 7).map(|kept| kept * Dropout::kept_scale(probability));

        let (x, y, settings, unrolled) = case.forward(trial, Some(&kept))?;
        let (dy, gradients) = case.inputs(trial, "dy", &features)?;
        let (gradients, weight_gradients) = unrolled.backward(&gradients);
        let dx = case.outputs(trial, ["dx", "the initial dh", "the initial dc"], &gradients, 0.0)?;
        let dweights = trial.blended("dweights", &case.weights.desc);
        trial.expect(&dweights, &weight_gradients, case.accuracy(&weight_gradients));

        let (desc, backward) = (&x.values.desc, case.between(&dx, &dy).dropout(probability));
        let training = settings.dropout(probability).training(desc)?.with_output(&y.values.desc)?;
        let data = backward.backward_data(desc, &dy.values.desc)?.with_output(&dx.values.desc)?;
        let weights = backward.backward_weights(desc)?;
        let passes = |first: &kernite::Plan<op::RnnTraining>,
                      second: &kernite::Plan<op::RnnBackwardData>,
                      on: &testkit::Views<'_>,
                      forced| {
            let (device, w) = (first.device(), on.read(&case.weights));
            let launch = |pass| if pass == forced { on.launch() } else { Launch::on(device.stream()) };
            let mut reserve = Tensor::zeros(device, training.reserve())?;
            reserve.view_mut().write_bytes(device.stream(), &vec![0xff; training.reserve().span_bytes()])?;
            let (lengths, state) = (case.given_lengths.as_ref().map(|it| on.read(it)), on.write(&state));
            let (initial, last) = (x.states(|it| on.read(it)), y.states(|it| on.write(it)));
            let (x, y, state) = (on.read(&x.values), on.write(&y.values), (probability > 0.0).then_some(state));
            first.run_with(launch(0), x, w, lengths, initial, y, last, reserve.view_mut(), state)?;
            let (dlast, dinitial) = (dy.states(|it| on.read(it)), dx.states(|it| on.write(it)));
            let (dy, dx) = (on.read(&dy.values), on.write(&dx.values));
            second.run_with(launch(1), dy, w, lengths, dlast, dx, dinitial, reserve.view_mut())?;
            device.plan(&weights)?.run(reserve.view(), on.write(&dweights))
        };
        trial.run(&training, |plan, on| passes(plan, &plan.device().plan(&data)?, on, 0));
        trial.run(&data, |plan, on| passes(&plan.device().plan(&training)?, plan, on, 1));
        Ok(())
    });
}

#[test]
fn the_parameters_tile_the_weights_in_cudnns_order() -> Result<()> {
    use RnnParameter::{InputBias, InputMatrix, Projection, StateBias, StateMatrix};
    let rnn = op::Rnn::new(RnnCell::Lstm, 3, 5).projection(2).layers(3).direction(RnnDirection::Both);
    let mut end = 0;
    for kind in [&[InputMatrix, StateMatrix, Projection][..], &[InputBias, StateBias]] {
        for (index, &parameter) in (0..6).flat_map(|index| kind.iter().map(move |it| (index, it))) {
            let (desc, offset) = rnn.parameter(DType::F32, index / 2, index % 2, parameter)?;
            assert_eq!(offset, end, "{parameter:?} of {index}");
            end += desc.len();
        }
    }
    assert_eq!(rnn.parameter(DType::F32, 1, 0, InputMatrix)?.0.sizes(), [20, 4]);
    assert_eq!(rnn.weights(DType::F32)?.sizes(), [end]);
    Ok(())
}

#[test]
fn packed_weights_give_the_same_bits() -> Result<()> {
    let (rnn, x) = (op::Rnn::new(RnnCell::Gru, 4, 4), TensorDesc::new(DType::F32, &[3, 2, 4])?);
    let (inference, desc) = (rnn.inference(&x)?, rnn.weights(DType::F32)?);
    let waves = |len| Vec::from_iter((0..len).map(|index| (index as f32).sin()));
    for device in devices().iter().filter(|device| device.kind() != DeviceKind::OpenCl) {
        let (plan, x) = (device.plan(&inference)?, Tensor::from_slice(device, &x, &waves(x.len()))?);
        let run = |weights: kernite::View<'_>| {
            let mut y = Tensor::zeros(device, inference.output())?;
            plan.run(x.view(), weights, None, (None, None), y.view_mut(), (None, None))?;
            y.to_vec::<f32>()
        };
        let weights = Tensor::from_slice(device, &desc, &waves(desc.len()))?;
        assert_eq!(run(weights.view())?, run(plan.pack(weights)?.view())?);
    }
    Ok(())
}

#[test]
fn impossible_sizes_are_named() -> Result<()> {
    let (lstm, gru) = (op::Rnn::new(RnnCell::Lstm, 3, 5), op::Rnn::new(RnnCell::Gru, 3, 5));
    let desc = |sizes: &[usize]| TensorDesc::new(DType::F32, sizes).unwrap();
    let (x, state, lengths) = (desc(&[4, 2, 3]), desc(&[1, 2, 5]), TensorDesc::new(DType::I32, &[3])?);
    for (rnn, x, message) in [
        (op::Rnn::new(RnnCell::Tanh, 3, 0), x, "hidden is 0"),
        (op::Rnn::new(RnnCell::Tanh, usize::MAX, 1), x, "inputs is 18446744073709551615"),
        (op::Rnn::new(RnnCell::GruResetFirst, 3, 5), x, "for inference only"),
        (lstm.layers(0), x, "layers is 0"),
        (lstm.projection(0), x, "projection is 0"),
        (lstm.dropout(f64::NAN), x, "dropout is NaN"),
        (gru.projection(2), x, "only an LSTM has a projection"),
        (gru.last(None, Some(&state)), x, "only an LSTM has a cell state"),
        (
            lstm.layers(2).initial(Some(&state), None),
            x,
            "the initial hidden state has sizes [1, 2, 5]; expected [2, 2, 5]",
        ),
        (lstm, desc(&[4, 2, 7]), "x has sizes [4, 2, 7]; expected [steps, batch, 3]"),
        (lstm, desc(&[0, 2, 3]), "0 steps"),
        (lstm, desc(&[1 << 20, 1 << 20, 3]), "pass the limit"),
        (lstm.lengths(&lengths), x, "lengths has sizes [3]; expected [2]"),
        (lstm.lengths(&desc(&[2])), x, "lengths is f32"),
        (lstm.packed(&lengths, 2), desc(&[7, 3]), "x has 7 rows, but 3 examples of 2 steps have 6 at most"),
    ] {
        let error = rnn.training(&x).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    Ok(())
}

#[test]
fn impossible_lengths_are_named_or_give_nan() -> Result<()> {
    let (rnn, two) = (op::Rnn::new(RnnCell::Tanh, 1, 1), TensorDesc::new(DType::I64, &[2])?);
    let (padded, packed) = ((rnn.lengths(&two), &[3, 2, 1][..]), (rnn.packed(&two, 3), &[4, 1][..]));
    for ((rnn, sizes), lengths, message) in [
        (padded, [3, 4], "lengths[1] is 4; expected 0 to 3"),
        (padded, [-1, 2], "lengths[0] is -1"),
        (padded, [1, 1 << 32], "lengths[1] is 4294967296"),
        (packed, [1, 3], "lengths[1] is 3 after 1"),
        (packed, [3, 2], "the lengths add up to 5, but there are 4 packed rows"),
    ] {
        let x = TensorDesc::new(DType::F32, sizes)?;
        let inference = rnn.inference(&x)?;
        for device in devices() {
            let [x, weights, mut y] =
                [x, rnn.weights(DType::F32)?, *inference.output()].map(|it| Tensor::zeros(device, &it).unwrap());
            let (plan, lengths) = (device.plan(&inference)?, Tensor::from_slice::<i64>(device, &two, &lengths)?);
            let outcome =
                plan.run(x.view(), weights.view(), Some(lengths.view()), (None, None), y.view_mut(), (None, None));
            if device.kind() == DeviceKind::Cpu {
                assert!(outcome.as_ref().is_err_and(|error| error.to_string().contains(message)), "{outcome:?}");
            } else {
                assert!(outcome.and(y.to_vec::<f32>())?.iter().all(|value| value.is_nan()), "{message}");
            }
        }
    }
    Ok(())
}
