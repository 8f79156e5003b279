//! What engines and their cost models know of a device.

use crate::DType;

/// The kernels that a device can run. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Level {
    /// The dialect, compiled as OpenCL C.
    OpenCl,
    /// The dialect, compiled as CUDA, which has warp shuffles.
    Cuda,
    /// `mma.sync` and `cp.async`.
    Sm80,
    /// `wgmma` and TMA.
    Sm90,
}

#[derive(Clone, Debug)]
pub(super) struct Capabilities {
    pub level: Level,
    /// Multiprocessors, or compute units.
    pub units: usize,
    pub max_threads: usize,
    /// The most threads that a unit holds at a time.
    pub unit_threads: usize,
    /// The most that a block can declare with `SHARED`.
    pub static_shared: usize,
    /// The most that a block can have in all, and about what one unit holds.
    pub shared: usize,
    /// The bytes of one allocation, where a driver allows less than all of its memory.
    pub largest_allocation: Option<usize>,
    pub has_f64: bool,
    /// Whether an operation that allows TF32 may have it.
    pub allows_tf32: bool,
    pub l2_bytes: usize,
    /// Cycles each second.
    pub clock: f64,
    /// Bytes each second that a copy reads and writes.
    pub bandwidth: f64,
    /// Multiply-adds in f32 for each unit and cycle, without tensor cores.
    pub lanes: usize,
    /// How many times slower f64 is than f32.
    pub f64_penalty: usize,
    /// Multiply-adds in f16 for each unit and cycle on tensor cores.
    pub tensor_lanes: usize,
    /// What the cache gives each unit in a cycle when all ask at once.
    pub l2_bytes_per_cycle: usize,
}

/// The `lanes`, `tensor_lanes` and `l2_bytes_per_cycle` of a CUDA card, which its driver does not tell.
///
/// `compute` is its capability, such as 90. Only Hopper's rate from the cache was measured.
pub(super) fn card_rates(compute: usize, model: &str) -> [usize; 3] {
    match compute {
        60 | 70..80 => [64, 0, 24],
        ..80 => [128, 0, 24],
        80 => [64, 1024, 45],
        90..110 => [128, 2048, 45],
        // These sum in f32 at half the rate of the same chips in workstations and servers.
        _ if model.contains("GeForce") => [128, 256, 24],
        _ => [128, 512, 24],
    }
}

impl Capabilities {
    /// What a launch costs beyond its work, when launches follow each other closely.
    pub const LAUNCH_SECONDS: f64 = 2e-6;

    /// Whether this is a processor behind an OpenCL driver.
    pub fn is_processor(&self) -> bool {
        self.lanes < 32
    }

    /// The largest power of two, up to `wanted`, that a block may have as threads.
    pub fn threads(&self, wanted: usize) -> usize {
        1 << wanted.min(self.max_threads).ilog2()
    }

    /// The blocks that a unit holds, when each of their `threads` has so many `registers`.
    pub fn resident(&self, threads: usize, registers: usize) -> usize {
        const UNIT_REGISTERS: usize = 65_536;
        (UNIT_REGISTERS / registers).min(self.unit_threads) / threads
    }

    /// The time to read and write `bytes` in all.
    pub fn memory_seconds(&self, bytes: f64) -> f64 {
        bytes / self.bandwidth
    }

    /// Operations each second, two for each multiply-add, without tensor cores.
    pub fn flops(&self, dtype: DType) -> f64 {
        2.0 * (self.units * self.lanes) as f64 * self.clock / self.penalty(dtype) as f64
    }

    /// How many times slower than in f32 a multiply-add on `dtype` is.
    pub fn penalty(&self, dtype: DType) -> usize {
        if dtype == DType::F64 { self.f64_penalty } else { 1 }
    }

    /// An H100 SXM, for testing choices and compiling kernels without one.
    #[cfg(test)]
    pub fn h100(level: Level) -> Self {
        Self {
            level,
            units: 132,
            max_threads: 1024,
            unit_threads: 2048,
            static_shared: 48 << 10,
            shared: if level == Level::OpenCl { 48 << 10 } else { 227 << 10 },
            largest_allocation: None,
            has_f64: true,
            allows_tf32: true,
            l2_bytes: 50 << 20,
            clock: 1.75e9,
            bandwidth: 3.0e12,
            lanes: 128,
            f64_penalty: 2,
            tensor_lanes: 2048,
            l2_bytes_per_cycle: 45,
        }
    }
}
