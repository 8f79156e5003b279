//! Convolution through Fourier transforms, of whole images or of tiles.

use std::f64::consts::TAU;

use super::images::{Images, Target, kernel, require_two_dimensions};
use super::point_products::Domain;
use super::tiling::{TiledLayer, Tiles};
use super::transformed::{self, Step, Transform, literal, rough_cost};
use crate::gpu::engines::{Bid, Context, require};
use crate::gpu::launch::{KernelLaunch, Place};
use crate::gpu::recipe::Recipe;
use crate::op::conv::ConvProblem;
use crate::{Algorithm, DType};

const HEADER: &str = include_str!("../../kernels/fft.h");
const PASS: &str = include_str!("../../kernels/portable/fft.cl");
const PLANES: &str = include_str!("../../kernels/portable/fft_planes.cl");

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

/// The longest transform that a thread does alone in f32, and the planes that a block then holds.
const LONGEST_IN_REGISTERS: usize = 32;
const PLANES_HELD: usize = 8;

/// The time of each kernel, over that of copying its bytes.
const ROW_PASS_FACTOR: f64 = 1.625;
const COLUMN_PASS_FACTOR: f64 = 1.125;
const BOTH_PASSES_FACTOR: f64 = 1.5;

const WHOLE_BUDGET: usize = 1 << 30;
const TILED_BUDGET: usize = 256 << 20;

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let layer = require_two_dimensions(problem).and_then(|()| TiledLayer::of(problem));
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
        let points = first * second;
        let holds_planes = (16..=LONGEST_IN_REGISTERS).contains(&points)
            && real == DType::F32
            && PLANES_HELD * (points * (points + 3) + 36) * real.size() <= context.device.static_shared
            && !context.device.is_processor();
        (is_common || !context.device.is_processor()).then_some(Length { first, second, lines, holds_planes })
    })
}

fn whole(layer: &TiledLayer, context: Context<'_>) -> Result<Recipe, String> {
    let lengths = lengths(layer.source.dtype.accumulator(), context);
    let [rows, columns] = [0, 1].map(|axis| {
        let needed = layer.cycle(axis);
        let longest = lengths.clone().map(Length::points).max().unwrap_or(0);
        let refusal = || format!("needs a padded image of at most {longest} pixels on a side, not {needed}");
        lengths.clone().find(|length| length.points() >= needed).ok_or_else(refusal)
    });
    transformed::recipe(layer, &Fourier([rows?, columns?]), WHOLE_BUDGET, context)
}

