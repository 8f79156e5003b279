//! Differentiation by the chain rule, so that a long formula needs no second one for its gradient.

/// A number on a tape.
#[derive(Clone, Copy, Debug)]
pub(super) struct Node {
    pub value: f64,
    index: usize,
}

#[derive(Debug, Default)]
pub(super) struct Tape {
    nodes: usize,
    /// A result, one of its arguments, and the slope of the one along the other.
    slopes: Vec<(usize, usize, f64)>,
}

impl Tape {
    /// A function's `value`, with its slope along each argument.
    pub fn node(&mut self, value: f64, slopes: impl IntoIterator<Item = (Node, f64)>) -> Node {
        let index = self.nodes;
        self.slopes.extend(slopes.into_iter().map(|(argument, slope)| (index, argument.index, slope)));
        self.nodes += 1;
        Node { value, index }
    }

    pub fn variables(&mut self, values: &[f64]) -> Vec<Node> {
        values.iter().map(|&value| self.node(value, [])).collect()
    }

    /// The sum of the numbers, each times its factor.
    pub fn sum(&mut self, terms: &[(Node, f64)]) -> Node {
        self.node(terms.iter().map(|(term, factor)| term.value * factor).sum(), terms.iter().copied())
    }

    pub fn dot(&mut self, a: &[Node], b: &[Node]) -> Node {
        assert_eq!(a.len(), b.len());
        let pairs = || a.iter().zip(b);
        let value = pairs().map(|(a, b)| a.value * b.value).sum();
        self.node(value, pairs().flat_map(|(&a, &b)| [(a, b.value), (b, a.value)]))
    }

    pub fn sigmoid(&mut self, x: Node) -> Node {
        let value = 1.0 / (1.0 + (-x.value).exp());
        self.node(value, [(x, value * (1.0 - value))])
    }

    pub fn tanh(&mut self, x: Node) -> Node {
        self.node(x.value.tanh(), [(x, x.value.cosh().powi(-2))])
    }

    /// The logarithm of the sum of the exponentials.
    pub fn log_sum(&mut self, terms: &[Node]) -> Node {
        let most = terms.iter().map(|term| term.value).fold(f64::NEG_INFINITY, f64::max);
        if most == f64::NEG_INFINITY {
            return self.node(most, []);
        }
        let value = most + terms.iter().map(|term| (term.value - most).exp()).sum::<f64>().ln();
        self.node(value, terms.iter().map(|&term| (term, (term.value - value).exp())))
    }

    /// The slope, along any number, of the sum of `results` times their factors.
    pub fn gradient(&self, results: impl IntoIterator<Item = (Node, f64)>) -> impl Fn(&Node) -> f64 {
        let mut gradients = vec![0.0; self.nodes];
        results.into_iter().for_each(|(result, factor)| gradients[result.index] += factor);
        for &(result, argument, slope) in self.slopes.iter().rev() {
            gradients[argument] += gradients[result] * slope;
        }
        move |node| gradients[node.index]
    }
}
