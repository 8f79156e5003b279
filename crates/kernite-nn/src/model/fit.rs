//! Each node's output and parameters, from its inputs. The operations check their own settings.

use kernite::{DType, TensorDesc, op};

use super::graph::{Graph, Node, image_desc};
use crate::Shape;
use crate::error::{Result, ensure, error};
use crate::layer::{Conv, Init, Kind, Parameter, Role};
use crate::settings::not_negative;

/// In one example, at any layer.
const MAX_VALUES: usize = 1 << 28;
/// Of tokens and position embeddings, which has ViT's deviation of 0.02.
const EMBEDDING: Init = Init::Uniform(0.035);

impl Graph {
    /// `others` has the shapes of a join's further inputs, or of what a resize is to be like.
    pub(super) fn fit(&self, node: &mut Node, others: &[Shape]) -> Result<()> {
        ensure!(Model: node.name.split('.').all(|part| !part.trim().is_empty()), "the name is empty, or has a stray dot");
        not_negative("rate_factor", node.tuning.rate_factor.unwrap_or(1.0))?;
        let (x, from) = (image_desc(DType::F32, 1, node.from)?, node.from);
        let (len, channels, positions) = (x.len(), from[0], from[1] * from[2]);
        let each = |name, value, role| Parameter { role, ..Parameter::new(name, &from[..1], Init::Constant(value)) };
        let is_transposed = matches!(node.kind, Kind::ConvTranspose(_));
        node.to = match &mut node.kind {
            Kind::Conv(conv) | Kind::ConvTranspose(conv) => {
                conv.settle_padding([from[1], from[2]], is_transposed)?;
                let w = filter(conv, is_transposed, channels)?;
                let y = match (is_transposed, conv.output_padding) {
                    (true, extra) => *conv.operation().transposed(&x, &w, extra.unwrap_or_default().0)?.output(),
                    (false, None) => *conv.operation().forward(&x, &w)?.output(),
                    (false, Some(_)) => return Err(error!(Model, "only conv-transpose takes output_padding")),
                };
                node.parameters = affine(w.sizes(), shape_of(&w), y.sizes()[1], conv.bias);
                shape_of(&y)
            }
            Kind::Linear(linear) => {
                let features = linear.features.ok_or_else(|| {
                    error!(
                        Model,
                        "features is missing; only a classifier's last layer with weights takes it from the data"
                    )
                })?;
                let (window, to) = match linear.flattens() {
                    true => (from, [features, 1, 1]),
                    false => ([channels, 1, 1], [features, from[1], from[2]]),
                };
                node.parameters = affine(&[features, window.iter().product()], window, features, linear.bias);
                to
            }
            Kind::BatchNorm(norm) => {
                ensure!(Model: (0.0..=1.0).contains(&norm.momentum), "momentum is {}; expected 0 to 1", norm.momentum);
                op::BatchNorm::new().epsilon(norm.epsilon).inference(&x)?;
                node.parameters = vec![
                    each("weight", 1.0, Role::Exact),
                    each("bias", 0.0, Role::Exact),
                    each("running_mean", 0.0, Role::Statistic),
                    each("running_var", 1.0, Role::Statistic),
                ];
                from
            }
            Kind::Scale { initial } => {
                let initial = initial.unwrap_or(1.0) as f32;
                ensure!(Model: initial.is_finite(), "initial is {initial}; expected a finite number");
                node.parameters = vec![each("", initial, Role::Exact)];
                from
            }
            Kind::Attention { heads, .. } => {
                let width = channels / 3;
                ensure!(Model: width.is_multiple_of(*heads), "{heads} heads cannot share {width} channels");
                [width, from[1], from[2]]
            }
            Kind::Tokens { count } => {
                let count = count.unwrap_or(1);
                ensure!(Model: count > 0, "count must be at least 1");
                node.parameters = vec![Parameter::new("", &[1, count, channels], EMBEDDING)];
                [channels, 1, positions.saturating_add(count)]
            }
            Kind::PositionEmbedding {} => {
                node.parameters = vec![Parameter::new("", &[1, positions, channels], EMBEDDING)];
                from
            }
            Kind::Select { start, count } => {
                let left = positions.saturating_sub(*start);
                let count = count.unwrap_or(left);
                let fits = (1..=left).contains(&count);
                ensure!(Model: fits, "it keeps {count} positions from {start} on, of {positions}");
                [channels, 1, count]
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
            Kind::Upsample { factor } | Kind::UpsampleBilinear { factor } => {
                shape_of(op::Upsample::new(&x, factor.0)?.output())
            }
            Kind::Resize { .. } => [channels, others[0][1], others[0][2]],
            Kind::Dropout { probability } | Kind::StochasticDepth { probability } => {
                shape_of(op::Dropout::new(&x, *probability)?.output())
            }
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
                ensure!(Model: others == [from], "the body gives {from:?}, but the shortcut {:?}", others[0]);
                from
            }
            Kind::Sum { factor: Some(factor), .. } if !factor.is_finite() => {
                return Err(error!(Model, "factor is {factor}; expected a finite number"));
            }
            Kind::Sum { .. } | Kind::Product { .. } => {
                let other = others[0];
                let broadcasts = from.iter().zip(&other).all(|(&a, &b)| a == b || a == 1 || b == 1);
                ensure!(Model: broadcasts, "its branches give {from:?} and {other:?}; expected equal sizes, or 1");
                [0, 1, 2].map(|axis| from[axis].max(other[axis]))
            }
            Kind::Concat { .. } => {
                if let Some(other) = others.iter().find(|other| other[1..] != from[1..]) {
                    return Err(error!(
                        Model,
                        "its branches give {from:?} and {other:?}; expected one height and width"
                    ));
                }
                [others.iter().map(|other| other[0]).fold(channels, usize::saturating_add), from[1], from[2]]
            }
            Kind::Custom(custom) => {
                node.parameters = custom.parameters(from);
                custom.output(from)?
            }
            kind => match (kind.pool(), kind.activation(), kind.norm()) {
                (Some(pool), ..) => shape_of(pool.forward(&x)?.output()),
                (_, Some(activation), _) => shape_of(activation.forward(&x)?.output()),
                (.., Some(norm)) => {
                    node.parameters = vec![each("weight", 1.0, Role::Exact), each("bias", 0.0, Role::Exact)];
                    shape_of(norm.forward(&x)?.output())
                }
                (None, None, None) => from,
            },
        };
        for Parameter { name, .. } in &mut node.parameters {
            // A layer that is one array goes by its own name, as an `nn.Parameter` does.
            *name = if name.is_empty() { node.name.clone() } else { format!("{}.{name}", node.name) };
        }
        check_shape("the output", node.to)
    }
}

pub(crate) fn check_shape(name: &str, shape: Shape) -> Result<()> {
    let len = shape.into_iter().fold(1, usize::saturating_mul);
    ensure!(Model: (1..=MAX_VALUES).contains(&len), "{name} is {shape:?}; expected 1 to {MAX_VALUES} values");
    Ok(())
}

fn shape_of(desc: &TensorDesc) -> Shape {
    [1, 2, 3].map(|axis| desc.sizes()[axis])
}

fn filter(conv: &Conv, is_transposed: bool, inputs: usize) -> Result<TensorDesc> {
    let outputs = conv.channels.ok_or_else(|| {
        error!(Model, "channels is missing; only a last layer with weights and a kernel of 1 takes it from the data")
    })?;
    let (groups, [height, width]) = (conv.groups.unwrap_or(1), conv.kernel.0);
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
