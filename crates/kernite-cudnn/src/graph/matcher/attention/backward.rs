//! The backward pass, which is always composite. With `t` for a transpose and `M` for dropout's mask:
//!
//! ```text
//! P  = exp(scores - statistics)          D  = sum(dO O) keep
//! dV = (P M / keep)t dO                  dS = (dO Vt M - D) P / keep
//! dK = (scale dS)t Q                     dQ = scale dS K
//! ```

use super::operands::Rows;
use super::pattern::{Factors, found};
use super::scores::Scores;
use super::steps::{Backward, Core, Dropout};
use crate::graph::attribute::Attribute::*;
use crate::graph::flow::{Flow, Node, Tensor};
use crate::graph::kind::Kind;
use crate::graph::matcher::mode;
use crate::graph::program::{Number, Program};
use crate::status::{Result, require};

#[derive(Clone, Copy)]
struct Product<'a> {
    a: Tensor<'a>,
    b: Tensor<'a>,
    c: Tensor<'a>,
}

pub fn composite<'a>(flow: &'a Flow<'a>) -> Result<Program> {
    let product = |node: Node<'a>| {
        Ok(Product { a: node.tensor(MATMUL_ADESC)?, b: node.tensor(MATMUL_BDESC)?, c: node.tensor(MATMUL_CDESC)? })
    };
    let products = flow.of_kind(Kind::Matmul).map(product).collect::<Result<Vec<_>>>()?;
    let find = |what, fits: &dyn Fn(&Product<'a>) -> bool| found(products.iter().copied().find(|it| fits(it)), what);

    // Only the product for dQ reads a transposed input, and all else is found from there.
    let dq = find("the product for dQ", &|it| flow.transposed(it.b).is_some())?;
    let mut ds = flow.factors(dq.a)?;
    let (p, difference) = found(probabilities_and_difference(flow, &ds), "the gradient of its softmax")?;
    let (scores, [q, k]) = Scores::of_product(flow, found(flow.unary(p, mode::EXP), "an exponential")?, true)?;
    let statistics = found(scores.statistics, "the subtraction of its statistics")?;
    require!(NOT_SUPPORTED: flow.transposed(dq.b) == Some(k), "the product for dQ does not read the keys");
    let dk = find("the product for dK", &|it| flow.transposed(it.a) == Some(dq.a) && it.b == q)?;

    let [dropped, d] = found(flow.binary(difference, mode::SUB), "a difference")?;
    let (dp_factors, d_factors) = (flow.factors(dropped)?, flow.factors(d)?);
    let dp = find("the product of dO and the values", &|it| dp_factors.others == [it.c])?;
    let (dout, v) = (dp.a, dp.b);
    let row_sum = found(d_factors.others.first().copied().filter(|_| d_factors.others.len() == 1), "sum(dO O)")?;
    let terms = flow.reduced_by_row(row_sum, mode::REDUCE_ADD);
    let out = found(terms.and_then(|it| flow.either(it, mode::MUL, |a, b| (a == dout).then_some(b))), "sum(dO O)")?;
    let dv = find("the product for dV", &|it| it.b == dout && flow.transposed(it.a).is_some())?;
    let dv_factors = flow.factors(found(flow.transposed(dv.a), "a transpose")?)?;
    require!(NOT_SUPPORTED: dv_factors.others == [p], "the product for dV does not read the probabilities");

    let mask_of = |factors: &Factors<'a>| factors.generator.and_then(|generator| generator.optional(RNG_YDESC));
    let masks = [&dv_factors, &dp_factors, &d_factors, &ds].map(mask_of);
    require!(NOT_SUPPORTED: masks[0] == masks[1] && masks[2..] == [None; 2], "its dropout masks are misplaced");
    for scale in &scores.scales {
        ds.numbers.remove(found(ds.numbers.iter().position(|number| number == scale), "the scale of its gradients")?);
    }
    let (k, v, dropout) =
        (Rows::transposed(k)?, Rows::transposed(v)?, dv_factors.generator.map(Dropout::of).transpose()?);
    let mut core = Core { flow, q: Rows::new(q)?, k, v, keys: k.longest(), scores, dropout, unit_factors: Vec::new() };
    let (keep, one_over_keep) = (core.keep(), Number::Constant(dropout.map_or(1.0, |it| 1.0 / f64::from(it.keep))));
    core.unit_factors = vec![
        dv_factors.number()? * keep.clone(),
        ds.number()? * keep.clone(),
        dp_factors.number()?,
        d_factors.number()? * one_over_keep,
    ];

    let (mut dbias, mut sink) = (None, None);
    for output in flow.outputs() {
        let Some(factors) = flow.reduced(output, mode::REDUCE_ADD).map(|x| flow.factors(x)).transpose()? else {
            continue;
        };
        if probabilities_and_difference(flow, &factors) == Some((p, difference)) && factors.generator.is_none() {
            core.unit_factors.push(factors.number()? * keep.clone());
            dbias = Some(output);
        } else if let Some(found) = sink_of(flow, &factors, row_sum, statistics) {
            sink = Some([found, output]);
        }
    }
    let [dq, dk, dv] = [dq.c, dk.c, dv.c].map(|first| [first, last_form(flow, first)]);
    // The frontend gives D, and the gradients before their last step, places in its own workspace.
    let optional = [dbias, sink.map(|[_, dsink]| dsink), dropout.and_then(|dropout| dropout.mask)];
    let written = [dq, dk, dv].into_iter().flatten().chain([d]).map(Some).chain(optional);
    flow.writes_only(&Vec::from_iter(written))?;
    core.backward(Backward { out, dout, statistics, gradients: [dq[1], dk[1], dv[1]], dbias, sink })
}

/// The two tensors among the factors of dS.
fn probabilities_and_difference<'a>(flow: &Flow<'a>, factors: &Factors<'a>) -> Option<(Tensor<'a>, Tensor<'a>)> {
    let &[a, b] = &factors.others[..] else { return None };
    let fits = |&(p, difference): &(Tensor, Tensor)| {
        flow.unary(p, mode::EXP).is_some() && flow.binary(difference, mode::SUB).is_some()
    };
    [(a, b), (b, a)].into_iter().find(fits)
}

/// The sink, if `factors` are `exp(sink - statistics) sum(dO O)`. cuDNN negates their sum without being told.
fn sink_of<'a>(
    flow: &Flow<'a>,
    factors: &Factors<'a>,
    row_sum: Tensor<'a>,
    statistics: Tensor<'a>,
) -> Option<Tensor<'a>> {
    let &[a, b] = &factors.others[..] else { return None };
    let (exponential, _) = [(a, b), (b, a)].into_iter().find(|&(_, other)| other == row_sum)?;
    let [sink, subtracted] = flow.binary(flow.unary(exponential, mode::EXP)?, mode::SUB)?;
    (subtracted == statistics && factors.numbers.is_empty() && factors.generator.is_none()).then_some(sink)
}

/// A gradient after any change of type, or any sum over the heads that share it.
fn last_form<'a>(flow: &Flow<'a>, first: Tensor<'a>) -> Tensor<'a> {
    let follows = |&output: &Tensor| {
        flow.unary(output, mode::IDENTITY).or_else(|| flow.reduced(output, mode::REDUCE_ADD)) == Some(first)
    };
    flow.outputs().find(follows).unwrap_or(first)
}
