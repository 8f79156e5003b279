//! Masks, from the arithmetic on rows and columns that spells them out.
//!
//! Each comparison is brought to the form `row * i + column * j + lengths + number >= 0`.

use kernite::op::Diagonal;

use super::pattern::MOST_TERMS;
use crate::graph::attribute::Attribute::*;
use crate::graph::flow::{Flow, Node, Tensor};
use crate::graph::matcher::mode;
use crate::graph::program::Number;
use crate::status::{Result, failure, require};

/// How far from the diagonal keys are kept on one side.
pub struct Bound<'a> {
    pub places: Number,
    /// The lengths of the queries and of the keys, if they move the diagonal to the bottom right.
    lengths: Option<[Tensor<'a>; 2]>,
}

#[derive(Default)]
pub struct Mask<'a> {
    /// Of the queries, and of the keys.
    pub lengths: [Option<Tensor<'a>>; 2],
    pub before: Option<Bound<'a>>,
    pub after: Option<Bound<'a>>,
}

struct Sum<'a> {
    row: i32,
    column: i32,
    /// Those that are added, and those that are subtracted.
    lengths: [Vec<Tensor<'a>>; 2],
    number: Number,
    terms: usize,
}

impl<'a> Sum<'a> {
    fn new() -> Self {
        Self { row: 0, column: 0, lengths: Default::default(), number: Number::Constant(0.0), terms: 0 }
    }

    /// Adds `sign` times `tensor`.
    fn add(&mut self, flow: &Flow<'a>, sign: i32, tensor: Tensor<'a>) -> Result {
        self.terms += 1;
        require!(NOT_SUPPORTED: self.terms <= 2 * MOST_TERMS, "a mask has too many terms");
        if let Some([x, b]) = flow.binary(tensor, mode::ADD) {
            return self.add(flow, sign, x).and_then(|()| self.add(flow, sign, b));
        }
        if let Some([x, b]) = flow.binary(tensor, mode::SUB) {
            return self.add(flow, sign, x).and_then(|()| self.add(flow, -sign, b));
        }
        let index = flow.pointwise(tensor, mode::GEN_INDEX).map(|node| node.0.link(POINTWISE_PW_DESCRIPTOR));
        match index.transpose()?.and_then(|settings| settings.number(POINTWISE_AXIS)) {
            Some(2) => self.row += sign,
            Some(3) => self.column += sign,
            _ if tensor.is_by_value() => {
                self.number = self.number.clone() + Number::Constant(sign.into()) * Number::of(tensor)?;
            }
            _ if !tensor.is_virtual() => self.lengths[usize::from(sign < 0)].push(tensor),
            _ => return Err(failure!(NOT_SUPPORTED, "{tensor} of a mask is no sum of indices and lengths")),
        }
        Ok(())
    }
}

/// The sign that the first operand has in the sum, and whether the sum must be above 0 rather than at least 0.
fn comparison(mode: i64) -> Option<(i32, bool)> {
    match mode {
        mode::CMP_GE => Some((1, false)),
        mode::CMP_GT => Some((1, true)),
        mode::CMP_LE => Some((-1, false)),
        mode::CMP_LT => Some((-1, true)),
        _ => None,
    }
}

impl<'a> Mask<'a> {
    /// Keeps only where the boolean `condition` holds.
    pub fn keep(&mut self, flow: &Flow<'a>, condition: Tensor<'a>) -> Result {
        for term in flow.terms(condition, mode::LOGICAL_AND)? {
            let compared =
                flow.producer(term).and_then(Node::mode).and_then(|mode| comparison(mode).zip(flow.binary(term, mode)));
            let ((sign, is_strict), [x, b]) =
                compared.ok_or_else(|| failure!(NOT_SUPPORTED, "the mask {term} does not compare indices"))?;
            let mut sum = Sum::new();
            sum.add(flow, sign, x)?;
            sum.add(flow, -sign, b)?;
            self.require(sum, is_strict)?;
        }
        Ok(())
    }

