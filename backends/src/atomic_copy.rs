//! Copies to and from host memory that several threads may access at once.
//!
//! Every access is a relaxed atomic on an aligned 64-bit word. Bytes at the edges of a range are accessed through
//! their whole word too, because Rust's memory model forbids racing atomic accesses of different sizes.

use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

const WORD: usize = size_of::<AtomicU64>();

/// The words that hold `bytes` bytes at `start`. Panics if `start` is not aligned to a word.
///
/// # Safety
/// The memory, up to the end of its last word, stays readable and writable for `'a`.
pub unsafe fn words<'a>(start: NonNull<u8>, bytes: u64) -> &'a [AtomicU64] {
    let start = start.cast::<AtomicU64>();
    assert!(start.is_aligned(), "host memory at {start:p} is not aligned to {WORD} bytes");
    // SAFETY: the pointer is aligned, and the caller guarantees the rest.
    unsafe { slice::from_raw_parts(start.as_ptr(), (bytes as usize).div_ceil(WORD)) }
}

/// Copies `data` into `words`, starting `offset` bytes in.
pub fn write(words: &[AtomicU64], offset: usize, data: &[u8]) {
    let (head, rest) = data.split_at(head_length(offset, data.len()));
    let (body, tail) = rest.as_chunks::<WORD>();
    let (body_words, later_words) = words[offset.div_ceil(WORD)..].split_at(body.len());
    if !head.is_empty() {
        write_part(&words[offset / WORD], offset % WORD, head);
    }
    for (word, bytes) in body_words.iter().zip(body) {
        word.store(u64::from_ne_bytes(*bytes), Relaxed);
    }
    if !tail.is_empty() {
        write_part(&later_words[0], 0, tail);
    }
}

/// Fills `data` from `words`, starting `offset` bytes in.
pub fn read(words: &[AtomicU64], offset: usize, data: &mut [u8]) {
    let (head, rest) = data.split_at_mut(head_length(offset, data.len()));
    let (body, tail) = rest.as_chunks_mut::<WORD>();
    let (body_words, later_words) = words[offset.div_ceil(WORD)..].split_at(body.len());
    if !head.is_empty() {
        read_part(&words[offset / WORD], offset % WORD, head);
    }
    for (word, bytes) in body_words.iter().zip(body) {
        *bytes = word.load(Relaxed).to_ne_bytes();
    }
    if !tail.is_empty() {
        read_part(&later_words[0], 0, tail);
    }
}

/// How many bytes of a range come before its first word boundary.
fn head_length(offset: usize, length: usize) -> usize {
    length.min(offset.next_multiple_of(WORD) - offset)
}

/// Replaces some bytes of a word. The compare-and-swap preserves what other threads write to its other bytes.
fn write_part(word: &AtomicU64, offset: usize, data: &[u8]) {
    let merge = |old: u64| {
        let mut bytes = old.to_ne_bytes();
        bytes[offset..][..data.len()].copy_from_slice(data);
        Some(u64::from_ne_bytes(bytes))
    };
    // This cannot fail, because `merge` never returns `None`.
    let _ = word.fetch_update(Relaxed, Relaxed, merge);
}

fn read_part(word: &AtomicU64, offset: usize, data: &mut [u8]) {
    data.copy_from_slice(&word.load(Relaxed).to_ne_bytes()[offset..][..data.len()]);
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;
    use crate::{Buffer, Kind, Request, open};

    fn host_buffer(bytes: usize) -> Box<dyn Buffer> {
        open(Kind::Host).unwrap().allocate(&Request::new(0, bytes as u64)).unwrap()
    }

    /// Every offset and length that fit in `bytes`, empty ranges included.
    fn ranges(bytes: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..=bytes).flat_map(move |offset| (0..=bytes - offset).map(move |length| (offset, length)))
    }

    fn words_of(bytes: &[u8]) -> Vec<AtomicU64> {
        bytes.as_chunks().0.iter().map(|word| AtomicU64::new(u64::from_ne_bytes(*word))).collect()
    }

    #[test]
    fn a_write_changes_its_range_and_nothing_else() {
        let before: Vec<u8> = (1..=5 * WORD as u8).collect();
        for (offset, length) in ranges(before.len()) {
            let words = words_of(&before);
            let data: Vec<u8> = (128..).take(length).collect();
            write(&words, offset, &data);
            let mut expected = before.clone();
            expected[offset..][..length].copy_from_slice(&data);
            let found: Vec<u8> = words.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()).collect();
            assert_eq!(found, expected, "{length} bytes at {offset}");
        }
    }

    #[test]
    fn a_read_returns_exactly_its_range() {
        let contents: Vec<u8> = (1..=5 * WORD as u8).collect();
        let words = words_of(&contents);
        for (offset, length) in ranges(contents.len()) {
            let mut found = vec![0; length];
            read(&words, offset, &mut found);
            assert_eq!(found, contents[offset..][..length], "{length} bytes at {offset}");
        }
    }

    #[test]
    fn a_buffer_may_end_inside_a_word() {
        for bytes in (1..=2 * WORD).chain(4095..=4097).chain([(2 << 20) - 1, (2 << 20) + 1]) {
            let buffer = host_buffer(bytes);
            let last = bytes as u64 - 1;
            buffer.write(last, &[7]).unwrap();
            let mut found = [0];
            buffer.read(last, &mut found).unwrap();
            assert_eq!(found, [7], "{bytes} bytes");
            buffer.write(last + 1, &[]).unwrap();
            buffer.read(last + 1, &mut []).unwrap();
            assert!(buffer.write(last + 1, &[7]).is_err(), "{bytes} bytes");
        }
    }

    #[test]
    fn threads_that_share_a_word_lose_no_write() {
        // Three bytes each, so that some ranges start a word, some lie inside one and some span two.
        const SHARE: usize = 3;
        const THREADS: usize = 5;
        let buffer = host_buffer(THREADS * SHARE);
        let start = Barrier::new(THREADS);
        let write_and_check = |offset: u64| {
            start.wait();
            for round in 0..500_000_u32 {
                let written = [round as u8; SHARE];
                buffer.write(offset, &written).unwrap();
                let mut found = [0; SHARE];
                buffer.read(offset, &mut found).unwrap();
                assert_eq!(found, written, "at {offset}");
            }
        };
        thread::scope(|scope| {
            for index in 0..THREADS {
                scope.spawn(move || write_and_check((index * SHARE) as u64));
            }
        });
    }
}
