//! Layers unrolled into a list of nodes, each with its shapes and parameters.

use std::collections::HashSet;
use std::fmt;

use kernite::{DType, TensorDesc, op};

use crate::Shape;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::layer::{Conv, Init, Kind, Layer, Parameter, Role, Tuning};
use crate::settings::not_negative;

const MAX_LAYERS: usize = 4096;
const MAX_PARAMETERS: usize = 1 << 30;
/// In one example, at any layer.
const MAX_VALUES: usize = 1 << 28;

/// Nodes in the order that they run. They pass numbered values, of which 0 is the model's input.
#[derive(Clone, Debug)]
pub(crate) struct Graph {
    pub nodes: Vec<Node>,
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub name: String,
    pub kind: Kind,
    pub tuning: Tuning,
    pub input: usize,
    /// The value that a residual adds.
    pub addend: Option<usize>,
    /// The output of the pool that an unpool undoes.
    pub undoes: Option<usize>,
    pub output: usize,
    pub from: Shape,
    pub to: Shape,
    pub parameters: Vec<Parameter>,
}

/// A batch as it lies on the device.
pub(crate) fn image_desc(dtype: DType, batch: usize, [channels, height, width]: Shape) -> Result<TensorDesc> {
    Ok(TensorDesc::new(dtype, &[batch, channels, height, width])?.channels_last())
}

impl Graph {
    pub fn new(input: Shape, layers: &[Layer]) -> Result<Self> {
        check_shape("the input", input)?;
        let mut graph = Self { nodes: Vec::new() };
        graph.add_all(layers, ("", ""), Tuning::default(), (0, input))?;
        ensure!(Model: !graph.nodes.is_empty(), "the model has no layers");
        for index in 0..graph.nodes.len() {
            if graph.is_flatten_for_linear(index) {
                let [channels, height, width] = graph.nodes[index].from;
                graph.nodes[index + 1].parameters[0].role = Role::Operand { channels, pixels: height * width };
            }
        }
        let (mut names, mut total) = (HashSet::new(), 0usize);
        for node in &graph.nodes {
            ensure!(Model: names.insert(&node.name), "two layers are named {}", node.name);
            total = node.parameters.iter().map(Parameter::len).fold(total, usize::saturating_add);
            ensure!(Model: total <= MAX_PARAMETERS, "{node} takes the model past the limit of {MAX_PARAMETERS} parameters");
        }
        Ok(graph)
    }

