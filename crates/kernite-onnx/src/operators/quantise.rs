//! Quantised operators. Their integer sums are formed exactly, in floating-point kernels.

use kernite::DType;
use kernite::op::{Expression, Reduction};

use super::Table;
use super::conv::convolve;
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::graph::axis_among;
use crate::runtime::Precision;
use crate::step::Operation;
use crate::trace::{Call, Symbol, Tracer};

pub(super) const OPERATORS: Table = &[
    ("ConvInteger", |t, call| {
        let sums = conv_sums(t, call, [0, 2], [1, 3])?;
        Ok(vec![t.map(ElementType::I32, [sums], |[sum]| sum)?])
    }),
    ("DequantizeLinear", dequantise),
    ("DynamicQuantizeLinear", quantise_by_range),
    ("MatMulInteger", |t, call| {
        let sums = product_sums(t, call, [0, 2], [1, 3])?;
        Ok(vec![t.map(ElementType::I32, [sums], |[sum]| sum)?])
    }),
    ("QLinearConv", linear_conv),
    ("QLinearMatMul", linear_matmul),
    ("QuantizeLinear", quantise),
];

/// f32 holds every integer up to this.
const EXACT_IN_F32: f64 = (1 << f32::MANTISSA_DIGITS) as f64;
/// The most that a byte differs from its zero point.
const BYTE_SPAN: f64 = 255.0;

/// `steps`, rounded, from the zero point, within the range of `element`.
fn saturated(element: ElementType) -> Result<impl Fn(Expression, Expression) -> Expression> {
    let [least, greatest] = match element {
        ElementType::U8 => [u8::MIN.into(), u8::MAX.into()],
        ElementType::I8 => [i8::MIN.into(), i8::MAX.into()],
        ElementType::U16 => [u16::MIN.into(), u16::MAX.into()],
        ElementType::I16 => [i16::MIN.into(), i16::MAX.into()],
        _ => return Err(error!(Unsupported: "the quantised type is {element}; expected an integer of 8 or 16 bits")),
    };
    Ok(move |steps: Expression, zero: Expression| {
        (steps.round() + zero).maximum_number(Expression::real(least)).minimum_number(Expression::real(greatest))
    })
}

/// The input with this number, or else a zero point of 0.
fn zero_point(t: &mut Tracer<'_>, call: &Call<'_>, index: usize, element: ElementType) -> Result<Symbol> {
    call.optional(index).map_or_else(|| t.filled(element, 0.0, &[]), Ok)
}

/// A scale or a zero point that is one value, or a list for `axis` among `rank` axes.
fn per_axis(values: Symbol, axis: usize, rank: usize) -> Result<Symbol> {
    match (values.len(), values.rank()) {
        (1, _) => values.viewed(&[]),
        (_, 1) => values.along(axis, rank),
        _ => Ok(values),
    }
}

/// A scale or a zero point of `QuantizeLinear` or `DequantizeLinear`, ready to broadcast against `x`.
fn spread(t: &mut Tracer<'_>, call: &Call<'_>, values: Symbol, x: Symbol) -> Result<Symbol> {
    if values.len() == 1 {
        return values.viewed(&[]);
    }
    let axis = if x.rank() == 1 { 0 } else { axis_among(call.int("axis")?.unwrap_or(1), x.rank())? };
    let (size, block) = (x.sizes()[axis], call.int("block_size")?.unwrap_or(0));
    if block <= 0 {
        ensure!(values.sizes() == [size], "{values} does not have one value for each entry of axis {axis} of {x}");
        return values.along(axis, x.rank());
    }
    let (block, mut sizes) = ((block as usize).min(size.max(1)), x.sizes().to_vec());
    sizes[axis] = size.div_ceil(block);
    ensure!(values.sizes() == sizes, "{values} does not have one value for each block of {block} of {x}");
    sizes.insert(axis + 1, 1);
    let single = t.reshape(values, &sizes)?;
    sizes[axis + 1] = block;
    let repeated = single.broadcast_to(&sizes)?;
    sizes.remove(axis + 1);
    sizes[axis] *= block;
    t.reshape(repeated, &sizes)?.narrowed(axis, 0, size)
}

fn named_type(call: &Call<'_>, name: &str) -> Result<Option<ElementType>> {
    call.int(name)?.filter(|&code| code != 0).map(ElementType::from_code).transpose()
}

