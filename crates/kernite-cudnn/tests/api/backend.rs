//! Building the graph API's descriptors, by cuDNN's numbers.

use crate::client::*;

pub const ENGINE: i32 = 2;
pub const CONFIG: i32 = 3;
pub const PLAN: i32 = 5;
pub const GRAPH: i32 = 15;
pub const PACK: i32 = 16;
pub const TENSOR: i32 = 17;

pub const HANDLE_TYPE: i32 = 0;
pub const INT64: i32 = 3;
pub const POINTER: i32 = 6;
pub const DESCRIPTOR: i32 = 15;
pub const CHAR: i32 = 24;

pub const ADD: i32 = 0;
pub const RELU_FORWARD: i32 = 100;

/// A descriptor that is being set.
#[derive(Clone, Copy)]
pub struct Open(pub Opaque);

impl Open {
    pub fn new(kind: i32) -> Self {
        Self(ask!(BackendCreateDescriptor(kind) -> Opaque))
    }

    #[track_caller]
    pub fn set<T>(self, attribute: i32, element_type: i32, elements: &[T]) -> Self {
        call!(BackendSetAttribute(self.0, attribute, element_type, elements.len() as i64, elements.as_ptr()));
        self
    }

    pub fn ints(self, attribute: i32, elements: &[i64]) -> Self {
        self.set(attribute, INT64, elements)
    }

    pub fn links(self, links: &[(i32, Opaque)]) -> Self {
        links.iter().fold(self, |open, &(attribute, link)| open.set(attribute, DESCRIPTOR, &[link]))
    }

    #[track_caller]
    pub fn done(self) -> Opaque {
        call!(BackendFinalize(self.0));
        self.0
    }
}

/// Contiguous, and not yet finalised.
pub fn described(id: u8, data_type: i32, sizes: &[i64]) -> Open {
    let strides = Vec::from_iter((1..=sizes.len()).map(|axis| sizes[axis..].iter().product::<i64>()));
    Open::new(TENSOR).set(901, 1, &[data_type]).ints(902, sizes).ints(903, &strides).ints(906, &[id.into()])
}

/// Capital letters are virtual.
pub fn floats(id: u8, sizes: &[i64]) -> Opaque {
    described(id, FLOAT, sizes).set(907, 2, &[id.is_ascii_uppercase()]).done()
}

/// With a padding of 1.
pub fn convolve(x: Opaque, w: Opaque, y: Opaque) -> Opaque {
    let settings = Open::new(1).set(100, 1, &[FLOAT]).set(101, 7, &[1]).ints(106, &[2]);
    let settings = (102..=105).fold(settings, |open, attribute| open.ints(attribute, &[1, 1]));
    Open::new(10).links(&[(702, settings.done()), (703, w), (704, x), (705, y)]).done()
}

pub fn pointwise(mode: i32, x: Opaque, b: Option<Opaque>, y: Opaque) -> Opaque {
    let settings = Open::new(0).set(0, 14, &[mode]).set(1, 1, &[FLOAT]).done();
    b.into_iter()
        .fold(Open::new(13), |open, b| open.links(&[(752, b)]))
        .links(&[(750, settings), (751, x), (753, y)])
        .done()
}

pub fn graph(handle: Opaque, operations: &[Opaque]) -> Open {
    Open::new(GRAPH).set(800, HANDLE_TYPE, &[handle]).set(801, DESCRIPTOR, operations)
}

/// `y = relu(conv(x, w) + z)` on one 4x4 image, with `z` and `y` of two channels. The operations are out of order.
pub fn residual_layer(handle: Opaque) -> Opaque {
    let [sum, residual, total, y] = b"CzSy".map(|id| floats(id, &[1, 2, 4, 4]));
    let conv = convolve(floats(b'x', &[1, 1, 4, 4]), floats(b'w', &[2, 1, 3, 3]), sum);
    graph(handle, &[pointwise(RELU_FORWARD, total, None, y), conv, pointwise(ADD, sum, Some(residual), total)]).done()
}

pub fn read<T: Clone + Default>(descriptor: Opaque, attribute: i32, element_type: i32) -> Vec<T> {
    let mut count = -1i64;
    call!(BackendGetAttribute(descriptor, attribute, element_type, 0i64, &raw mut count, NULL));
    let mut elements = vec![T::default(); count as usize];
    call!(BackendGetAttribute(descriptor, attribute, element_type, count, NULL, elements.as_mut_ptr()));
    elements
}

pub fn read_links(descriptor: Opaque, attribute: i32, kind: i32) -> Vec<Opaque> {
    let (mut links, mut count) = (Vec::from_iter((0..16).map(|_| Open::new(kind).0)), -1i64);
    call!(BackendGetAttribute(descriptor, attribute, DESCRIPTOR, 16i64, &raw mut count, links.as_ptr()));
    links.drain(count as usize..).for_each(|spare| call!(BackendDestroyDescriptor(spare)));
    links
}

pub fn heuristics(graph: Opaque, mode: i32) -> Opaque {
    Open::new(4).links(&[(201, graph)]).set(200, 8, &[mode]).done()
}

pub fn configurations(graph: Opaque, mode: i32) -> Vec<Opaque> {
    read_links(heuristics(graph, mode), 202, CONFIG)
}

pub fn plan(configuration: Opaque) -> Opaque {
    Open::new(PLAN).links(&[(401, configuration)]).done()
}

pub fn stored(handle: Opaque, text: &[u8]) -> Open {
    Open::new(PLAN).set(405, CHAR, text).set(400, HANDLE_TYPE, &[handle])
}

pub fn workspace_size(plan: Opaque) -> usize {
    read::<i64>(plan, 402, INT64)[0] as usize
}

pub fn pack(tensors: &[(u8, usize)], workspace: usize) -> Opaque {
    let (ids, pointers): (Vec<_>, Vec<_>) = tensors.iter().map(|&(id, pointer)| (i64::from(id), pointer)).unzip();
    Open::new(PACK).ints(1000, &ids).set(1001, POINTER, &pointers).set(1003, POINTER, &[workspace]).done()
}

pub fn address<T>(elements: &mut [T]) -> usize {
    elements.as_mut_ptr().expose_provenance()
}

/// With a workspace at an odd address.
pub fn execute(handle: Opaque, plan: Opaque, tensors: &[(u8, usize)]) {
    let mut workspace = vec![0xffu8; workspace_size(plan) + 1];
    let pack = pack(tensors, address(&mut workspace[1..]));
    call!(BackendExecute(handle, plan, pack));
    call!(BackendDestroyDescriptor(pack));
}