fn tiled(layer: &TiledLayer, context: Context<'_>) -> Result<Recipe, String> {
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

#[derive(Clone, Copy, Debug, PartialEq)]
struct Length {
    first: usize,
    second: usize,
    /// The transforms in one block.
    lines: usize,
    /// Whether one kernel does both passes of a square transform of this length.
    holds_planes: bool,
}

impl Length {
    fn points(self) -> usize {
        self.first * self.second
    }

    /// What both kernels need to transform the tiles of `images`.
    fn launch(
        self,
        name: &'static str,
        text: &'static str,
        images: &Images,
        tiles: Tiles,
        is_inverse: bool,
    ) -> KernelLaunch {
        let real = images.dtype.accumulator();
        let root = |power: usize| {
            let (sin, cos) = (TAU * power as f64 / self.points() as f64).sin_cos();
            format!("{{{},{}}}", literal(cos, real), literal(if is_inverse { sin } else { -sin }, real))
        };
        kernel(name, text, real)
            .header(HEADER)
            .define("FIRST", self.first)
            .define("SECOND", self.second)
            .define("ROOTS", format!("{{{}}}", (0..self.points()).map(root).collect::<Vec<_>>().join(",")))
            .flag("INVERSE", is_inverse)
            .index("span_h", tiles.span[0])
            .index("span_w", tiles.span[1])
            .index("pixels_are_inner", (!images.channels_are_inner()).into())
            .divisor("channels", images.channels)
    }

    /// A pass over `repeats` sets of `line_count` lines.
    fn pass(self, images: &Images, tiles: Tiles, is_inverse: bool, line_count: usize, repeats: usize) -> KernelLaunch {
        self.launch(if is_inverse { "fft_inverse" } else { "fft" }, PASS, images, tiles, is_inverse)
            .define("LINES", self.lines)
            .index("line_count", line_count)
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

    fn holds_planes(&self) -> bool {
        self.0[0] == self.0[1] && self.0[0].holds_planes
    }

    /// The bytes of one plane as pixels and as a spectrum.
    fn plane_bytes(&self, images: &Images, tiles: Tiles, domain: Domain) -> [usize; 2] {
        let spectrum = self.points() * 2 * images.dtype.accumulator().size() * if domain.is_doubled { 2 } else { 1 };
        [tiles.span[0] * tiles.span[1] * images.dtype.size(), spectrum]
    }

    /// Both passes in one launch, with no pointers yet.
    fn at_once(&self, images: &Images, tiles: Tiles, domain: Domain, is_inverse: bool) -> Step {
        let planes = images.groups * tiles.count * images.channels;
        let name = if is_inverse { "fft_planes_inverse" } else { "fft_planes" };
        let launch = (tiles.bind(self.0[0].launch(name, PLANES, images, tiles, is_inverse)))
            .define("LINES", PLANES_HELD)
            .flag("DOUBLED", domain.is_doubled)
            .index("plane_count", planes)
            .index("line_count", planes * self.kept())
            .grid(planes.div_ceil(PLANES_HELD), PLANES_HELD * self.kept());
        (launch, BOTH_PASSES_FACTOR * (planes * self.plane_bytes(images, tiles, domain).iter().sum::<usize>()) as f64)
    }

    /// The passes along the rows and down the columns, with no pointers yet.
    fn passes(&self, images: &Images, tiles: Tiles, domain: Domain, is_inverse: bool) -> [Step; 2] {
        let (planes, real) = (images.groups * tiles.count * images.channels, images.dtype.accumulator());
        let rows = self.0[1].pass(images, tiles, is_inverse, planes, tiles.span[0].div_ceil(2));
        let columns = self.0[0].pass(images, tiles, is_inverse, planes * self.kept(), 1);
        let between = self.scratch(tiles.span[0]) * real.size();
        let [pixels, spectrum] = self.plane_bytes(images, tiles, domain);
        [
            (tiles.bind(rows).flag("ALONG_ROWS", true), ROW_PASS_FACTOR * (planes * (pixels + between)) as f64),
            (
                columns.flag("ALONG_ROWS", false).flag("DOUBLED", domain.is_doubled),
                COLUMN_PASS_FACTOR * (planes * (between + spectrum)) as f64,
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
        let rows = self.0[0].points();
        rows * self.kept() - if self.holds_planes() { rows - 2 } else { 0 }
    }

    fn scratch(&self, rows: usize) -> usize {
        if self.holds_planes() { 0 } else { rows * self.kept() * 2 }
    }

    fn analyse(&self, images: &Images, tiles: Tiles, _: bool, domain: Domain, scratch: Place) -> Vec<Step> {
        let real = images.dtype.accumulator();
        if self.holds_planes() {
            let (launch, bytes) = self.at_once(images, tiles, domain, false);
            return vec![(images.bind("in", launch).output("to", real, domain.place), bytes)];
        }
        let [rows, columns] = self.passes(images, tiles, domain, false);
        vec![
            (images.bind("in", rows.0).output("to", real, scratch), rows.1),
            (columns.0.input("from", real, scratch).output("to", real, domain.place), columns.1),
        ]
    }

    fn synthesise(&self, domain: Domain, scratch: Place, target: &Target, tiles: Tiles, _: Context<'_>) -> Vec<Step> {
        let (real, scale) = (target.images.dtype.accumulator(), (self.size().iter().product::<usize>() as f64).recip());
        if self.holds_planes() {
            let (launch, bytes) = self.at_once(&target.images, tiles, domain, true);
            return vec![(target.bind(launch, 1, 1).input("from", real, domain.place).scalar("scale", scale), bytes)];
        }
        let [rows, columns] = self.passes(&target.images, tiles, domain, true);
        vec![
            (columns.0.input("from", real, domain.place).output("to", real, scratch), columns.1),
            (target.bind(rows.0, 1, 1).input("from", real, scratch).scalar("scale", scale), rows.1),
        ]
    }
}
