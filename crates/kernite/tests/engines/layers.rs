//! Random convolution layers of several kinds.

use testkit::reference::Conv;
use testkit::{Layout, Random, Trial};

/// The most multiplications that a case gives the reference.
const MOST_PRODUCTS: usize = 30_000_000;

/// The most elements in the input or the output.
const MOST_ELEMENTS: usize = 150_000;

pub struct Layer {
    pub conv: Conv,
    pub x: Vec<usize>,
    pub w: Vec<usize>,
    /// Otherwise the arithmetic is drawn at random.
    pub is_tf32: bool,
}

impl Layer {
    pub fn y(&self) -> Vec<usize> {
        self.conv.output_sizes(&self.x, &self.w)
    }

    fn new(conv: Conv, batch: usize, [channels, filters]: [usize; 2], image: &[usize], window: &[usize]) -> Self {
        let x = [&[batch, conv.groups * channels], image].concat();
        let w = [&[conv.groups * filters, channels], window].concat();
        let mut layer = Self { conv, x, w, is_tf32: false };
        (2..layer.x.len()).for_each(|axis| layer.x[axis] = layer.x[axis].max(layer.least(axis)));
        while layer.is_too_large() {
            let shrinkable = (0..layer.x.len()).filter(|&axis| axis != 1 && layer.x[axis] > layer.least(axis));
            let Some(axis) = shrinkable.max_by_key(|&axis| layer.x[axis] * if axis == 0 { 5 } else { 1 }) else {
                break;
            };
            layer.x[axis] = (layer.x[axis] * 7 / 8).max(layer.least(axis));
        }
        layer
    }

    /// The least size of an axis of the input that the filter fits.
    fn least(&self, axis: usize) -> usize {
        let Some(spatial) = axis.checked_sub(2) else { return 1 };
        let Conv { dilation, pad_before, pad_after, .. } = &self.conv;
        ((self.w[axis] - 1) * dilation[spatial] + 1).saturating_sub(pad_before[spatial] + pad_after[spatial]).max(1)
    }

    fn is_too_large(&self) -> bool {
        let [x, y, terms] = [&self.x[..], &self.y(), &self.w[1..]].map(|sizes| sizes.iter().product::<usize>());
        y * terms > MOST_PRODUCTS || x.max(y) > MOST_ELEMENTS
    }
}

/// Anything that is valid, but small.
pub fn arbitrary(trial: &mut Trial) -> Layer {
    let random = &mut trial.random;
    let rank = random.pick(&[1, 2, 2, 2, 3]);
    let mut setting = |least: usize, most| random_setting(random, rank, least, most);
    let (stride, dilation, pad_before, uneven) = (setting(1, 4), setting(1, 3), setting(0, 4), setting(0, 4));
    let pad_after = if random.chance(0.3) { uneven } else { pad_before.clone() };
    let conv = Conv {
        stride,
        dilation,
        pad_before,
        pad_after,
        groups: random.pick(&[1, 1, 1, 2, 3, 5]),
        flip: random.chance(0.3),
    };
    let widths = [(); 2].map(|()| if random.chance(0.7) { random.size(1..=6) } else { random.size(7..=37) });
    let (image, window) = (random.sizes(rank, 1..=[70, 19, 8][rank - 1]), random.sizes(rank, 1..=[9, 5, 3][rank - 1]));
    Layer::new(conv, random.size(1..=4), widths, &image, &window)
}

/// Long filters, large strides, dilations and paddings, and few channels or few outputs.
pub fn lopsided(trial: &mut Trial) -> Layer {
    let random = &mut trial.random;
    loop {
        let rank = random.pick(&[1, 2, 2, 3]);
        let window = random.sizes(rank, 1..=[300, 21, 6][rank - 1]);
        let mut conv = Conv { groups: random.pick(&[1, 1, 4]), flip: random.chance(0.3), ..Conv::uniform(rank, 1, 0) };
        let mut image = Vec::new();
        for (axis, &taps) in window.iter().enumerate() {
            let (stride, dilation) = (random.pick(&[1, 1, 2, 6, taps]), random.pick(&[1, 1, 1, 2, 9, 40]));
            let reach = (random.pick(&[1, 2, 7, [900, 30, 9][rank - 1]]) - 1) * stride + (taps - 1) * dilation + 1;
            let pad = random.pick(&[0, (taps - 1) * dilation / 2]);
            (conv.stride[axis], conv.dilation[axis]) = (stride, dilation);
            (conv.pad_before[axis], conv.pad_after[axis]) = (pad, pad);
            image.push(reach - 2 * pad + random.size(0..=stride - 1));
        }
        let widths = [(); 2].map(|()| random.pick(&[1, 1, 2, 3, 4, 16, 70]));
        let layer = Layer::new(conv, random.pick(&[1, 2, 17]), widths, &image, &window);
        if !layer.is_too_large() && layer.w.iter().product::<usize>() <= MOST_ELEMENTS {
            return layer;
        }
    }
}

