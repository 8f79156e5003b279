//! From attention's settings and descriptors to its problem, or to the reason that they make none.

use super::problem::{
    AttentionProblem, Bias, Gradients, Lengths, MAX_LENGTH, MAX_WIDTH, Pages, Ragged, Sequence, Statistics, Strides,
    Table, slot,
};
use super::{Attention, Offsets};
use crate::error::{Result, ensure};
use crate::op::spec::{Spec, is_float, is_index, same_shape, same_sizes, same_type};
use crate::{DType, TensorDesc};

pub(super) fn ranks(settings: &Attention, [q, k, v]: [&TensorDesc; 3]) -> Result<()> {
    let [ragged_queries, ragged_keys] = settings.offsets.map(|offsets| offsets.is_some());
    let [key_pages, value_pages] = settings.pages.map(|pages| pages.is_some());
    ensure!(!(ragged_keys && (key_pages || value_pages)), "the keys are both ragged and paged; expected one of these");
    let operands =
        [("q", q, ragged_queries, false), ("k", k, ragged_keys, key_pages), ("v", v, ragged_keys, value_pages)];
    for (name, desc, is_ragged, is_paged) in operands {
        let (rank, axes) = match (is_ragged, is_paged) {
            (true, _) => (3, "[heads, rows, width], since it is ragged"),
            (_, true) => (4, "[pages, heads, rows, width]"),
            _ => (4, "[batch, heads, length, width]"),
        };
        ensure!(desc.rank() == rank, "{name} has sizes {:?}; expected {axes}", desc.sizes());
    }
    Ok(())
}

pub(super) fn width(desc: &TensorDesc) -> usize {
    desc.sizes()[desc.rank() - 1]
}

fn rows(desc: &TensorDesc) -> usize {
    desc.sizes()[desc.rank() - 2]
}

fn heads(desc: &TensorDesc) -> usize {
    desc.sizes()[desc.rank() - 3]
}

/// The last of `strides` are those of the columns, and any that are missing at the front are 0.
fn strides(strides: &[usize]) -> Strides {
    let [batch, head, row, column] = [4, 3, 2, 1].map(|back| strides.len().checked_sub(back).map_or(0, |a| strides[a]));
    Strides { batch, head, row, column }
}

pub(super) fn problem(settings: &Attention, spec: &Spec) -> Result<AttentionProblem> {
    let [q, k, v, out] = [slot::Q, slot::K, slot::V, slot::OUT].map(|slot| spec.desc(slot));
    let dtype = q.dtype();
    is_float("q", q)?;
    let batch = match settings.offsets[0] {
        Some(offsets) => offsets.table.len().saturating_sub(1),
        None => q.sizes()[0],
    };
    ensure!(width(k) == width(q), "q has a width of {}, but k of {}", width(q), width(k));
    let mut keys = None;
    for (name, desc, pages) in [("k", k, settings.pages[0]), ("v", v, settings.pages[1])] {
        same_type(name, desc, dtype)?;
        let (width, own, all) = (width(desc), heads(desc), heads(q));
        ensure!(width > 0, "{name} has a width of 0; expected 1 to {MAX_WIDTH}");
        ensure!(Unsupported: width <= MAX_WIDTH, "{name} has a width of {width}; the limit is {MAX_WIDTH}");
        ensure!(all.is_multiple_of(own), "q has {all} heads, which is no multiple of the {own} of {name}");
        let examples = if pages.is_some() || desc.rank() == 3 { batch } else { desc.sizes()[0] };
        ensure!(examples == batch, "q has a batch of {batch}, but {name} of {examples}");
        let length = if pages.is_some() { settings.paged_keys } else { rows(desc) };
        let first = *keys.get_or_insert(length);
        ensure!(first == length, "k has a length of {first}, but v of {length}");
    }
    let queries = sequence("query", batch, rows(q), settings.lengths[0], settings.offsets[0])?;
    let keys = sequence("key", batch, keys.unwrap_or(0), settings.lengths[1], settings.offsets[1])?;
    same_type("out", out, dtype)?;
    same_sizes("out", out, &[&q.sizes()[..q.rank() - 1], &[width(v)]].concat())?;

    let scores = [batch, heads(q), queries.longest, keys.longest];
    // Engines count rows as if they were dense, which ragged and paged operands do not bound.
    TensorDesc::new(dtype, &[batch, heads(q), queries.longest.max(keys.longest), width(q).max(width(v))])?;
    let paged = |name, table: Option<TensorDesc>, pool| table.map(|table| pages(name, &table, pool, scores));
    let gradients = spec.get(slot::DOUT).map(|dout| {
        ensure!(Unsupported: settings.pages == [None; 2], "the backward pass takes no pages");
        same_shape("dout", dout, out)?;
        let dbias = spec.get(slot::DBIAS).map(|dbias| bias("dbias", dbias, scores)).transpose()?;
        ensure!(dbias.is_none() || settings.bias.is_some(), "dbias is asked for, but there is no bias");
        let [dout, dq, dk, dv] = [slot::DOUT, slot::DQ, slot::DK, slot::DV].map(|at| strides(spec.desc(at).strides()));
        Ok(Gradients { dout, dq, dk, dv, dbias })
    });
    Ok(AttentionProblem {
        dtype,
        batch,
        heads: heads(q),
        key_heads: heads(k),
        value_heads: heads(v),
        width: width(q),
        value_width: width(v),
        queries,
        keys,
        mask: settings.mask,
        q: strides(q.strides()),
        k: strides(k.strides()),
        v: strides(v.strides()),
        out: strides(out.strides()),
        statistics: spec.get(slot::STATISTICS).map(|desc| statistics(desc, q, scores)).transpose()?,
        bias: settings.bias.map(|desc| bias("bias", &desc, scores)).transpose()?,
        key_pages: paged("key pages", settings.pages[0], k).transpose()?,
        value_pages: paged("value pages", settings.pages[1], v).transpose()?,
        dropout: settings.dropout.map(dropout).transpose()?,
        gradients: gradients.transpose()?,
    })
}