    /// Keeps only what a `DIAGONAL_BAND_MASK` operation does.
    pub fn keep_band(&mut self, flow: &Flow<'a>, band: Node<'a>) -> Result {
        let mode = band.0.number(DIAGONAL_BAND_MASK_COMPARISON_MODE).unwrap_or(0);
        let (sign, is_strict) =
            comparison(mode).ok_or_else(|| failure!(NOT_SUPPORTED, "a band compares by mode {mode}"))?;
        // On the right it compares the row and a shift with the column; on the left, column and width with the row.
        let side = if band.optional(DIAGONAL_BAND_MASK_LEFT_BOUND_DESC).is_some() { -sign } else { sign };
        let mut sum = Sum { row: side, column: -side, ..Sum::new() };
        let terms = [
            (sign, DIAGONAL_BAND_MASK_LEFT_BOUND_DESC),
            (sign, DIAGONAL_BAND_MASK_SHIFT_RIGHT_BOUND_DESC),
            (side, DIAGONAL_BAND_MASK_SEQ_LEN_KVDESC),
            (side, DIAGONAL_BAND_MASK_CU_SEQ_LEN_KVDESC),
            (-side, DIAGONAL_BAND_MASK_SEQ_LEN_QDESC),
            (-side, DIAGONAL_BAND_MASK_CU_SEQ_LEN_QDESC),
        ];
        for (sign, attribute) in terms {
            band.optional(attribute).map_or(Ok(()), |tensor| sum.add(flow, sign, tensor))?;
        }
        self.require(sum, is_strict)
    }

    fn require(&mut self, Sum { row, column, lengths, number, .. }: Sum<'a>, is_strict: bool) -> Result {
        // The rest of the sum is whole.
        let places = if is_strict { -(-number).floor() + Number::Constant(-1.0) } else { number.floor() };
        let is_padding = places == Number::Constant(-1.0);
        let (side, lengths) = match (row, column, &lengths[0][..], &lengths[1][..]) {
            (-1, 0, &[queries], []) if is_padding => return self.limit([Some(queries), None]),
            (0, -1, &[keys], []) if is_padding => return self.limit([None, Some(keys)]),
            (1, -1, [], []) => (&mut self.after, None),
            (1, -1, &[keys], &[queries]) => (&mut self.after, Some([queries, keys])),
            (-1, 1, [], []) => (&mut self.before, None),
            (-1, 1, &[queries], &[keys]) => (&mut self.before, Some([queries, keys])),
            _ => return Err(failure!(NOT_SUPPORTED, "a mask is neither padding nor a band along the diagonal")),
        };
        require!(NOT_SUPPORTED: side.replace(Bound { places, lengths }).is_none(), "two masks bound the same side");
        Ok(())
    }

    /// Keeps only the queries and the keys within these lengths.
    pub fn limit(&mut self, lengths: [Option<Tensor<'a>>; 2]) -> Result {
        for (known, given) in self.lengths.iter_mut().zip(lengths) {
            if let Some(given) = given {
                let known = *known.get_or_insert(given);
                require!(NOT_SUPPORTED: known == given, "both {known} and {given} give the same lengths");
            }
        }
        Ok(())
    }

    /// That of the bounds, if there are any.
    pub fn diagonal(&self) -> Result<Option<Diagonal>> {
        let mut each = self.before.iter().chain(&self.after).map(|bound| bound.lengths);
        let Some(lengths) = each.next() else { return Ok(None) };
        require!(NOT_SUPPORTED: each.all(|other| other == lengths), "its two bounds follow different diagonals");
        let Some(lengths) = lengths else { return Ok(Some(Diagonal::TopLeft)) };
        require!(NOT_SUPPORTED: lengths.map(Some) == self.lengths, "its diagonal and padding differ in lengths");
        Ok(Some(Diagonal::BottomRight))
    }

    pub fn is_causal(&self) -> bool {
        self.before.is_none() && self.after.as_ref().is_some_and(|after| after.places == Number::Constant(0.0))
    }
}
