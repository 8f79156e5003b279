//! Convolution through Fourier transforms, of whole images or of tiles.

use std::f64::consts::TAU;

use super::picture::{Picture, Target, kernel, require_two_dimensions};
use super::tiling::{Correlation, Tiles};
use super::transformed::{self, Domain, Step, Transform, literal, rough_cost};
use crate::gpu::engines::{Bid, Context, require};
use crate::gpu::launch::{Launch, Place};
use crate::gpu::recipe::Recipe;
use crate::op::conv::ConvProblem;
use crate::{Algorithm, DType};

const FFT: &str = include_str!("../../kernels/portable/fft.cl");

/// Each length as the two transforms that threads do in registers, the longer second.
const LENGTHS: [(usize, usize); 17] = [
    (1, 2),
    (2, 4),
    (4, 4),
    (4, 6),
    (4, 8),
    (5, 8),
    (6, 8),
    (7, 8),
    (8, 8),
    (8, 10),
    (8, 12),
    (8, 16),
    (12, 16),
    (16, 16),
    (16, 24),
    (16, 32),
    (32, 32),
];

const LONGEST_TILE: usize = 64;
const MOST_TAPS: usize = 32;

const WHOLE_BUDGET: usize = 1 << 30;
const TILED_BUDGET: usize = 256 << 20;

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let layer = require_two_dimensions(problem).and_then(|()| Correlation::of(problem));
    vec![
        Bid::new("fft", layer.clone().and_then(|layer| whole(&layer, context))).of_family(Algorithm::Fft),
        Bid::new("fft-tiled", layer.and_then(|layer| tiled(&layer, context))).of_family(Algorithm::FftTiled),
    ]
}

/// The lengths that the device has shared memory for. A processor, which compiles slowly, has only a few.
fn lengths(real: DType, context: Context<'_>) -> impl Iterator<Item = Length> + Clone {
    LENGTHS.into_iter().filter_map(move |(first, second)| {
        let fits = |&lines: &usize| {
            lines * second <= 256 && first * second * (lines + 1) * 2 * real.size() <= context.device.static_shared
        };
        let lines = [32, 16, 8, 4, 2, 1].into_iter().find(fits)?;
        let is_common = (first * second).is_power_of_two() && first * second >= 16;
        (is_common || !context.device.is_processor()).then_some(Length { first, second, lines })
    })
}

fn whole(layer: &Correlation, context: Context<'_>) -> Result<Recipe, String> {
    let lengths = lengths(layer.source.dtype.accumulator(), context);
    let [rows, columns] = [0, 1].map(|axis| {
        let needed = layer.cycle(axis);
        let longest = lengths.clone().map(Length::points).max().unwrap_or(0);
        let refusal = || format!("needs a padded image of at most {longest} pixels on a side, not {needed}");
        lengths.clone().find(|length| length.points() >= needed).ok_or_else(refusal)
    });
    transformed::recipe(layer, &Fourier([rows?, columns?]), WHOLE_BUDGET, context)
}

fn tiled(layer: &Correlation, context: Context<'_>) -> Result<Recipe, String> {
    require!(
        layer.window.iter().all(|&taps| taps <= MOST_TAPS),
        "needs a filter of at most {MOST_TAPS} taps on a side"
    );
    let lengths = lengths(layer.source.dtype.accumulator(), context);
    let along = |axis: usize| {
        lengths.clone().filter(move |length| (layer.window[axis]..=LONGEST_TILE).contains(&length.points()))
    };
    let transforms = along(0).flat_map(|rows| along(1).map(move |columns| Fourier([rows, columns])));
    let transform = transforms.min_by(|a, b| rough_cost(layer, a).total_cmp(&rough_cost(layer, b)));
    transformed::recipe(layer, &transform.ok_or("needs more shared memory")?, TILED_BUDGET, context)
}

#[derive(Clone, Copy, Debug)]
struct Length {
    first: usize,
    second: usize,
    /// The transforms in one block.
    lines: usize,
}

