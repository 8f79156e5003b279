//! The steps that operators are made of.

use kernite::DType;
use kernite::op::{Expression, Gather, MatMul, Reduce, Reduction, Softmax};

use super::{IndexCheck, Symbol, Tracer, same_element};
use crate::array::{Array, element_count};
use crate::element::ElementType;
use crate::error::{Result, ensure};
use crate::graph::{broadcast, place};
use crate::region::row_major;
use crate::step::{Form, Formula, Kernel, Operation, Origin, Role, plan_with_epilogue};

impl Tracer<'_> {
    /// A formula of each element of `inputs`, which broadcast. Neighbouring formulas are merged later.
    ///
    /// It must give values that `element` holds: a narrow integer is not wrapped, and a boolean is 0 or 1.
    pub fn map<const N: usize>(
        &mut self,
        element: ElementType,
        inputs: [Symbol; N],
        formula: impl Fn([Expression; N]) -> Expression + 'static,
    ) -> Result<Symbol> {
        self.map_as(Form::Other, element, inputs, formula)
    }

    /// As `map`. `form` describes the formula once the inputs that are known single values have become constants.
    pub fn map_as<const N: usize>(
        &mut self,
        form: Form,
        element: ElementType,
        inputs: [Symbol; N],
        formula: impl Fn([Expression; N]) -> Expression + 'static,
    ) -> Result<Symbol> {
        let sizes = inputs.iter().try_fold(Vec::new(), |sizes, input| broadcast(&sizes, input.sizes()))?;
        let constants = inputs.each_ref().map(|input| self.constant(input));
        let tensors = inputs.iter().zip(&constants).filter(|(_, constant)| constant.is_none());
        let mut tensors: Vec<_> = tensors.map(|(input, _)| input.broadcast_to(&sizes)).collect::<Result<_>>()?;
        // Along an axis that every input repeats, so does the result.
        let mut distinct = sizes.clone();
        for (axis, size) in distinct.iter_mut().enumerate().filter(|(_, size)| **size > 1) {
            if tensors.iter().all(|tensor| tensor.desc().strides()[axis] == 0) {
                *size = 1;
                tensors = tensors.iter().map(|tensor| tensor.narrowed(axis, 0, 1)).collect::<Result<_>>()?;
            }
        }
        let is_computed = |tensor: &&Symbol| matches!(self.buffers[tensor.region.buffer].origin, Origin::Computed);
        let whole = || tensors.iter().filter(|tensor| !tensor.region.is_broadcast());
        let is_narrow = |tensor: &&Symbol| tensor.element == element && tensor.dtype() != element.stored();
        let dtype = whole().find(is_narrow).map_or(element.stored(), Symbol::dtype);
        let desc = match whole().find(is_computed).or(whole().next()) {
            Some(like) => like.layout_for(dtype, &distinct)?,
            None => row_major(dtype, &distinct)?,
        };
        let build = move |arguments: &[Expression]| {
            let mut position = 0;
            formula(constants.clone().map(|constant| {
                position += usize::from(constant.is_none());
                constant.unwrap_or_else(|| arguments[position - 1].clone())
            }))
        };
        let output = self.fresh(element, desc);
        self.emit(Operation::Pointwise(Formula::new(form, build)), &tensors, &[output]);
        output.broadcast_to(&sizes)
    }

    /// `x` as a constant of a formula, if it can be one.
    fn constant(&self, x: &Symbol) -> Option<Expression> {
        let value = self.uniform(x)?;
        if x.element.is_float() {
            return Some(Expression::real(value.reals()[0]));
        }
        // A GPU compiles integers in, and one that follows the shapes would need a kernel for each.
        let is_fixed = matches!(self.buffers[x.region.buffer].origin, Origin::Known { is_lasting: true, .. });
        (is_fixed || self.runtime.is_on_host()).then_some(Expression::integer(value.ints().ok()?[0]))
    }

    /// `x` times a number.
    pub fn scaled(&mut self, x: Symbol, factor: f64) -> Result<Symbol> {
        if factor == 1.0 {
            return Ok(x);
        }
        self.map_as(Form::Scale(factor), x.element, [x], move |[x]| x * Expression::real(factor))
    }

    /// The sum of two floating-point tensors.
    pub fn add(&mut self, a: Symbol, b: Symbol) -> Result<Symbol> {
        self.map_as(Form::Sum, same_element(&[a, b])?, [a, b], |[a, b]| a + b)
    }

    /// `x` in row-major order.
    pub fn contiguous(&mut self, x: Symbol) -> Result<Symbol> {
        if x.desc().is_contiguous() {
            return Ok(x);
        }
        let copy = self.fresh(x.element, row_major(x.dtype(), x.sizes())?);
        self.copy(x, copy);
        Ok(copy)
    }

    pub fn reshape(&mut self, x: Symbol, sizes: &[usize]) -> Result<Symbol> {
        ensure!(element_count(sizes)? == x.len(), "cannot reshape {x} to {sizes:?}");
        x.viewed(sizes).or_else(|_| self.contiguous(x)?.viewed(sizes))
    }

    /// Joins one or more tensors along `axis`.
    pub fn concat(&mut self, parts: &[Symbol], axis: usize) -> Result<Symbol> {
        let (element, first) = (same_element(parts)?, parts[0]);
        // Old exporters join an empty list to anything.
        let mut parts = Vec::from_iter(parts.iter().copied().filter(|part| part.sizes() != [0]));
        let Some(&largest) = parts.iter().rev().max_by_key(|part| part.len()) else { return Ok(first) };
        let mut sizes = largest.sizes().to_vec();
        for part in &parts {
            let fits = |own: usize| own == axis || part.sizes()[own] == sizes[own];
            ensure!(
                axis < sizes.len() && part.rank() == sizes.len() && (0..sizes.len()).all(fits),
                "{part} and {largest} do not join along axis {axis}"
            );
        }
        sizes[axis] = parts.iter().map(|part| part.sizes()[axis]).sum();
        parts.retain(|part| part.sizes()[axis] > 0);
        parts.dedup_by(|next, part| part.continued_by(next, axis).map(|both| *part = both).is_some());
        if let [only] = parts[..] {
            return Ok(only);
        }
        let (whole, mut start) = (self.fresh(element, largest.layout_for(largest.dtype(), &sizes)?), 0);
        for part in parts {
            self.copy(part, whole.narrowed(axis, start, part.sizes()[axis])?);
            start += part.sizes()[axis];
        }
        Ok(whole)
    }

    /// The entries of `axis` at `indices`, which are in range.
    pub fn pick(&mut self, x: Symbol, axis: usize, indices: &[usize]) -> Result<Symbol> {
        let (first, second) = (indices.first().copied().unwrap_or(0), indices.get(1).copied());
        let step = second.map_or(Some(1), |second| second.checked_sub(first));
        if let Some(step) = step.filter(|step| indices.windows(2).all(|pair| pair[0] + step == pair[1])) {
            return x.sliced(axis, first, step, indices.len());
        }
        let indices = self.known(Array::list(indices.iter().map(|&index| index as i64)))?;
        self.rows(x, axis, indices)
    }

    /// The entries of `axis` at `indices`, which count from the end if negative. One out of range is an error.
    pub fn gather(&mut self, x: Symbol, axis: usize, indices: Symbol) -> Result<Symbol> {
        ensure!(matches!(indices.element, ElementType::I32 | ElementType::I64), "the indices are {indices}");
        let bound = x.sizes()[axis];
        let sizes = [&x.sizes()[..axis], indices.sizes(), &x.sizes()[axis + 1..]].concat();
        let picked = if self.is_known(&indices) {
            let list = self.array(indices)?.ints()?;
            let list: Vec<_> = list.into_iter().map(|index| place(index, bound)).collect::<Result<_>>()?;
            self.pick(x, axis, &list)?
        } else {
            ensure!(bound > 0, "there are indices, but axis {axis} of {x} is empty");
            self.checks.push(IndexCheck { indices, bound, label: self.label.clone() });
            let count = self.known(Array::scalar(bound as i64))?;
            let places = self.map(ElementType::I64, [indices, count], |[index, count]| {
                index.clone().less(Expression::integer(0)).select(index.clone() + count, index)
            })?;
            let places = self.reshape(places, &[indices.len()])?;
            self.rows(x, axis, places)?
        };
        self.reshape(picked, &sizes)
    }

    fn rows(&mut self, x: Symbol, axis: usize, places: Symbol) -> Result<Symbol> {
        let mut sizes = x.sizes().to_vec();
        sizes[axis] = places.len();
        let y = self.fresh(x.element, x.layout_for(x.dtype(), &sizes)?);
        let kernel = Kernel::new(Role::Other, |it| it.plan(Gather::new(&it.inputs[0], &it.inputs[1], &it.outputs[0])?));
        self.emit(Operation::Kernel(kernel), &[x.transposed(0, axis)?, places], &[y.transposed(0, axis)?]);
        Ok(y)
    }

    /// NumPy's `matmul`, of floating-point tensors.
    pub fn matmul(&mut self, a: Symbol, b: Symbol) -> Result<Symbol> {
        let element = same_element(&[a, b])?;
        ensure!(a.rank() > 0 && b.rank() > 0, "cannot multiply {a} by {b}: a matrix needs at least one axis");
        let (left, right) = (a.raised_to(2)?, if b.rank() == 1 { b.viewed(&[b.len(), 1])? } else { b });
        let (mut left, right) = (self.multiplicand(left)?, self.multiplicand(right)?);
        let whole = MatMul::new(left.desc(), right.desc())?;
        let mut sizes = whole.output().sizes().to_vec();
        let (rank, depth) = (sizes.len(), left.sizes()[left.rank() - 1]);
        // As one matrix, it cannot be given an epilogue that would break its rows up.
        if let (2, Ok(rows)) = (right.rank(), left.viewed(&[sizes[..rank - 1].iter().product(), depth])) {
            left = rows;
        }
        let desc = row_major(left.dtype(), MatMul::new(left.desc(), right.desc())?.output().sizes())?;
        let matrix = sizes.split_off(rank - 2);
        sizes.extend(matrix.into_iter().zip([a, b]).filter(|(_, of)| of.rank() > 1).map(|(size, _)| size));
        if depth == 0 {
            return self.filled(element, 0.0, &sizes);
        }
        let tf32 = self.allows_tf32();
        let kernel = Kernel::new(Role::MatMul, move |it| {
            plan_with_epilogue!(it, MatMul::new(&it.inputs[0], &it.inputs[1])?.allow_tf32(tf32))
        });
        self.launch(kernel, &[left, right], element, desc).viewed(&sizes)
    }

    /// Reduces a floating-point tensor along `axes`, which keep a size of 1. Positions are i64.
    pub fn reduce(&mut self, reduction: Reduction, x: Symbol, axes: &[usize]) -> Result<Symbol> {
        x.check_float()?;
        let mut sizes = x.sizes().to_vec();
        axes.iter().for_each(|&axis| sizes[axis] = 1);
        let (element, dtype) = match reduction {
            Reduction::ArgMinimum | Reduction::ArgMaximum => (ElementType::I64, DType::I64),
            Reduction::Mean | Reduction::Minimum | Reduction::Maximum => (x.element, x.dtype()),
            _ => (x.element, x.element.stored()),
        };
        let of_nothing = match reduction {
            Reduction::Minimum => Some(f64::INFINITY),
            Reduction::Maximum => Some(f64::NEG_INFINITY),
            Reduction::Mean => Some(f64::NAN),
            _ => None,
        };
        if let Some(value) = of_nothing.filter(|_| x.len() == 0) {
            return self.filled(element, value, &sizes);
        }
        let kernel =
            Kernel::new(Role::Other, move |it| it.plan(Reduce::new(reduction, &it.inputs[0], &it.outputs[0])?));
        Ok(self.launch(kernel, &[x], element, x.layout_for(dtype, &sizes)?))
    }

    /// The softmax over `axes` together, or its logarithm.
    pub fn softmax(&mut self, x: Symbol, axes: &[usize], log: bool) -> Result<Symbol> {
        x.check_float()?;
        let role = if !log && axes == [x.rank() - 1] { Role::Softmax } else { Role::Other };
        let softmax = Softmax::over(axes).log(log);
        let kernel = Kernel::new(role, move |it| it.plan(softmax.forward(&it.inputs[0])?.with_output(&it.outputs[0])?));
        Ok(self.launch(kernel, &[x], x.element, x.layout_for(x.dtype(), x.sizes())?))
    }
}
