//! ONNX Runtime's own operators for transformers, which many published language models are written with.

use kernite::op::Expression;

use super::Table;
use super::pad::with_borders;
use super::transformer::{attention, by_head, rotary_embedding};
use crate::array::Array;
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::graph::{Attribute, Node};
use crate::trace::{Call, Operator, Symbol, Tracer};

pub(super) const OPERATORS: Table = &[
    ("com.microsoft.GroupQueryAttention", group_query_attention),
    ("com.microsoft.MatMulNBits", matmul_n_bits),
    ("com.microsoft.MultiHeadAttention", multi_head_attention),
    ("com.microsoft.RotaryEmbedding", rotary),
];

/// Traces a standard operator with these inputs and attributes.
fn standard(
    t: &mut Tracer<'_>,
    operator: Operator,
    given: &[Option<Symbol>],
    attributes: &[(&str, Attribute)],
) -> Result<Vec<Symbol>> {
    let attributes = attributes.iter().map(|(name, value)| ((*name).into(), value.clone())).collect();
    operator(t, &Call { node: &Node { attributes, ..Node::default() }, given })
}

fn count(call: &Call<'_>, name: &str) -> Result<usize> {
    let value = call.required(name, Node::int)?;
    ensure!((1..=i32::MAX.into()).contains(&value), "{name} is {value}; expected 1 to {}", i32::MAX);
    Ok(value as usize)
}

/// Refuses the inputs from `inputs` on, and the outputs from `outputs` on.
fn check_no_more(call: &Call<'_>, inputs: usize, outputs: usize) -> Result<()> {
    let input = (inputs..call.given.len()).find(|&at| call.optional(at).is_some()).map(|at| ("input", at));
    let output = (outputs..call.outputs.len()).find(|&at| call.has_output(at)).map(|at| ("output", at));
    input.or(output).map_or(Ok(()), |(what, at)| Err(error!(Unsupported: "{what} {at} is not supported")))
}

/// The attributes that `Attention` takes as they are. Here a scale of 0 stands for the usual one.
fn scaling(call: &Call<'_>) -> Result<Vec<(&'static str, Attribute)>> {
    let given = [("scale", call.float("scale")?), ("softcap", call.float("softcap")?)];
    Ok(given
        .into_iter()
        .filter_map(|(name, value)| Some((name, Attribute::Float(value.filter(|&it| it != 0.0)?))))
        .collect())
}

/// `[batch, heads, length, width]` as `[batch, length, heads * width]`.
fn heads_joined(t: &mut Tracer<'_>, y: Symbol) -> Result<Symbol> {
    t.reshape(y.transposed(1, 2)?, &[y.sizes()[0], y.sizes()[2], y.sizes()[1] * y.sizes()[3]])
}

/// Turns `x`, which is by head. One position stands for a run from there.
fn rotate(
    t: &mut Tracer<'_>,
    x: Symbol,
    [cos, sin, positions]: [Symbol; 3],
    is_interleaved: bool,
    width: i64,
) -> Result<Symbol> {
    let positions = if positions.len() == 1 {
        let steps = t.known(Array::list(0..x.sizes()[2] as i64))?.raised_to(2)?;
        t.map(ElementType::I64, [positions.viewed(&[])?, steps], |[first, step]| first + step)?
    } else {
        positions
    };
    let attributes = [("interleaved", is_interleaved.into()), ("rotary_embedding_dim", width)];
    let attributes = attributes.map(|(name, value)| (name, Attribute::Int(value)));
    Ok(standard(t, rotary_embedding, &[x, cos, sin, positions].map(Some), &attributes)?[0])
}

fn rotary(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (given, cos, width) = (call.input(0)?, call.input(2)?, call.int("rotary_embedding_dim")?.unwrap_or(0));
    ensure!(Unsupported: !call.flag("is_packed_batching", false)?, "is_packed_batching is not supported");
    let x = match (given.sizes(), cos.sizes(), width) {
        // With no width of its own to turn, a head is as wide as the tables say.
        (&[batch, length, all], &[_, half @ (1..)], 0) => {
            t.reshape(given, &[batch, length, all / (2 * half), 2 * half])?.transposed(1, 2)?
        }
        _ => by_head(t, call, given, "num_heads")?,
    };
    let y = rotate(t, x, [cos, call.input(3)?, call.input(1)?], call.flag("interleaved", false)?, width)?;
    Ok(vec![if given.rank() == 3 { heads_joined(t, y)? } else { y }])
}

