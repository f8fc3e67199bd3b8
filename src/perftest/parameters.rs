//! The block of parameters that perftest 6.28 and later compare. Neither end adopts the other's.

use std::io;

use anyhow::Result;

use super::invocation::{DEFAULT_SECONDS, Invocation};
use super::wire::Source;
use crate::failure::fail;
use crate::plan::{Op, QpType, Test};

/// A build without mlx5dv leaves the last 8 bytes out.
pub const LENGTH: usize = 320;
const SHORT_LENGTH: usize = 312;
/// Inside a raw `ibv_device_attr`, in the host's byte order.
const MAX_QP_RD_ATOM: usize = 224;

/// A field's name, offset and width, and this invocation's value. They are big-endian.
fn fields(invocation: &Invocation) -> [(&'static str, usize, usize, u64); 17] {
    let flags = &invocation.flags;
    let bandwidth = invocation.program.test == Test::Bw;
    let verb = invocation.program.conventions().verb + u64::from(flags.write_with_imm);
    let connection = match invocation.abilities.qp_type {
        QpType::Rc => 0,
        QpType::Uc => 1,
        QpType::Ud => 2,
        QpType::Srd => 6,
    };
    [
        ("-a and --run_infinitely", 0, 4, if flags.run_infinitely { 2 } else { flags.all.into() }),
        ("-c", 4, 4, connection),
        ("the operation", 8, 4, verb),
        ("the test", 12, 4, bandwidth.into()),
        ("-A", 16, 4, (invocation.program.op == Op::FetchAdd).into()),
        ("-D or -n", 20, 4, invocation.iters.is_none().into()),
        ("--report_gbits", 24, 4, (!flags.report_gbits).into()),
        ("-s", 32, 8, invocation.announced_size),
        ("-n", 40, 8, invocation.iters.unwrap_or(0).into()),
        ("--aes_xts", 48, 4, 0),
        ("-q", 52, 4, flags.qp.into()),
        ("-D", 56, 4, flags.duration.unwrap_or(DEFAULT_SECONDS).into()),
        ("-R", 60, 4, flags.rdma_cm.into()),
        ("--write_with_imm", 64, 4, flags.write_with_imm.into()),
        ("--no_enhanced_reorder", 68, 4, 0),
        ("--sig_offload", 72, 4, 0),
        ("--data_validation", 76, 4, 0),
    ]
}

pub fn encode(invocation: &Invocation, reads_served: u8, length: usize) -> Vec<u8> {
    let mut block = vec![0; length];
    for (_, at, width, value) in fields(invocation) {
        block[at..at + width].copy_from_slice(&value.to_be_bytes()[8 - width..]);
    }
    block[MAX_QP_RD_ATOM..][..4].copy_from_slice(&i32::from(reads_served).to_ne_bytes());
    block
}

/// A client's block, of either length. It was written at once, so the rest is there or is not coming.
pub fn read_either(from: &mut dyn Source) -> io::Result<Vec<u8>> {
    let mut block = vec![0; SHORT_LENGTH];
    from.read_exact(&mut block)?;
    from.hurry();
    let mut rest = [0; LENGTH - SHORT_LENGTH];
    block.extend(from.read_exact(&mut rest).map_or(&[][..], |()| &rest));
    Ok(block)
}

/// `version` is perftest's, or `None` for this product.
pub fn compare(invocation: &Invocation, theirs: &[u8], version: Option<u32>) -> Result<()> {
    // In 6.28 the last field is padding, which may hold anything; and this product converts its peer's unit.
    let counts = |name| !matches!((name, version), ("--data_validation", Some(..=628)) | ("--report_gbits", None));
    for (name, at, width, ours) in fields(invocation).into_iter().filter(|field| counts(field.0)) {
        let theirs = theirs[at..at + width].iter().fold(0, |value, byte| value << 8 | u64::from(*byte));
        if theirs != ours {
            fail!(
                Unsupported,
                "the two ends differ in {name} ({ours} here, {theirs} there); give both the same program and flags"
            );
        }
    }
    Ok(())
}
