//! ONNX Runtime's own operators, which its quantiser and its optimiser write, spelled out in standard ones.

use super::upgrade::OPSETS;
use crate::array::Array;
use crate::error::{Result, ensure};
use crate::graph::{Attribute, Model, Node, ValueId};

type Input = Option<ValueId>;

/// Adds `node` to `nodes`, or the standard nodes that it stands for.
pub(super) fn spell_out(mut node: Node, model: &mut Model, nodes: &mut Vec<Node>) -> Result<()> {
    let mut writer = Writer { source: &node, model, nodes };
    let outputs = match node.operator.strip_prefix("com.microsoft.") {
        Some(operator) => writer.microsoft(operator)?,
        None => Vec::new(),
    };
    let is_whole = !outputs.is_empty()
        && (0..node.outputs.len()).all(|at| !node.has_output(at) || outputs.get(at).is_some_and(Option::is_some));
    if is_whole {
        for (from, &to) in outputs.into_iter().zip(&node.outputs).filter(|(_, to)| to.is_some()) {
            writer.write("Identity", &[from], Vec::new(), &[to]);
        }
        return Ok(());
    }
    // ONNX Runtime gave this name to RMSNormalization before the standard had it, and in the default domain.
    if node.operator == "SimplifiedLayerNormalization" && !node.has_output(1) {
        node.operator = "RMSNormalization".into();
    }
    nodes.push(node);
    Ok(())
}

struct Writer<'a> {
    source: &'a Node,
    model: &'a mut Model,
    nodes: &'a mut Vec<Node>,
}

