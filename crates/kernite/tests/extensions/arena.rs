//! The arena planner, and tensors that share its memory.

use kernite::arena::{ALIGNMENT, Arena, Block};
use kernite::op::Convert;
use kernite::{DType, ErrorKind, Result, Tensor, TensorDesc};
use testkit::{Random, devices};

/// Mostly short lives, as in a network, and a few long ones.
fn blocks(random: &mut Random, count: usize) -> Vec<Block> {
    let block = |_| {
        let (start, longest) = (random.size(0..=count), if random.chance(0.1) { count } else { 4 });
        let largest = 1 << random.size(0..=16);
        Block { steps: start..start + random.size(1..=longest.max(1)), bytes: random.size(0..=largest) }
    };
    (0..count).map(block).collect()
}

/// The most that is alive at one step, which no layout can beat.
fn least_bytes(blocks: &[Block]) -> usize {
    let alive = |step| blocks.iter().filter(move |block| block.steps.contains(&step));
    let bytes = |first: &Block| alive(first.steps.start).map(|block| block.bytes.next_multiple_of(ALIGNMENT)).sum();
    blocks.iter().map(bytes).max().unwrap_or(0)
}

#[test]
fn blocks_that_live_at_once_lie_apart_and_little_is_wasted() {
    let (mut planned, mut least) = (0, 0);
    for seed in 0..300 {
        let mut random = Random::new(seed);
        let count = if seed == 0 { 3000 } else { random.size(0..=200) };
        let (blocks, page) = (blocks(&mut random, count), random.chance(0.3).then_some(1 << 16));
        let arena = Arena::plan(&blocks, page).unwrap();
        let placed: Vec<_> =
            blocks.iter().zip(arena.offsets()).map(|(block, &at)| (block, at, at + block.bytes)).collect();
        assert_eq!(placed.len(), count);
        for (index, &(block, start, end)) in placed.iter().enumerate() {
            assert!(start.is_multiple_of(ALIGNMENT) && end <= arena.bytes(), "seed {seed}");
            assert!(page.is_none_or(|page| start % page + block.bytes <= page), "seed {seed}");
            for &(other, other_start, other_end) in &placed[..index] {
                let live_at_once = block.steps.start.max(other.steps.start) < block.steps.end.min(other.steps.end);
                let share_bytes = start.max(other_start) < end.min(other_end);
                assert!(!(live_at_once && share_bytes), "seed {seed}: {block:?} and {other:?}");
            }
        }
        if page.is_none() {
            (planned, least) = (planned + arena.bytes(), least + least_bytes(&blocks));
        }
    }
    assert!(planned as f64 <= 1.05 * least as f64, "{planned} bytes, where {least} are alive");
}

#[test]
fn what_cannot_be_laid_out_is_refused() {
    let plan = |bytes, page| Arena::plan(&vec![Block { steps: 0..1, bytes }; 3], page).unwrap_err().kind();
    assert_eq!(plan(usize::MAX / 2, None), ErrorKind::OutOfMemory);
    assert_eq!(plan(usize::MAX, None), ErrorKind::OutOfMemory);
    assert_eq!(plan(257, Some(256)), ErrorKind::OutOfMemory);
    assert_eq!(plan(1, Some(100)), ErrorKind::InvalidArgument);
}

#[test]
#[allow(unsafe_code)]
fn aliases_of_any_type_share_a_tensors_memory_and_keep_it() -> Result<()> {
    for device in devices() {
        let memory = Tensor::zeros(device, &TensorDesc::new(DType::U8, &[2 * ALIGNMENT])?)?;
        let (floats, integers) = (TensorDesc::new(DType::F32, &[2])?, TensorDesc::new(DType::I32, &[2])?);
        // SAFETY: the two tensors of the one run lie apart, and every other use is of one tensor alone.
        let alias = |desc, offset| unsafe { memory.alias(desc, offset) };
        assert!(alias(&floats, 2).is_err() && alias(&floats, 2 * ALIGNMENT - 4).is_err());
        let (mut x, mut y, bits) = (alias(&floats, 0)?, alias(&floats, ALIGNMENT)?, alias(&integers, ALIGNMENT)?);
        drop(memory);
        x.view_mut().write(&[1.0f32, 2.0])?;
        device.plan(&Convert::new(&floats, &floats)?)?.run(x.view(), y.view_mut().blend(2.0, 0.0))?;
        assert_eq!(bits.to_vec::<i32>()?, [2.0f32, 4.0].map(|value| value.to_bits() as i32));
    }
    Ok(())
}
