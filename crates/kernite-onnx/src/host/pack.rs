//! Operators on the bits of elements.

use super::arguments::{Arguments, Inputs, one, type_named};
use super::layout::{around, filled, with_size};
use crate::array::{Array, Value};
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::graph::{Node, axis_among};

pub(super) fn bit_cast(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, element) = (inputs.array(0)?, ElementType::from_code(node.required("to", Node::int)?)?);
    ensure!(element.size() == data.element_type().size(), "{data} and {element} differ in width");
    let is_valid = element != ElementType::Bool || data.as_bytes().iter().all(|&byte| byte <= 1);
    ensure!(is_valid, "{data} holds a value that is no bool");
    one(Array::new(element, data.sizes(), data.bytes().clone()))
}

/// Codes are the digits of groups, and the groups' bits follow each other through the words, lowest first.
struct Packing {
    radix: u64,
    digits: usize,
    group_bits: usize,
    word_bits: usize,
    axis: usize,
}

impl Packing {
    fn new(node: &Node, word: ElementType, rank: usize) -> Result<Self> {
        ensure!(matches!(word, ElementType::U8 | ElementType::U32), "the words are {word}; expected uint8 or uint32");
        let (radix, digits) = match (node.int("bits")?, node.int("radix")?, node.int("group_size")?) {
            (Some(bits @ 1..=8), None, None) => (1i64 << bits, 1),
            (None, Some(radix @ 2..=256), Some(digits @ 1..=63)) if radix.checked_pow(digits as u32).is_some() => {
                (radix, digits)
            }
            _ => return Err(error!("expected bits from 1 to 8, or a radix and a group_size whose groups fit 63 bits")),
        };
        Ok(Self {
            radix: radix as u64,
            digits: digits as usize,
            group_bits: (radix.pow(digits as u32) - 1).ilog2() as usize + 1,
            word_bits: 8 * word.size(),
            axis: axis_among(node.int("axis")?.unwrap_or(-1), rank)?,
        })
    }

    fn words(&self, codes: usize) -> usize {
        codes.div_ceil(self.digits).saturating_mul(self.group_bits).div_ceil(self.word_bits)
    }

    /// Visits each group of an array of codes, with where its codes lie, and where its bits lie among the words.
    fn for_each_group(&self, sizes: &[usize], mut visit: impl FnMut(&[usize], &[(usize, usize)])) {
        let [outer, count, inner] = around(sizes, self.axis);
        let (groups, words) = (count.div_ceil(self.digits), self.words(count));
        let (mut codes, mut bits) = (Vec::new(), Vec::new());
        for at in 0..outer * groups * inner {
            let (row, group, column) = (at / inner / groups, at / inner % groups, at % inner);
            let own = group * self.digits..count.min((group + 1) * self.digits);
            codes.splice(.., own.map(|code| (row * count + code) * inner + column));
            let own = group * self.group_bits..(group + 1) * self.group_bits;
            bits.splice(
                ..,
                own.map(|bit| ((row * words + bit / self.word_bits) * inner + column, bit % self.word_bits)),
            );
            visit(&codes, &bits);
        }
    }
}

pub(super) fn pack(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, word) = (inputs.array(0)?, type_named(node, "output_type", ElementType::U8)?);
    let (codes, packing) = (data.elements::<u8>()?, Packing::new(node, word, data.sizes().len())?);
    ensure!(codes.iter().all(|&code| u64::from(code) < packing.radix), "a code is not under {}", packing.radix);
    let sizes = with_size(data.sizes(), packing.axis, packing.words(data.sizes()[packing.axis]));
    let mut words = filled(&sizes, 0)?;
    packing.for_each_group(data.sizes(), |places, bits| {
        let group = places.iter().rev().fold(0, |group, &at| group * packing.radix + u64::from(codes[at]));
        bits.iter().enumerate().for_each(|(own, &(word, bit))| words[word] |= ((group >> own & 1) as i64) << bit);
    });
    one(Array::from_ints(word, &sizes, words.into_iter()))
}

pub(super) fn unpack(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, count) = (inputs.array(0)?, inputs.required(1, Arguments::int)?);
    let packing = Packing::new(node, data.element_type(), data.sizes().len())?;
    let fits = count >= 0 && packing.words(count as usize) == data.sizes()[packing.axis];
    ensure!(fits, "{data} does not hold {count} codes on axis {}", packing.axis);
    let (sizes, words) = (with_size(data.sizes(), packing.axis, count as usize), data.ints()?);
    let mut codes = filled(&sizes, 0u8)?;
    packing.for_each_group(&sizes, |places, bits| {
        let mut group = bits.iter().rev().fold(0, |group, &(word, bit)| group << 1 | (words[word] >> bit & 1) as u64);
        places.iter().for_each(|&at| (codes[at], group) = ((group % packing.radix) as u8, group / packing.radix));
    });
    one(Array::from_vec(&sizes, codes))
}
