//! A random problem: its settings, its inputs as an operation takes them, and the same as the reference does.

use kernite::op::{Attention, Diagonal};
use kernite::{AttentionInputs, DType, Result, TensorDesc};
use testkit::{Array, Operand, Random, Trial, Views, indices, reference, rounded};

/// The multiply-adds of a forward pass, which keeps the reference quick.
const MOST_WORK: usize = 5_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Forward,
    /// A few queries over many keys.
    Decoding,
    Backward,
}

/// The queries or the keys.
pub struct Side {
    pub longest: usize,
    counts: Vec<usize>,
    /// If they are ragged: each example's first row, and the rows in all.
    pub starts: Option<(Vec<usize>, usize)>,
    per_row: usize,
    lengths: Option<Operand>,
    offsets: Option<Operand>,
}

fn table(trial: &mut Trial, name: &'static str, sizes: &[usize], values: Vec<usize>) -> Result<Operand> {
    let dtype = trial.random.pick(&[DType::I32, DType::I32, DType::I64]);
    let (desc, values) = (trial.desc(dtype, sizes)?, values.into_iter().map(|value| value as f64).collect());
    Ok(trial.given(name, &desc, &Array { sizes: sizes.into(), values }))
}

fn running_totals(first: usize, counts: impl Iterator<Item = usize>) -> Vec<usize> {
    counts.fold(vec![first], |totals, count| [&totals[..], &[totals[totals.len() - 1] + count]].concat())
}

impl Side {
    fn new(trial: &mut Trial, batch: usize, longest: usize, is_ragged: bool) -> Result<Self> {
        let random = &mut trial.random;
        let has_lengths = random.chance(0.35);
        let count = |random: &mut Random| {
            let any = random.size(0..=longest);
            if has_lengths || is_ragged { random.pick(&[any, any, any, any, longest, 1, 0]) } else { longest }
        };
        let counts = Vec::from_iter((0..batch).map(|_| count(random)));
        let (per_row, first, spare) = (random.pick(&[1, 1, 24]), random.pick(&[0, 0, 3]), random.size(1..=4));
        let spans = counts.iter().map(|count| count + if has_lengths { random.size(0..=2) } else { 0 });
        let starts = running_totals(first, spans);
        let listed = if random.chance(0.3) { running_totals(first, counts.iter().copied()) } else { counts.clone() };
        let lengths = has_lengths.then(|| table(trial, "lengths", &[listed.len()], listed)).transpose()?;
        let entries = starts.iter().map(|start| start * per_row).collect();
        let offsets = is_ragged.then(|| table(trial, "offsets", &[batch + 1], entries)).transpose()?;
        let rows = starts[batch] + spare;
        Ok(Self { longest, counts, starts: is_ragged.then_some((starts, rows)), per_row, lengths, offsets })
    }

    /// `[batch, heads, longest, ..]` as it is stored: as it is, or ragged with NaN in the rows that are nobody's.
    pub fn stored(&self, dense: &Array) -> Array {
        let Some((starts, rows)) = &self.starts else { return dense.clone() };
        let mut ragged = Array::filled(&[&[dense.sizes[1], *rows], &dense.sizes[3..]].concat(), f64::NAN);
        for (mut index, &value) in indices(&dense.sizes).zip(&dense.values) {
            if index[2] < self.counts[index[0]] {
                index[2] += starts[index[0]];
                *ragged.at_mut(&index[1..]) = value;
            }
        }
        ragged
    }

    /// `dense` with NaN past each example's end, which must have no effect.
    pub fn poisoned(&self, dense: &Array) -> Array {
        Array::from_fn(&dense.sizes, |index| if index[2] < self.counts[index[0]] { dense.at(index) } else { f64::NAN })
    }
}

pub struct Case {
    pub dtype: DType,
    pub settings: Attention,
    pub reference: reference::Attention,
    pub queries: Side,
    pub keys: Side,
    /// `q`, `k` and `v`, as the reference takes them.
    pub dense: [Array; 3],
    pub operands: [Operand; 3],
    pub bias: Option<Operand>,
    /// Whether its types and layouts are those that frameworks send, and that tensor cores take.
    is_usual: bool,
    has_window: bool,
    pages: [Option<Operand>; 2],
    dropout: Option<[Operand; 2]>,
}

