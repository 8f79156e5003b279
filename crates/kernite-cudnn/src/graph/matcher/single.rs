//! Graphs of pointwise operations around at most one convolution, product or reduction.
//!
//! What follows a forward convolution or a product is its epilogue. Any other chain is a step of its own.

use kernite::op::{Conv, Expression, MatMul, Reduce};
use kernite::{DType, TensorDesc};

use super::formula::Formula;
use crate::graph::attribute::Attribute::{self, *};
use crate::graph::flow::{Flow, Node, Tensor};
use crate::graph::kind::Kind;
use crate::graph::layer::{Layer, Pass};
use crate::graph::program::{Binding, Program, Step, descs};
use crate::reduce;
use crate::shape::same_sizes;
use crate::status::{Result, failure, require};

const DOUBLE: i64 = 1;

pub fn program(flow: &Flow<'_>, tf32: bool) -> Result<Program> {
    let mut others = flow.nodes.iter().filter(|node| node.kind() != Kind::Pointwise);
    let main = others.next().map(|&node| Main::of(node)).transpose()?;
    if let Some((first, second)) = main.zip(others.next()) {
        let (first, second) = (first.node.kind(), second.kind());
        return Err(failure!(NOT_SUPPORTED, "it has both {first:?} and {second:?}; expected one such operation"));
    }
    require!(NOT_SUPPORTED: flow.outputs().count() > 0, "all of its outputs are virtual");
    let mut matcher = Matcher { flow, tf32, program: Program::default(), held: None };
    if let Some((main, last)) = main.and_then(|main| Some((main, main.last_of_epilogue(flow)?))) {
        matcher.fused(main, last)?;
        return Ok(matcher.program);
    }
    for &node in &flow.nodes {
        match (node.kind(), main) {
            (Kind::Pointwise, _) | (_, None) => matcher.pointwise(node)?,
            (_, Some(main)) => matcher.alone(main)?,
        }
    }
    if main.is_none() {
        matcher.program.main = matcher.program.steps.len() - 1;
    }
    Ok(matcher.program)
}

/// The operation that is not pointwise.
#[derive(Clone, Copy)]
struct Main<'a> {
    node: Node<'a>,
    /// In the order of Kernite's operation. A reduction has one.
    inputs: [Option<Tensor<'a>>; 2],
    result: Tensor<'a>,
    blend: (f64, f64),
    settings: Attribute,
}

impl<'a> Main<'a> {
    fn of(node: Node<'a>) -> Result<Self> {
        let (inputs, result, settings, factors): (&[_], _, _, &[_]) = match node.kind() {
            Kind::ConvolutionForward => (
                &[CONVOLUTION_FORWARD_X, CONVOLUTION_FORWARD_W],
                CONVOLUTION_FORWARD_Y,
                CONVOLUTION_FORWARD_CONV_DESC,
                &[CONVOLUTION_FORWARD_ALPHA, CONVOLUTION_FORWARD_BETA],
            ),
            Kind::ConvolutionBackwardData => (
                &[CONVOLUTION_BWD_DATA_DY, CONVOLUTION_BWD_DATA_W],
                CONVOLUTION_BWD_DATA_DX,
                CONVOLUTION_BWD_DATA_CONV_DESC,
                &[CONVOLUTION_BWD_DATA_ALPHA, CONVOLUTION_BWD_DATA_BETA],
            ),
            Kind::ConvolutionBackwardFilter => (
                &[CONVOLUTION_BWD_FILTER_X, CONVOLUTION_BWD_FILTER_DY],
                CONVOLUTION_BWD_FILTER_DW,
                CONVOLUTION_BWD_FILTER_CONV_DESC,
                &[CONVOLUTION_BWD_FILTER_ALPHA, CONVOLUTION_BWD_FILTER_BETA],
            ),
            Kind::Matmul => (&[MATMUL_ADESC, MATMUL_BDESC], MATMUL_CDESC, MATMUL_DESC, &[]),
            Kind::Reduction => (&[REDUCTION_XDESC], REDUCTION_YDESC, REDUCTION_DESC, &[]),
            kind => return Err(failure!(NOT_SUPPORTED, "it has a {kind:?} operation outside attention")),
        };
        require!(NOT_SUPPORTED: node.inputs().count() == inputs.len(), "its product overrides M, N or K");
        let factor = |index: usize| factors.get(index).and_then(|&attribute| node.0.real(attribute));
        let (result, blend) = (node.tensor(result)?, (factor(0).unwrap_or(1.0), factor(1).unwrap_or(0.0)));
        require!(blend.1 == 0.0 || !result.is_virtual(), "beta is {}, but {result} is virtual", blend.1);
        let inputs = [0, 1].map(|index| inputs.get(index).and_then(|&attribute| node.optional(attribute)));
        Ok(Self { node, inputs, result, blend, settings })
    }

