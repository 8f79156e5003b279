//! Memory for what lives no longer than a pass.
//!
//! A pass is queued twice. The first time, which never runs, shows how long each of its slots lives. The second time
//! each has its place in an arena.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, RwLock, Weak};

use kernite::arena::{ALIGNMENT, Arena, Block};
use kernite::{DType, Device, Tensor, TensorDesc};

use super::Slot;
use crate::error::{Result, ensure};
use crate::room;

const SAME_SLOTS: &str = "a pass takes and drops its slots as it did when it was measured";

/// Passes that never run at once share a pool.
pub(crate) struct Pool {
    device: Device,
    /// The most bytes in one allocation.
    page: usize,
    pages: Vec<Tensor>,
    /// While measuring, what the pass has taken so far.
    measured: Option<Vec<Block>>,
    /// The places of the slots that the pass will yet take.
    places: std::vec::IntoIter<Range<usize>>,
    taken: Vec<Taken>,
}

/// A slot that may still be held.
struct Taken {
    buffer: Weak<RwLock<Tensor>>,
    /// While measuring, its block, and a place that gives only its size.
    block: usize,
    place: Range<usize>,
}

/// The place of each slot of one pass.
#[derive(Clone)]
pub(crate) struct Layout(Vec<Range<usize>>);

impl Pool {
    /// Finds the layout of a pass. Nothing that it queues runs.
    pub fn measure(device: &Device, pass: impl FnOnce(&mut Self) -> Result<()>) -> Result<Layout> {
        let mut pool = Self { measured: Some(Vec::new()), ..Self::new(device, [])? };
        device.stream().record(|| pass(&mut pool))?;
        let blocks = pool.measured.unwrap_or_default();
        let arena = Arena::plan(&blocks, Some(pool.page))?;
        Ok(Layout(blocks.iter().zip(arena.offsets()).map(|(block, &start)| start..start + block.bytes).collect()))
    }

    /// A pool that is large enough for each of the layouts.
    pub fn new<'a>(device: &Device, layouts: impl IntoIterator<Item = &'a Layout>) -> Result<Self> {
        let page = device.largest_allocation().unwrap_or(usize::MAX) / ALIGNMENT * ALIGNMENT;
        let bytes = layouts.into_iter().flat_map(|layout| &layout.0).map(|place| place.end).max().unwrap_or(0);
        check_room(device, bytes)?;
        let pages = (0..bytes).step_by(page).map(|start| allocate(device, page.min(bytes - start)));
        let (pages, places) = (pages.collect::<Result<_>>()?, Vec::new().into_iter());
        Ok(Self { device: device.clone(), page, pages, measured: None, places, taken: Vec::new() })
    }

    /// Starts a pass. No slot of an earlier one may be held.
    pub fn begin(&mut self, layout: &Layout) {
        self.places = layout.0.clone().into_iter();
    }

    /// Whether nothing that is queued now will run.
    pub fn is_measuring(&self) -> bool {
        self.measured.is_some()
    }

    /// A slot with any contents, which is the caller's until its last clone is dropped.
    pub fn take(&mut self, desc: &TensorDesc) -> Result<Slot> {
        let (flat, bytes) = (TensorDesc::new(desc.dtype(), &[desc.len()])?, desc.len() * desc.dtype().size());
        let step = self.measured.as_ref().map_or(0, Vec::len);
        for dropped in self.taken.extract_if(.., |taken| taken.buffer.strong_count() == 0) {
            self.measured.iter_mut().for_each(|blocks| blocks[dropped.block].steps.end = step);
        }
        let place = match &mut self.measured {
            Some(blocks) => {
                check_room(
                    &self.device,
                    self.taken.iter().map(|taken| taken.place.len()).fold(bytes, usize::saturating_add),
                )?;
                blocks.push(Block { steps: step..usize::MAX, bytes });
                if self.pages.first().is_none_or(|page| page.desc().len() < bytes) {
                    self.pages = vec![allocate(&self.device, bytes)?];
                }
                0..bytes
            }
            None => {
                let is_free = |place: &Range<usize>| {
                    self.taken.iter().all(|held| held.place.end <= place.start || place.end <= held.place.start)
                };
                self.places.next().filter(|place| place.len() == bytes && is_free(place)).expect(SAME_SLOTS)
            }
        };
        // SAFETY: while measuring, all slots go into a recording that is never replayed. Otherwise no slot that is held
        // has any of these bytes, and the pages themselves are never viewed.
        let buffer = unsafe { self.pages[place.start / self.page].alias(&flat, place.start % self.page)? };
        let buffer = Arc::new(RwLock::new(buffer));
        self.taken.push(Taken { buffer: Arc::downgrade(&buffer), block: step, place });
        Ok(Slot::over(buffer, *desc))
    }
}

/// The host hands out pages only as they are touched, so there it is the total that must be checked.
fn check_room(device: &Device, bytes: usize) -> Result<()> {
    let memory = device.memory().unwrap_or(usize::MAX);
    ensure!(
        Device: bytes <= memory,
        "a batch needs more than the {memory} bytes that {} has; a smaller one may fit", device.name()
    );
    Ok(())
}

fn allocate(device: &Device, bytes: usize) -> Result<Tensor> {
    room::zeros(device, &TensorDesc::new(DType::U8, &[bytes])?)
        .map_err(|error| error.advising("a smaller batch may fit"))
}
