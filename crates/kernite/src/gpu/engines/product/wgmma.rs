//! What kernels on `wgmma` share: their warpgroups, the instructions that those use, and what they cost.
//!
//! Costs are in one unit's cycles. docs/architecture.md says how to measure them again.

use super::mma::with_fragments;
use super::output::Output;
use crate::DType;
use crate::gpu::capabilities::Capabilities;
use crate::gpu::launch::KernelLaunch;

/// Shared memory for a block's barriers.
pub(in crate::gpu) const BARRIER_BYTES: usize = 1024;

/// Consumers, the teams that they form, and each one's products of 64 rows.
pub(in crate::gpu) const TEAM_LAYOUTS: [[usize; 3]; 6] =
    [[2, 1, 1], [2, 1, 2], [3, 1, 1], [2, 2, 1], [2, 2, 2], [2, 2, 4]];

/// From a kernel's start to its first product.
pub(in crate::gpu) const START_CYCLES: f64 = 2500.0;
/// For one team to hand the tensor cores to the other.
const HANDOVER_CYCLES: f64 = 150.0;
/// From a job's last product to its first store.
const DRAIN_CYCLES: f64 = 500.0;
/// For each column of a product at the rate that tensor cores sustain, which is a little under their peak.
pub(in crate::gpu) const CYCLES_PER_COLUMN: f64 = 1.11 / 2.0;
/// For each row or column of a product's operands to leave shared memory.
const CYCLES_PER_OPERAND_LINE: f64 = 1.03 / 4.0;
/// The least that a step takes: a barrier's round trip between the producer and the consumers.
const LEAST_STEP_CYCLES: f64 = 150.0;
/// The share of the shorter of a step's loading and multiplying that the longer does not hide.
const EXPOSED_SHARE: f64 = 0.05;
/// What a step loses for each byte by which its rows are shorter than a cache line.
const SHORT_ROW_CYCLES_PER_BYTE: f64 = 0.5;
/// For each step, to move a left operand into registers while another warpgroup multiplies.
pub(in crate::gpu) const REGISTER_FILL_CYCLES: f64 = 40.0;
/// The same with no other warpgroup to multiply meanwhile: for each step, and for each row of the tile.
const LONE_FILL_CYCLES: [f64; 2] = [120.0, 2.0];

/// Bytes each cycle from the cache to a unit while all ask: of data that only this unit wants, of data that a few
/// want, and of data that all want.
const CACHE_BYTES_PER_CYCLE: [f64; 3] = [31.0, 42.0, 110.0];
/// The most that a unit takes in each cycle.
const PORT_BYTES_PER_CYCLE: f64 = 72.0;

/// Where the tensor cores find the left operand of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::gpu) enum Left {
    Shared,
    /// For TF32 whose rows are contiguous: see `planar.h`.
    Registers,
}

/// The warpgroups of a block that multiply.
#[derive(Clone, Copy, Debug)]
pub(in crate::gpu) struct Warpgroups {
    pub dtype: DType,
    pub left: Left,
    pub consumers: usize,
    /// Products of 64 rows that each keeps.
    pub rows: usize,
    pub columns: usize,
}

impl Warpgroups {
    /// In each thread.
    pub fn sums(&self) -> usize {
        self.rows * self.columns / 2
    }

    fn registers(&self) -> usize {
        self.sums() + if self.left == Left::Registers { 16 * self.rows } else { 0 }
    }

    pub fn fit_in_registers(&self) -> bool {
        // One instruction's operands must also fit in the registers that a thread starts with.
        self.registers() <= [192, 192, 128, 64][self.consumers - 1] && (self.consumers < 3 || self.columns <= 192)
    }

    pub fn threads(&self) -> usize {
        128 * (self.consumers + 1)
    }

    /// The cycles of one product, 32 bytes deep. A narrow one waits for its operands to leave shared memory.
    pub fn cycles(&self) -> f64 {
        let left_lines = if self.left == Left::Registers { 128 } else { 64 };
        (CYCLES_PER_COLUMN * self.columns as f64).max(CYCLES_PER_OPERAND_LINE * (left_lines + self.columns) as f64)
    }

    /// A launch with everything that `hopper.h` and `wgmma.h` need.
    pub fn launch(&self, name: &'static str, text: &'static str, output: &Output) -> KernelLaunch {
        let registers = match (self.consumers, self.registers()) {
            (2, 97..) => 224,
            (3, 65..) => 160,
            _ => 0,
        };
        let launch = with_fragments(KernelLaunch::new(name, text, DType::F32), output);
        with_wgmma(launch, self.dtype, &[self.columns])
            .header(include_str!("../../kernels/sm90/hopper.h"))
            .when(self.left == Left::Registers, |launch| launch.header(include_str!("../../kernels/sm90/planar.h")))
            .flag("AWAITS_BY_ITSELF", true)
            .define("CONSUMERS", self.consumers)
            .define("CONSUMER_REGISTERS", registers)
            .define("ROWS", self.rows)
            .define("TILE_N", self.columns)
            .resident_blocks(1)
    }
}