fn table(name: &str, desc: &TensorDesc, entries: &[usize]) -> Result<Table> {
    is_index(name, desc)?;
    let expected = || Vec::from_iter(entries.iter().map(|count| format!("[{count}]"))).join(" or ");
    let sizes = desc.sizes();
    ensure!(sizes.len() == 1 && entries.contains(&sizes[0]), "{name} has sizes {sizes:?}; expected {}", expected());
    Ok(Table { dtype: desc.dtype(), stride: desc.strides()[0] })
}

fn sequence(
    side: &str,
    batch: usize,
    rows: usize,
    lengths: Option<TensorDesc>,
    offsets: Option<Offsets>,
) -> Result<Sequence> {
    let longest = offsets.map_or(rows, |offsets| offsets.longest);
    ensure!(Unsupported: longest <= MAX_LENGTH, "the {side} length is {longest}; the limit is {MAX_LENGTH}");
    let lengths = lengths.map(|desc| {
        let table = table(&format!("{side} lengths"), &desc, &[batch, batch + 1]);
        table.map(|table| Lengths { table, is_cumulative: desc.len() > batch })
    });
    let ragged = offsets.map(|Offsets { table: desc, per_row, .. }| {
        ensure!(longest > 0, "the longest {side} length is 0; expected 1 or more");
        let most = i32::MAX as usize;
        ensure!((1..=most).contains(&per_row), "per_row of the {side} offsets is {per_row}; expected 1 to {most}");
        table(&format!("{side} offsets"), &desc, &[batch + 1]).map(|table| Ragged { table, per_row, rows })
    });
    Ok(Sequence { longest, lengths: lengths.transpose()?, ragged: ragged.transpose()? })
}

fn pages(name: &str, table: &TensorDesc, pool: &TensorDesc, [batch, _, _, keys]: [usize; 4]) -> Result<Pages> {
    is_index(name, table)?;
    let (sizes, rows) = (table.sizes(), rows(pool));
    ensure!(sizes.len() == 2 && sizes[0] == batch, "{name} has sizes {sizes:?}; expected [{batch}, entries]");
    let held = sizes[1].saturating_mul(rows);
    ensure!(keys > 0, "the longest paged length is 0; expected 1 or more");
    ensure!(keys <= held, "the key length is {keys}, but {name} lists {} pages of {rows} rows", sizes[1]);
    let (batch_stride, stride) = (table.strides()[0], table.strides()[1]);
    Ok(Pages { table: Table { dtype: table.dtype(), stride }, batch_stride, rows, count: pool.sizes()[0] })
}

fn bias(name: &str, desc: &TensorDesc, scores: [usize; 4]) -> Result<Bias> {
    is_float(name, desc)?;
    let sizes = desc.sizes();
    let fits = sizes.len() <= 4 && sizes.iter().rev().zip(scores.iter().rev()).all(|(&of, &to)| of == to || of == 1);
    ensure!(fits, "{name} has sizes {sizes:?}, which do not broadcast to {scores:?}");
    Ok(Bias { dtype: desc.dtype(), strides: strides(desc.strides()) })
}

fn statistics(desc: &TensorDesc, q: &TensorDesc, scores: [usize; 4]) -> Result<Statistics> {
    same_type("statistics", desc, q.dtype().accumulator())?;
    let is_ragged = q.rank() == 3 && desc.rank() == 2;
    same_sizes("statistics", desc, if is_ragged { &q.sizes()[..2] } else { &scores[..3] })?;
    Ok(Statistics { strides: strides(&[desc.strides(), &[0]].concat()), is_ragged })
}

fn dropout([seed, offset]: [TensorDesc; 2]) -> Result<[DType; 2]> {
    for (name, desc) in [("seed", seed), ("offset", offset)] {
        is_index(name, &desc)?;
        ensure!(desc.len() == 1, "{name} has sizes {:?}; expected one element", desc.sizes());
    }
    Ok([seed.dtype(), offset.dtype()])
}
