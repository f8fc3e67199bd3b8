//! The payload: bytes that depend on a seed and on their offset, so that a check names the first wrong one.
//!
//! Both ends of a run compute it, which makes it part of the control protocol.

use std::ops::Range;

use anyhow::Result;
use backends::Buffer;

/// Buffers are filled and checked through a piece of host memory of this size.
const PIECE: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    seed: u64,
    inversion: u64,
}

/// The first byte that is not the pattern's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mismatch {
    /// In the pattern.
    pub offset: u64,
    pub expected: u8,
    pub found: u8,
}

impl Pattern {
    pub fn new(seed: u64) -> Self {
        Self { seed: mix(seed), inversion: 0 }
    }

    /// Differs from this pattern in every bit, so that no byte that failed to arrive can pass.
    pub fn poison(self) -> Self {
        Self { inversion: !self.inversion, ..self }
    }

    /// SplitMix64, seekable by word.
    fn word(self, index: u64) -> [u8; 8] {
        (mix(self.seed.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15))) ^ self.inversion).to_le_bytes()
    }

    pub fn byte(self, offset: u64) -> u8 {
        self.word(offset / 8)[(offset % 8) as usize]
    }

    /// The pattern's bytes from `offset` on.
    pub fn generate(self, offset: u64, into: &mut [u8]) {
        let (head, rest) = into.split_at_mut(into.len().min((offset.wrapping_neg() % 8) as usize));
        head.iter_mut().zip(offset..).for_each(|(byte, offset)| *byte = self.byte(offset));
        let (words, tail) = rest.as_chunks_mut::<8>();
        let first = offset.div_ceil(8);
        words.iter_mut().zip(first..).for_each(|(word, index)| *word = self.word(index));
        tail.copy_from_slice(&self.word(first + words.len() as u64)[..tail.len()]);
    }

    /// Writes the pattern's `range` to `buffer`, whose byte `base` stands for the pattern's first.
    pub fn fill(self, buffer: &dyn Buffer, base: u64, range: Range<u64>) -> Result<()> {
        let mut scratch = scratch(&range);
        for (offset, length) in pieces(range) {
            self.generate(offset, &mut scratch[..length]);
            buffer.write(base + offset, &scratch[..length])?;
        }
        Ok(())
    }

    /// Compares what [`Pattern::fill`] would have written with what is there.
    pub fn check(self, buffer: &dyn Buffer, base: u64, range: Range<u64>) -> Result<Option<Mismatch>> {
        let whole = range.end.saturating_sub(range.start).max(1);
        self.check_slots(buffer, base, range, whole, whole)
    }

    /// As [`Pattern::check`], for the first `size` bytes of each `stride` in the range.
    pub fn check_slots(
        self,
        buffer: &dyn Buffer,
        base: u64,
        range: Range<u64>,
        size: u64,
        stride: u64,
    ) -> Result<Option<Mismatch>> {
        let mut expected = scratch(&range);
        let mut found = scratch(&range);
        for (offset, length) in pieces(range.clone()) {
            self.generate(offset, &mut expected[..length]);
            buffer.read(base + offset, &mut found[..length])?;
            let end = offset + length as u64;
            for slot in (offset - (offset - range.start) % stride..end).step_by(stride as usize) {
                let inside = |at: u64| (at.clamp(offset, end) - offset) as usize;
                let mut part = inside(slot)..inside(slot + size);
                if expected[part.clone()] != found[part.clone()]
                    && let Some(at) = part.find(|at| expected[*at] != found[*at])
                {
                    return Ok(Some(Mismatch { offset: offset + at as u64, expected: expected[at], found: found[at] }));
                }
            }
        }
        Ok(None)
    }
}

fn mix(mut z: u64) -> u64 {
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

fn scratch(range: &Range<u64>) -> Vec<u8> {
    vec![0; range.end.saturating_sub(range.start).min(PIECE) as usize]
}

fn pieces(range: Range<u64>) -> impl Iterator<Item = (u64, usize)> {
    let end = range.end;
    range.step_by(PIECE as usize).map(move |offset| (offset, (end - offset).min(PIECE) as usize))
}

#[cfg(test)]
mod tests {
    use backends::{Kind, Request};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_pattern_is_splitmix64() {
        // The generator's published first output for a state of zero.
        assert_eq!(u64::from_le_bytes(Pattern::new(0).word(1)), 0xe220_a839_7b1d_cdaf);
    }

    #[test]
    fn a_check_names_the_first_wrong_byte() {
        let buffer = backends::open(Kind::Host).unwrap().allocate(&Request::new(0, 3 * PIECE)).unwrap();
        let pattern = Pattern::new(7);
        let range = 5..2 * PIECE + 9;
        let offset = PIECE + 77;
        pattern.fill(&*buffer, 100, range.clone()).unwrap();
        assert_eq!(pattern.check(&*buffer, 100, range.clone()).unwrap(), None);
        let expected = pattern.byte(offset);
        buffer.write(100 + offset, &[expected ^ 4]).unwrap();
        let found = pattern.check(&*buffer, 100, range).unwrap();
        assert_eq!(found, Some(Mismatch { offset, expected, found: expected ^ 4 }));
    }

    #[test]
    fn the_gaps_between_slots_are_not_compared() {
        let buffer = backends::open(Kind::Host).unwrap().allocate(&Request::new(0, 2 * PIECE)).unwrap();
        let pattern = Pattern::new(7);
        let stride = 192;
        let range = 0..2 * PIECE;
        let straddling = PIECE / stride * stride;
        let spoil = |offset: u64| {
            pattern.fill(&*buffer, 0, range.clone()).unwrap();
            pattern.poison().fill(&*buffer, 0, offset..offset + 1).unwrap();
            pattern.check_slots(&*buffer, 0, range.clone(), 150, stride).unwrap().map(|found| found.offset)
        };
        assert_eq!(
            [149, 150, 191, 192].map(|at| spoil(straddling + at)),
            [Some(straddling + 149), None, None, Some(straddling + 192)]
        );
    }

    proptest! {
            #[test]
            fn any_piece_agrees_with_single_bytes_and_never_with_poison(seed: u64, offset in 0..1u64 << 40, length in 0..40usize) {
                let pattern = Pattern::new(seed);
    let mut piece = vec![0; length];
                pattern.generate(offset, &mut piece);
                for (byte, offset) in piece.into_iter().zip(offset..) {
                    prop_assert_eq!((byte, !byte), (pattern.byte(offset), pattern.poison().byte(offset)));
                }
            }
        }
}
