//! How far apart two figures must be, to differ by more than noise.

use super::graded::Aspect;

/// Repeated measurements of a healthy link scatter by a few percent, so a figure this much better is not so by noise.
pub const CLEARLY_BETTER: f64 = 1.1;

/// Latency scatters more than bandwidth, and one more switch hop adds about a fifth.
pub const CLEARLY_LATER: f64 = 1.25;

/// Rates come in steps of two. A port or a link that carries this many times another's rate is made to.
pub const SEVERAL_PLANES: f64 = 1.5;

/// Whether a rate would be under `limit` even if no thread had waited for a CPU. `off_cpu_share` is that of the thread that
/// waited longest. It counts twice, since one thread hands its work to another, and their waits add up.
pub fn misses_anyway(gbps: f64, limit: f64, off_cpu_share: f64) -> bool {
    gbps < limit * (1.0 - 2.0 * off_cpu_share)
}

/// A figure that is this many times better than another is not so by chance.
pub(super) fn noise(aspect: Aspect) -> f64 {
    if aspect.is_of_latency() { CLEARLY_LATER } else { CLEARLY_BETTER }
}

/// On a path that is not known, one flow that is under its limit by less than this may be noise.
pub(super) const NOISE_OF_A_SAMPLE: f64 = 1.05;