fn multi_head_attention(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    check_no_more(call, 8, 3)?;
    let is_plain = call.input(0)?.rank() == 3 && call.optional(2).is_some();
    ensure!(Unsupported: is_plain, "packed queries, keys and values are not supported");
    let (mut parts, mut start) = (call.alike::<3>()?, 0);
    for part in &mut parts {
        if let (Some(bias), &[_, _, width]) = (call.optional(3), part.sizes()) {
            *part = t.add(*part, bias.narrowed(0, start, width)?)?;
            start += width;
        }
        *part = by_head(t, call, *part, "num_heads")?;
    }
    let (element, mut bias) = (parts[0].element, call.optional(5));
    if let Some(mask) = call.optional(4) {
        let mask = match *mask.sizes() {
            [batch, keys] => mask.viewed(&[batch, 1, 1, keys])?,
            [batch, queries, keys] => mask.viewed(&[batch, 1, queries, keys])?,
            _ => {
                return Err(error!(Unsupported: "the mask is {mask}; only one with a value for each key is supported"));
            }
        };
        let (hidden, others) =
            (call.float("mask_filter_value")?.unwrap_or(-1e4), bias.map_or_else(|| t.filled(element, 0.0, &[]), Ok)?);
        bias = Some(t.map(element, [mask, others], move |[is_kept, bias]| {
            is_kept.select(bias.clone(), bias + Expression::real(hidden))
        })?);
    }
    let causal = ("is_causal", Attribute::Int(call.int("unidirectional")?.unwrap_or(0)));
    let given = [&parts.map(Some)[..], &[bias, call.optional(6), call.optional(7)]].concat();
    let outputs = standard(t, attention, &given, &[scaling(call)?, vec![causal]].concat())?;
    Ok(vec![heads_joined(t, outputs[0])?, outputs[1], outputs[2]])
}