fn quantise(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, scale) = (call.input(0)?, call.input(1)?);
    let zero = zero_point(t, call, 2, named_type(call, "output_dtype")?.unwrap_or(ElementType::U8))?;
    let division = named_type(call, "precision")?.unwrap_or(scale.element);
    let division = if division.is_float() { division.stored() } else { DType::F32 };
    let (inputs, saturated) = ([x, spread(t, call, scale, x)?, spread(t, call, zero, x)?], saturated(zero.element)?);
    let formula = move |[x, scale, zero]: [Expression; 3]| saturated((x.cast(division) / scale).cast(division), zero);
    Ok(vec![t.map(zero.element, inputs, formula)?])
}

fn dequantise(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, scale) = (call.input(0)?, call.input(1)?);
    let (zero, element) =
        (zero_point(t, call, 2, x.element)?, named_type(call, "output_dtype")?.unwrap_or(scale.element));
    ensure!(!x.element.is_float() && element.is_float(), "{x} cannot be dequantised to {element}");
    let recipe = format!("dequantised to {element} by {:?}", [call.int("axis")?, call.int("block_size")?]);
    let values = t.once(&recipe, &[x, scale, zero], |t| {
        let inputs = [x, spread(t, call, scale, x)?, spread(t, call, zero, x)?];
        t.map(element, inputs, |[x, scale, zero]| (x.cast(DType::F32) - zero) * scale)
    });
    Ok(vec![values?])
}

fn quantise_by_range(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, real) = (call.input(0)?, Expression::real);
    let mut extreme = |reduction: Reduction| {
        let found = t.reduce(reduction, x, &Vec::from_iter(0..x.rank()))?;
        t.stored_as(found, DType::F32)?.viewed(&[])
    };
    let (least, greatest) = (extreme(Reduction::Minimum)?, extreme(Reduction::Maximum)?);
    let scale = t.map(ElementType::F32, [least, greatest], move |[least, greatest]| {
        let span = greatest.maximum(real(0.0)) - least.minimum(real(0.0));
        span.clone().equal(real(0.0)).select(real(1.0), span / real(BYTE_SPAN))
    })?;
    let [of_zero, of_values] = [saturated(ElementType::U8)?, saturated(ElementType::U8)?];
    let zero = t.map(ElementType::U8, [least, scale], move |[least, scale]| of_zero(-least / scale, real(0.0)))?;
    let y = t.map(ElementType::U8, [x, scale, zero], move |[x, scale, zero]| of_values(x / scale, zero))?;
    Ok(vec![y, scale, zero])
}

/// An operand of a product: bytes, and a zero point that broadcasts to them.
#[derive(Clone, Copy)]
struct Bytes {
    values: Symbol,
    zero: Symbol,
}

impl Bytes {
    /// The inputs with these numbers. A list of zero points is for the axis that `axis` finds from the rank.
    fn of(t: &mut Tracer<'_>, call: &Call<'_>, [values, zero]: [usize; 2], axis: fn(usize) -> usize) -> Result<Self> {
        let values = call.input(values)?;
        let zero = zero_point(t, call, zero, values.element)?;
        let are_bytes = matches!(values.element, ElementType::U8 | ElementType::I8) && zero.element == values.element;
        ensure!(are_bytes && values.rank() > 0, "an input is {values} with zero point {zero}; expected int8 or uint8");
        let zero = per_axis(zero, axis(values.rank()), values.rank())?;
        zero.desc().broadcast_to(values.sizes())?;
        Ok(Self { values, zero })
    }

    fn less_zero(self, t: &mut Tracer<'_>, element: ElementType) -> Result<Symbol> {
        t.map(element, [self.values, self.zero], |[values, zero]| values.cast(DType::F32) - zero)
    }

    fn centred(self, t: &mut Tracer<'_>, element: ElementType) -> Result<Symbol> {
        t.once(&format!("less its zero point in {element}"), &[self.values, self.zero], |t| self.less_zero(t, element))
    }