/// Adds `wgmma.h`, with products of `dtype` that have each of `widths` columns. f32 stands for TF32.
pub(in crate::gpu) fn with_wgmma(launch: KernelLaunch, dtype: DType, widths: &[usize]) -> KernelLaunch {
    let form = if dtype == DType::F32 { "k8.f32.tf32.tf32".into() } else { format!("k16.f32.{dtype}.{dtype}") };
    let launch = launch
        .define("WGMMA_FORM", format!("{form:?}"))
        .define("ELEMENT_BYTES", dtype.size())
        .header(include_str!("../../kernels/sm90/wgmma.h"));
    widths.iter().fold(launch, |launch, width| {
        let list =
            |range: std::ops::Range<usize>, item: fn(usize) -> String| Vec::from_iter(range.map(item)).join(", ");
        let (sums, names) = (width / 2, list(0..width / 2, |i| format!("%{i}")));
        let next = list(sums..sums + 7, |i| format!(r#""%{i}""#));
        let constraints = list(0..sums, |i| format!(r#""+f"(d[{i}])"#));
        launch.header(format!(r#"DECLARE_WGMMA({width}, "{names}", {next}, {constraints});"#))
    })
}

/// A persistent block's consumers. They share each tile, or as two teams take turns, so that one stores while the other
/// multiplies.
#[derive(Clone, Copy, Debug)]
pub(in crate::gpu) struct Teams {
    pub warpgroups: Warpgroups,
    pub count: usize,
}

impl Teams {
    pub fn fit_in_registers(&self) -> bool {
        self.warpgroups.fit_in_registers() && (self.warpgroups.left == Left::Shared || self.warpgroups.rows <= 2)
    }

    /// Of a tile.
    pub fn rows(&self) -> usize {
        self.warpgroups.consumers / self.count * self.warpgroups.rows * 64
    }

    pub fn name(&self, row_bytes: usize) -> String {
        let Warpgroups { dtype, columns, .. } = self.warpgroups;
        format!("{}x{columns}x{}t{}", self.rows(), row_bytes / dtype.size(), self.count)
    }

    /// To load and multiply `row_bytes` of a tile's depth, when `column_tiles` tiles share its rows.
    pub fn step_cycles(&self, row_bytes: usize, column_tiles: usize) -> f64 {
        let multiplying = (self.rows() / 64 * row_bytes / 32) as f64 * self.warpgroups.cycles();
        // The cache serves a short row no faster than a whole line's half.
        let loading =
            loading_cycles(self.rows() * row_bytes.max(64), column_tiles, self.warpgroups.columns * row_bytes);
        match self.warpgroups.left {
            Left::Shared => {
                let short_rows = (128 - row_bytes) as f64 * SHORT_ROW_CYCLES_PER_BYTE;
                multiplying.max(loading).max(LEAST_STEP_CYCLES) + EXPOSED_SHARE * multiplying.min(loading) + short_rows
            }
            Left::Registers if self.count == 1 => loading.max(multiplying + REGISTER_FILL_CYCLES),
            Left::Registers => {
                loading.max(multiplying + LONE_FILL_CYCLES[0] + LONE_FILL_CYCLES[1] * self.rows() as f64)
            }
        }
    }

    /// To store a tile.
    pub fn storing_cycles(&self, output: &Output) -> f64 {
        DRAIN_CYCLES + (self.rows() * self.warpgroups.columns) as f64 * output.cycles_to_store_fragments()
    }
}

/// The cycles for a unit to load `own` bytes, which `sharers` units want, and `common` ones, which all do.
pub(in crate::gpu) fn loading_cycles(own: usize, sharers: usize, common: usize) -> f64 {
    let [alone, among_few, among_all] = CACHE_BYTES_PER_CYCLE;
    let served = own as f64 / if sharers > 1 { among_few } else { alone } + common as f64 / among_all;
    served.max((own + common) as f64 / PORT_BYTES_PER_CYCLE)
}

/// The cycles for a persistent block to do `jobs`, each of which multiplies and then stores.
pub(in crate::gpu) fn job_cycles(jobs: usize, teams: usize, multiplying: f64, storing: f64) -> f64 {
    let both = multiplying + storing;
    let each = if teams == 1 { both } else { (multiplying + HANDOVER_CYCLES).max(both / 2.0) };
    START_CYCLES + (jobs - 1) as f64 * each + both
}

/// How many buffers of `bytes` fit beside `reserved` bytes and the barriers.
pub(in crate::gpu) fn stages(bytes: usize, reserved: usize, device: &Capabilities) -> usize {
    device.shared.saturating_sub(reserved + BARRIER_BYTES) / bytes
}
