//! The operators at the end of an object detector.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::arguments::{Arguments, Inputs, choice, one, positive, sizes_of};
use super::layout::filled;
use super::numbers::Wide;
use crate::array::{Array, Value, room_for};
use crate::element::ElementType;
use crate::error::{Result, ensure};
use crate::graph::Node;

/// The most points at which `RoiAlign` samples one region.
const MAX_REGION_SAMPLES: usize = 1 << 26;

#[derive(Clone, Copy)]
struct Rectangle {
    low: [f32; 2],
    high: [f32; 2],
    area: f32,
}

impl Rectangle {
    fn new([a, b, c, d]: [f32; 4], is_centred: bool) -> Self {
        let (low, high) = match is_centred {
            true => ([a - c / 2.0, b - d / 2.0], [a + c / 2.0, b + d / 2.0]),
            false => ([a.min(c), b.min(d)], [a.max(c), b.max(d)]),
        };
        Self { low, high, area: (high[0] - low[0]) * (high[1] - low[1]) }
    }

    /// Whether the intersection is more than this share of the union.
    fn overlaps(&self, other: &Self, most: f32) -> bool {
        let side = |axis: usize| (self.high[axis].min(other.high[axis]) - self.low[axis].max(other.low[axis])).max(0.0);
        let shared = side(0) * side(1);
        shared > 0.0 && shared / (self.area + other.area - shared) > most
    }
}

pub(super) fn non_max_suppression(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (boxes, scores) = (inputs.floats(0)?, inputs.floats(1)?);
    let [batch, classes, count] = sizes_of("scores", scores)?;
    ensure!(boxes.sizes() == [batch, count, 4], "the boxes {boxes} do not fit the scores {scores}");
    let (most, overlap) = (inputs.int(2)?.unwrap_or(0).max(0) as usize, inputs.real(3)?.unwrap_or(0.0) as f32);
    ensure!((0.0..=1.0).contains(&overlap), "iou_threshold is {overlap}; expected 0 to 1");
    let (least, is_centred) = (inputs.real(4)?.map(|least| least as f32), node.flag("center_point_box", false)?);
    let (boxes, scores) = (boxes.converted(ElementType::F32)?, scores.converted(ElementType::F32)?);
    let boxes = Vec::from_iter(boxes.raw().as_chunks().0.iter().map(|&corners| Rectangle::new(corners, is_centred)));
    let (mut selected, mut kept) = (Vec::new(), Vec::new());
    for (row, scores) in scores.raw::<f32>().chunks(count.max(1)).enumerate() {
        let passes = |(_, score): &(usize, f32)| least.is_none_or(|least| *score > least);
        // A heap sorts only as far as the boxes that are kept.
        let ranked = |(index, score): (usize, f32)| {
            let bits = (score + 0.0).to_bits() as i32;
            (bits ^ (bits >> 31 & i32::MAX), Reverse(index as u32))
        };
        let mut heap = BinaryHeap::from_iter(scores.iter().copied().enumerate().filter(passes).map(ranked));
        kept.clear();
        while kept.len() < most
            && let Some((_, Reverse(index))) = heap.pop()
        {
            let next = boxes[row / classes * count + index as usize];
            if !kept.iter().any(|other| next.overlaps(other, overlap)) {
                kept.push(next);
                selected.extend([(row / classes) as i64, (row % classes) as i64, index.into()]);
            }
        }
    }
    one(Array::from_vec(&[selected.len() / 3, 3], selected))
}

/// The two pixels around a point of an axis, with their weights.
type Neighbours = [(usize, f64); 2];

/// The points at which a region is sampled along one axis, bin by bin.
fn sample_points(start: f64, length: f64, bins: usize, per_bin: usize, size: usize) -> Result<Vec<Neighbours>> {
    let mut points = room_for(&[bins, per_bin])?;
    points.extend((0..bins * per_bin).map(|index| {
        let point = start + (index as f64 + 0.5) * length / (bins * per_bin) as f64;
        if !(-1.0..=size as f64).contains(&point) {
            return [(0, 0.0); 2];
        }
        let point = point.clamp(0.0, (size - 1) as f64);
        [(point as usize, 1.0 - point.fract()), ((point as usize + 1).min(size - 1), point.fract())]
    }));
    Ok(points)
}

pub(super) fn roi_align(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, regions, samples) = (inputs.floats(0)?, inputs.floats(1)?, inputs.required(2, Arguments::ints)?);
    let [batch, channels, height, width] = sizes_of("the input", data)?;
    ensure!(height * width > 0, "the input is {data}, so it has no pixels");
    ensure!(regions.sizes() == [samples.len(), 4], "the regions are {regions}; expected [{}, 4]", samples.len());
    let bins = |name: &str| positive(name, node.int(name)?.unwrap_or(1));
    let (rows, columns, ratio) =
        (bins("output_height")?, bins("output_width")?, node.int("sampling_ratio")?.unwrap_or(0));
    let is_aligned =
        choice(node, "coordinate_transformation_mode", &["half_pixel", "output_half_pixel"])? == "half_pixel";
    let (takes_greatest, scale) =
        (choice(node, "mode", &["avg", "max"])? == "max", node.float("spatial_scale")?.unwrap_or(1.0));
    let (sizes, pixels) = ([samples.len(), channels, rows, columns], data.reals());
    let mut pooled = filled(&sizes, 0.0)?;
    let each = pooled.chunks_mut((channels * rows * columns).max(1));
    for ((pooled, corners), &sample) in each.zip(regions.reals().chunks(4)).zip(&samples) {
        ensure!((0..batch as i64).contains(&sample), "the batch index {sample} is out of range for {data}");
        // The number of points must round as it does in the f32 of other runtimes.
        let edge = |at: usize| (corners[at] * scale) as f32 - if is_aligned { 0.5 } else { 0.0 };
        let [(top, tall, per_row), (left, wide, per_column)] = [(1, rows), (0, columns)].map(|(at, bins)| {
            let length = (edge(at + 2) - edge(at)).max(if is_aligned { f32::NEG_INFINITY } else { 1.0 });
            (
                edge(at).into(),
                length.into(),
                if ratio > 0 { ratio as usize } else { (length / bins as f32).ceil() as usize },
            )
        });
        let count =
            [per_row, per_column, rows, columns].iter().fold(1usize, |count, &by| count.saturating_mul(by.max(1)));
        ensure!(
            count <= MAX_REGION_SAMPLES,
            "the region {corners:?} is past the limit of {MAX_REGION_SAMPLES} samples"
        );
        let down = sample_points(top, tall, rows, per_row, height)?;
        let across = sample_points(left, wide, columns, per_column, width)?;
        for (at, result) in pooled.iter_mut().enumerate().filter(|_| per_row * per_column > 0) {
            let plane = &pixels[(sample as usize * channels + at / (rows * columns)) * height * width..];
            let (mut sum, mut greatest) = (0.0, f64::NEG_INFINITY);
            for &(y, y_weight) in down[at / columns % rows * per_row..][..per_row].as_flattened() {
                for &(x, x_weight) in across[at % columns * per_column..][..per_column].as_flattened() {
                    let term = y_weight * x_weight * plane[y * width + x];
                    (sum, greatest) = (sum + term, if takes_greatest { greatest.max(term) } else { greatest });
                }
            }
            *result = if takes_greatest { greatest } else { sum / (per_row * per_column) as f64 };
        }
    }
    one(f64::write(data.element_type(), &sizes, &pooled))
}
