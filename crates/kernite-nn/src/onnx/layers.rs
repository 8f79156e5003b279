//! Each layer as ONNX operators. What has no operator is spelled out as PyTorch spells it, which runtimes fuse again.

use std::f64::consts::SQRT_2;

use kernite_onnx::Array;
use kernite_onnx::proto::AttributeProto;

use super::writer::Form::{self, Flat, Image, Rows};
use super::writer::{Writer, int, ints, real};
use crate::error::{Result, error};
use crate::layer::{Conv, DEFAULT_EPSILON, Kind, Lrn, Pool};
use crate::model::Node;
use crate::weights::transposed;

/// A value's form and name.
type Made = (Form, String);

impl<'a> Writer<'a> {
    pub fn add(&mut self, node: &'a Node) -> Result<()> {
        self.layer = &node.name;
        let form = self.form_for(node);
        let inputs = node.reads().map(|value| self.read(value, form)).collect::<Result<Vec<_>>>()?;
        let made = self.layer(node, form, &inputs.iter().map(String::as_str).collect::<Vec<_>>())?;
        self.values.insert(node.output, vec![made]);
        Ok(())
    }

    /// The form in which a node takes its inputs.
    fn form_for(&self, node: &Node) -> Form {
        let is_vector = node.from[1..] == [1, 1];
        match &node.kind {
            Kind::Linear(linear) if linear.flattens() => Flat,
            Kind::Flatten {} | Kind::Reshape { .. } => Flat,
            Kind::Linear(_) | Kind::LayerNorm { .. } | Kind::Attention { .. } | Kind::Scale { .. } if !is_vector => {
                let keeps_image = matches!(node.kind, Kind::Scale { .. }) && self.form(node.input) == Image;
                if keeps_image { Image } else { Rows }
            }
            Kind::Attention { .. } | Kind::Tokens { .. } | Kind::PositionEmbedding {} | Kind::Select { .. } => Rows,
            Kind::Linear(_) | Kind::LayerNorm { .. } | Kind::Scale { .. } => Flat,
            Kind::BatchNorm(_) | Kind::Softmax {} if is_vector && self.form(node.input) == Flat => Flat,
            // What follows a block most likely wants the form that the block was given.
            Kind::Residual { .. } | Kind::Sum { .. } | Kind::Product { .. } => {
                if self.graph.shape(node.others[0]) == node.from { self.form(node.others[0]) } else { Image }
            }
            kind if kind.is_random() || kind.activation().is_some() => self.form(node.input),
            _ => Image,
        }
    }

