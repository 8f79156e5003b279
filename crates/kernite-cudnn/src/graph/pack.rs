//! Variant packs. Clients make one for every execution, so one is a single allocation.

use smallvec::SmallVec;

use crate::ffi::Data;
use crate::status::{Result, failure, require};

/// Enough for the backward pass of ragged attention.
const INLINE: usize = 32;

#[derive(Default)]
pub struct VariantPack {
    pub ids: SmallVec<[i64; INLINE]>,
    pub pointers: SmallVec<[Data; INLINE]>,
    pub workspace: Data,
    pub is_finalised: bool,
}

impl VariantPack {
    pub fn finalise(&mut self) -> Result {
        let (ids, pointers) = (self.ids.len(), self.pointers.len());
        require!(ids == pointers, "the variant pack has {ids} ids, but {pointers} pointers");
        for (index, id) in self.ids.iter().enumerate() {
            let first = self.ids[..index].iter().position(|other| other == id).unwrap_or(index);
            require!(self.pointers[first] == self.pointers[index], "the variant pack has two pointers for id {id}");
        }
        self.is_finalised = true;
        Ok(())
    }

    /// The pointer of a tensor, which may be null.
    #[inline]
    pub fn pointer(&self, id: i64) -> Result<Data> {
        let index = self.ids.iter().position(|&known| known == id);
        index.map(|index| self.pointers[index]).ok_or_else(|| failure!(BAD_PARAM, "the variant pack lacks id {id}"))
    }
}