impl Length {
    fn points(self) -> usize {
        self.first * self.second
    }

    /// A pass over `repeats` sets of `line_count` lines of a picture's tiles.
    fn pass(self, picture: &Picture, tiles: Tiles, is_inverse: bool, line_count: usize, repeats: usize) -> Launch {
        let real = picture.dtype.accumulator();
        let root = |power: usize| {
            let (sin, cos) = (TAU * power as f64 / self.points() as f64).sin_cos();
            format!("{{{},{}}}", literal(cos, real), literal(if is_inverse { sin } else { -sin }, real))
        };
        kernel(if is_inverse { "fft_inverse" } else { "fft" }, FFT, real)
            .define("FIRST", self.first)
            .define("SECOND", self.second)
            .define("LINES", self.lines)
            .define("ROOTS", format!("{{{}}}", (0..self.points()).map(root).collect::<Vec<_>>().join(",")))
            .flag("INVERSE", is_inverse)
            .index("line_count", line_count)
            .index("span_h", tiles.span[0])
            .index("span_w", tiles.span[1])
            .index("pixels_are_inner", (!picture.channels_are_inner()).into())
            .divisor("channels", picture.channels)
            .divisor("line_blocks", line_count.div_ceil(self.lines))
            .grid(line_count.div_ceil(self.lines) * repeats, self.lines * self.second)
    }
}

/// The lengths down the columns and along the rows.
struct Fourier([Length; 2]);

impl Fourier {
    fn kept(&self) -> usize {
        self.0[1].points() / 2 + 1
    }

    /// The passes along the rows and down the columns, with no pointers yet.
    fn passes(&self, picture: &Picture, tiles: Tiles, domain: Domain, is_inverse: bool) -> [Step; 2] {
        let (planes, real) = (picture.groups * tiles.count * picture.channels, picture.dtype.accumulator());
        let rows = self.0[1].pass(picture, tiles, is_inverse, planes, tiles.span[0].div_ceil(2));
        let columns = self.0[0].pass(picture, tiles, is_inverse, planes * self.kept(), 1);
        let between = self.scratch(tiles.span[0]) * real.size();
        let spectrum = self.points() * 2 * real.size() * if domain.is_doubled { 2 } else { 1 };
        let pixels = tiles.span[0] * tiles.span[1] * picture.dtype.size();
        [
            (tiles.bind(rows).flag("ALONG_ROWS", true), planes * (pixels + between) * 13 / 8),
            (
                columns.flag("ALONG_ROWS", false).flag("DOUBLED", domain.is_doubled),
                planes * (between + spectrum) * 9 / 8,
            ),
        ]
    }
}

impl Transform for Fourier {
    const PARTS: usize = 2;
    const IS_CYCLIC: bool = true;

    fn size(&self) -> [usize; 2] {
        self.0.map(Length::points)
    }

    fn points(&self) -> usize {
        self.0[0].points() * self.kept()
    }

    fn scratch(&self, rows: usize) -> usize {
        rows * self.kept() * 2
    }

    fn analyse(&self, picture: &Picture, tiles: Tiles, _: bool, domain: Domain, scratch: Place) -> Vec<Step> {
        let ([rows, columns], real) = (self.passes(picture, tiles, domain, false), picture.dtype.accumulator());
        vec![
            (picture.bind("in", rows.0).output("to", real, scratch), rows.1),
            (columns.0.input("from", real, scratch).output("to", real, domain.place), columns.1),
        ]
    }

    fn synthesise(&self, domain: Domain, scratch: Place, target: &Target, tiles: Tiles, _: Context<'_>) -> Vec<Step> {
        let ([rows, columns], real) =
            (self.passes(&target.picture, tiles, domain, true), target.picture.dtype.accumulator());
        let scale = (self.size().iter().product::<usize>() as f64).recip();
        vec![
            (columns.0.input("from", real, domain.place).output("to", real, scratch), columns.1),
            (target.bind(rows.0, 1, 1).input("from", real, scratch).scalar("scale", scale), rows.1),
        ]
    }
}
