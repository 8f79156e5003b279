//! A table with an entry for each operand slot.

use std::ops::{Index, IndexMut};

/// Operations with no more slots than this run without allocating.
const INLINE: usize = 28;

/// A table of any length. A slot that was never written reads as the default.
#[derive(Clone, Debug)]
pub(crate) struct Slots<T> {
    inline: [T; INLINE],
    spilled: Vec<T>,
    /// One past the last slot that was written.
    len: usize,
    absent: T,
}

// The derived one builds the array aside and then copies it.
impl<T: Copy + Default> Default for Slots<T> {
    #[inline]
    fn default() -> Self {
        Self { inline: [T::default(); INLINE], spilled: Vec::new(), len: 0, absent: T::default() }
    }
}

impl<T> Slots<T> {
    /// The entries from slot 0 to the last that was written.
    pub fn iter(&self) -> impl Iterator<Item = &T> + Clone {
        self.inline[..self.len.min(INLINE)].iter().chain(&self.spilled)
    }
}

impl<T> Index<usize> for Slots<T> {
    type Output = T;

    #[inline]
    fn index(&self, slot: usize) -> &T {
        if slot < INLINE { &self.inline[slot] } else { self.spilled.get(slot - INLINE).unwrap_or(&self.absent) }
    }
}

impl<T: Default> IndexMut<usize> for Slots<T> {
    #[inline]
    fn index_mut(&mut self, slot: usize) -> &mut T {
        self.len = self.len.max(slot + 1);
        let Some(index) = slot.checked_sub(INLINE) else { return &mut self.inline[slot] };
        self.spilled.resize_with(self.spilled.len().max(index + 1), T::default);
        &mut self.spilled[index]
    }
}
