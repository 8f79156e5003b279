//! The forward pass: one `SDPA_FWD` operation, or `softmax(scores) * mask * factor` times the values.

use super::operands::Rows;
use super::pattern::found;
use super::scores::Scores;
use super::steps::{Core, Counter, Dropout, Forward};
use crate::graph::attribute::Attribute::{self, *};
use crate::graph::flow::{Flow, Node, Tensor};
use crate::graph::kind::Kind;
use crate::graph::matcher::mode;
use crate::graph::program::Program;
use crate::status::{Result, failure, require};

/// Block masks and FP8.
const LACKING: [Attribute; 7] = [
    SDPA_FWD_BLOCK_MASK_DESC,
    SDPA_FWD_DESCALE_QDESC,
    SDPA_FWD_DESCALE_KDESC,
    SDPA_FWD_DESCALE_VDESC,
    SDPA_FWD_DESCALE_SDESC,
    SDPA_FWD_SCALE_SDESC,
    SDPA_FWD_SCALE_ODESC,
];

pub fn fused(flow: &Flow<'_>, node: Node<'_>) -> Result<Program> {
    if let Some(attribute) = LACKING.iter().find(|&&attribute| node.optional(attribute).is_some()) {
        return Err(failure!(NOT_SUPPORTED, "it has {attribute}, which Kernite lacks"));
    }
    let paged = |pool, table| Rows::new(node.tensor(pool)?).map(|rows| rows.with_pages(node.optional(table)));
    let (k, v) = (paged(SDPA_FWD_KDESC, SDPA_FWD_PAGE_TABLE_KDESC)?, paged(SDPA_FWD_VDESC, SDPA_FWD_PAGE_TABLE_VDESC)?);
    let subgraph = node.0.links(SDPA_FWD_SUBGRAPH).first().map_or(&[][..], |graph| graph.links(OPERATIONGRAPH_OPS));
    let subgraph = Flow::new(subgraph)?;
    let (mut scores, keys) = match subgraph.nodes.is_empty() {
        true => (Scores::default(), k.longest().min(v.longest())),
        false => modified_scores(&subgraph, node)?,
    };
    scores.scales.extend(node.optional(SDPA_FWD_SCALEDESC));
    scores.mask.limit([SDPA_FWD_SEQ_LEN_QDESC, SDPA_FWD_SEQ_LEN_KVDESC].map(|one| node.optional(one)))?;
    scores.mask.limit([SDPA_FWD_CU_SEQ_LEN_QDESC, SDPA_FWD_CU_SEQ_LEN_KVDESC].map(|one| node.optional(one)))?;
    let dropout = node.0.real(SDPA_FWD_DROPOUT_PROBABILITY).filter(|&dropped| dropped != 0.0).map(|dropped| {
        let offset = node.optional(SDPA_FWD_DROPOUT_OFFSET_DESC).map_or(Counter::Fixed(0), Counter::Tensor);
        let seed = node.tensor(SDPA_FWD_DROPOUT_SEED_DESC);
        let mask = node.optional(SDPA_FWD_DROPOUT_RNG_DUMP_DESC).filter(|mask| !mask.is_virtual());
        seed.map(|seed| Dropout { keep: 1.0 - dropped as f32, counters: [Counter::Tensor(seed), offset], mask })
    });
    let dropout = dropout.transpose()?;

    let (out, statistics) = (node.tensor(SDPA_FWD_ODESC)?, node.optional(SDPA_FWD_STATSDESC));
    flow.writes_only(&[Some(out), statistics, dropout.and_then(|dropout| dropout.mask)])?;
    let forward = match node.0.links(SDPA_FWD_SOFTMAX_DESC).first() {
        Some(softmax) => {
            require!(statistics.is_none(), "it has statistics both of its own and on its softmax");
            of_softmax(out, Node(softmax))?
        }
        None => Forward { out, statistics: statistics.filter(|it| !it.is_virtual()), sink: None, is_base_2: false },
    };
    let q = Rows::new(node.tensor(SDPA_FWD_QDESC)?)?;
    Core { flow: &subgraph, q, k, v, keys, scores, dropout, unit_factors: Vec::new() }.forward(forward)
}

/// What the subgraph of `node` does to the scores, and the number of keys that it is for.
fn modified_scores<'a>(subgraph: &Flow<'a>, node: Node<'a>) -> Result<(Scores<'a>, usize)> {
    let [input, output] = [SDPA_FWD_SUBGRAPH_INPUT_UID, SDPA_FWD_SUBGRAPH_OUTPUT_UID].map(|one| node.0.number(one));
    let last = subgraph.nodes.iter().flat_map(|node| node.outputs()).find(|tensor| Some(tensor.id()) == output);
    let (scores, first) = Scores::read(subgraph, found(last, "the output of its subgraph")?, false)?;
    require!(Some(first.id()) == input, "its subgraph starts at {first}, which is not its input");
    subgraph.writes_only(&[])?;
    Ok((scores, Rows::new(first)?.sizes[3]))
}

