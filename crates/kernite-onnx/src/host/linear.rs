//! Linear algebra that the core has no operation for.

use super::arguments::{Arguments, Inputs, choice, one, positive, sizes_of};
use super::layout::{entry, filled, offsets, strides};
use super::numbers::{Wide, add_scaled, dot, widely};
use crate::array::{Array, Value, room_for};
use crate::error::{Result, ensure, error};
use crate::graph::{Node, broadcast};

/// The product of integers, and of what has too many axes for a device.
pub(super) fn matmul(_: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (a, b) = (inputs.array(0)?, inputs.array(1)?);
    one(widely!(a.element_type(), product(a, b)))
}

fn product<W: Wide>(a: &Array, b: &Array) -> Result<Array> {
    let misfit = || error!("{a} and {b} do not multiply");
    let (a_batch, rows, depth) = match a.sizes() {
        [batch @ .., rows, depth] => (batch, Some(*rows), *depth),
        sizes => (&[][..], None, *sizes.first().ok_or_else(misfit)?),
    };
    let (b_batch, b_depth, columns) = match b.sizes() {
        [batch @ .., depth, columns] => (batch, *depth, Some(*columns)),
        sizes => (&[][..], *sizes.first().ok_or_else(misfit)?, None),
    };
    ensure!(depth == b_depth && a.element_type() == b.element_type(), "{}", misfit());
    let batch = broadcast(a_batch, b_batch)?;
    let sizes = Vec::from_iter(batch.iter().copied().chain(rows).chain(columns));
    let (mut sums, rows, columns) = (filled(&sizes, W::ZERO)?, rows.unwrap_or(1), columns.unwrap_or(1));
    let matrices = |own: &[usize]| {
        let steps = own.iter().zip(strides(own)).map(|(&size, step)| if size == 1 { 0 } else { step });
        offsets(&batch, &Vec::from_iter(std::iter::repeat_n(0, batch.len() - own.len()).chain(steps)), 0)
    };
    if !sums.is_empty() {
        let (of_a, of_b, left, right) = (matrices(a_batch)?, matrices(b_batch)?, W::read(a), W::read(b));
        for (row, sums) in sums.chunks_mut(columns).enumerate() {
            let factors = &left[(of_a[row / rows] * rows + row % rows) * depth..][..depth];
            for (&factor, line) in factors.iter().zip(right[of_b[row / rows] * depth * columns..].chunks(columns)) {
                sums.iter_mut().zip(line).for_each(|(sum, &value)| *sum = sum.plus(factor.times(value)));
            }
        }
    }
    W::write(a.element_type(), &sizes, &sums)
}

pub(super) fn det(_: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let data = inputs.floats(0)?;
    let (batch, size) = match data.sizes() {
        [batch @ .., rows, columns] if rows == columns => (batch, *rows),
        _ => return Err(error!("the input is {data}; expected square matrices")),
    };
    let mut results = filled(batch, 1.0)?;
    for (matrix, result) in data.reals().chunks_mut((size * size).max(1)).zip(&mut results) {
        let mut rows = Vec::from_iter(matrix.chunks_mut(size));
        for step in 0..size {
            let greatest = (step..size).max_by(|&a, &b| rows[a][step].abs().total_cmp(&rows[b][step].abs()));
            let pivot = greatest.unwrap_or(step);
            rows.swap(step, pivot);
            *result *= if pivot == step { rows[step][step] } else { -rows[step][step] };
            let (done, rest) = rows.split_at_mut(step + 1);
            for row in rest.iter_mut().filter(|row| row[step] != 0.0) {
                let factor = -row[step] / done[step][step];
                add_scaled(&mut row[step..], factor, &done[step][step..]);
            }
        }
    }
    one(f64::write(data.element_type(), batch, &results))
}

/// Each token times the matrices of the experts that it chose.
pub(super) fn grouped_matmul(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, weights, choices) = (inputs.floats(0)?, inputs.floats(1)?, inputs.array(2)?);
    let ([tokens, depth], [rows, each]) = (sizes_of("the input", data)?, sizes_of("group_indices", choices)?);
    let ([groups, first, second], is_transposed) = (sizes_of("the weights", weights)?, node.flag("transB", false)?);
    let (own_depth, columns) = if is_transposed { (second, first) } else { (first, second) };
    ensure!(rows == tokens && own_depth == depth, "{data}, {weights} and {choices} do not fit each other");
    let (bias, values, choices) = (inputs.sized(3, &[groups, columns])?, data.reals(), choices.ints()?);
    let outside = choices.iter().find(|group| !(0..groups as i64).contains(group));
    ensure!(outside.is_none(), "the index {} is out of range for {groups} groups", outside.unwrap_or(&0));
    let mut sums = filled(&[tokens, each, columns], 0.0)?;
    let mut order = Vec::from_iter(0..choices.len().min(sums.len()));
    order.sort_by_key(|&at| choices[at]);
    // Only the chosen experts are read.
    for same in order.chunk_by(|&a, &b| choices[a] == choices[b]) {
        let group = choices[same[0]] as usize;
        let matrix = entry(weights, 0, group)?.reals();
        for &at in same {
            let (sums, token) = (&mut sums[at * columns..][..columns], &values[at / each * depth..][..depth]);
            bias.iter().for_each(|bias| sums.copy_from_slice(&bias[group * columns..][..columns]));
            for (index, line) in matrix.chunks(second.max(1)).enumerate() {
                if is_transposed { sums[index] += dot(token, line) } else { add_scaled(sums, token[index], line) }
            }
        }
    }
    one(f64::write(data.element_type(), &[tokens, each, columns], &sums))
}