fn random_setting(random: &mut Random, rank: usize, least: usize, most: usize) -> Vec<usize> {
    if random.chance(0.45) { vec![least; rank] } else { random.sizes(rank, least..=most) }
}

/// Stems, 1x1, 3x3, 5x5, strided, dilated and 3-D layers, as networks have them.
pub fn dense(trial: &mut Trial) -> Layer {
    let random = usual_layout(trial);
    let widths = [(); 2].map(|()| random.pick(&[8, 16, 24, 32, 40, 48, 64, 64, 64, 96, 128, 128, 192, 256, 17, 100]));
    let (rank, window, stride, dilation, widths) = match random.size(0..=15) {
        0..=4 => (2, 3, 1, 1, widths),
        5..=7 => (2, 1, 1, 1, widths),
        8 => (2, random.pick(&[1, 2]), 2, 1, widths),
        9 => (2, 3, 2, 1, widths),
        10 => (2, 5, 1, 1, widths.map(|width| width.min(64))),
        11 => (2, 3, 1, 2, widths),
        12 => (random.pick(&[1, 3]), 3, random.pick(&[1, 1, 2]), 1, widths.map(|width| width.min(64))),
        _ => {
            let (window, stride) = random.pick(&[(7, 2), (3, 1), (3, 2), (5, 1), (4, 4), (11, 4)]);
            (2, window, stride, 1, [random.pick(&[1, 3, 3, 4]), widths[1].min(96)])
        }
    };
    let pad = if random.chance(0.8) { (window - 1) / 2 * dilation } else { 0 };
    let conv = Conv { dilation: vec![dilation; rank], flip: random.chance(0.1), ..Conv::uniform(rank, stride, pad) };
    let image = usual_image(random, rank);
    Layer::new(conv, random.pick(&[1, 2, 3, 4, 8]), widths, &image, &vec![window; rank])
}

/// Windows that are longer than their stride, with few channels or with many.
pub fn strided(trial: &mut Trial) -> Layer {
    let random = &mut trial.random;
    let (rank, is_stem) = (random.pick(&[1, 2, 2, 2, 3]), random.chance(0.5));
    let stride = random.sizes(rank, 1..=if is_stem { 4 } else { 2 });
    let window = Vec::from_iter(stride.iter().map(|&stride| random.size(stride..=2 * stride + 3)));
    let [pad_before, pad_after] = [(); 2].map(|()| random.sizes(rank, 0..=4));
    let (dilation, groups) =
        if is_stem { (vec![1; rank], 1) } else { (random_setting(random, rank, 1, 3), random.size(1..=2)) };
    let conv = Conv { stride, dilation, pad_before, pad_after, groups, flip: random.chance(0.4) };
    let widths = [if is_stem { random.size(1..=4) } else { random.size(16..=40) }, random.size(16..=40)];
    let image = random.sizes(rank, 1..=[70, 40, 9][rank - 1]);
    Layer::new(conv, random.size(1..=3), widths, &image, &window)
}

/// Layers whose padding and dilation reach so far that many taps meet nothing else.
pub fn overpadded(trial: &mut Trial) -> Layer {
    let random = usual_layout(trial);
    let rank = random.pick(&[1, 2, 2, 3]);
    let (window, dilation) = (random.sizes(rank, 2..=[9, 5, 3][rank - 1]), random.sizes(rank, 1..=12));
    let mut padding = || Vec::from_iter((0..rank).map(|axis| random.size(0..=window[axis] * dilation[axis])));
    let (pad_before, pad_after, stride) = (padding(), padding(), random_setting(random, rank, 1, 9));
    let conv =
        Conv { stride, dilation, pad_before, pad_after, groups: random.pick(&[1, 1, 2]), flip: random.chance(0.3) };
    let (widths, image) = ([(); 2].map(|()| random.pick(&[1, 3, 8, 16])), random.sizes(rank, 1..=[9, 9, 4][rank - 1]));
    Layer::new(conv, random.size(1..=3), widths, &image, &window)
}

