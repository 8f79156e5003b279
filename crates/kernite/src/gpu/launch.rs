//! One kernel launch, described without a device.
//!
//! The kernel's parameter list is generated from the arguments named here, so the two cannot disagree. A value may
//! move between [`KernelLaunch::define`] and [`KernelLaunch::index`] with no change to the kernel.

use std::borrow::Cow;
use std::fmt::Display;

use super::tensor_map::TensorMap;
use crate::DType;

pub(super) type Name = Cow<'static, str>;

/// The block of memory that a [`Place`] is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Base {
    Operand(usize),
    Workspace,
    Packed,
}

/// An address that is known once a run's operands are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub base: Base,
    pub bytes: usize,
}

impl Place {
    pub fn plus(self, bytes: usize) -> Self {
        Self { bytes: self.bytes + bytes, ..self }
    }
}

/// A slot stands for the start of its operand.
impl From<usize> for Place {
    fn from(slot: usize) -> Self {
        Self { base: Base::Operand(slot), bytes: 0 }
    }
}

/// A `real` that is known once a run's operands are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Factor {
    /// The blend's `alpha` of the output in a slot, or the scale of the input there.
    Alpha(usize),
    Beta(usize),
    Constant(f64),
}

impl From<f64> for Factor {
    fn from(value: f64) -> Self {
        Self::Constant(value)
    }
}

#[derive(Clone, Debug)]
pub(super) enum Argument {
    Pointer {
        dtype: DType,
        is_output: bool,
        place: Place,
    },
    Index(i64),
    /// How many times the loop that the launch is in has gone round.
    Turn,
    Divisor(usize),
    Bits(u64),
    Scalar(Factor),
    /// A `real` that is compiled in as 0.
    Zero,
    TensorMap(Box<TensorMap>, Place),
}

/// The blocks that are sure to run at the same time, and so may wait for each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Together {
    None,
    /// Every run of so many, on Hopper.
    Cluster(usize),
    /// All, in a cooperative launch on CUDA. The driver refuses one that the card cannot hold.
    Grid,
}

/// A kernel, what is compiled into it, its arguments, and a one-dimensional grid.
#[derive(Clone, Debug)]
#[must_use]
pub(super) struct KernelLaunch {
    pub name: Name,
    /// Headers, and last the text that holds `KERNEL {`.
    pub texts: Vec<Name>,
    pub defines: Vec<(Name, String)>,
    pub arguments: Vec<(Name, Argument)>,
    pub real: DType,
    /// Whether `index_t` has 64 bits. Set for every launch of a large problem.
    pub is_wide: bool,
    pub blocks: usize,
    pub threads: usize,
    /// The kernel is also right with half the threads in twice the blocks, down to this many threads.
    pub least_threads: usize,
    pub resident_blocks: usize,
    pub dynamic_shared: usize,
    pub starts_early: bool,
    pub together: Together,
    /// The position among the arguments of a blend's beta that is compiled in while it is 0.
    pub rare_beta: Option<usize>,
    /// This many launches, from this one on, go round so many times.
    pub loops: (usize, usize),
}

impl KernelLaunch {
    /// The kernel `kernite_{name}`, which computes in `real`: f32, f64 or i64.
    pub fn new(name: impl Into<Name>, text: impl Into<Name>, real: DType) -> Self {
        Self {
            name: name.into(),
            texts: vec![text.into()],
            defines: Vec::new(),
            arguments: Vec::new(),
            real,
            is_wide: false,
            blocks: 1,
            threads: 1,
            least_threads: 1,
            resident_blocks: 0,
            dynamic_shared: 0,
            starts_early: true,
            together: Together::None,
            rare_beta: None,
            loops: (1, 1),
        }
    }

    /// Puts `text` before the kernel, after the dialect and earlier headers.
    pub fn header(mut self, text: impl Into<Name>) -> Self {
        self.texts.insert(self.texts.len() - 1, text.into());
        self
    }

    /// Compiles a macro in. Each new value costs a compilation.
    pub fn define(mut self, name: impl Into<Name>, value: impl Display) -> Self {
        self.defines.push((name.into(), value.to_string()));
        self
    }

    /// Compiles in a macro that is 1 or 0.
    pub fn flag(self, name: impl Into<Name>, value: bool) -> Self {
        self.define(name, u8::from(value))
    }

    /// `GLOBAL const name_t* name`, for `LOAD` and its kin.
    pub fn input(self, name: impl Into<Name>, dtype: DType, place: impl Into<Place>) -> Self {
        self.argument(name, Argument::Pointer { dtype, is_output: false, place: place.into() })
    }

    /// `GLOBAL name_t* name`, for `STORE` and `LOAD`.
    pub fn output(self, name: impl Into<Name>, dtype: DType, place: impl Into<Place>) -> Self {
        self.argument(name, Argument::Pointer { dtype, is_output: true, place: place.into() })
    }

