//! `Einsum`, as matrix products of its operands from left to right.

use kernite::TensorDesc;
use kernite::op::Reduction;

use super::Table;
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::graph::Node;
use crate::region::Region;
use crate::trace::{Call, Symbol, Tracer};

pub(super) const OPERATORS: Table = &[("Einsum", einsum)];

/// A letter, or a small number for an axis that an ellipsis covers, counted from the last.
type Label = u8;
const MAX_ELLIPSIS: usize = 32;

/// A tensor with a different label for each axis. It has no axis of size 1, so those broadcast by being absent.
struct Term {
    values: Symbol,
    labels: Vec<Label>,
}

/// The labels that `text` spells, with an ellipsis as so many axes as `covered` says for that many letters.
fn parse(text: &str, covered: impl Fn(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) = text.split_once("...").unwrap_or((text, ""));
    ensure!(before.bytes().chain(after.bytes()).all(|it| it.is_ascii_alphabetic()), "{text:?} is not a term");
    let count = if text.contains("...") { covered(before.len() + after.len()) } else { 0 };
    Ok(before.bytes().chain((0..count as Label).rev()).chain(after.bytes()).collect())
}

fn einsum(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (inputs, equation) = (call.all()?, call.required("equation", Node::text)?.replace(' ', ""));
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    ensure!(left.split(',').count() == inputs.len(), "{equation:?} does not have {} terms", inputs.len());
    let (element, mut sizes, mut uses, mut terms) = (inputs[0].element, [1; 128], [0usize; 128], Vec::new());
    for (text, &input) in left.split(',').zip(&inputs) {
        let labels = parse(text, |letters| input.rank().saturating_sub(letters))?;
        ensure!(labels.len() == input.rank(), "the term {text:?} does not fit {input}");
        for (&label, &size) in labels.iter().zip(input.sizes()) {
            let known = &mut sizes[usize::from(label)];
            ensure!(size == 1 || [1, size].contains(known), "in {equation:?}, one axis has sizes {known} and {size}");
            *known = if size == 1 { *known } else { size };
            uses[usize::from(label)] += 1;
        }
        // Sums of integers are exact in f64 up to 2^53.
        let input = if element.is_float() { input } else { t.map(ElementType::F64, [input], |[x]| x)? };
        terms.push(Term::new(input, &labels)?);
    }
    let covered = uses[..MAX_ELLIPSIS].iter().filter(|&&count| count > 0).count();
    let once = (b'A'..=b'z').filter(|&letter| uses[usize::from(letter)] == 1);
    let output =
        right.map_or_else(|| Ok((0..covered as Label).rev().chain(once).collect()), |it| parse(it, |_| covered))?;
    let is_new = |(at, label): (usize, &Label)| uses[usize::from(*label)] > 0 && !output[..at].contains(label);
    ensure!(output.iter().enumerate().all(is_new), "the output of {equation:?} has a repeated or unknown letter");
    terms.reverse();
    let mut result = terms.pop().ok_or_else(|| error!("there are no inputs"))?;
    while let Some(next) = terms.pop() {
        let needed = Vec::from_iter(terms.iter().flat_map(|term| &term.labels).chain(&output).copied());
        result = result.contract(t, next, &needed)?;
    }
    let result = result.keeping(t, &output)?.ordered(&output)?;
    let result = t.reshape(result, &Vec::from_iter(output.iter().map(|&label| sizes[usize::from(label)])))?;
    Ok(vec![if element.is_float() { result } else { t.map(element, [result], |[x]| x)? }])
}

impl Term {
    /// A label that is repeated takes the diagonal.
    fn new(x: Symbol, all: &[Label]) -> Result<Self> {
        let (mut labels, mut sizes, mut strides) = (Vec::new(), Vec::new(), Vec::new());
        for axis in (0..x.rank()).filter(|&axis| x.sizes()[axis] != 1) {
            if let Some(first) = labels.iter().position(|&label| label == all[axis]) {
                strides[first] += x.desc().strides()[axis];
            } else {
                labels.push(all[axis]);
                sizes.push(x.sizes()[axis]);
                strides.push(x.desc().strides()[axis]);
            }
        }
        let desc = TensorDesc::strided(x.dtype(), &sizes, &strides)?;
        Ok(Self { values: Symbol { region: Region { desc, ..x.region }, ..x }, labels })
    }

    /// The axes of those of `labels` that it has.
    fn axes(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label)).collect()
    }

    fn sizes(&self, labels: &[Label]) -> Vec<usize> {
        self.axes(labels).into_iter().map(|axis| self.values.sizes()[axis]).collect()
    }

    fn ordered(&self, labels: &[Label]) -> Result<Symbol> {
        self.values.permuted(&self.axes(labels))
    }

    /// Summed over all other labels.
    fn keeping(self, t: &mut Tracer<'_>, needed: &[Label]) -> Result<Self> {
        let (labels, summed): (Vec<_>, Vec<_>) = self.labels.iter().partition(|label| needed.contains(label));
        if summed.is_empty() {
            return Ok(self);
        }
        let sums = t.reduce(Reduction::Sum, self.values, &self.axes(&summed))?;
        Ok(Self { values: sums.viewed(&self.sizes(&labels))?, labels })
    }

    /// The product of both, summed over the labels that are not `needed` later.
    fn contract(self, t: &mut Tracer<'_>, other: Self, needed: &[Label]) -> Result<Self> {
        let a = self.keeping(t, &[needed, &other.labels].concat())?;
        let b = other.keeping(t, &[needed, &a.labels].concat())?;
        let (shared, rows): (Vec<_>, Vec<_>) = a.labels.iter().partition(|label| b.labels.contains(label));
        let (batch, depth): (Vec<_>, Vec<_>) = shared.iter().partition(|label| needed.contains(label));
        let columns = Vec::from_iter(b.labels.iter().copied().filter(|label| !shared.contains(label)));
        let mut matrices = |term: &Self, sides: [&[Label]; 2]| {
            let sizes = [term.sizes(&batch), sides.map(|side| term.sizes(side).iter().product()).into()].concat();
            t.reshape(term.ordered(&[&batch, sides[0], sides[1]].concat())?, &sizes)
        };
        let (left, right) = (matrices(&a, [&rows, &depth])?, matrices(&b, [&depth, &columns])?);
        let product = match depth.is_empty() {
            true => t.map(left.element, [left, right], |[a, b]| a * b)?,
            false => t.matmul(left, right)?,
        };
        let values = t.reshape(product, &[a.sizes(&batch), a.sizes(&rows), b.sizes(&columns)].concat())?;
        Ok(Self { values, labels: [batch, rows, columns].concat() })
    }
}
