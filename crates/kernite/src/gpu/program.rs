//! A recipe made runnable: its kernels compiled once, and its arguments filled in for each run.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use xxhash_rust::xxh3::xxh3_128;

use super::launch::{Argument, Base, Factor, KernelLaunch, Place};
use super::recipe::Recipe;
use super::runtime::{Function, Runtime, Value};
use super::source;
use crate::backend::{Address, Call, PlannedKernel, Queue};
use crate::cores::map_on_all_cores;
use crate::{DType, Result};

type Loaded = Mutex<Option<Arc<dyn Function>>>;

static BEGUN: AtomicUsize = AtomicUsize::new(0);
static ENDED: AtomicUsize = AtomicUsize::new(0);

/// For showing progress: from how many GPU kernels this process has compiled or read from the cache, to how many it
/// has begun. The range is empty unless one is being compiled now.
pub fn compilations() -> Range<usize> {
    ENDED.load(Ordering::Acquire)..BEGUN.load(Ordering::Relaxed)
}

/// A runtime and every kernel loaded on it. None is ever unloaded, since a caller's CUDA graph may hold it.
pub(super) struct Compiler {
    runtime: Box<dyn Runtime>,
    functions: Mutex<HashMap<u128, Arc<Loaded>>>,
}

impl Compiler {
    pub fn new(runtime: Box<dyn Runtime>) -> Self {
        Self { runtime, functions: Mutex::default() }
    }

    pub fn runtime(&self) -> &dyn Runtime {
        &*self.runtime
    }

    /// One for each launch. Those that are new are compiled side by side.
    fn functions(&self, recipe: &Recipe) -> Result<Vec<Arc<dyn Function>>> {
        let kernels = Vec::from_iter(recipe.launches().map(|launch| {
            let text = source::assemble(launch, self.runtime.capabilities().level);
            let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
            (launch, functions.entry(xxh3_128(text.as_bytes())).or_default().clone(), text)
        }));
        let new = Vec::from_iter(kernels.iter().filter(|(_, entry, _)| entry.try_lock().is_ok_and(|it| it.is_none())));
        let loads = map_on_all_cores(&new, |(launch, entry, text)| self.load(launch, entry, text).map(drop));
        loads.into_iter().collect::<Result<()>>()?;
        kernels.iter().map(|(launch, entry, text)| self.load(launch, entry, text)).collect()
    }

    fn load(&self, launch: &KernelLaunch, entry: &Loaded, text: &str) -> Result<Arc<dyn Function>> {
        let mut loaded = entry.lock().unwrap_or_else(PoisonError::into_inner);
        match &*loaded {
            Some(function) => Ok(function.clone()),
            None => {
                BEGUN.fetch_add(1, Ordering::Relaxed);
                let function = self.runtime.load(&source::kernel_name(launch), text);
                ENDED.fetch_add(1, Ordering::Release);
                Ok(loaded.insert(function?.into()).clone())
            }
        }
    }
}

/// Gives a recipe for the same problem that needs no more memory, and has at most so many threads in a block.
pub(super) type Replan = Box<dyn Fn(usize) -> Option<Recipe> + Send + Sync>;

pub(super) struct Program {
    compiler: Arc<Compiler>,
    recipe: Recipe,
    replan: Replan,
    /// For runs that overwrite their outputs, and for those that need a kernel's rare beta.
    compiled: [OnceLock<Compiled>; 2],
}

struct Compiled {
    /// Another engine's, if a kernel turned out to allow fewer threads than the device does.
    recipe: Recipe,
    /// One for each launch, those of `pack` first.
    functions: Vec<Arc<dyn Function>>,
}

impl Program {
    pub fn new(compiler: &Arc<Compiler>, recipe: Recipe, replan: Replan) -> Arc<Self> {
        Arc::new(Self { compiler: compiler.clone(), recipe, replan, compiled: Default::default() })
    }

    fn blends(&self, call: &Call) -> bool {
        self.recipe.launches().filter_map(KernelLaunch::rarely_blended_slot).any(|slot| call.args[slot].beta != 0.0)
    }

    fn compiled(&self, blends: bool) -> Result<&Compiled> {
        let place = &self.compiled[usize::from(blends)];
        match place.get() {
            Some(compiled) => Ok(compiled),
            None => self.compile(self.recipe.clone(), blends).map(|compiled| place.get_or_init(|| compiled)),
        }
    }

    fn compile(&self, mut recipe: Recipe, blends: bool) -> Result<Compiled> {
        recipe.launches_mut().for_each(|launch| launch.settle_beta(blends));
        let functions = self.compiler.functions(&recipe)?;
        let limits =
            recipe.launches().zip(&functions).map(|(launch, function)| (launch.threads, function.max_threads()));
        let exceeded = limits.filter(|(threads, limit)| threads > limit).map(|(_, limit)| limit).min();
        // With nothing else to run the launch is tried, since some drivers state a lower limit than they enforce.
        match exceeded.and_then(&self.replan) {
            Some(smaller) => self.compile(smaller, blends),
            None => Ok(Compiled { recipe, functions }),
        }
    }
}