    /// The narrowest type in which no sum of these weights along `axes` times any bytes is rounded.
    fn exact_type(self, t: &mut Tracer<'_>, axes: &[usize]) -> Result<ElementType> {
        let mut most = BYTE_SPAN * axes.iter().map(|&axis| self.values.sizes()[axis] as f64).product::<f64>();
        if most * BYTE_SPAN > EXACT_IN_F32 && t.is_known(&self.values) && t.is_known(&self.zero) {
            let heaviest = t.once(&format!("greatest sum along {axes:?}"), &[self.values, self.zero], |t| {
                let weights = self.less_zero(t, ElementType::F32)?;
                let sums = t.reduce(Reduction::Norm1, weights, axes)?;
                t.reduce(Reduction::Maximum, sums, &Vec::from_iter(0..sums.rank()))
            })?;
            most = t.reals(heaviest)?[0];
        }
        Ok(if most * BYTE_SPAN <= EXACT_IN_F32 { ElementType::F32 } else { ElementType::F64 })
    }
}

/// Traces products that are plain sums in their operands' own type, whatever the session's precision.
fn exactly(t: &mut Tracer<'_>, work: impl FnOnce(&mut Tracer<'_>) -> Result<Symbol>) -> Result<Symbol> {
    let (first, precision) = (t.steps.len(), std::mem::replace(&mut t.precision, Precision::F32));
    let sums = work(t);
    t.precision = precision;
    for step in &mut t.steps[first..] {
        if let Operation::Kernel(kernel) = &mut step.operation {
            kernel.is_direct = true;
        }
    }
    sums
}

fn product_sums(t: &mut Tracer<'_>, call: &Call<'_>, a: [usize; 2], b: [usize; 2]) -> Result<Symbol> {
    let (a, b) = (Bytes::of(t, call, a, |rank| rank.saturating_sub(2))?, Bytes::of(t, call, b, |rank| rank - 1)?);
    let element = b.exact_type(t, &[b.values.rank().saturating_sub(2)])?;
    let (a, b) = (a.centred(t, element)?, b.centred(t, element)?);
    exactly(t, |t| t.matmul(a, b))
}

fn conv_sums(t: &mut Tracer<'_>, call: &Call<'_>, x: [usize; 2], w: [usize; 2]) -> Result<Symbol> {
    let (x, w) = (Bytes::of(t, call, x, |_| 0)?, Bytes::of(t, call, w, |_| 0)?);
    let element = w.exact_type(t, &Vec::from_iter(1..w.values.rank()))?;
    let (x, w) = (x.centred(t, element)?, w.centred(t, element)?);
    exactly(t, |t| convolve(t, call, x, w))
}

/// The sums of a `QLinear` operator in the output's steps. `scales` are those of its operands.
fn requantise(
    t: &mut Tracer<'_>,
    call: &Call<'_>,
    sums: Symbol,
    scales: [Symbol; 2],
    bias: Symbol,
) -> Result<Vec<Symbol>> {
    let (scale, zero) = (call.input(6)?, zero_point(t, call, 7, call.input(0)?.element)?);
    ensure!(
        scale.len() == 1 && zero.len() == 1,
        "the output's scale is {scale} and its zero point {zero}; expected one each"
    );
    let scales = [scales[0], scales[1], scale.viewed(&[])?];
    let factor = t.once("ratio of scales", &scales, |t| t.map(ElementType::F32, scales, |[a, b, y]| a * b / y))?;
    [factor, bias].iter().try_for_each(|it| it.desc().broadcast_to(sums.sizes()).map(drop))?;
    let saturated = saturated(zero.element)?;
    // Other runtimes scale in f32, and a tie must round as theirs does.
    let formula = move |[sum, bias, factor, zero]: [Expression; 4]| {
        saturated(((sum + bias).cast(DType::F32) * factor).cast(DType::F32), zero)
    };
    Ok(vec![t.map(zero.element, [sums, bias, factor, zero.viewed(&[])?], formula)?])
}

fn linear_matmul(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (sums, none) = (product_sums(t, call, [0, 2], [3, 5])?, t.filled(ElementType::F32, 0.0, &[])?);
    requantise(t, call, sums, [per_axis(call.input(1)?, 0, 2)?, per_axis(call.input(4)?, 0, 1)?], none)
}

fn linear_conv(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (sums, bias) = (conv_sums(t, call, [0, 2], [3, 5])?, zero_point(t, call, 8, ElementType::F32)?);
    let per_channel = |values: Symbol| per_axis(values, 1, sums.rank());
    requantise(t, call, sums, [per_channel(call.input(1)?)?, per_channel(call.input(4)?)?], per_channel(bias)?)
}