/// The outputs that a `SOFTMAX` operation asks for.
fn of_softmax<'a>(out: Tensor<'a>, softmax: Node<'a>) -> Result<Forward<'a>> {
    let statistics = softmax.optional(SOFTMAX_STATS_DESC).filter(|statistics| !statistics.is_virtual());
    if let Some(other) = softmax.outputs().find(|&output| !output.is_virtual() && Some(output) != statistics) {
        return Err(failure!(NOT_SUPPORTED, "{other} is an output that Kernite does not give"));
    }
    let is_base_2 = statistics.is_some() && softmax.0.flag(SOFTMAX_STATS_LOG2);
    Ok(Forward { out, statistics, sink: softmax.optional(SOFTMAX_SINK_DESC), is_base_2 })
}

pub fn composite<'a>(flow: &'a Flow<'a>) -> Result<Program> {
    let last = found(flow.of_kind(Kind::Matmul).last(), "a product")?;
    let (out, factors) = (last.tensor(MATMUL_CDESC)?, flow.factors(last.tensor(MATMUL_ADESC)?)?);
    let &[probabilities] = &factors.others[..] else {
        return Err(failure!(NOT_SUPPORTED, "its probabilities are multiplied by a tensor"));
    };
    let softmax =
        flow.written_by(probabilities, Kind::Softmax).filter(|it| it.optional(SOFTMAX_YDESC) == Some(probabilities));
    let (input, forward) = match softmax {
        Some(softmax) => (softmax.tensor(SOFTMAX_XDESC)?, of_softmax(out, softmax)?),
        None => found(spelled_softmax(flow, out, probabilities), "a softmax before its second product")?,
    };
    let dropout = factors.generator.map(Dropout::of).transpose()?;
    flow.writes_only(&[Some(out), forward.statistics, dropout.and_then(|dropout| dropout.mask)])?;

    let (mut scores, [q, k]) = Scores::of_product(flow, input, false)?;
    scores.mask.limit([MATMUL_GEMM_M_OVERRIDE_DESC, MATMUL_GEMM_K_OVERRIDE_DESC].map(|one| last.optional(one)))?;
    let mut rows = |tensor, unpaged: fn(Tensor<'a>) -> Result<Rows<'a>>| match Rows::loaded(flow, tensor)? {
        Some((pool, lengths)) => scores.mask.limit([None, Some(lengths)]).map(|()| pool),
        None => unpaged(tensor),
    };
    let (k, v) = (rows(k, Rows::transposed)?, rows(last.tensor(MATMUL_BDESC)?, Rows::new)?);
    let keys = Rows::new(input)?.sizes[3];
    let mut core = Core { flow, q: Rows::new(q)?, k, v, keys, scores, dropout, unit_factors: Vec::new() };
    core.unit_factors.push(factors.number()? * core.keep());
    core.forward(forward)
}

/// The input and the outputs of `exp(x - max) / sum`. A sink joins both the maximum and the sum.
fn spelled_softmax<'a>(
    flow: &Flow<'a>,
    out: Tensor<'a>,
    probabilities: Tensor<'a>,
) -> Option<(Tensor<'a>, Forward<'a>)> {
    let shifted = |exponential| flow.binary(flow.unary(exponential, mode::EXP)?, mode::SUB);
    let [exponential, sum] = flow.binary(probabilities, mode::DIV)?;
    let [x, maximum] = shifted(exponential)?;
    let is_maximum = |tensor| flow.reduced_by_row(tensor, mode::REDUCE_MAX) == Some(x);
    let is_sum = |tensor| flow.reduced_by_row(tensor, mode::REDUCE_ADD) == Some(exponential);
    // Before a sink joins it, the frontend leaves the maximum with the sizes of the scores.
    let sink = flow.either(maximum, mode::MAX, |own, sink| {
        (flow.reduced(own, mode::REDUCE_MAX)? == x && maximum.sizes() == sum.sizes()).then_some(sink)
    });
    match sink {
        Some(sink) => {
            flow.either(sum, mode::ADD, |own, its| (is_sum(own) && shifted(its)? == [sink, maximum]).then_some(()))?
        }
        None => (is_maximum(maximum) && is_sum(sum)).then_some(())?,
    }
    let is_statistics = |a, b| (a == maximum && flow.unary(b, mode::LOG)? == sum).then_some(());
    let statistics = flow.outputs().find(|&output| flow.either(output, mode::ADD, is_statistics).is_some());
    Some((x, Forward { out, statistics, sink, is_base_2: false }))
}