    /// The operation that writes the graph's only output, if all that lies between can be an epilogue.
    fn last_of_epilogue(&self, flow: &Flow<'a>) -> Option<Node<'a>> {
        let mut outputs = flow.outputs();
        let output = outputs.next().filter(|_| outputs.next().is_none() && self.result.is_virtual())?;
        let fits = matches!(self.node.kind(), Kind::ConvolutionForward | Kind::Matmul)
            && output.sizes() == self.result.sizes()
            && output.dtype().ok()? == self.input_type().ok()?
            && self.inputs.iter().flatten().all(|input| !input.sizes().contains(&0));
        flow.producer(output).filter(|_| fits)
    }

    /// That of the inputs, or the widest if they differ.
    fn input_type(&self) -> Result<DType> {
        let types = self.inputs.iter().flatten().map(|input| input.dtype()).collect::<Result<Vec<_>>>()?;
        let integer = types.iter().find(|dtype| !dtype.is_float());
        require!(NOT_SUPPORTED: integer.is_none(), "the inputs of its {:?} are {types:?}", self.node.kind());
        Ok(types.into_iter().reduce(widest).unwrap_or(DType::F32))
    }

    fn convolution(&self, x: &TensorDesc, w: &TensorDesc, tf32: bool) -> Result<Conv> {
        let settings = self.node.0.link(self.settings)?;
        let is_double = settings.number(CONVOLUTION_COMP_TYPE) == Some(DOUBLE);
        require!(NOT_SUPPORTED: !is_double || x.dtype() == DType::F64, "it sums {} in double", x.dtype());
        let axes = |attribute| Vec::from_iter(settings.numbers(attribute).iter().map(|&value| value as usize));
        let [channels, per_group] = [x, w].map(|desc| desc.sizes().get(1).copied().unwrap_or(1).max(1));
        let conv = Conv::new().uneven_padding(axes(CONVOLUTION_PRE_PADDINGS), axes(CONVOLUTION_POST_PADDINGS));
        let conv = conv.stride(axes(CONVOLUTION_FILTER_STRIDES)).dilation(axes(CONVOLUTION_DILATIONS));
        let conv = conv.groups((channels / per_group).max(1)).allow_tf32(tf32);
        Ok(conv.flip_filter(settings.number(CONVOLUTION_CONV_MODE) == Some(0)))
    }

    /// The step that writes `output`, with any epilogue. That one's inputs follow the operation's own.
    fn step(&self, inputs: &[Binding], output: Binding, epilogue: Option<&Expression>, tf32: bool) -> Result<Step> {
        let (given, out, outputs) = (descs(inputs), &output.desc, &[output]);
        let step = match (self.node.kind(), &given[..]) {
            (Kind::ConvolutionForward, [x, w, others @ ..]) => {
                let conv = self.convolution(x, w, tf32)?.forward(x, w)?.with_output(out)?;
                match epilogue {
                    Some(epilogue) => Step::new(conv.then(epilogue, others)?, inputs, outputs),
                    None => Step::new(conv, inputs, outputs),
                }
            }
            (Kind::ConvolutionBackwardData, [dy, w]) => {
                Step::new(self.convolution(out, w, tf32)?.backward_data(dy, w, out)?, inputs, outputs)
            }
            (Kind::ConvolutionBackwardFilter, [x, dy]) => {
                Step::new(self.convolution(x, out, tf32)?.backward_filter(x, dy, out)?, inputs, outputs)
            }
            (Kind::Matmul, [a, b, others @ ..]) => {
                let product = MatMul::new(a, b)?.allow_tf32(tf32);
                same_sizes("the product", out, product.output().sizes())?;
                match epilogue {
                    Some(epilogue) => Step::new(product.with_output(out)?.then(epilogue, others)?, inputs, outputs),
                    None => Step::new(product.with_output(out)?, inputs, outputs),
                }
            }
            _ => {
                let reduction = reduce::reduction(self.node.operator().unwrap_or(0) as usize);
                Step::new(Reduce::new(reduction, &given[0], out)?, inputs, outputs)
            }
        };
        Ok(Step { blend: self.blend, ..step })
    }
}

fn widest(a: DType, b: DType) -> DType {
    match (a, b) {
        _ if a == b => a,
        (DType::F64, _) | (_, DType::F64) => DType::F64,
        _ => DType::F32,
    }
}

/// A gapless tensor for the values of `tensor`: channels-last if its strides hint at that.
fn gapless(tensor: Tensor<'_>, dtype: DType) -> Result<TensorDesc> {
    let (desc, strides) = (TensorDesc::new(dtype, &tensor.sizes())?, tensor.strides());
    Ok(if strides.len() > 3 && strides[1] == 1 { desc.channels_last() } else { desc })
}

struct Matcher<'a> {
    flow: &'a Flow<'a>,
    tf32: bool,
    program: Program,
    /// The main operation's virtual result, once a temporary holds it.
    held: Option<(i64, Binding)>,
}

