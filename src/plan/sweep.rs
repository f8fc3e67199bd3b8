//! A set of rows: each operation with each test at each size.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{ATOMIC_BYTES, Abilities, Batching, Layout, Length, Notify, Op, RowPlan, Test, Tuning, Verify};

const USUAL_SIZES: [u64; 7] = [8, 64, 512, 4 << 10, 64 << 10, 1 << 20, 8 << 20];
/// One queue pair takes one path through a fabric, and can miss line rate.
const BANDWIDTH_QPS: u32 = 4;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sweep {
    pub ops: Vec<Op>,
    /// Nobody chose the operations, so one that the NICs lack gives way to the next that they have.
    pub any_op: bool,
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
            any_op: false,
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

    /// The operations that are run.
    pub fn ops_within(&self, abilities: &Abilities) -> Vec<Op> {
        let can = |op: &Op| abilities.qp_type.offers(*op) && abilities.why_not(*op).is_none();
        let mut ops = Vec::new();
        for &op in &self.ops {
            let other = [op, Op::Read, Op::Send].into_iter().find(can).filter(|_| self.any_op);
            ops.extend(Some(other.unwrap_or(op)).filter(|op| !ops.contains(op)));
        }
        ops
    }

    /// Under limits, the default is the one size at which a limit is meant: the largest, or for latency the smallest.
    /// Without an operation, these are the sizes that are registered.
    pub(super) fn sizes_of(&self, op: Option<Op>, test: Test, has_limits: bool, abilities: &Abilities) -> Vec<u64> {
        let needs = op.map(Op::needs);
        let max_send = abilities.max_send.filter(|_| needs.is_some_and(|needs| needs.consumes_receive));
        let usual =
            &USUAL_SIZES[..USUAL_SIZES.partition_point(|size| max_send.is_none_or(|most| *size <= most)).max(1)];
        let has_atomic_size = self.sizes.as_ref().is_none_or(|sizes| sizes.contains(&ATOMIC_BYTES));
        match (&self.sizes, test) {
            _ if has_atomic_size && needs.is_some_and(|needs| needs.is_atomic) => &[ATOMIC_BYTES][..],
            (Some(sizes), _) => sizes,
            (None, Test::Bw) if has_limits => &usual[usual.len() - 1..],
            (None, Test::Lat) if has_limits => &usual[..1],
            (None, _) => usual,
        }
        .into()
    }

    /// `usual_notify` is for write latency.
    pub(super) fn row(&self, op: Op, test: Test, size: u64, usual_notify: Notify, abilities: &Abilities) -> RowPlan {
        let bandwidth = test == Test::Bw;
        let usual_qps = if bandwidth { BANDWIDTH_QPS.checked_next_multiple_of(self.threads).unwrap_or(1) } else { 1 };
        let qps = self.qps.unwrap_or(usual_qps);
        let takes_notify = op.needs().takes_notify;
        let notify = match abilities.qp_type.is_reliable() {
            true => (takes_notify && !bandwidth).then_some(self.notify.unwrap_or(usual_notify)),
            // Only its receive tells that a write was not lost, and only its number which message an answer is to.
            false => (takes_notify || !bandwidth).then_some(Notify::Immediate),
        };
        let mut row = RowPlan {
            op,
            test,
            qp_type: abilities.qp_type,
            size,
            length: self.length,
            qps,
            threads: if bandwidth { self.threads } else { 1 },
            bidir: self.bidir && bandwidth,
            notify,
            verify: self.verify,
            tuning: self.tuning,
            min_dip: self.min_dip.filter(|_| bandwidth),
            rate: None,
            seed: 0,
        };
        if bandwidth && abilities.signals_all && self.tuning.signal_every.is_none() {
            row.tuning.batch =
                Some(self.tuning.batch.unwrap_or(Batching::choose(size.max(1), row.depth(), None, None).batch));
            row.tuning.signal_every = Some(1);
        }
        row
    }
}

impl RowPlan {
    /// With the span in which small messages walk through cache lines, unless it has one.
    pub fn walking(mut self) -> Self {
        let walks = self.test == Test::Bw;
        self.tuning.span = self.tuning.span.or(Layout::walking_span(self.size, self.qps).filter(|_| walks));
        self
    }
}