/// Layers with many stride phases and whole vectors of channels, as a patch embedding has.
pub fn patches(trial: &mut Trial) -> Layer {
    let random = usual_layout(trial);
    let (rank, stride) = random.pick(&[(1, 100), (2, 4), (2, 9), (2, 12), (3, 3)]);
    let window = stride + random.pick(&[0, 0, 1, stride]);
    let conv = Conv { groups: random.pick(&[1, 1, 2]), ..Conv::uniform(rank, stride, random.pick(&[0, window / 2])) };
    let (widths, image) = ([(); 2].map(|()| random.pick(&[8, 16, 32])), random.sizes(rank, window..=3 * window));
    Layer::new(conv, random.size(1..=3), widths, &image, &vec![window; rank])
}

/// 1x1 layers, which are plain matrix products, on anything from a single pixel to whole planes.
pub fn pointwise(trial: &mut Trial) -> Layer {
    let random = usual_layout(trial);
    let conv = Conv { groups: random.pick(&[1, 1, 1, 2]), ..Conv::uniform(2, 1, 0) };
    let (widths, image) =
        ([(); 2].map(|()| random.pick(&[3, 8, 40, 136])), random.pick(&[[1, 1], [2, 3], [8, 9], [20, 14]]));
    Layer::new(conv, random.size(1..=4), widths, &image, &[1; 2])
}

/// Layers in TF32, whose kernels turn operands that are not contiguous along the depth.
pub fn tf32(trial: &mut Trial) -> Layer {
    let random = usual_layout(trial);
    let widths = [(); 2].map(|()| random.pick(&[8, 24, 32, 72, 128, 200]));
    let (window, image) = (random.pick(&[1, 1, 1, 3]), [2 * random.size(1..=7), 2 * random.size(1..=7)]);
    let conv = Conv { groups: random.pick(&[1, 1, 2]), ..Conv::uniform(2, 1, window / 2) };
    Layer { is_tf32: true, ..Layer::new(conv, random.size(1..=5), widths, &image, &[window; 2]) }
}

/// Layers in TF32 and NCHW, whose filter gradient gathers from rows of 32 pixels, with each axis set by itself.
pub fn tf32_planes(trial: &mut Trial) -> Layer {
    (trial.layout, trial.aligned) = (Layout::Contiguous, true);
    let random = &mut trial.random;
    let rank = random.pick(&[1, 2, 2, 2, 3]);
    let [stride, dilation] = [(); 2].map(|()| random_setting(random, rank, 1, 2));
    let [pad_before, pad_after] = [(); 2].map(|()| random.sizes(rank, 0..=3));
    let conv =
        Conv { stride, dilation, pad_before, pad_after, groups: random.pick(&[1, 1, 2]), flip: random.chance(0.3) };
    let image = [random.sizes(rank - 1, 1..=11), vec![4 * random.size(1..=20)]].concat();
    let (widths, window) = ([(); 2].map(|()| random.pick(&[3, 8, 20, 72])), random.sizes(rank, 1..=4));
    Layer { is_tf32: true, ..Layer::new(conv, random.size(1..=3), widths, &image, &window) }
}

/// 3-D layers whose slices suit Winograd's method, with anything along the depth.
pub fn volumes(trial: &mut Trial) -> Layer {
    let random = &mut trial.random;
    let mut conv = Conv { groups: random.pick(&[1, 1, 2]), flip: random.chance(0.3), ..Conv::uniform(3, 1, 1) };
    (conv.stride[0], conv.dilation[0]) = (random.pick(&[1, 1, 2]), random.pick(&[1, 1, 2]));
    (conv.pad_before[0], conv.pad_after[0]) = (random.size(0..=2), random.size(0..=2));
    let (widths, window) = ([(); 2].map(|()| random.pick(&[1, 3, 8, 20])), [random.size(1..=3), 3, 3]);
    let image = [random.size(1..=6), random.size(2..=11), random.size(2..=11)];
    Layer::new(conv, random.size(1..=5), widths, &image, &window)
}

/// Depthwise layers and small groups.
pub fn grouped(trial: &mut Trial) -> Layer {
    let random = usual_layout(trial);
    let (groups, widths) = if random.chance(0.55) {
        (random.pick(&[3, 8, 24, 32, 50, 64, 96, 144]), [1, random.pick(&[1, 1, 1, 1, 2])])
    } else {
        let width = random.pick(&[2, 4, 4, 8, 8, 16, 24, 32]);
        (random.pick(&[2, 3, 4, 8, 16, 32]), [width, width * random.pick(&[1, 1, 1, 2])])
    };
    let (rank, window) = random.pick(&[(2, 3), (2, 3), (2, 3), (2, 3), (2, 5), (2, 7), (2, 1), (1, 5), (3, 3)]);
    let (stride, dilation) = random.pick(&[(1, 1), (1, 1), (1, 1), (2, 1), (2, 1), (1, 2)]);
    let pad = if random.chance(0.85) { window / 2 * dilation } else { 0 };
    let conv =
        Conv { groups, dilation: vec![dilation; rank], flip: random.chance(0.1), ..Conv::uniform(rank, stride, pad) };
    let image = usual_image(random, rank);
    Layer::new(conv, random.pick(&[1, 2, 3, 5]), widths, &image, &vec![window; rank])
}