impl<'a> Matcher<'a> {
    /// Adds a step if `node` writes to memory.
    fn pointwise(&mut self, node: Node<'a>) -> Result {
        for output in node.outputs().filter(|output| !output.is_virtual()) {
            let output = Binding::of(output)?;
            let mut formula = Formula::new(self.flow);
            formula.held = self.held;
            let expression = formula.result(&mut self.program, node)?;
            self.program.steps.push(formula.step(&expression, output)?);
        }
        Ok(())
    }

    /// The inputs of `main` in memory, as `dtype`.
    fn inputs(&mut self, main: Main<'a>, dtype: DType) -> Result<Vec<Binding>> {
        let stored = |input: Tensor<'a>| {
            if !input.is_virtual() && input.dtype()? == dtype {
                return Binding::of(input);
            }
            let mut formula = Formula::new(self.flow);
            let expression = formula.value(&mut self.program, input)?;
            let temporary = self.program.temporary(gapless(input, dtype)?)?;
            self.program.steps.push(formula.step(&expression, temporary)?);
            Ok(temporary)
        };
        main.inputs.into_iter().flatten().map(stored).collect()
    }

    fn fused(&mut self, main: Main<'a>, last: Node<'a>) -> Result {
        let output = Binding::of(last.outputs().next().unwrap_or(main.result))?;
        let (mut inputs, mut formula) = (self.inputs(main, output.desc.dtype())?, Formula::new(self.flow));
        formula.define(main.result, Expression::result());
        let epilogue = formula.result(&mut self.program, last)?;
        for input in formula.inputs {
            inputs.push(self.program.spared(input, output)?);
        }
        let step = main.step(&inputs, output, Some(&epilogue), self.tf32)?;
        self.program.push_main(Step { scalars: formula.scalars, ..step });
        self.program.product_type = Some(output.desc.dtype());
        Ok(())
    }

    fn alone(&mut self, main: Main<'a>) -> Result {
        let (result, mut dtype) = (main.result, main.input_type()?);
        let is_reduction = main.node.kind() == Kind::Reduction;
        if !is_reduction {
            // Kernite's products write the type that they read, so a wider output widens the inputs.
            let later = self.flow.nodes.iter().skip_while(|node| !std::ptr::eq(node.0, main.node.0));
            let written = later.flat_map(|node| node.outputs()).filter(|output| !output.is_virtual());
            let written = written.map(Tensor::dtype).collect::<Result<Vec<_>>>()?;
            dtype = written.into_iter().filter(|dtype| dtype.is_float()).fold(dtype, widest);
            self.program.product_type = Some(dtype);
        }
        let inputs = self.inputs(main, dtype)?;
        let is_direct = !result.is_virtual() && (is_reduction || result.dtype()? == dtype);
        require!(NOT_SUPPORTED: is_direct || main.blend.1 == 0.0, "beta is not 0, and {result} is not {dtype}");
        let output = match is_direct {
            true => Binding::of(result)?,
            false => {
                self.program.temporary(gapless(result, if is_reduction { dtype.accumulator() } else { dtype })?)?
            }
        };
        self.program.push_main(main.step(&inputs, output, None, self.tf32)?);
        let layer = match (main.node.kind(), &descs(&inputs)[..]) {
            (Kind::ConvolutionForward, &[x, w]) => Some(([x, w, output.desc], Pass::Forward)),
            (Kind::ConvolutionBackwardData, &[y, w]) => Some(([output.desc, w, y], Pass::BackwardData)),
            (Kind::ConvolutionBackwardFilter, &[x, y]) => Some(([x, output.desc, y], Pass::BackwardFilter)),
            _ => None,
        };
        if let Some(([x, w, y], pass)) = layer {
            self.program.layer = Some((Layer { conv: main.convolution(&x, &w, self.tf32)?, x, w, y }, pass));
        }
        if result.is_virtual() {
            self.held = Some((result.id(), output));
        } else if !is_direct {
            self.program.steps.push(Step::copy(output, Binding::of(result)?)?);
        }
        Ok(())
    }
}
