//! Host memory for large results, which comes back to its session when the caller drops them.
//!
//! A new block would have to be zeroed and paged in for each run, and a GPU would fill it at a fraction of its speed.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use kernite::{Device, HostBuffer};

/// The allocator does as well with less.
const LEAST_BYTES: usize = 64 << 10;

/// What a session lends and keeps in all. Results beyond it get memory of their own.
const MOST_BYTES: usize = 256 << 20;

#[derive(Default)]
pub(crate) struct Lender(Arc<Mutex<Stock>>);

#[derive(Default)]
struct Stock {
    /// With the one that came back last at the end.
    idle: Vec<HostBuffer>,
    /// Of the idle buffers and the lent ones.
    bytes: usize,
}

pub(crate) struct Lease {
    /// It is there until the drop.
    buffer: Option<HostBuffer>,
    len: usize,
    stock: Weak<Mutex<Stock>>,
}

impl Lender {
    /// `len` bytes, which may hold an earlier result.
    pub fn lend(&self, device: &Device, len: usize) -> Option<Lease> {
        // Sizes that creep up, as a cache of keys does, then seldom need a new buffer.
        let size = (LEAST_BYTES..=MOST_BYTES).contains(&len).then(|| len.next_power_of_two())?;
        let mut stock = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let buffer = match stock.idle.iter().rposition(|buffer| buffer.as_ref().len() == size) {
            Some(place) => stock.idle.remove(place),
            None => {
                while stock.bytes + size > MOST_BYTES {
                    let oldest = (!stock.idle.is_empty()).then(|| stock.idle.remove(0))?;
                    stock.bytes -= oldest.as_ref().len();
                }
                HostBuffer::new(device, size).ok().inspect(|_| stock.bytes += size)?
            }
        };
        Some(Lease { buffer: Some(buffer), len, stock: Arc::downgrade(&self.0) })
    }
}

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        self.buffer.as_ref().map_or(&[], |buffer| &buffer.as_ref()[..self.len])
    }
}

impl AsMut<[u8]> for Lease {
    fn as_mut(&mut self) -> &mut [u8] {
        self.buffer.as_mut().map_or(&mut [], |buffer| &mut buffer.as_mut()[..self.len])
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(stock) = self.stock.upgrade() {
            stock.lock().unwrap_or_else(PoisonError::into_inner).idle.extend(self.buffer.take());
        }
    }
}