/// Channels-last depthwise layers with square windows, as mobile networks have them.
pub fn depthwise(trial: &mut Trial) -> Layer {
    (trial.layout, trial.aligned) = (Layout::ChannelsLast, trial.random.chance(0.8));
    let random = &mut trial.random;
    let (window, groups) = (random.pick(&[3, 3, 5, 7]), random.pick(&[16, 24, 40, 72, 120, 200]));
    let (stride, dilation) = random.pick(&[(1, 1), (1, 1), (2, 1), (1, 2)]);
    let [pad_before, pad_after] = [(); 2].map(|()| random.sizes(2, 0..=window / 2 * dilation));
    let conv = Conv { groups, dilation: vec![dilation; 2], pad_before, pad_after, ..Conv::uniform(2, stride, 0) };
    let image = random.sizes(2, 1..=30);
    Layer::new(conv, random.size(1..=3), [1, 1], &image, &[window; 2])
}

/// Depthwise layers in NCHW, with each axis set by itself.
pub fn planes(trial: &mut Trial) -> Layer {
    trial.layout = Layout::Contiguous;
    let random = &mut trial.random;
    let [stride, dilation, pad_before, pad_after] = [1..=2, 1..=3, 0..=5, 0..=5].map(|range| random.sizes(2, range));
    let conv = Conv { stride, dilation, pad_before, pad_after, groups: random.size(1..=9), flip: random.chance(0.3) };
    let (image, window) = (random.sizes(2, 2..=70), random.sizes(2, 1..=5));
    Layer::new(conv, random.size(1..=3), [1, 1], &image, &window)
}

/// Two-dimensional layers at stride 1 with filters up to 32x32, which the Fourier engines take.
pub fn wide(trial: &mut Trial) -> Layer {
    let random = &mut trial.random;
    let side = random.pick(&[2, 5, 5, 7, 9, 13, 17, 32]);
    let window = if random.chance(0.6) { vec![side; 2] } else { random.sizes(2, 1..=side) };
    let mut padding = || window.iter().map(|&taps| random.pick(&[0, taps / 2, taps / 2, taps - 1, taps + 1])).collect();
    let (pad_before, pad_after) = (padding(), padding());
    let (groups, flip) = (random.pick(&[1, 1, 1, 2]), random.chance(0.3));
    let conv = Conv { pad_before, pad_after, groups, flip, ..Conv::uniform(2, 1, 0) };
    let widths = [(); 2].map(|()| random.pick(&[1, 3, 8, 16, 19, 32]).min(200 / side));
    let image = random.sizes(2, 1..=80);
    Layer::new(conv, random.size(1..=3), widths, &image, &window)
}

/// Narrow layers with so many pixels that each of a card's persistent blocks takes several laps of its ring of stages,
/// or slides down several strips.
pub fn long(trial: &mut Trial) -> Layer {
    (trial.layout, trial.aligned) = (trial.random.pick(&[Layout::ChannelsLast, Layout::Contiguous]), true);
    let random = &mut trial.random;
    let (window, stride, batch) = random.pick(&[(1, 1, 96), (2, 2, 96), (3, 1, 16), (3, 1, 16), (3, 2, 48)]);
    let [channels, filters] = [random.pick(&[3, 8, 8, 16, 24]), random.pick(&[8, 8, 16, 24])];
    let (fewer_rows, width) = (random.pick(&[1, 8]), random.pick(&[101, 104, 108, 110]));
    let x = vec![batch * fewer_rows, channels, random.size(100..=110) / fewer_rows, width];
    let conv = Conv::uniform(2, stride, (window - 1) / 2);
    Layer { conv, x, w: vec![filters, channels, window, window], is_tf32: random.chance(0.4) }
}

/// Makes the case mostly one that tuned kernels take.
fn usual_layout<'a>(trial: &'a mut Trial) -> &'a mut Random {
    if trial.layout == Layout::Arbitrary && trial.random.chance(0.7) {
        (trial.layout, trial.aligned) = (Layout::ChannelsLast, true);
    }
    &mut trial.random
}

fn usual_image(random: &mut Random, rank: usize) -> Vec<usize> {
    match rank {
        1 => vec![random.size(20..=400)],
        2 if random.chance(0.5) => vec![random.pick(&[7, 8, 14, 16, 28, 32, 56]); 2],
        _ => random.sizes(rank, 3..=[0, 45, 12][rank - 1]),
    }
}