    fn layer(&mut self, node: &Node, form: Form, inputs: &[&str]) -> Result<Made> {
        let (x, [channels, height, width]) = (inputs[0], node.to);
        let output = match &node.kind {
            Kind::Conv(conv) => self.with_parameters("Conv", x, node, window(conv))?,
            Kind::ConvTranspose(conv) => {
                let extra = ints("output_padding", &conv.output_padding.unwrap_or_default().0);
                self.with_parameters("ConvTranspose", x, node, [window(conv), vec![extra]].concat())?
            }
            Kind::Linear(_) if form == Flat => self.with_parameters("Gemm", x, node, vec![int("transB", 1)])?,
            Kind::Linear(_) => {
                let (weight, inputs) = (&node.parameters[0], node.from[0]);
                let values = transposed(self.weights.values(&weight.name, &weight.sizes)?, channels, inputs);
                let weight = self.reals(Some(&weight.name), &[inputs, channels], &values)?;
                let product = self.apply("MatMul", &[x, &weight]);
                if node.parameters.len() > 1 {
                    self.by_parameter("Add", &product, node, 1, &[channels])?
                } else {
                    product
                }
            }
            Kind::BatchNorm(norm) => {
                self.with_parameters("BatchNormalization", x, node, vec![real("epsilon", norm.epsilon)])?
            }
            Kind::LayerNorm { epsilon } => self.with_parameters(
                "LayerNormalization",
                x,
                node,
                vec![real("epsilon", epsilon.unwrap_or(DEFAULT_EPSILON))],
            )?,
            Kind::GroupNorm { groups, epsilon } => {
                self.group_norm(node, x, *groups, epsilon.unwrap_or(DEFAULT_EPSILON))?
            }
            &Kind::Lrn(Lrn { window, alpha, beta, k }) => self.with(
                "LRN",
                &[x],
                vec![int("size", window), real("alpha", alpha), real("beta", beta), real("bias", k)],
            ),
            Kind::MaxPool(pool) => self.with("MaxPool", &[x], pool_window(pool, node)),
            Kind::AveragePool(pool) => {
                let counted = int("count_include_pad", usize::from(pool.settings().2 != [0, 0]));
                self.with("AveragePool", &[x], [pool_window(pool, node), vec![counted]].concat())
            }
            Kind::GlobalMaxPool {} => self.apply("GlobalMaxPool", &[x]),
            Kind::GlobalAveragePool {} => self.apply("GlobalAveragePool", &[x]),
            Kind::Unpool {} => self.unpool(node, x)?,
            Kind::Upsample { factor } => {
                let factors = self.reals(None, &[4], &[1, 1, factor.0[0], factor.0[1]].map(|factor| factor as f32))?;
                let settings = [("coordinate_transformation_mode", "asymmetric"), ("nearest_mode", "floor")];
                let settings = settings.map(|(name, text)| AttributeProto::from_text(name, text));
                self.with("Resize", &[x, "", &factors], settings.into())
            }
            Kind::UpsampleBilinear { .. } | Kind::Resize { .. } => {
                let sizes = self.integers(&[height, width])?;
                let settings = vec![AttributeProto::from_text("mode", "linear"), ints("axes", &[2, 3])];
                self.with("Resize", &[x, "", "", &sizes], settings)
            }
            Kind::Dropout { .. } | Kind::StochasticDepth { .. } | Kind::Flatten {} | Kind::Reshape { .. } => x.into(),
            Kind::Attention { heads, .. } => self.attention(x, *heads, channels / heads, height * width)?,
            Kind::Tokens { .. } => {
                let (tokens, ones) = (self.parameter(node, 0, &node.parameters[0].sizes)?, self.integers(&[1, 1])?);
                let batch = self.with("Shape", &[x], vec![int("end", 1)]);
                let shape = self.with("Concat", &[&batch, &ones], vec![int("axis", 0)]);
                let tokens = self.apply("Expand", &[&tokens, &shape]);
                self.with("Concat", &[&tokens, x], vec![int("axis", 1)])
            }
            Kind::PositionEmbedding {} => self.by_parameter("Add", x, node, 0, &node.parameters[0].sizes)?,
            Kind::Select { start, .. } => {
                let [start, end, axis] = [*start, start + width, 1].map(|value| self.integers(&[value]));
                self.apply("Slice", &[x, &start?, &end?, &axis?])
            }
            Kind::Scale { .. } => {
                self.by_parameter("Mul", x, node, 0, &[channels, 1, 1][..if form == Image { 3 } else { 1 }])?
            }
            Kind::Softmax {} => self.with("Softmax", &[x], vec![int("axis", 1)]),
            Kind::Relu {} => self.apply("Relu", &[x]),
            Kind::ClippedRelu { ceiling } => {
                let (low, high) = (self.number(0.0)?, self.number(ceiling.unwrap_or(6.0))?);
                self.apply("Clip", &[x, &low, &high])
            }
            Kind::LeakyRelu { slope } => self.with("LeakyRelu", &[x], vec![real("alpha", slope.unwrap_or(0.01))]),
            Kind::Elu { alpha } => self.with("Elu", &[x], vec![real("alpha", alpha.unwrap_or(1.0))]),
            Kind::Sigmoid {} => self.apply("Sigmoid", &[x]),
            Kind::Tanh {} => self.apply("Tanh", &[x]),
            Kind::Gelu {} => {
                let scaled = self.by("Div", x, SQRT_2)?;
                let erf = self.apply("Erf", &[&scaled]);
                let share = self.by("Add", &erf, 1.0)?;
                let doubled = self.apply("Mul", &[x, &share]);
                self.by("Mul", &doubled, 0.5)?
            }
            Kind::Silu {} => {
                let gate = self.apply("Sigmoid", &[x]);
                self.apply("Mul", &[x, &gate])
            }
            Kind::Mish {} => self.apply("Mish", &[x]),
            Kind::HardSwish {} => self.apply("HardSwish", &[x]),
            Kind::HardSigmoid { slope } => {
                self.with("HardSigmoid", &[x], vec![real("alpha", slope.unwrap_or(1.0 / 6.0))])
            }
            Kind::Residual { .. } | Kind::Sum { factor: None, .. } => self.apply("Add", inputs),
            Kind::Sum { factor: Some(factor), .. } => {
                let sum = self.apply("Add", inputs);
                self.by("Mul", &sum, *factor)?
            }
            Kind::Product { .. } => self.apply("Mul", inputs),
            Kind::Concat { .. } => self.with("Concat", inputs, vec![int("axis", 1)]),
            Kind::OutputOf { .. } | Kind::Custom(_) => return Err(error!(Model, "ONNX cannot hold {node}")),
        };
        Ok((form, output))
    }

