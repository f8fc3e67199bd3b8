//! The queue pairs that a row needs at one end, with the defaults that suit each provider.

use anyhow::Result;

use super::queues::RECEIVE_BATCH;
use crate::failure::fail;
use crate::plan::{Notify, Op, PathOptions, QpType, Role, RowPlan, Test};
use crate::verbs::{DIRECT_INLINE, Device, Inline, Opcode, Posting, QpConfig};

/// With more, a write no longer fits the one cache line of mlx5's request, and the CPU's copy costs message rate.
const MLX5_BANDWIDTH_INLINE: u32 = 28;
/// With more, a request no longer fits the 256 bytes that mlx5 writes straight to the NIC. Their headers differ.
const SEND_LATENCY_INLINE: u32 = 236;
const WRITE_LATENCY_INLINE: u32 = 220;
const DATAGRAM_LATENCY_INLINE: u32 = 188;
/// With more, EFA takes longer requests, and so a shallower queue.
const EFA_INLINE: u32 = 32;

pub fn config(row: &RowPlan, role: Role, options: &PathOptions, device: &Device, is_host: bool) -> Result<QpConfig> {
    let is_idle = !row.initiates(role) && !row.receives(role);
    let posting = match options.posts_directly() && !is_idle {
        true => check_direct(device, row).map(|()| Posting::Direct)?,
        false if device.efa.is_some() => Posting::Built,
        // On mlx5 the `ibv_wr_*` calls take fewer instructions, and more time.
        false => Posting::Chained,
    };
    let has_inline = row.op.needs().may_inline && row.initiates(role) && is_host;
    let is_efa_write = device.efa.is_some() && row.op.needs().addresses_peer;
    let inline = match row.tuning.inline {
        Some(1..) if has_inline && is_efa_write => fail!(Unsupported, "{} sends no write inline", device.name),
        _ if !has_inline || is_efa_write => Inline::Exactly(0),
        Some(bytes) => Inline::Exactly(bytes),
        None => Inline::UpTo(usual_inline(row, device, posting)),
    };
    Ok(QpConfig {
        qp_type: row.qp_type,
        opcode: opcode(row),
        notifies: row.test == Test::Transfer && row.notify.is_some(),
        posting,
        events: options.events,
        service_level: row.class.unwrap_or_default().service_level.or(options.service_level).unwrap_or(0),
        qps: row.qps,
        threads: row.threads,
        depth: row.depth(),
        receive_depth: if row.receives(role) { receive_depth(row) } else { 0 },
        receives_payload: row.receives(role) && row.op.needs().consumes_receive,
        inline,
    })
}

fn check_direct(device: &Device, row: &RowPlan) -> Result<()> {
    if !device.is_mlx5 {
        fail!(Unsupported, "--post direct writes mlx5's work requests, and {} is no mlx5; leave it out", device.name);
    }
    if row.tuning.inline.is_some_and(|bytes| bytes > DIRECT_INLINE) {
        fail!(Unsupported, "--post direct sends at most {DIRECT_INLINE} bytes inline; lower --inline");
    }
    Ok(())
}

fn usual_inline(row: &RowPlan, device: &Device, posting: Posting) -> u32 {
    match row.test {
        _ if posting == Posting::Direct => DIRECT_INLINE,
        Test::Bw | Test::Transfer if device.is_mlx5 && row.qp_type != QpType::Ud => MLX5_BANDWIDTH_INLINE,
        // Broadcom's provider pushes each inline request to the NIC alone, which undoes batching.
        Test::Bw | Test::Transfer => 0,
        _ if device.efa.is_some() => EFA_INLINE,
        _ if row.qp_type == QpType::Ud => DATAGRAM_LATENCY_INLINE,
        _ if row.op.needs().addresses_peer => WRITE_LATENCY_INLINE,
        _ => SEND_LATENCY_INLINE,
    }
}

fn opcode(row: &RowPlan) -> Opcode {
    match (row.op, row.notify) {
        (Op::Write, _) if row.test == Test::Transfer => Opcode::Write,
        (Op::Write, Some(Notify::Immediate)) => Opcode::WriteWithImmediate,
        (Op::Write, Some(Notify::Poll) | None) => Opcode::Write,
        (Op::Read, _) => Opcode::Read,
        (Op::Send, Some(_)) => Opcode::SendWithImmediate,
        (Op::Send, None) => Opcode::Send,
        (Op::FetchAdd, _) => Opcode::FetchAdd,
        (Op::CompareSwap, _) => Opcode::CompareSwap,
    }
}

/// Receives are replaced only once a batch is missing, so what is left then must still cover the sender's depth.
fn receive_depth(row: &RowPlan) -> u32 {
    row.receive_depth().max(2 * RECEIVE_BATCH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_receives_left_before_a_refill_cover_all_that_the_sender_may_have_in_flight() {
        for depth in 1..=256 {
            let mut row = RowPlan::example(Op::Send, Test::Bw, 8);
            row.tuning.depth = Some(depth);
            let posted = receive_depth(&row) / RECEIVE_BATCH * RECEIVE_BATCH;
            assert!(receive_depth(&row) - RECEIVE_BATCH >= depth && posted > RECEIVE_BATCH, "depth {depth}");
        }
    }
}
