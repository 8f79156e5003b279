//! Shared handles to device memory.

use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};

use kernite::op::{Binary, BinaryFn, Convert, Dot, Expression, Fill, Pointwise, Reduce, Reduction};
use kernite::{DType, Device, Element, Tensor, TensorDesc, View, ViewMut, bf16};

use super::plans::CachedPlans;
use crate::{Result, room};

const IN_BOUNDS: &str = "a slot lies within its buffer";
const UNSHARED: &str = "no operation reads a buffer that it writes";

/// A tensor within a flat buffer, gapless unless it is narrowed. Clones share the memory.
#[derive(Clone)]
pub(crate) struct Slot {
    buffer: Arc<RwLock<Tensor>>,
    offset: usize,
    pub desc: TensorDesc,
}

pub(crate) struct Reading<'a>(RwLockReadGuard<'a, Tensor>, &'a Slot);
pub(crate) struct Writing<'a>(RwLockWriteGuard<'a, Tensor>, &'a Slot);

impl Slot {
    pub fn zeros(device: &Device, dtype: DType, sizes: &[usize]) -> Result<Self> {
        let desc = TensorDesc::new(dtype, sizes)?;
        Ok(Self::over(Arc::new(room::zeros(device, &desc.reshape(&[desc.len()])?)?.into()), desc))
    }

    pub(super) fn over(buffer: Arc<RwLock<Tensor>>, desc: TensorDesc) -> Self {
        Self { buffer, offset: 0, desc }
    }

    pub fn holding<T: Element>(device: &Device, sizes: &[usize], values: &[T]) -> Result<Self> {
        let slot = Self::zeros(device, T::DTYPE, sizes)?;
        slot.store(values)?;
        Ok(slot)
    }

    /// The indices `0..count`.
    pub fn counting(device: &Device, count: usize) -> Result<Self> {
        Self::holding(device, &[count], &(0..count as i32).collect::<Vec<_>>())
    }

    /// The same memory under another description.
    pub fn seen_as(&self, desc: TensorDesc) -> Self {
        Self { desc, ..self.clone() }
    }

    /// A row-major part, from `offset` elements into the memory.
    pub fn part(&self, offset: usize, sizes: &[usize]) -> Result<Self> {
        Ok(Self { offset: self.offset + offset, ..self.seen_as(TensorDesc::new(self.desc.dtype(), sizes)?) })
    }

    /// The part from `start` on along one axis.
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<Self> {
        let desc = *self.read().view().narrow(axis, start, len)?.desc();
        Ok(Self { offset: self.offset + start * self.desc.strides()[axis], ..self.seen_as(desc) })
    }

    /// The memory as a row-major matrix of so many rows.
    pub fn rows(&self, rows: usize) -> Result<Self> {
        self.part(0, &[rows, self.desc.len() / rows])
    }

