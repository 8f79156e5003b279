//! Loop nests over several tensors at once, reduced to the fewest loops.

use crate::TensorDesc;

/// One loop, with the stride that each of `N` tensors takes along it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis<const N: usize> {
    pub size: usize,
    pub strides: [usize; N],
}

/// A set of a tensor's axes, as bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axes(pub u8);

impl Axes {
    pub const ALL: Self = Self(u8::MAX);

    pub fn of(axes: impl IntoIterator<Item = usize>) -> Self {
        Self(axes.into_iter().fold(0, |bits, axis| bits | 1 << axis))
    }

    pub fn contains(self, axis: usize) -> bool {
        self.0 >> axis & 1 == 1
    }

    pub fn others(self) -> Self {
        Self(!self.0)
    }
}

/// Loops from the outermost to the innermost. There is always one, and none has size 1 unless it is the only one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Nest<const N: usize> {
    pub axes: Vec<Axis<N>>,
}

impl<const N: usize> Nest<N> {
    /// The loops over `axes` in the memory order of the first tensor, whose sizes count. The others may broadcast.
    pub fn new(tensors: [&TensorDesc; N], axes: Axes) -> Self {
        let mut loops = Self::loops(tensors, axes);
        loops.sort_by_key(|axis| std::cmp::Reverse(axis.strides));
        Self::merged(loops)
    }

    /// The loops over `axes` in row-major order, for when an element's position matters.
    pub fn row_major(tensors: [&TensorDesc; N], axes: Axes) -> Self {
        Self::merged(Self::loops(tensors, axes))
    }

    /// The number of points.
    pub fn len(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    pub fn innermost(&self) -> Axis<N> {
        self.axes[self.axes.len() - 1]
    }

    /// Each tensor's offset at the point numbered `index`.
    pub fn offsets(&self, mut index: usize) -> [usize; N] {
        let mut offsets = [0; N];
        for axis in self.axes.iter().rev() {
            let position = index % axis.size;
            index /= axis.size;
            offsets.iter_mut().zip(axis.strides).for_each(|(offset, stride)| *offset += position * stride);
        }
        offsets
    }

    fn loops(tensors: [&TensorDesc; N], axes: Axes) -> Vec<Axis<N>> {
        let sizes = tensors[0].sizes().iter().enumerate().filter(|&(axis, &size)| axes.contains(axis) && size != 1);
        sizes.map(|(axis, &size)| Axis { size, strides: tensors.map(|tensor| tensor.strides()[axis]) }).collect()
    }

    fn merged(mut axes: Vec<Axis<N>>) -> Self {
        axes.dedup_by(|inner, outer| {
            let continues = outer.strides == inner.strides.map(|stride| stride * inner.size);
            if continues {
                *outer = Axis { size: outer.size * inner.size, strides: inner.strides };
            }
            continues
        });
        if axes.is_empty() {
            axes.push(Axis { size: 1, strides: [0; N] });
        }
        Self { axes }
    }
}