/// The queries, keys and values by head. They come as three inputs, or side by side in the first.
fn grouped_heads(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<[Symbol; 3]> {
    let (heads, groups, query) = (count(call, "num_heads")?, count(call, "kv_num_heads")?, call.input(0)?);
    let &[batch, length, all] = query.sizes() else { return Err(error!("the query is {query}; expected three axes")) };
    if call.optional(1).is_some_and(|key| key.len() > 0) {
        let [k, v] = [1, 2].map(|index| by_head(t, call, call.input(index)?, "kv_num_heads"));
        return Ok([by_head(t, call, query, "num_heads")?, k?, v?]);
    }
    let packed =
        t.reshape(query, &[batch, length, heads + 2 * groups, all / (heads + 2 * groups)])?.transposed(1, 2)?;
    Ok([packed.narrowed(1, 0, heads)?, packed.narrowed(1, heads, groups)?, packed.narrowed(1, heads + groups, groups)?])
}

fn group_query_attention(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    check_no_more(call, 11, 3)?;
    ensure!(Unsupported: call.int("smooth_softmax")?.unwrap_or(0) <= 0, "smooth_softmax is not supported");
    let (lasts, total) = (t.ints(call.input(5)?)?, t.ints(call.input(6)?)?);
    let parts = grouped_heads(t, call)?;
    let (batch, length) = (parts[0].sizes()[0], parts[0].sizes()[2] as i64);
    let fits = matches!(*total, [total] if total >= length && lasts.iter().all(|last| (0..total).contains(last)));
    ensure!(fits && lasts.len() == batch && batch > 0, "seqlens_k is {lasts:?} and total_sequence_length {total:?}");
    // A first prompt is padded at its end, and has nothing before it.
    let pasts = Vec::from_iter(lasts.iter().map(|last| if total[0] == length { 0 } else { last + 1 - length }));
    let mut attributes = [scaling(call)?, vec![("is_causal", Attribute::Int(1))]].concat();
    let window = call.int("local_window_size")?.filter(|&size| size > 0);
    attributes.extend(window.map(|size| ("left_window_size", Attribute::Int(size - 1))));
    let (mut outputs, mut first) = ([(); 3].map(|()| Vec::new()), 0);
    // Neighbouring examples with as many keys go together.
    for same in pasts.chunk_by(|a, b| a == b) {
        let past = usize::try_from(same[0]).map_err(|_| error!("seqlens_k is {lasts:?}, which leaves out new keys"))?;
        let own = |x: Symbol| if x.sizes().first() == Some(&batch) { x.narrowed(0, first, same.len()) } else { Ok(x) };
        let [mut q, mut k, v] = [own(parts[0])?, own(parts[1])?, own(parts[2])?];
        if call.flag("do_rotary", false)? {
            let positions = call.optional(9).map_or_else(|| t.known(Array::scalar(past as i64)), own)?;
            let (tables, is_interleaved) =
                ([call.input(7)?, call.input(8)?, positions], call.flag("rotary_interleaved", false)?);
            let width = 2 * tables[0].sizes().last().map_or(0, |&half| half as i64);
            (q, k) = (rotate(t, q, tables, is_interleaved, width)?, rotate(t, k, tables, is_interleaved, width)?);
        }
        let cache = |index: usize| call.optional(index).map(|cache| own(cache)?.narrowed(2, 0, past)).transpose();
        let bias = call.optional(10).map(|bias| own(bias)?.narrowed(3, 0, past + length as usize)).transpose()?;
        let found = standard(t, attention, &[Some(q), Some(k), Some(v), bias, cache(3)?, cache(4)?], &attributes)?;
        outputs[0].push(heads_joined(t, found[0])?);
        // A cache that has room to spare keeps its size.
        let room = call.optional(3).map_or(0, |cache| cache.sizes()[2]).max(total[0] as usize);
        for (present, outputs) in found[1..3].iter().zip(&mut outputs[1..]) {
            let zero = t.filled(present.element, 0.0, &[])?;
            outputs.push(with_borders(t, *present, 2, [0, room.saturating_sub(present.sizes()[2])], zero)?);
        }
        first += same.len();
    }
    outputs.iter().map(|parts| t.concat(parts, 0)).collect()
}

/// A product with weights of a few bits, in blocks that each have a scale. They are expanded once.
fn matmul_n_bits(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, codes, scales, zeros) = (call.input(0)?, call.input(1)?, call.input(2)?, call.optional(3));
    let (depth, columns, block) = (count(call, "K")?, count(call, "N")?, count(call, "block_size")?);
    let (bits, blocks) = (call.int("bits")?.unwrap_or(4), depth.div_ceil(block));
    ensure!(Unsupported: matches!(bits, 2 | 4 | 8) && call.optional(4).is_none(), "only 2, 4 or 8 bits with no g_idx are supported");
    ensure!(codes.element == ElementType::U8, "the weights are {codes}; expected uint8");
    // The first `len` codes of each row, which lie in their bytes from the lowest bit up.
    let unpacked = |t: &mut Tracer<'_>, bytes: Symbol, len: usize| {
        let (per_byte, per_row) = (8 / bits as usize, len.div_ceil(8 / bits as usize));
        let (bytes, shifts) =
            (t.reshape(bytes, &[columns, per_row, 1])?, t.known(Array::list((0..8).step_by(bits as usize)))?);
        let all = t.map(ElementType::U8, [bytes, shifts], move |[byte, shift]| {
            byte >> shift & Expression::integer((1 << bits) - 1)
        })?;
        t.reshape(all, &[columns, per_row * per_byte])?.narrowed(1, 0, len)
    };
    let recipe = format!("{columns} by {depth} codes of {bits} bits in blocks of {block}, as {}", x.element);
    let weights = t.once(&recipe, &Vec::from_iter([codes, scales].into_iter().chain(zeros)), |t| {
        let zeros = match zeros {
            Some(packed) if packed.element == ElementType::U8 => unpacked(t, packed, blocks)?,
            Some(zeros) => zeros,
            None => t.filled(ElementType::U8, f64::from(1 << (bits - 1)), &[columns, blocks])?,
        };
        let codes = unpacked(t, codes, blocks * block)?;
        let [codes, scales, zeros] =
            [(codes, block), (scales, 1), (zeros, 1)].map(|(it, len)| t.reshape(it, &[columns, blocks, len]));
        let weights = t.map(x.element, [codes?, scales?, zeros?], |[code, scale, zero]| (code - zero) * scale)?;
        t.reshape(weights, &[columns, blocks * block])?.narrowed(1, 0, depth)
    })?;
    let y = t.matmul(x, weights.transposed(0, 1)?)?;
    Ok(vec![call.optional(5).map_or(Ok(y), |bias| t.add(y, bias))?])
}