    pub fn last(&self) -> &Node {
        self.nodes.last().expect("a model has layers")
    }

    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.nodes.iter().flat_map(|node| &node.parameters)
    }

    /// The node that makes `value`, which is not the model's input.
    pub fn maker(&self, value: usize) -> &Node {
        &self.nodes[self.nodes.partition_point(|node| node.output < value)]
    }

    /// The node after the one at `index`, if it alone takes that one's output.
    pub fn sole_reader(&self, index: usize) -> Option<&Node> {
        let value = self.nodes[index].output;
        let reads = self.nodes[index..].iter().flat_map(Node::reads).filter(|&read| read == value).count();
        self.nodes.get(index + 1).filter(|next| next.input == value && reads == 1)
    }

    /// Whether the node at `index` need not run, since the linear layer after it can read its input as it lies.
    pub fn is_flatten_for_linear(&self, index: usize) -> bool {
        matches!(self.nodes[index].kind, Kind::Flatten {})
            && self.sole_reader(index).is_some_and(|next| matches!(next.kind, Kind::Linear(_)))
    }

    /// Adds layers under `prefix`, and under `branch` too if they have no name. Gives their last value and its shape.
    fn add_all(
        &mut self,
        layers: &[Layer],
        (prefix, branch): (&str, &str),
        outer: Tuning,
        mut value: (usize, Shape),
    ) -> Result<(usize, Shape)> {
        for (position, layer) in layers.iter().enumerate() {
            ensure!(Model: self.nodes.len() < MAX_LAYERS, "the model has more than the limit of {MAX_LAYERS} layers");
            let name = layer
                .name
                .as_ref()
                .map_or_else(|| format!("{prefix}{branch}{position}"), |name| format!("{prefix}{name}"));
            let (tuning, mut kind, mut addend) = (layer.tuning.within(outer), layer.kind.clone(), None);
            if let Kind::Residual { body, shortcut } = &mut kind {
                // The shortcut runs first, so that the sum can be fused into the body's last layer.
                let prefix = format!("{name}.");
                addend = Some(self.add_all(&std::mem::take(shortcut), (&prefix, "shortcut."), tuning, value)?);
                value = self.add_all(&std::mem::take(body), (&prefix, "body."), tuning, value)?;
            }
            let (input, from) = value;
            let (output, parameters) = (self.nodes.len() + 1, Vec::new());
            let mut node = Node {
                name,
                kind,
                tuning,
                input,
                addend: addend.map(|(value, _)| value),
                undoes: None,
                output,
                from,
                to: from,
                parameters,
            };
            let fitted = self.fit(&mut node, addend.map(|(_, shape)| shape));
            fitted.map_err(|cause| {
                Error::new(ErrorKind::Model, format_args!("{node}, on an input of {from:?}: {cause}"))
            })?;
            value = (output, node.to);
            self.nodes.push(node);
        }
        Ok(value)
    }

    /// Works out the node's output and parameters. The operations check their own settings.
    fn fit(&self, node: &mut Node, addend: Option<Shape>) -> Result<()> {
        ensure!(Model: node.name.split('.').all(|part| !part.trim().is_empty()), "the name is empty, or has a stray dot");
        not_negative("rate_factor", node.tuning.rate_factor.unwrap_or(1.0))?;
        let (x, from) = (image_desc(DType::F32, 1, node.from)?, node.from);
        let len = x.len();
        node.to = match &node.kind {
            Kind::Conv(conv) | Kind::ConvTranspose(conv) => {
                let is_transposed = matches!(node.kind, Kind::ConvTranspose(_));
                let w = filter(conv, is_transposed, from[0])?;
                let y = match (is_transposed, conv.output_padding) {
                    (true, extra) => *conv.operation().transposed(&x, &w, extra.unwrap_or_default().0)?.output(),
                    (false, None) => *conv.operation().forward(&x, &w)?.output(),
                    (false, Some(_)) => return Err(error!(Model, "only conv-transpose takes output_padding")),
                };
                node.parameters = affine(w.sizes(), shape_of(&w), conv.channels, conv.bias);
                shape_of(&y)
            }
            Kind::Linear(linear) => {
                let features = linear.features.ok_or_else(|| {
                    error!(
                        Model,
                        "features is missing; only a classifier's last layer with weights takes it from the data"
                    )
                })?;
                node.parameters = affine(&[features, len], from, features, linear.bias);
                [features, 1, 1]
            }
            Kind::BatchNorm(norm) => {
                ensure!(Model: (0.0..=1.0).contains(&norm.momentum), "momentum is {}; expected 0 to 1", norm.momentum);
                op::BatchNorm::new().epsilon(norm.epsilon).inference(&x)?;
                let each =
                    |name, value, role| Parameter { role, ..Parameter::new(name, &from[..1], Init::Constant(value)) };
                node.parameters = vec![
                    each("weight", 1.0, Role::Exact),
                    each("bias", 0.0, Role::Exact),
                    each("running_mean", 0.0, Role::Statistic),
                    each("running_var", 1.0, Role::Statistic),
                ];
                from
            }
            Kind::Lrn(lrn) => shape_of(lrn.operation().forward(&x)?.output()),
            Kind::Unpool {} => {
                let is_undone = |pool: &Node| self.nodes.iter().any(|node| node.undoes == Some(pool.output));
                let pool = self.nodes.iter().rfind(|pool| matches!(pool.kind, Kind::MaxPool(_)) && !is_undone(pool));
                let pool = pool.ok_or_else(|| error!(Model, "no max-pool before it is left to undo"))?;
                ensure!(Model: pool.to == from, "it undoes {pool}, which gives {:?}", pool.to);
                node.undoes = Some(pool.output);
                pool.from
            }
            Kind::Upsample { factor } => shape_of(op::Upsample::new(&x, factor.0)?.output()),
            Kind::Dropout { probability } => shape_of(op::Dropout::new(&x, *probability)?.output()),
            Kind::Flatten {} => [len, 1, 1],
            Kind::Reshape { shape } => {
                let to = match shape[..] {
                    [features] => [features, 1, 1],
                    [channels, height, width] => [channels, height, width],
                    _ => {
                        return Err(error!(
                            Model,
                            "shape is {shape:?}; expected [channels, height, width] or [features]"
                        ));
                    }
                };
                ensure!(Model: TensorDesc::new(DType::F32, &to)?.len() == len, "shape {shape:?} does not hold {len} values");
                to
            }
            Kind::Residual { .. } => {
                ensure!(Model: addend == Some(from), "the body gives {from:?}, but the shortcut {:?}", addend.unwrap_or_default());
                from
            }
            Kind::Custom(custom) => {
                node.parameters = custom.parameters(from);
                custom.output(from)?
            }
            kind => match (kind.pool(), kind.activation()) {
                (Some(pool), _) => shape_of(pool.forward(&x)?.output()),
                (_, Some(activation)) => shape_of(activation.forward(&x)?.output()),
                (None, None) => from,
            },
        };
        node.parameters.iter_mut().for_each(|parameter| parameter.name = format!("{}.{}", node.name, parameter.name));
        check_shape("the output", node.to)
    }
}

impl Node {
    pub fn reads(&self) -> impl Iterator<Item = usize> + use<> {
        [self.input].into_iter().chain(self.addend)
    }

    pub fn learns(&self) -> bool {
        !self.parameters.is_empty() && !self.tuning.is_frozen()
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer {} ({})", self.name, self.kind.type_name())
    }
}

fn check_shape(name: &str, shape: Shape) -> Result<()> {
    let len = shape.into_iter().fold(1, usize::saturating_mul);
    ensure!(Model: (1..=MAX_VALUES).contains(&len), "{name} is {shape:?}; expected 1 to {MAX_VALUES} values");
    Ok(())
}

fn shape_of(desc: &TensorDesc) -> Shape {
    [1, 2, 3].map(|axis| desc.sizes()[axis])
}

fn filter(conv: &Conv, is_transposed: bool, inputs: usize) -> Result<TensorDesc> {
    let (outputs, groups, [height, width]) = (conv.channels, conv.groups.unwrap_or(1), conv.kernel.0);
    ensure!(Model: outputs > 0 && height > 0 && width > 0, "channels and kernel must be at least 1");
    ensure!(
        Model: inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups),
        "{groups} groups cannot share {inputs} input and {outputs} output channels"
    );
    let (outer, inner) = if is_transposed { (inputs, outputs) } else { (outputs, inputs) };
    image_desc(DType::F32, outer, [inner / groups, height, width])
}

/// A weight whose rows each meet an image of `window`, and its bias.
fn affine(sizes: &[usize], [channels, height, width]: Shape, outputs: usize, bias: Option<bool>) -> Vec<Parameter> {
    let init = Init::Uniform(((channels * height * width) as f32).sqrt().recip());
    let weight =
        Parameter { role: Role::Operand { channels, pixels: height * width }, ..Parameter::new("weight", sizes, init) };
    [weight].into_iter().chain((bias != Some(false)).then(|| Parameter::new("bias", &[outputs], init))).collect()
}
