//! The blocks of language models that newer opsets have as operators.

use kernite::op::{Activation, Attention, Diagonal, Expression, Reduction};

use super::Table;
use crate::array::{Array, element_count};
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::graph::Node;
use crate::region::row_major;
use crate::step::{Kernel, Role};
use crate::trace::{Call, Symbol, Tracer};

pub(super) const OPERATORS: Table = &[("Attention", attention), ("RotaryEmbedding", rotary_embedding)];

/// `x` as `[batch, heads, length, width]`. With three axes, the attribute `heads` says how the last one divides.
pub(super) fn by_head(t: &mut Tracer<'_>, node: &Node, x: Symbol, heads: &str) -> Result<Symbol> {
    match *x.sizes() {
        [_, _, _, _] => Ok(x),
        [batch, length, all] => {
            let count = node.required(heads, Node::int)?;
            ensure!(count > 0 && all as i64 % count == 0, "{heads} is {count}, which does not divide {x}");
            t.reshape(x, &[batch, length, count as usize, all / count as usize])?.transposed(1, 2)
        }
        _ => Err(error!("an input is {x}; expected three axes or four")),
    }
}

/// Undoes [`by_head`] for an input like `like`.
fn as_given(t: &mut Tracer<'_>, x: Symbol, like: Symbol) -> Result<Symbol> {
    let [batch, heads, length, width] = four(x);
    if like.rank() == 4 { Ok(x) } else { t.reshape(x.transposed(1, 2)?, &[batch, length, heads * width]) }
}

fn four(x: Symbol) -> [usize; 4] {
    std::array::from_fn(|axis| x.sizes()[axis])
}

fn hidden() -> Expression {
    Expression::real(f64::NEG_INFINITY)
}

pub(super) fn attention(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let ([query, key], value) = (call.alike()?, call.input(2)?);
    let q = by_head(t, call, query, "q_num_heads")?;
    let (mut k, mut v) = (by_head(t, call, key, "kv_num_heads")?, by_head(t, call, value, "kv_num_heads")?);
    let added = k.sizes()[2];
    if call.optional(4).or(call.optional(5)).is_some() {
        (k, v) = (t.concat(&[call.input(4)?, k], 2)?, t.concat(&[call.input(5)?, v], 2)?);
    }
    let ([batch, heads, queries, depth], [_, groups, keys, width]) = (four(q), four(v));
    let fits = k.sizes() == [batch, groups, keys, depth] && v.sizes()[0] == batch && groups > 0 && heads % groups == 0;
    ensure!(fits, "the queries {q}, the keys {k} and the values {v} do not fit each other");
    let present = [k, v];
    let v = if v.element == q.element { v } else { t.map(q.element, [v], |[v]| v)? };
    let (scale, cap) =
        (call.float("scale")?.unwrap_or((depth as f64).powf(-0.5)), call.float("softcap")?.unwrap_or(0.0));
    let is_fused = cap == 0.0 && !call.has_output(3) && keys * depth > 0;
    let mut band = Band::of(call, keys.saturating_sub(added))?;
    let diagonal = band.as_diagonal([queries, keys]).filter(|_| is_fused);
    band.after.take_if(|_| diagonal.is_some());
    let mask = call.optional(3).map(|mask| additive(t, mask, q.element, keys)).transpose()?;
    let bias = band.applied(t, mask, q.element, [batch, queries, keys])?;
    if let Some(bias) = bias {
        bias.desc().broadcast_to(&[batch, heads, queries, keys])?;
    }
    if is_fused {
        let inputs =
            [q, k, v].into_iter().map(|x| t.multiplicand(x)).chain(bias.map(Ok)).collect::<Result<Vec<_>>>()?;
        let kernel = Kernel::new(Role::Other, move |it| {
            let settings = diagonal.into_iter().fold(Attention::new(), Attention::causal);
            let settings = it.inputs[3..].iter().fold(settings, Attention::bias);
            it.plan(settings.forward(&it.inputs[0], &it.inputs[1], &it.inputs[2])?.with_output(&it.outputs[0])?)
        });
        let desc = row_major(inputs[0].dtype(), &[batch, queries, heads, width])?.permute(&[0, 2, 1, 3])?;
        let y = t.launch(Kernel { scalars: vec![scale], ..kernel }, &inputs, q.element, desc);
        return Ok(vec![as_given(t, y, query)?, present[0], present[1]]);
    }
    // The heads that share keys are the rows of one product.
    let grouped = |last: usize| [batch, groups, heads / groups * queries, last];
    let rows = t.reshape(q, &grouped(depth))?;
    let scores = t.matmul(rows, k.transposed(2, 3)?)?;
    let scaled = t.scaled(scores, scale)?;
    let scaled = t.reshape(scaled, &[batch, heads, queries, keys])?;
    let limit =
        move |[x]: [Expression; 1]| (x / Expression::real(cap)).activate(Activation::tanh()) * Expression::real(cap);
    let capped = if cap == 0.0 { scaled } else { t.map(q.element, [scaled], limit)? };
    let biased = bias.map_or(Ok(capped), |bias| t.add(capped, bias))?;
    let (greatest, weights) = (t.reduce(Reduction::Maximum, biased, &[3])?, t.softmax(biased, &[3], false)?);
    let weights = t.map(q.element, [weights, greatest], |[weight, greatest]| {
        greatest.equal(hidden()).select(Expression::real(0.0), weight)
    })?;
    let rows = t.reshape(weights, &grouped(keys))?;
    let y = t.matmul(rows, v)?;
    let y = t.reshape(y, &[batch, heads, queries, width])?;
    let stage = call.int("qk_matmul_output_mode")?.unwrap_or(0);
    ensure!((0..4).contains(&stage), "qk_matmul_output_mode is {stage}; expected 0 to 3");
    Ok(vec![as_given(t, y, query)?, present[0], present[1], [scaled, capped, biased, weights][stage as usize]])
}

