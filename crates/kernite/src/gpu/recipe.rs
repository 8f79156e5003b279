//! What an engine proposes: launches, the scratch memory between them, and their estimated time.

use super::capabilities::Capabilities;
use super::launch::{Argument, Base, Factor, KernelLaunch, Place};
use crate::DType;
use crate::backend::SCRATCH_ALIGNMENT;

/// Past this many elements, indices take 64 bits. The margin lets kernels step beyond an edge before they test it.
pub(super) const NARROW_EXTENT: usize = 1 << 30;

#[derive(Clone, Debug, Default)]
pub(super) struct Phase {
    pub launches: Vec<KernelLaunch>,
    /// The memory that this phase writes for later launches.
    pub bytes: usize,
    pub seconds: f64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Recipe {
    /// Launches that read the constant operands alone and write only `Base::Packed`.
    pub pack: Phase,
    pub run: Phase,
}

/// What stands in for an operand of a recipe that is a part of another.
#[derive(Clone, Copy, Debug)]
pub(super) struct Binding {
    pub slot: usize,
    pub place: Place,
    pub alpha: Factor,
    pub beta: Factor,
}

impl Binding {
    /// `slot` is the memory at `place`, with no blend or scale.
    pub fn plain(slot: usize, place: impl Into<Place>) -> Self {
        Self { slot, place: place.into(), alpha: 1.0.into(), beta: 0.0.into() }
    }

    /// `slot` is the outer recipe's operand `outer`, with its blend or scale.
    pub fn operand(slot: usize, outer: usize) -> Self {
        Self { slot, place: outer.into(), alpha: Factor::Alpha(outer), beta: Factor::Beta(outer) }
    }
}

impl Phase {
    /// Adds a launch whose work takes about `seconds`.
    pub fn push(&mut self, launch: KernelLaunch, seconds: f64) {
        self.launches.push(launch);
        self.seconds += seconds + Capabilities::LAUNCH_SECONDS;
    }

    /// Where a loop will start: the launches so far, and their time.
    pub fn mark(&self) -> (usize, f64) {
        (self.launches.len(), self.seconds)
    }

    /// Has the launches since `mark`, of which none loops, go round `turns` times.
    pub fn repeat(&mut self, (first, seconds): (usize, f64), turns: usize) {
        self.launches[first].loops = (self.launches.len() - first, turns);
        self.seconds = seconds + (self.seconds - seconds) * turns as f64;
    }

    fn reserve(&mut self, base: Base, bytes: usize) -> Place {
        let start = self.bytes.next_multiple_of(SCRATCH_ALIGNMENT);
        self.bytes = start + bytes;
        Place { base, bytes: start }
    }

    fn uses(&self, slot: usize) -> bool {
        self.launches.iter().flat_map(|launch| &launch.arguments).any(|(_, argument)| {
            matches!(argument, Argument::Pointer { place, .. } | Argument::TensorMap(_, place)
                if place.base == Base::Operand(slot))
        })
    }

    fn extend(&mut self, other: Self) {
        self.launches.extend(other.launches);
        self.seconds += other.seconds;
    }
}

impl Recipe {
    /// One launch whose work takes about `seconds`.
    pub fn single(launch: KernelLaunch, seconds: f64) -> Self {
        let mut recipe = Self::default();
        recipe.run.push(launch, seconds);
        recipe
    }

    /// Sets aside aligned workspace, whose contents are arbitrary at the start of each run.
    pub fn workspace(&mut self, bytes: usize) -> Place {
        self.run.reserve(Base::Workspace, bytes)
    }

    /// Sets aside aligned memory for the `pack` phase to fill.
    pub fn packed(&mut self, bytes: usize) -> Place {
        self.pack.reserve(Base::Packed, bytes)
    }

    /// Runs `part` next. Its slots are this recipe's own, but for those in `bindings`.
    pub fn append(&mut self, mut part: Self, bindings: &[Binding]) {
        // The part can pack ahead unless what it packs is made anew in each run.
        let is_fixed = bindings.iter().all(|bound| bound.place.base == Base::Packed || !part.pack.uses(bound.slot));
        let packed = if is_fixed { self.packed(part.pack.bytes) } else { self.workspace(part.pack.bytes) };
        let workspace = self.workspace(part.run.bytes);
        part.rebind(bindings, workspace, packed);
        if is_fixed { &mut self.pack } else { &mut self.run }.extend(part.pack);
        self.run.extend(part.run);
    }