pub(super) fn linear_attention(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let count = |name: &str| positive(name, node.required(name, Node::int)?);
    let (query_heads, key_heads) = (count("q_num_heads")?, count("kv_num_heads")?);
    let heads = if node.int("v_num_heads")?.unwrap_or(0) == 0 { key_heads } else { count("v_num_heads")? };
    let (query, value, out_heads) = (inputs.floats(0)?, inputs.floats(2)?, query_heads.max(heads));
    let ([batch, steps, query_width], [.., value_width]) =
        (sizes_of("the query", query)?, sizes_of::<3>("the value", value)?);
    let (depth, width) = (query_width / query_heads, value_width / heads);
    let divides = [(query_width, query_heads), (value_width, heads), (query_heads, key_heads), (heads, key_heads)];
    let fits =
        divides.iter().all(|&(whole, part)| whole > 0 && whole % part == 0) && query_heads.min(heads) == key_heads;
    ensure!(fits, "{query} and {value} do not hold {query_heads}, {key_heads} and {heads} heads");
    let rule = choice(node, "update_rule", &["gated_delta", "linear", "gated", "delta"])?;
    // An input for each step, whose last axis has one of two sizes.
    let per_step = |index: usize, is_used: bool, widths: [usize; 2]| -> Result<Option<(Vec<f64>, usize)>> {
        ensure!(inputs.value(index).is_some() == is_used, "input {index} does not go with the rule {rule}");
        let own = inputs.optional(index)?.and_then(|array| array.sizes().last().copied());
        let own = own.filter(|own| widths.contains(own)).unwrap_or(widths[0]);
        Ok(inputs.sized(index, &[batch, steps, own])?.map(|values| (values, own)))
    };
    let (queries, keys) = (query.reals(), per_step(1, true, [key_heads * depth; 2])?.unwrap_or_default().0);
    let values = per_step(2, true, [value_width; 2])?.unwrap_or_default().0;
    let decays = per_step(4, rule.starts_with("gated"), [heads, heads.saturating_mul(depth)])?;
    let rates = per_step(5, rule.ends_with("delta"), [heads, 1])?;
    let scale = node.float("scale")?.filter(|&scale| scale != 0.0).unwrap_or((depth as f64).sqrt().recip());
    let (state_sizes, history_sizes) = ([batch, heads, depth, width], [batch, steps, heads, depth, width]);
    let mut states = inputs.sized(3, &state_sizes)?.map_or_else(|| filled(&state_sizes, 0.0), Ok)?;
    let mut history = if node.has_output(2) { Some(room_for(&history_sizes)?) } else { None };
    let mut output = filled(&[batch, steps, out_heads, width], 0.0)?;
    for at in 0..batch * steps * heads {
        let (token, head) = (at / heads, at % heads);
        let state = &mut states[(token / steps * heads + head) * depth * width..][..depth * width];
        let key = &keys[(token * key_heads + head / (heads / key_heads)) * depth..][..depth];
        let mut update = values[at * width..][..width].to_vec();
        for (row, line) in state.chunks_mut(width).enumerate() {
            if let Some((decays, own)) = &decays {
                let kept = decays[if *own == heads { at } else { at * depth + row }].exp();
                line.iter_mut().for_each(|value| *value *= kept);
            }
            rates.iter().for_each(|_| add_scaled(&mut update, -key[row], line));
        }
        let rate = rates.as_ref().map_or(1.0, |(rates, own)| rates[token * own + head % own]);
        state.chunks_mut(width).zip(key).for_each(|(line, key)| add_scaled(line, rate * key, &update));
        for reader in head * (out_heads / heads)..(head + 1) * (out_heads / heads) {
            let query = &queries[(token * query_heads + reader / (out_heads / query_heads)) * depth..][..depth];
            let sums = &mut output[(token * out_heads + reader) * width..][..width];
            state.chunks(width).zip(query).for_each(|(line, query)| add_scaled(sums, scale * query, line));
        }
        history.iter_mut().for_each(|history| history.extend_from_slice(state));
    }
    let state_type = inputs.optional(3)?.unwrap_or(query).element_type();
    let output = f64::write(query.element_type(), &[batch, steps, out_heads * width], &output);
    let history = history.map(|history| f64::write(state_type, &history_sizes, &history));
    [output, f64::write(state_type, &state_sizes, &states)]
        .into_iter()
        .chain(history)
        .map(|array| Ok(array?.into()))
        .collect()
}