impl PlannedKernel for Program {
    fn prepare(&self, call: &Call) -> Result<()> {
        self.compiled(self.blends(call)).map(|_| ())
    }

    fn is_prepared(&self, call: &Call) -> bool {
        self.compiled[usize::from(self.blends(call))].get().is_some()
    }

    fn packed_form(&self) -> Option<String> {
        let recipe = &self.compiled(false).ok()?.recipe;
        let each = recipe.pack.launches.iter().map(|it| (&it.name, &it.defines, &it.arguments, it.blocks * it.threads));
        Some(format!("{:?}", Vec::from_iter(each)))
    }

    unsafe fn pack(&self, queue: Queue, call: &Call) -> Result<()> {
        let Compiled { recipe, functions } = self.compiled(self.blends(call))?;
        // SAFETY: these launches read the filter alone, and write no more packed bytes than were proposed.
        unsafe { issue(&recipe.pack.launches, functions, queue, call) }
    }

    unsafe fn run(&self, queue: Queue, call: &Call) -> Result<()> {
        let Compiled { recipe, functions } = self.compiled(self.blends(call))?;
        // SAFETY: the recipe is for the problem that `call` is valid for, and needs no more memory than was proposed.
        unsafe { issue(&recipe.run.launches, &functions[recipe.pack.launches.len()..], queue, call) }
    }
}

/// # Safety
/// As for [`PlannedKernel::run`], with each function compiled from its launch.
unsafe fn issue(launches: &[KernelLaunch], functions: &[Arc<dyn Function>], queue: Queue, call: &Call) -> Result<()> {
    let mut first = 0;
    while let Some(&KernelLaunch { loops: (len, turns), .. }) = launches.get(first) {
        let body = launches[first..first + len].iter().zip(&functions[first..]).filter(|(launch, _)| launch.blocks > 0);
        for (turn, (launch, function)) in (0..turns).flat_map(|turn| body.clone().map(move |each| (turn, each))) {
            let arguments = launch.arguments.iter();
            let mut values = arguments.flat_map(|(_, argument)| values(argument, launch, call, turn)).flatten();
            // SAFETY: the parameter list was generated from these same arguments.
            unsafe { function.launch(queue, launch, &mut values)? };
        }
        first += len;
    }
    Ok(())
}

/// The parameters that `source::assemble` declares for one argument.
fn values<'a>(argument: &'a Argument, launch: &KernelLaunch, call: &Call, turn: usize) -> [Option<Value<'a>>; 3] {
    let index = |value: i64| if launch.is_wide { Value::Bits64(value as u64) } else { Value::Bits32(value as u32) };
    let value = match *argument {
        Argument::Pointer { place, .. } => Value::Pointer(resolve(place, call)),
        Argument::TensorMap(ref map, place) => Value::TensorMap(map, resolve(place, call)),
        Argument::Index(value) => index(value),
        Argument::Zero => return [None, None, None],
        Argument::Turn => index(turn as i64),
        Argument::Bits(bits) => Value::Bits64(bits),
        Argument::Divisor(divisor) => {
            let (multiplier, shift) = if launch.is_wide { (0, 0) } else { reciprocal(divisor as u32) };
            return [index(divisor as i64), Value::Bits32(multiplier), Value::Bits32(shift)].map(Some);
        }
        Argument::Scalar(factor) => {
            let value = match factor {
                Factor::Alpha(slot) => call.args[slot].alpha,
                Factor::Beta(slot) => call.args[slot].beta,
                Factor::Constant(value) => value,
            };
            match launch.real {
                DType::F32 => Value::Bits32((value as f32).to_bits()),
                DType::F64 => Value::Bits64(value.to_bits()),
                _ => Value::Bits64(value.round_ties_even() as i64 as u64),
            }
        }
    };
    [Some(value), None, None]
}

fn resolve(place: Place, call: &Call) -> Address {
    match place.base {
        Base::Operand(slot) => call.args[slot].address,
        Base::Workspace => call.workspace,
        Base::Packed => call.packed,
    }
    .plus(place.bytes)
}

/// `n / divisor` is `(mulhi(n, multiplier) + n) >> shift` for every `n` under 2^31.
fn reciprocal(divisor: u32) -> (u32, u32) {
    let divisor = u64::from(divisor.max(1));
    let power = divisor.next_power_of_two();
    ((((power - divisor) << 32) / divisor + 1) as u32, power.ilog2())
}

#[cfg(test)]
mod tests {
    #[test]
    fn reciprocals_divide_exactly() {
        for divisor in (1..2000).chain([65_535, 1 << 20, (1 << 30) - 1, 1 << 30]) {
            let (multiplier, shift) = super::reciprocal(divisor);
            let last_multiple = i32::MAX as u32 / divisor * divisor;
            for n in [0, 1, divisor - 1, divisor, last_multiple - 1, last_multiple, i32::MAX as u32] {
                let high = ((u64::from(n) * u64::from(multiplier)) >> 32) as u32;
                assert_eq!((high + n) >> shift, n / divisor, "{n} / {divisor}");
            }
        }
    }
}