/// The heads and the width of `q`, `k` and `v`, then the batch, the queries and the keys.
fn sizes(random: &mut Random, kind: Kind, is_usual: bool) -> ([[usize; 2]; 3], [usize; 3]) {
    loop {
        let heads =
            random.pick(&[[1, 1, 1], [2, 2, 2], [3, 3, 3], [2, 1, 1], [6, 2, 2], [8, 1, 1], [6, 3, 2], [2, 1, 2]]);
        let width = |random: &mut Random| match is_usual {
            true => random.pick(&[8, 32, 40, 64, 64, 64, 72, 96, 128, 128, 160, 192, 256]),
            false => random.pick(&[1, 2, 3, 7, 12, 16, 20, 33, 64, 100, 255, 256]),
        };
        let key_width = width(random);
        let value_width = if random.chance(0.25) { width(random) } else { key_width };
        let length = |random: &mut Random| {
            let most: usize = random.pick(&[1, 9, 40, 70, 140, 200, 420]);
            if random.chance(0.2) { most.next_power_of_two().min(256) } else { random.size(most.div_ceil(2)..=most) }
        };
        let (batch, queries) = (random.size(1..=3), length(random));
        let lengths = match kind {
            Kind::Decoding => [random.pick(&[1, 1, 1, 2, 3, 5, 16]), length(random) * random.pick(&[1, 3])],
            _ if random.chance(0.4) => [queries; 2],
            _ => [queries, length(random)],
        };
        let elements = batch * heads[0] * (key_width + value_width + 16);
        if elements * lengths[0].max(16) * lengths[1].max(16) <= MOST_WORK * if is_usual { 3 } else { 1 } {
            return (
                [[heads[0], key_width], [heads[1], key_width], [heads[2], value_width]],
                [batch, lengths[0], lengths[1]],
            );
        }
    }
}

/// Rows in the case's layout, or if it `is_usual` whole rows, with the heads outside the length or inside it.
fn layout(trial: &mut Trial, dtype: DType, sizes: &[usize], is_usual: bool) -> Result<TensorDesc> {
    let mut order = Vec::from_iter(0..sizes.len());
    if !is_usual {
        return trial.desc(dtype, sizes);
    } else if trial.random.chance(0.5) {
        order.swap(sizes.len() - 3, sizes.len() - 2);
    }
    TensorDesc::new(dtype, &Vec::from_iter(order.iter().map(|&axis| sizes[axis])))?.permute(&order)
}

/// A shuffled pool that holds `dense`, with a page to spare, and its table.
fn paged(trial: &mut Trial, dense: &Array) -> Result<(Array, Operand)> {
    let (batch, rows) = (dense.sizes[0], trial.random.pick(&[1, 5, 16, 16, 64, 128]));
    let entries = dense.sizes[2].div_ceil(rows);
    let mut pages = trial.random.permutation(batch * entries + 1);
    let mut pool = Array::filled(&[pages.len(), dense.sizes[1], rows, dense.sizes[3]], f64::NAN);
    for (index, &value) in indices(&dense.sizes).zip(&dense.values) {
        *pool.at_mut(&[pages[index[0] * entries + index[2] / rows], index[1], index[2] % rows, index[3]]) = value;
    }
    pages.pop();
    Ok((pool, table(trial, "pages", &[batch, entries], pages)?))
}

/// Smooth, or a mask that hides some scores and so perhaps whole rows.
fn bias(trial: &mut Trial, kind: Kind, dtype: DType, scores: [usize; 4]) -> Result<Operand> {
    let random = &mut trial.random;
    let (other, rank) = (random.float_type(), random.pick(&[4, 4, 4, 4, 2, 1]));
    let dtype = random.pick(&[dtype, dtype, DType::F32, other]);
    let sizes = [0, 1, 2, 3].map(|axis| if random.chance([0.4, 0.5, 0.3, 0.1][axis]) { 1 } else { scores[axis] });
    // Rows that are all the lowest number are uniform, which their statistics cannot show a backward pass.
    let has_lowest = kind != Kind::Backward && dtype == DType::F32 && random.chance(0.5);
    let (hidden, share) = (if has_lowest { f32::MIN.into() } else { f64::NEG_INFINITY }, random.pick(&[0.0, 0.2, 0.9]));
    let value = |random: &mut Random| if random.chance(share) { hidden } else { random.real(-2.0, 2.0) };
    trial.input_from("bias", dtype, &sizes[4 - rank..], value)
}

