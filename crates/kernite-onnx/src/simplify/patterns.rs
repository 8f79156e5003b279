//! Finding the spelled-out forms of operators, from the node that ends each.

use std::cell::Cell;

use rustc_hash::FxHashMap;

use crate::graph::{Attribute, Graph, Model, Node, ValueId};

/// Exporters round their constants to f32, or to f16.
const TOLERANCE: [f64; 2] = [1e-5, 1e-3];

/// The most products that one factor may be below the root.
const MAX_DEPTH: usize = 4;

/// An operator of one input, to take the place of a pattern's last node.
pub(super) struct Found {
    pub operator: &'static str,
    pub input: ValueId,
    pub attributes: Vec<(&'static str, Attribute)>,
}

/// What a value is, if it ends this rule's pattern. The pattern's other nodes stay for as long as anything reads them.
pub(super) type Rule = fn(&Edges<'_>, ValueId) -> Option<Found>;

pub(super) struct Edges<'a> {
    model: &'a Model,
    nodes: &'a [Node],
    /// The place of the node that gives each value as its first output.
    producers: &'a FxHashMap<ValueId, usize>,
    /// The most axes of a constant that a rule has taken as a number. The result has at least as many.
    rank: Cell<usize>,
    tolerance: Cell<f64>,
}

pub(super) fn rewrite(graph: &mut Graph, model: &mut Model, rules: &[Rule]) {
    let (mut nodes, mut producers) = (Vec::<Node>::new(), FxHashMap::default());
    for node in std::mem::take(&mut graph.nodes) {
        let output = node.outputs.first().copied().flatten();
        producers.extend(output.map(|value| (value, nodes.len())));
        nodes.push(node);
        let matched = |rule: &Rule| {
            let edges =
                Edges { model, nodes: &nodes, producers: &producers, rank: 0.into(), tolerance: TOLERANCE[0].into() };
            Some((rule(&edges, output?)?, edges.rank.get()))
        };
        let Some((Found { operator, mut input, attributes }, rank)) = rules.iter().find_map(matched) else { continue };
        let last = nodes.pop().unwrap_or_default();
        if rank > 0 {
            let (raised, attributes) = (model.new_value(), vec![("rank".into(), Attribute::Int(rank as i64))]);
            let (inputs, outputs) = (vec![Some(std::mem::replace(&mut input, raised))], vec![Some(raised)]);
            nodes.push(Node { operator: "kernite.Raise".into(), inputs, outputs, attributes, ..last.clone() });
        }
        let attributes = attributes.into_iter().map(|(name, value)| (name.into(), value)).collect();
        producers.extend(output.map(|value| (value, nodes.len())));
        nodes.push(Node { operator: operator.into(), inputs: vec![Some(input)], attributes, ..last });
    }
    graph.nodes = nodes;
}

impl<'a> Edges<'a> {
    /// The node that gives `value`, if it is an `operator`.
    pub fn node(&self, value: ValueId, operator: &str) -> Option<&'a Node> {
        Some(&self.nodes[*self.producers.get(&value)?]).filter(|node| node.operator == operator)
    }

    /// Its first `N` inputs.
    pub fn inputs<const N: usize>(&self, value: ValueId, operator: &str) -> Option<[ValueId; N]> {
        let node = self.node(value, operator)?;
        (0..N).map(|index| node.input(index)).collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    /// What `test` makes of the two inputs of a symmetric operator, in either order.
    pub fn either<T>(&self, value: ValueId, operator: &str, test: impl Fn(ValueId, ValueId) -> Option<T>) -> Option<T> {
        let [a, b] = self.inputs(value, operator)?;
        test(a, b).or_else(|| test(b, a))
    }

    /// A floating-point constant of one element.
    pub fn number(&self, value: ValueId) -> Option<f64> {
        self.any_number(value).filter(|_| self.model.constants[&value].element_type().is_float())
    }

    fn any_number(&self, value: ValueId) -> Option<f64> {
        let array = self.model.constants.get(&value).filter(|array| array.len() == 1)?;
        self.rank.set(self.rank.get().max(array.sizes().len()));
        if array.element_type().size() == 2 {
            self.tolerance.set(TOLERANCE[1]);
        }
        Some(array.reals()[0])
    }

    pub fn ints(&self, value: ValueId) -> Option<Vec<i64>> {
        self.model.constants.get(&value).filter(|array| array.len() <= 64)?.ints().ok()
    }

    pub fn is_near(&self, given: f64, wanted: f64) -> bool {
        (given - wanted).abs() <= self.tolerance.get() * wanted.abs()
    }

    /// What `wanted` is added to.
    pub fn less_number(&self, value: ValueId, wanted: f64) -> Option<ValueId> {
        self.either(value, "Add", |other, number| self.is_near(self.number(number)?, wanted).then_some(other))
    }

    /// `value` as a number times one other value, which is all that a single product or quotient shows.
    pub fn multiple(&self, value: ValueId) -> Option<(f64, ValueId)> {
        let quotient =
            || self.inputs(value, "Div").and_then(|[other, number]| Some((1.0 / self.number(number)?, other)));
        self.either(value, "Mul", |other, number| Some((self.number(number)?, other))).or_else(quotient)
    }

    /// `value` as a number times a product of values. Those that `is_leaf` takes are not opened.
    pub fn factors(&self, value: ValueId, is_leaf: &dyn Fn(ValueId) -> bool) -> (f64, Vec<ValueId>) {
        let (mut number, mut leaves, mut open) = (1.0, Vec::new(), vec![(value, 0)]);
        while let Some((value, depth)) = open.pop() {
            let whole_power = || {
                let [base, exponent] = self.inputs(value, "Pow")?;
                self.any_number(exponent).filter(|it| [2.0, 3.0].contains(it)).map(|it| vec![base; it as usize])
            };
            if is_leaf(value) || depth == MAX_DEPTH {
                leaves.push(value);
            } else if let Some((factor, other)) = self.multiple(value) {
                number *= factor;
                open.push((other, depth + 1));
            } else if let Some(parts) = self.inputs::<2>(value, "Mul").map(Vec::from).or_else(whole_power) {
                open.extend(parts.into_iter().map(|part| (part, depth + 1)));
            } else {
                leaves.push(value);
            }
        }
        leaves.sort_unstable();
        (number, leaves)
    }

    /// Whether `value` is `number` times the product of `parts`.
    pub fn is_product(&self, value: ValueId, number: f64, parts: &[ValueId]) -> bool {
        let ((found, leaves), mut parts) = (self.factors(value, &|it| parts.contains(&it)), parts.to_vec());
        parts.sort_unstable();
        leaves == parts && self.is_near(found, number)
    }
}