    /// The output in `slot`, with `real name_alpha` and `real name_beta`, for `BLEND`.
    pub fn blended(self, name: &'static str, dtype: DType, slot: usize) -> Self {
        self.output(name, dtype, slot).blend_factors(name, Factor::Alpha(slot), Factor::Beta(slot))
    }

    /// `real name_alpha` and `real name_beta`, for an output that is not simply an operand.
    pub fn blend_factors(self, name: &str, alpha: impl Into<Factor>, beta: impl Into<Factor>) -> Self {
        self.scalar(format!("{name}_alpha"), alpha).scalar(format!("{name}_beta"), beta)
    }

    /// `index_t name`.
    pub fn index(self, name: impl Into<Name>, value: usize) -> Self {
        self.argument(name, Argument::Index(value as i64))
    }

    /// `index_t name`, compiled in if it is 1.
    pub fn index_or_one(self, name: impl Into<Name>, value: usize) -> Self {
        if value == 1 { self.define(name, 1) } else { self.index(name, value) }
    }

    /// `index_t name`, which may be negative.
    pub fn signed(self, name: impl Into<Name>, value: isize) -> Self {
        self.argument(name, Argument::Index(value as i64))
    }

    /// `index_t name`, which counts the turns of the loop that the launch is in, from 0.
    pub fn turn(self, name: impl Into<Name>) -> Self {
        self.argument(name, Argument::Turn)
    }

    /// `Divisor name`, for `quotient` and `take_digit`. It must be at least 1.
    pub fn divisor(self, name: impl Into<Name>, value: usize) -> Self {
        self.argument(name, Argument::Divisor(value))
    }

    /// `u64 name`.
    pub fn bits(self, name: impl Into<Name>, value: u64) -> Self {
        self.argument(name, Argument::Bits(value))
    }

    /// `real name`.
    pub fn scalar(self, name: impl Into<Name>, value: impl Into<Factor>) -> Self {
        self.argument(name, Argument::Scalar(value.into()))
    }

    /// `TensorMap name`, over the memory at `place`.
    pub fn tensor_map(self, name: impl Into<Name>, map: TensorMap, place: impl Into<Place>) -> Self {
        self.argument(name, Argument::TensorMap(Box::new(map), place.into()))
    }

    /// `blocks` blocks of `THREADS` threads.
    pub fn grid(self, blocks: usize, threads: usize) -> Self {
        Self { blocks, threads, least_threads: threads, ..self }
    }

    /// One thread to each item, in blocks of `threads`, a power of two, or of fewer where the device needs that.
    pub fn cover(self, items: usize, threads: usize) -> Self {
        self.grid(items.div_ceil(threads), threads).shrinks_to(1)
    }

    /// Lets a device with small blocks halve the threads and double the blocks, down to `least_threads`.
    pub fn shrinks_to(self, least_threads: usize) -> Self {
        Self { least_threads, ..self }
    }

    /// Has CUDA's compiler leave registers for this many blocks on each unit.
    pub fn resident_blocks(self, resident_blocks: usize) -> Self {
        Self { resident_blocks, ..self }
    }

    /// The bytes of `extern __shared__` memory, on CUDA.
    pub fn dynamic_shared(self, dynamic_shared: usize) -> Self {
        Self { dynamic_shared, ..self }
    }

    /// Waits for the kernel before it to end. Blocks that start beside that one go wherever there is room, unevenly.
    pub fn starts_late(self) -> Self {
        Self { starts_early: false, ..self }
    }

    pub fn together(self, together: Together) -> Self {
        Self { together, starts_early: self.starts_early && together != Together::Grid, ..self }
    }

    /// Leaves the code that reads the old values of the output `name` to a second kernel, which is compiled when a beta
    /// first arrives. Unrolled over a tile, that code takes as long to compile as all the rest.
    pub fn rarely_blends(self, name: &str) -> Self {
        let rare_beta = self.arguments.iter().position(|(argument, _)| argument.strip_suffix("_beta") == Some(name));
        Self { rare_beta, ..self }
    }

    pub fn rarely_blended_slot(&self) -> Option<usize> {
        let Argument::Scalar(Factor::Beta(slot)) = self.arguments[self.rare_beta?].1 else { return None };
        Some(slot)
    }

    /// Compiles the rare beta in if it is 0, as it is unless the run `blends`.
    pub fn settle_beta(&mut self, blends: bool) {
        let Some(position) = self.rare_beta else { return };
        let (_, beta) = &mut self.arguments[position];
        match beta {
            Argument::Scalar(Factor::Constant(0.0)) => *beta = Argument::Zero,
            Argument::Scalar(Factor::Beta(_)) if !blends => *beta = Argument::Zero,
            _ => {}
        }
    }

    /// Applies `add` if `condition` holds.
    pub fn when(self, condition: bool, add: impl FnOnce(Self) -> Self) -> Self {
        if condition { add(self) } else { self }
    }

    fn argument(mut self, name: impl Into<Name>, argument: Argument) -> Self {
        self.arguments.push((name.into(), argument));
        self
    }
}
