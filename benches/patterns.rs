//! Filling and checking a payload, as ratios to a plain copy of the same bytes in the same run.

use std::hint::black_box;
use std::time::Instant;

use backends::{Kind, Request};
use engine::measure::pattern::Pattern;

const BYTES: u64 = 256 << 20;

/// The best of five, in GB/s.
fn rate(mut work: impl FnMut() -> anyhow::Result<()>) -> anyhow::Result<f64> {
    (0..5).try_fold(0.0, |best: f64, _| {
        let began = Instant::now();
        work()?;
        Ok(best.max(BYTES as f64 / began.elapsed().as_secs_f64() / 1e9))
    })
}

fn main() -> anyhow::Result<()> {
    let buffer = backends::open(Kind::Host)?.allocate(&Request::new(0, BYTES))?;
    let (pattern, plain) = (Pattern::new(1), vec![1; BYTES as usize]);
    let mut copied = vec![0; plain.len()];
    let copy = rate(|| {
        black_box(&mut copied).copy_from_slice(black_box(&plain));
        Ok(())
    })?;
    let fill = rate(|| pattern.fill(&*buffer, 0, 0..BYTES))?;
    let check = rate(|| pattern.check(&*buffer, 0, 0..BYTES).map(|mismatch| assert_eq!(mismatch, None)))?;
    println!("copy  {copy:.1} GB/s");
    println!(
        "fill  {fill:.1} GB/s, {:.2} of a copy\ncheck {check:.1} GB/s, {:.2} of a copy",
        fill / copy,
        check / copy
    );
    Ok(())
}
