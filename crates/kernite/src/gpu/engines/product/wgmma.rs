//! The warpgroups that multiply, the form of their products, and what those cost.

use super::mma::with_fragments;
use super::output::Output;
use crate::DType;
use crate::gpu::launch::Launch;

/// How the left operand of a product reaches the tensor cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::gpu) enum Left {
    /// From shared memory, with the depth contiguous.
    Plain,
    /// From shared memory, with the rows contiguous, which only the 16-bit types allow.
    Transposed,
    /// With the rows contiguous, through registers.
    Planar,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::gpu) struct Products {
    pub dtype: DType,
    pub left: Left,
    pub consumers: usize,
    /// Products of 64 rows that each warpgroup keeps.
    pub rows: usize,
    pub columns: usize,
}

impl Products {
    /// In each thread.
    pub fn sums(&self) -> usize {
        self.rows * self.columns / 2
    }

    fn registers(&self) -> usize {
        self.sums() + if self.left == Left::Planar { 16 * self.rows } else { 0 }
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
        let left_reads = if self.left == Left::Planar { 128 } else { 64 };
        (1.11 * self.columns as f64 / 2.0).max(1.03 * (left_reads + self.columns) as f64 / 4.0)
    }

    /// The cycles for `warpgroups` to store their sums at once.
    pub fn storing_cycles(&self, warpgroups: usize, output: &Output) -> f64 {
        500.0 + (warpgroups * 128 * self.sums()) as f64 * output.cycles_to_store_fragments()
    }

    /// A launch with everything that `hopper.h` needs.
    pub fn launch(&self, name: &'static str, text: &'static str, right_is_transposed: bool, output: &Output) -> Launch {
        let registers = match (self.consumers, self.registers()) {
            (2, 97..) => 224,
            (3, 65..) => 160,
            _ => 0,
        };
        with_fragments(Launch::new(name, text, DType::F32), output)
            .header(include_str!("../../kernels/sm90/hopper.h"))
            .header(self.wgmma(right_is_transposed))
            .when(self.left == Left::Planar, |launch| launch.header(include_str!("../../kernels/sm90/planar.h")))
            .flag("AWAITS_BY_ITSELF", true)
            .define("CONSUMERS", self.consumers)
            .define("CONSUMER_REGISTERS", registers)
            .define("ROWS", self.rows)
            .define("TILE_N", self.columns)
            .define("ELEMENT_BYTES", self.dtype.size())
            .resident_blocks(1)
    }

    fn wgmma(&self, right_is_transposed: bool) -> String {
        let (columns, count) = (self.columns, self.columns / 2);
        let names = |range: std::ops::Range<usize>| range.map(|i| format!("%{i}")).collect::<Vec<_>>().join(", ");
        let sums = (0..count).map(|i| format!(r#""+f"(d[{i}])"#)).collect::<Vec<_>>().join(", ");
        let (form, flags) = match self.dtype {
            DType::F32 => ("k8.f32.tf32.tf32".into(), String::new()),
            half => {
                let [left, right] = [self.left == Left::Transposed, right_is_transposed].map(u8::from);
                (format!("k16.f32.{half}.{half}"), format!(", {left}, {right}"))
            }
        };
        let (left_type, left, inputs) = match self.left {
            Left::Planar => (
                "const u32*",
                format!("{{{}}}", names(count + 1..count + 5)),
                r#""r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])"#,
            ),
            _ => ("u64", names(count + 1..count + 2), r#""l"(a)"#),
        };
        let instruction = format!(
            "wgmma.mma_async.sync.aligned.m64n{columns}{form} {{{}}}, {left}, %{count}, 1, 1, 1{flags};",
            names(0..count)
        );
        format!(
            r#"DEVICE void wgmma(f32* d, {left_type} a, u64 b) {{ asm volatile("{instruction}" : {sums} : "l"(b), {inputs}); }}"#
        )
    }
}
