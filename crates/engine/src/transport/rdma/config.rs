//! The queue pairs that a row needs at one end, with the defaults that suit each provider.

use anyhow::Result;
use base::failure::fail;
use plan::{FlowSpec, Notify, Op, PathOptions, QpType, Role, Test};
use verbs::drivers::{Extension, InlineDefaults};
use verbs::{DIRECT_INLINE, Device, Inline, Opcode, Posting, QpConfig};

use super::queues::RECEIVE_BATCH;

pub fn config(row: &FlowSpec, role: Role, options: &PathOptions, device: &Device, is_host: bool) -> Result<QpConfig> {
    let is_idle = !row.initiates(role) && !row.receives(role);
    let posting = match options.posts_directly() && !is_idle {
        true => check_direct(device, row).map(|()| Posting::Direct)?,
        false if device.driver.needs_wr_api => Posting::Built,
        // On mlx5 the `ibv_wr_*` calls take fewer instructions, and more time.
        false => Posting::Chained,
    };
    let has_inline = row.op.needs().may_inline && row.initiates(role) && is_host;
    let lacks_inline = device.driver.inline.write_latency.is_none() && row.op.needs().addresses_peer;
    let inline = match row.tuning.inline {
        Some(1..) if has_inline && lacks_inline => fail!(Unsupported, "{} sends no write inline", device.name),
        _ if !has_inline || lacks_inline => Inline::Exactly(0),
        Some(bytes) => Inline::Exactly(bytes),
        None => Inline::UpTo(default_inline(row, &device.driver.inline, posting)),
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

fn check_direct(device: &Device, row: &FlowSpec) -> Result<()> {
    if device.driver.extension != Some(Extension::Mlx5dv) {
        fail!(Unsupported, "--post direct writes mlx5's work requests, and {} is no mlx5; leave it out", device.name);
    }
    if row.tuning.inline.is_some_and(|bytes| bytes > DIRECT_INLINE) {
        fail!(Unsupported, "--post direct sends at most {DIRECT_INLINE} bytes inline; lower --inline");
    }
    Ok(())
}

fn default_inline(row: &FlowSpec, defaults: &InlineDefaults, posting: Posting) -> u32 {
    match row.test {
        _ if posting == Posting::Direct => DIRECT_INLINE,
        Test::Bw | Test::Transfer if row.qp_type == QpType::Ud => 0,
        Test::Bw | Test::Transfer => defaults.bandwidth,
        _ if row.qp_type == QpType::Ud => defaults.datagram_latency,
        _ if row.op.needs().addresses_peer => defaults.write_latency.unwrap_or(0),
        _ => defaults.send_latency,
    }
}

fn opcode(row: &FlowSpec) -> Opcode {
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
fn receive_depth(row: &FlowSpec) -> u32 {
    row.receive_depth().max(2 * RECEIVE_BATCH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_receives_left_before_a_refill_cover_all_that_the_sender_may_have_in_flight() {
        for depth in 1..=256 {
            let mut row = FlowSpec::example(Op::Send, Test::Bw, 8);
            row.tuning.depth = Some(depth);
            let posted = receive_depth(&row) / RECEIVE_BATCH * RECEIVE_BATCH;
            assert!(receive_depth(&row) - RECEIVE_BATCH >= depth && posted > RECEIVE_BATCH, "depth {depth}");
        }
    }

    #[test]
    fn each_driver_has_its_own_inline_sizes() {
        let sizes = |vendor_id| {
            [(Op::Write, Test::Bw), (Op::Write, Test::Lat), (Op::Send, Test::Lat)].map(|(op, test)| {
                let defaults = &verbs::drivers::Driver::by_vendor_id(vendor_id).inline;
                default_inline(&FlowSpec::example(op, test, 8), defaults, Posting::Chained)
            })
        };
        assert_eq!([0x02c9, 0x1d0f, 0x14e4].map(sizes), [[28, 220, 236], [0, 0, 32], [0, 220, 236]]);
    }
}