/// What a mask adds to the scores. It hides the keys past its own end.
fn additive(t: &mut Tracer<'_>, mask: Symbol, element: ElementType, keys: usize) -> Result<Symbol> {
    let mask = match mask.raised_to(1)? {
        mask if mask.element == element => mask,
        mask if mask.element != ElementType::Bool => t.map(element, [mask], |[mask]| mask)?,
        mask => t.map(element, [mask], |[is_kept]| is_kept.select(Expression::real(0.0), hidden()))?,
    };
    let (last, mut sizes) = (mask.rank() - 1, mask.sizes().to_vec());
    if sizes[last] == 1 || sizes[last] >= keys {
        return Ok(mask);
    }
    sizes[last] = keys - sizes[last];
    let rest = t.filled(element, f64::NEG_INFINITY, &sizes)?;
    t.concat(&[mask, rest], last)
}

/// The keys that a query sees by its position.
struct Band {
    before: Option<i64>,
    after: Option<i64>,
    /// The keys that come before the first query, unless there are `lengths`.
    past: usize,
    /// Each example's keys, the last of which go with the last query.
    lengths: Option<Symbol>,
}

impl Band {
    fn of(call: &Call<'_>, past: usize) -> Result<Self> {
        let bound = |name: &str| Result::<_>::Ok(call.int(name)?.filter(|&size| (0..1 << 32).contains(&size)));
        let after = if call.flag("is_causal", false)? { Some(0) } else { bound("right_window_size")? };
        Ok(Self { before: bound("left_window_size")?, after, past, lengths: call.optional(6) })
    }

    /// The causal mask of the core that does the work of `after`.
    fn as_diagonal(&self, [queries, keys]: [usize; 2]) -> Option<Diagonal> {
        match (self.after, self.lengths, self.past) {
            (Some(0), None, 0) => Some(Diagonal::TopLeft),
            (Some(0), None, past) if past + queries == keys => Some(Diagonal::BottomRight),
            _ => None,
        }
    }

    /// `bias` with the other keys hidden.
    fn applied(
        self,
        t: &mut Tracer<'_>,
        bias: Option<Symbol>,
        element: ElementType,
        sizes: [usize; 3],
    ) -> Result<Option<Symbol>> {
        let (Self { before, after, past, lengths }, [batch, queries, keys]) = (self, sizes);
        if before.or(after).is_none() && lengths.is_none() {
            return Ok(bias);
        }
        element_count(&[queries, keys])?;
        let first = if lengths.is_some() { -(queries as i64) } else { past as i64 - keys as i64 };
        let length = match lengths {
            Some(lengths) => t.reshape(lengths, &[batch, 1, 1, 1])?,
            None => t.known(Array::scalar(keys as i64))?,
        };
        let query = t.known(Array::list(first..first + queries as i64))?.along(0, 2)?;
        let (key, bias) =
            (t.known(Array::list(0..keys as i64))?, bias.map_or_else(|| t.filled(element, 0.0, &[]), Ok)?);
        let formula = move |[query, key, length, bias]: [Expression; 4]| {
            let ahead = key.clone() - (query + length.clone());
            let is_near = before.map(|before| Expression::integer(-before).less_or_equal(ahead.clone()));
            let is_early = after.map(|after| ahead.less_or_equal(Expression::integer(after)));
            is_near.into_iter().chain(is_early).fold(key.less(length), Expression::and).select(bias, hidden())
        };
        t.map(element, [query, key, length, bias], formula).map(Some)
    }
}

pub(super) fn rotary_embedding(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let [given, cos, sin] = call.alike()?;
    given.check_float()?;
    let x = by_head(t, call, given, "num_heads")?;
    let (width, asked) = (x.sizes()[3], call.int("rotary_embedding_dim")?.unwrap_or(0));
    ensure!((0..=width as i64).contains(&asked), "rotary_embedding_dim is {asked}, but a head has {width} elements");
    let turned = if asked == 0 { width } else { asked as usize };
    ensure!(turned % 2 == 0, "{turned} elements of a head do not make pairs");
    let mut by_position = |table: Symbol| {
        ensure!(table.rank() >= 2, "a table is {table}; expected two axes or three");
        let rows = call.optional(3).map_or(Ok(table), |positions| t.gather(table, 0, positions))?;
        ensure!(rows.rank() == 3, "the angles are {rows}; expected a batch, a length and a width");
        rows.narrowed(2, 0, turned / 2)?
            .raised_to(4)?
            .transposed(0, 1)?
            .broadcast_to(&[&x.sizes()[..3], &[turned / 2]].concat())
    };
    let (cos, sin) = (by_position(cos)?, by_position(sin)?);
    let (second, step) = if call.flag("interleaved", false)? { (1, 2) } else { (turned / 2, 1) };
    let y = t.fresh(x.element, x.layout_for(x.dtype(), x.sizes())?);
    let (a, b) = (x.sliced(3, 0, step, turned / 2)?, x.sliced(3, second, step, turned / 2)?);
    let first_half = t.map(x.element, [a, b, cos, sin], |[a, b, cos, sin]| a * cos - b * sin)?;
    t.copy(first_half, y.sliced(3, 0, step, turned / 2)?);
    let second_half = t.map(x.element, [a, b, cos, sin], |[a, b, cos, sin]| a * sin + b * cos)?;
    t.copy(second_half, y.sliced(3, second, step, turned / 2)?);
    t.copy(x.narrowed(3, turned, width - turned)?, y.narrowed(3, turned, width - turned)?);
    Ok(vec![as_given(t, y, given)?])
}