    /// Runs `part`, which must have no scratch of its own, next in the `pack` phase.
    pub fn append_to_pack(&mut self, mut part: Self, bindings: &[Binding]) {
        debug_assert!(part.pack.bytes == 0 && part.run.bytes == 0, "packing has no workspace");
        let unused = self.packed(0);
        part.rebind(bindings, unused, unused);
        self.pack.extend(part.run);
    }

    /// Settles the width of indices for operands of up to `extent` elements, or says what the device lacks.
    pub fn fitted(mut self, device: &Capabilities, extent: usize) -> Result<Self, String> {
        let is_large = extent.max(self.run.bytes.max(self.pack.bytes) / 2) > NARROW_EXTENT;
        // A plan without a packed filter keeps both phases' memory in one allocation.
        let scratch = self.run.bytes.saturating_add(self.pack.bytes).saturating_add(2 * SCRATCH_ALIGNMENT);
        if let Some(limit) = device.largest_allocation.filter(|&limit| scratch > limit) {
            return Err(format!("needs {scratch} bytes of workspace; the device allocates at most {limit}"));
        }
        for launch in self.launches_mut() {
            while launch.threads > device.max_threads.max(launch.least_threads) {
                (launch.blocks, launch.threads) = (2 * launch.blocks, launch.threads / 2);
            }
            let is_large_value = |(_, argument): &(_, Argument)| match *argument {
                Argument::Index(value) => value.unsigned_abs() > NARROW_EXTENT as u64,
                Argument::Divisor(value) => value > NARROW_EXTENT,
                _ => false,
            };
            let threads = launch.blocks.saturating_mul(launch.threads);
            launch.is_wide |= is_large || threads > NARROW_EXTENT || launch.arguments.iter().any(is_large_value);
            if launch.real == DType::F64 && !device.has_f64 {
                return Err("needs f64, which the device lacks".into());
            }
            let limits = [
                ("threads in a block", launch.threads, device.max_threads),
                ("bytes of shared memory", launch.dynamic_shared, device.shared),
                ("blocks", launch.blocks, i32::MAX as usize),
            ];
            if let Some((what, needed, limit)) = limits.into_iter().find(|(_, needed, limit)| needed > limit) {
                return Err(format!("needs {needed} {what}; the device allows {limit}"));
            }
        }
        Ok(self)
    }

    pub fn launches(&self) -> impl Iterator<Item = &KernelLaunch> {
        self.pack.launches.iter().chain(&self.run.launches)
    }

    /// Both phases' time.
    pub fn seconds(&self) -> f64 {
        self.pack.seconds + self.run.seconds
    }

    pub fn launches_mut(&mut self) -> impl Iterator<Item = &mut KernelLaunch> {
        self.pack.launches.iter_mut().chain(&mut self.run.launches)
    }

    fn rebind(&mut self, bindings: &[Binding], workspace: Place, packed: Place) {
        let bound = |slot| bindings.iter().find(|binding| binding.slot == slot);
        for (_, argument) in self.launches_mut().flat_map(|launch| &mut launch.arguments) {
            match argument {
                Argument::Pointer { place, .. } | Argument::TensorMap(_, place) => {
                    let start = match place.base {
                        Base::Operand(slot) => bound(slot).map_or(slot.into(), |binding| binding.place),
                        Base::Workspace => workspace,
                        Base::Packed => packed,
                    };
                    *place = start.plus(place.bytes);
                }
                Argument::Scalar(factor) => match *factor {
                    Factor::Alpha(slot) => *factor = bound(slot).map_or(*factor, |binding| binding.alpha),
                    Factor::Beta(slot) => *factor = bound(slot).map_or(*factor, |binding| binding.beta),
                    Factor::Constant(_) => {}
                },
                Argument::Index(_) | Argument::Turn | Argument::Divisor(_) | Argument::Bits(_) | Argument::Zero => {}
            }
        }
    }
}