impl Case {
    pub fn new(trial: &mut Trial, kind: Kind) -> Result<Self> {
        let is_usual = trial.random.chance(0.5);
        if is_usual {
            (trial.aligned, trial.layout) = (true, testkit::Layout::Contiguous);
        }
        let random = &mut trial.random;
        let dtype =
            if is_usual && random.chance(0.8) { random.pick(&[DType::F16, DType::BF16]) } else { random.float_type() };
        let (shapes, [batch, query_count, key_count]) = sizes(random, kind, is_usual);
        let is_paged = kind != Kind::Backward && random.chance(if kind == Kind::Decoding { 0.4 } else { 0.15 });
        let [ragged_queries, ragged_keys] = random.pick(&[
            [false; 2],
            [false; 2],
            [false; 2],
            [false; 2],
            [false; 2],
            [true; 2],
            [true; 2],
            [true, false],
            [false, true],
        ]);
        let has_pages =
            if is_paged { random.pick(&[[true; 2], [true; 2], [true, false], [false, true]]) } else { [false; 2] };
        let queries = Side::new(trial, batch, query_count, ragged_queries)?;
        let keys = Side::new(trial, batch, key_count, ragged_keys && !is_paged)?;

        let (mut pages, mut dense, mut operands) = ([None, None], Vec::new(), Vec::new());
        for (index, (name, [heads, width])) in ["q", "k", "v"].into_iter().zip(shapes).enumerate() {
            let side = if index == 0 { &queries } else { &keys };
            let values = Array::filled(&[batch, heads, side.longest, width], 0.0);
            let values = side.poisoned(&values.map(|_| rounded(dtype, trial.random.real(-1.0, 1.0))));
            let mut stored = side.stored(&values);
            if index > 0 && has_pages[index - 1] {
                let (pool, table) = paged(trial, &values)?;
                (stored, pages[index - 1]) = (pool, Some(table));
            }
            let desc = layout(trial, dtype, &stored.sizes, is_usual)?;
            operands.push(trial.given(name, &desc, &stored));
            dense.push(values);
        }
        let scores = [batch, shapes[0][0], query_count, key_count];
        let bias = trial.random.chance(0.35).then(|| bias(trial, kind, dtype, scores)).transpose()?;
        let seeds = [trial.random.size(0..=1 << 40), trial.random.size(0..=9000)];
        let dropout = match trial.random.chance(0.25) {
            true => Some([table(trial, "seed", &[], vec![seeds[0]])?, table(trial, "offset", &[1], vec![seeds[1]])?]),
            false => None,
        };

        let random = &mut trial.random;
        let diagonal = random.pick(&[Diagonal::TopLeft, Diagonal::BottomRight]);
        let mut bound = || random.chance(0.75).then(|| random.size(0..=key_count / 2 + 3) as i64 - 2);
        let window = [bound(), bound()];
        let (mut settings, bounds, has_window) = match random.size(0..=7) {
            0..=2 => (Attention::new(), [None; 2], false),
            3..=5 => (Attention::new().causal(diagonal), [None, Some(0)], false),
            _ => (Attention::new().window(diagonal), window, true),
        };
        let desc = |operand: &Option<Operand>| operand.as_ref().map(|operand| operand.desc);
        settings = settings.lengths(desc(&queries.lengths).as_ref(), desc(&keys.lengths).as_ref());
        settings = settings.paged(desc(&pages[0]).as_ref(), desc(&pages[1]).as_ref(), key_count);
        if let Some(offsets) = &queries.offsets {
            settings = settings.ragged_queries(&offsets.desc, queries.per_row, query_count);
        }
        if let Some(offsets) = &keys.offsets {
            settings = settings.ragged_keys(&offsets.desc, keys.per_row, key_count);
        }
        settings = bias.iter().fold(settings, |settings, bias| settings.bias(&bias.desc));
        settings = dropout.iter().fold(settings, |settings, [seed, offset]| settings.dropout(&seed.desc, &offset.desc));
        let (probability, whole) =
            (random.pick(&[0.0, 0.1, 0.1, 0.5, 0.5, 1.0]), |it: &Operand| it.values.values[0] as i64);
        let reference = reference::Attention {
            scale: random.pick(&[1.0, 3.0, 3.0, 3.0, 12.0, -2.0, 0.0]) / (shapes[0][1] as f64).sqrt(),
            bias: bias.as_ref().map(|bias| bias.values.clone()),
            lengths: queries.counts.iter().zip(&keys.counts).map(|(&queries, &keys)| [queries, keys]).collect(),
            is_bottom_right: diagonal == Diagonal::BottomRight,
            bounds,
            dropout: dropout.as_ref().map(|[seed, offset]| (probability, whole(seed), whole(offset))),
        };
        let (dense, operands) = (dense.try_into().unwrap(), operands.try_into().unwrap());
        Ok(Self {
            dtype,
            settings,
            reference,
            queries,
            keys,
            dense,
            operands,
            bias,
            is_usual,
            has_window,
            pages,
            dropout,
        })
    }

    /// A layout for more rows.
    pub fn layout(&self, trial: &mut Trial, sizes: &[usize]) -> Result<TensorDesc> {
        layout(trial, self.dtype, sizes, self.is_usual)
    }

    pub fn inputs<'a>(&self, on: &Views<'a>) -> AttentionInputs<'a> {
        let ([q, k, v], read) = (&self.operands, |operand: &Option<Operand>| operand.as_ref().map(|it| on.read(it)));
        let mut inputs = AttentionInputs::new(on.read(q), on.read(k), on.read(v), self.reference.scale)
            .lengths(read(&self.queries.lengths), read(&self.keys.lengths))
            .offsets(read(&self.queries.offsets), read(&self.keys.offsets))
            .pages(read(&self.pages[0]), read(&self.pages[1]));
        if let Some(bias) = read(&self.bias) {
            inputs = inputs.bias(bias);
        }
        if let Some(([seed, offset], (probability, ..))) = self.dropout.as_ref().zip(self.reference.dropout) {
            inputs = inputs.dropout(probability, on.read(seed), on.read(offset));
        }
        if self.has_window { inputs.window(self.reference.bounds[0], self.reference.bounds[1]) } else { inputs }
    }
}