impl Writer<'_> {
    fn write(&mut self, operator: &str, inputs: &[Input], attributes: Vec<(String, Attribute)>, outputs: &[Input]) {
        let (name, operator, opset) = (self.source.name.clone(), operator.into(), *OPSETS.end());
        self.nodes.push(Node { name, operator, opset, inputs: inputs.into(), outputs: outputs.into(), attributes });
    }

    fn with(&mut self, operator: &str, inputs: &[Input], attributes: &[(&str, Attribute)]) -> Input {
        let output = Some(self.model.new_value());
        self.write(
            operator,
            inputs,
            attributes.iter().map(|(name, value)| ((*name).into(), value.clone())).collect(),
            &[output],
        );
        output
    }

    fn plain(&mut self, operator: &str, inputs: &[Input]) -> Input {
        self.with(operator, inputs, &[])
    }

    /// A node that has the attributes of the source.
    fn alike(&mut self, operator: &str, inputs: &[Input]) -> Input {
        let output = Some(self.model.new_value());
        self.write(operator, inputs, self.source.attributes.clone(), &[output]);
        output
    }

    fn plus(&mut self, x: Input, bias: Input) -> Input {
        if bias.is_some() { self.plain("Add", &[x, bias]) } else { x }
    }

    fn times(&mut self, x: Input, factor: f64) -> Input {
        if factor == 1.0 {
            return x;
        }
        let factor = Some(self.model.new_constant(Array::scalar(factor as f32)));
        let factor = self.plain("CastLike", &[factor, x]);
        self.plain("Mul", &[x, factor])
    }

    fn transposed(&mut self, x: Input, flag: &str) -> Result<Input> {
        Ok(if self.source.flag(flag, false)? { self.plain("Transpose", &[x]) } else { x })
    }

    /// The input at `first`, by the scale and the zero point that follow it.
    fn dequantised(&mut self, first: usize) -> Input {
        self.plain("DequantizeLinear", &[first, first + 1, first + 2].map(|index| self.source.input(index)))
    }

    /// `x` by the scale at `first` and the zero point after it. With none, the type is that of the input `like`.
    fn quantised(&mut self, x: Input, first: usize, like: usize) -> Input {
        let zero = self.source.input(first + 1).or_else(|| {
            let zero = Some(self.model.new_constant(Array::scalar(0u8)));
            self.plain("CastLike", &[zero, self.source.input(like)])
        });
        self.plain("QuantizeLinear", &[x, self.source.input(first), zero])
    }

    /// The exact product of two quantised matrices, each given as values, scale and zero point, as reals.
    fn product(&mut self, [a, a_scale, a_zero]: [Input; 3], [b, b_scale, b_zero]: [Input; 3], bias: Input) -> Input {
        let sums = self.plain("MatMulInteger", &[a, b, a_zero, b_zero]);
        let sums = self.plus(sums, bias);
        let (sums, scale) = (self.plain("CastLike", &[sums, a_scale]), self.plain("Mul", &[a_scale, b_scale]));
        self.plain("Mul", &[sums, scale])
    }

    /// The outputs, or none for an operator that has no standard form here.
    fn microsoft(&mut self, operator: &str) -> Result<Vec<Input>> {
        let node = self.source;
        let input = |index: usize| node.input(index);
        let output = match operator {
            "QuantizeLinear" | "DequantizeLinear" | "Gelu" => self.alike(operator, &node.inputs),
            "BiasGelu" | "FastGelu" => {
                let form = Attribute::Text(if operator == "FastGelu" { "tanh" } else { "none" }.into());
                let x = self.plus(input(0), input(1));
                self.with("Gelu", &[x], &[("approximate", form)])
            }
            "QuickGelu" => {
                self.with("Swish", &[input(0)], &[("alpha", Attribute::Float(node.float("alpha")?.unwrap_or(1.702)))])
            }
            "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => {
                let is_centred = operator == "SkipLayerNormalization";
                let biased = self.plus(input(0), input(if is_centred { 4 } else { 3 }));
                let sum = self.plain("Add", &[biased, input(1)]);
                let epsilon = [("epsilon", Attribute::Float(node.float("epsilon")?.unwrap_or(1e-12)))];
                let normalised = match is_centred {
                    true => self.with("LayerNormalization", &[sum, input(2), input(3)], &epsilon),
                    false => self.with("RMSNormalization", &[sum, input(2)], &epsilon),
                };
                return Ok(vec![normalised, None, None, sum]);
            }
            "QLinearAdd" | "QLinearMul" => {
                let terms = [self.dequantised(0), self.dequantised(3)];
                let y = self.plain(&operator["QLinear".len()..], &terms);
                self.quantised(y, 6, 0)
            }
            "QLinearSigmoid"
            | "QLinearLeakyRelu"
            | "QLinearAveragePool"
            | "QLinearGlobalAveragePool"
            | "QLinearSoftmax" => {
                ensure!(Unsupported: !node.flag("channels_last", false)?, "channels_last is not supported");
                let x = self.dequantised(0);
                let y = self.alike(&operator["QLinear".len()..], &[x]);
                if let (Some(opset), Some(written)) = (node.int("opset")?, self.nodes.last_mut()) {
                    written.opset = opset;
                }
                self.quantised(y, 3, 0)
            }
            "QLinearConcat" => {
                let parts = Vec::from_iter((2..node.inputs.len()).step_by(3).map(|first| self.dequantised(first)));
                let y = self.alike("Concat", &parts);
                self.quantised(y, 0, 2)
            }
            "QGemm" => {
                let (a, b) = (self.transposed(input(0), "transA")?, self.transposed(input(3), "transB")?);
                let y = self.product([a, input(1), input(2)], [b, input(4), input(5)], input(6));
                let y = self.times(y, node.float("alpha")?.unwrap_or(1.0));
                if input(7).is_some() { self.quantised(y, 7, 0) } else { y }
            }
            "MatMulIntegerToFloat" => {
                let y = self.product([0, 2, 4].map(input), [1, 3, 5].map(input), None);
                self.plus(y, input(6))
            }
            "DynamicQuantizeMatMul" => {
                let parts = [(); 3].map(|()| Some(self.model.new_value()));
                self.write("DynamicQuantizeLinear", &[input(0)], Vec::new(), &parts);
                let y = self.product(parts, [1, 2, 3].map(input), None);
                self.plus(y, input(4))
            }
            _ => return Ok(Vec::new()),
        };
        Ok(vec![output])
    }
}