    /// A parameter under its own name, with sizes that keep the order of its values.
    fn parameter(&mut self, node: &Node, index: usize, sizes: &[usize]) -> Result<String> {
        let parameter = &node.parameters[index];
        self.reals(Some(&parameter.name), sizes, self.weights.values(&parameter.name, &parameter.sizes)?)
    }

    fn by_parameter(&mut self, operator: &str, x: &str, node: &Node, index: usize, sizes: &[usize]) -> Result<String> {
        let parameter = self.parameter(node, index, sizes)?;
        Ok(self.apply(operator, &[x, &parameter]))
    }

    /// An operator that takes all the node's parameters as PyTorch holds them.
    fn with_parameters(
        &mut self,
        operator: &str,
        x: &str,
        node: &Node,
        settings: Vec<AttributeProto>,
    ) -> Result<String> {
        let mut inputs = vec![x];
        for (index, parameter) in node.parameters.iter().enumerate() {
            self.parameter(node, index, &parameter.sizes)?;
            inputs.push(&parameter.name);
        }
        Ok(self.with(operator, &inputs, settings))
    }

    fn group_norm(&mut self, node: &Node, x: &str, groups: usize, epsilon: f64) -> Result<String> {
        let grouped = self.reshape(x, &[groups, node.from.iter().product::<usize>() / groups])?;
        let [ones, zeros] = [1.0, 0.0].map(|value| self.reals(None, &[groups], &vec![value; groups]));
        let normalised =
            self.with("InstanceNormalization", &[&grouped, &ones?, &zeros?], vec![real("epsilon", epsilon)]);
        let (image, sizes) = (self.reshape(&normalised, &node.from)?, [node.from[0], 1, 1]);
        let scaled = self.by_parameter("Mul", &image, node, 0, &sizes)?;
        self.by_parameter("Add", &scaled, node, 1, &sizes)
    }

    /// `MaxUnpool` would keep one of the values that meet, not their sum.
    fn unpool(&mut self, node: &Node, x: &str) -> Result<String> {
        let pooled = self.graph.maker(node.undoes.expect("an unpool is paired when the model is made"));
        let Kind::MaxPool(pool) = &pooled.kind else { unreachable!("with a max pool") };
        let source = self.read(pooled.input, Image)?;
        let [_, places] = self.several("MaxPool", &[&source], pool_window(pool, pooled));
        let (shape, zero) = (self.apply("Shape", &[&source]), self.number(0.0)?);
        let (zeros, line) =
            (self.apply("Expand", &[&zero, &shape]), self.constant(None, &Array::from_vec(&[1], vec![-1i64])?));
        let lines = [&*zeros, &places, x].map(|tensor| self.apply("Reshape", &[tensor, &line]));
        let adds = AttributeProto::from_text("reduction", "add");
        let sums = self.with("ScatterElements", &lines.each_ref().map(String::as_str), vec![adds]);
        Ok(self.apply("Reshape", &[&sums, &shape]))
    }

    fn attention(&mut self, x: &str, heads: usize, width: usize, positions: usize) -> Result<String> {
        let all = self.reshape(x, &[positions, 3 * heads, width])?;
        let (all, counts) = (self.transpose(&all, &[0, 2, 1, 3]), self.integers(&[heads; 3])?);
        let [queries, keys, values] = self.several("Split", &[&all, &counts], vec![int("axis", 1)]);
        let keys = self.transpose(&keys, &[0, 1, 3, 2]);
        let products = self.apply("MatMul", &[&queries, &keys]);
        let scores = self.by("Mul", &products, (width as f64).sqrt().recip())?;
        let shares = self.apply("Softmax", &[&scores]);
        let mixed = self.apply("MatMul", &[&shares, &values]);
        let mixed = self.transpose(&mixed, &[0, 2, 1, 3]);
        self.reshape(&mixed, &[positions, heads * width])
    }
}

fn window(conv: &Conv) -> Vec<AttributeProto> {
    let [stride, dilation, near, far] = conv.settings();
    vec![
        ints("kernel_shape", &conv.kernel.0),
        ints("strides", &stride),
        ints("dilations", &dilation),
        ints("pads", &[near, far].concat()),
        int("group", conv.groups.unwrap_or(1)),
    ]
}

fn pool_window(pool: &Pool, node: &Node) -> Vec<AttributeProto> {
    let (kernel, stride, padding) = pool.settings();
    // Runtimes differ over `ceil_mode`, so it is stated only where it adds a window.
    let overhangs =
        |axis: usize| (node.to[axis + 1] - 1) * stride[axis] + kernel[axis] > node.from[axis + 1] + 2 * padding[axis];
    vec![
        ints("kernel_shape", &kernel),
        ints("strides", &stride),
        ints("pads", &[padding, padding].concat()),
        int("ceil_mode", usize::from(overhangs(0) || overhangs(1))),
    ]
}