    pub fn read(&self) -> Reading<'_> {
        Reading(self.buffer.try_read().expect(UNSHARED), self)
    }

    pub fn write(&self) -> Writing<'_> {
        Writing(self.buffer.try_write().expect(UNSHARED), self)
    }

    /// Lends `action` its `N` equal parts along `axis`, which may interleave, for one of Kernite's operations to write.
    #[allow(unsafe_code)]
    pub fn write_parts<const N: usize>(
        &self,
        axis: usize,
        action: impl FnOnce([ViewMut<'_>; N]) -> kernite::Result<()>,
    ) -> Result<()> {
        let (whole, len) = (self.write(), self.desc.sizes()[axis] / N);
        let part = |index: usize| {
            let desc = *whole.0.view().part(&self.desc, self.offset)?.narrow(axis, index * len, len)?.desc();
            let offset = self.offset + index * len * self.desc.strides()[axis];
            // SAFETY: the parts have no element in common, operations leave the gaps in an output alone, and `whole`
            // keeps every other slot of the buffer away.
            unsafe { whole.0.alias(&desc, offset * desc.dtype().size()) }
        };
        let mut parts = (0..N).map(part).collect::<kernite::Result<Vec<_>>>()?;
        let mut views = parts.iter_mut().map(Tensor::view_mut);
        Ok(action(std::array::from_fn(|_| views.next().expect("one view for each part")))?)
    }

    /// Copies from the host to the start of the memory.
    pub fn store<T: Element>(&self, values: &[T]) -> Result<()> {
        Ok(self.part(0, &[values.len()])?.write().view().write(values)?)
    }

    /// As [`store`](Self::store), into any floating-point type.
    pub fn upload(&self, values: &[f32]) -> Result<()> {
        match self.desc.dtype() {
            DType::F64 => self.store(&values.iter().copied().map(f64::from).collect::<Vec<_>>()),
            DType::BF16 => self.store(&values.iter().copied().map(bf16::from_f32).collect::<Vec<_>>()),
            _ => self.store(values),
        }
    }

    /// The elements in the order of the memory.
    pub fn load<T: Element>(&self) -> Result<Vec<T>> {
        Ok(self.rows(1)?.read().view().to_vec()?)
    }

    /// As [`load`](Self::load), from any floating-point type.
    pub fn download(&self) -> Result<Vec<f32>> {
        Ok(match self.desc.dtype() {
            DType::F64 => self.load::<f64>()?.into_iter().map(|value| value as f32).collect(),
            DType::BF16 => self.load()?.into_iter().map(bf16::to_f32).collect(),
            _ => self.load()?,
        })
    }

    /// Queues `self = alpha * source + beta * self`, between any types and layouts.
    pub fn blend(&self, source: &Self, alpha: f64, beta: f64) -> Result<()> {
        let plan = self.device().cached_plan(&Convert::new(&source.desc, &self.desc)?)?;
        Ok(plan.run(source.read().view(), self.write().view().blend(alpha, beta))?)
    }

    /// Queues `self += addend`, which may be integers and may broadcast.
    pub fn add(&self, addend: &Self) -> Result<()> {
        self.combine(BinaryFn::Add, addend)
    }

    /// Queues `self = alpha * sum + beta * self`, where the sum of `source` is over the axes that `self` has at size 1.
    pub fn blend_sum(&self, source: &Self, alpha: f64, beta: f64) -> Result<()> {
        if source.desc.len() == self.desc.len() {
            return self.blend(source, alpha, beta);
        }
        let plan = self.device().cached_plan(&Reduce::new(Reduction::Sum, &source.desc, &self.desc)?)?;
        Ok(plan.run(source.read().view(), self.write().view().blend(alpha, beta))?)
    }

    /// Queues `self = sum + beta * self`, with the sum as in [`blend_sum`](Self::blend_sum), of `x * factors`.
    pub fn dot(&self, x: &Self, factors: &Self, beta: f64) -> Result<()> {
        let plan = self.device().cached_plan(&Dot::new(&x.desc, &factors.desc, &self.desc)?)?;
        Ok(plan.run(x.read().view(), factors.read().view(), self.write().view().blend(1.0, beta))?)
    }

    /// Queues `self = formula(self, others)`.
    pub fn replace(&self, formula: &Expression, others: &[Self]) -> Result<()> {
        let descs: Vec<_> = [self].into_iter().chain(others).map(|input| input.desc).collect();
        let plan = self.device().cached_plan(&Pointwise::new(formula, &descs, &self.desc)?)?;
        Ok(with_views(others, |others| plan.run_in_place(self.write().view(), others, &[]))?)
    }

    /// Queues `self = formula(inputs) + beta * self`.
    pub fn evaluate(&self, formula: &Expression, inputs: &[Self], beta: f64) -> Result<()> {
        let descs: Vec<_> = inputs.iter().map(|input| input.desc).collect();
        let plan = self.device().cached_plan(&Pointwise::new(formula, &descs, &self.desc)?)?;
        Ok(with_views(inputs, |inputs| plan.run(inputs, &[], self.write().view().blend(1.0, beta)))?)
    }

    /// Queues `self *= factor`, which may broadcast.
    pub fn multiply(&self, factor: &Self) -> Result<()> {
        self.combine(BinaryFn::Multiply, factor)
    }

    /// Queues `self = 0`.
    pub fn clear(&self) -> Result<()> {
        self.fill(0.0)
    }

    pub fn fill(&self, value: f64) -> Result<()> {
        Ok(self.device().cached_plan(&Fill::new(&self.desc, value)?)?.run(self.write().view())?)
    }

    fn combine(&self, function: BinaryFn, other: &Self) -> Result<()> {
        let plan = self.device().cached_plan(&Binary::new(function, &self.desc, &other.desc, &self.desc)?)?;
        Ok(plan.run_in_place(self.write().view(), other.read().view())?)
    }

    fn device(&self) -> Device {
        self.read().0.device().clone()
    }
}

impl Reading<'_> {
    pub fn view(&self) -> View<'_> {
        self.0.view().part(&self.1.desc, self.1.offset).expect(IN_BOUNDS)
    }
}

impl Writing<'_> {
    pub fn view(&mut self) -> ViewMut<'_> {
        self.0.view_mut().part(&self.1.desc, self.1.offset).expect(IN_BOUNDS)
    }

    /// This slot and others that follow it in the same buffer, all at once.
    pub fn with(&mut self, later: &[Slot]) -> Vec<ViewMut<'_>> {
        let (mut rest, mut start, mut views) = (self.0.view_mut(), 0, Vec::new());
        for slot in [self.1].into_iter().chain(later) {
            let end = slot.offset + slot.desc.len();
            let (head, tail) = rest.split_at(0, end - start).expect(IN_BOUNDS);
            views.push(head.part(&slot.desc, slot.offset - start).expect(IN_BOUNDS));
            (rest, start) = (tail, end);
        }
        views
    }

    /// This slot and one that follows it in the same buffer.
    pub fn and(&mut self, later: &Slot) -> (ViewMut<'_>, ViewMut<'_>) {
        <[_; 2]>::try_from(self.with(std::slice::from_ref(later))).expect("one view for each slot").into()
    }
}

pub(super) fn with_views<T>(slots: &[Slot], action: impl FnOnce(&[View<'_>]) -> T) -> T {
    let readings: Vec<_> = slots.iter().map(Slot::read).collect();
    action(&readings.iter().map(|reading| reading.view()).collect::<Vec<_>>())
}
