//! A set of rows: each operation with each test at each size.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Length, Notify, Op, RowPlan, Test, Tuning, Verify};

const USUAL_SIZES: [u64; 7] = [8, 64, 512, 4 << 10, 64 << 10, 1 << 20, 8 << 20];
/// One queue pair takes one path through a fabric, and can miss line rate.
const BANDWIDTH_QPS: u32 = 4;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sweep {
    pub ops: Vec<Op>,
    pub tests: Vec<Test>,
    pub sizes: Option<Vec<u64>>,
    pub length: Length,
    pub qps: Option<u32>,
    pub threads: u32,
    pub bidir: bool,
    pub notify: Option<Notify>,
    pub verify: Verify,
    pub tuning: Tuning,
    /// The least interval of a bandwidth row.
    #[serde(default)]
    pub min_dip: Option<Duration>,
}

impl Sweep {
    /// One row with its payload checked, and all else at its default.
    pub fn single(op: Op, test: Test, size: u64, length: Length) -> Self {
        Self {
            ops: vec![op],
            tests: vec![test],
            sizes: Some(vec![size]),
            length,
            qps: None,
            threads: 1,
            bidir: false,
            notify: None,
            verify: Verify::End,
            tuning: Tuning::default(),
            min_dip: None,
        }
    }

    /// Under limits, the default is the one size at which a limit is meant: the largest, or for latency the smallest.
    pub(super) fn sizes_of(&self, test: Test, has_limits: bool) -> &[u64] {
        match (&self.sizes, test) {
            (Some(sizes), _) => sizes,
            (None, Test::Bw) if has_limits => &USUAL_SIZES[USUAL_SIZES.len() - 1..],
            (None, Test::Lat) if has_limits => &USUAL_SIZES[..1],
            (None, _) => &USUAL_SIZES,
        }
    }

    pub(super) fn row(&self, op: Op, test: Test, size: u64, usual_notify: Notify, seed: u64) -> RowPlan {
        let bandwidth = test == Test::Bw;
        let usual_qps = if bandwidth { BANDWIDTH_QPS.checked_next_multiple_of(self.threads).unwrap_or(1) } else { 1 };
        RowPlan {
            op,
            test,
            size,
            length: self.length,
            qps: self.qps.unwrap_or(usual_qps),
            threads: if bandwidth { self.threads } else { 1 },
            bidir: self.bidir && bandwidth,
            notify: (op.needs().takes_notify && !bandwidth).then_some(self.notify.unwrap_or(usual_notify)),
            verify: self.verify,
            tuning: self.tuning,
            min_dip: self.min_dip.filter(|_| bandwidth),
            seed,
        }
    }
}
