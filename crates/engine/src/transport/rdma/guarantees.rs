//! What two ports guarantee over a type of queue pair.

use plan::{Abilities, Op, QpType, Role};
use verbs::PortAttributes;
use verbs::path::Path;

use crate::transport::Guarantees;

/// `peer_on_device`: the peer's buffers are in device memory.
pub fn of(path: &Path, qp_type: QpType, peer_on_device: bool) -> Guarantees {
    let ports = [&path.client.port, &path.server.port];
    let iwarp = path.client.port.iwarp;
    // A driver that does not fill a limit in leaves it 0.
    let narrowest = |limit: fn(&PortAttributes) -> u32| {
        let port = ports.into_iter().filter(|port| limit(port) > 0).min_by_key(|port| limit(port))?;
        Some((u64::from(limit(port)), port.label()))
    };
    let abilities = Abilities {
        qp_type,
        lacks: lacks(path, qp_type),
        max_send: match qp_type {
            QpType::Rc | QpType::Uc => None,
            QpType::Ud => Some(path.mtu.into()),
            QpType::Srd => narrowest(|port| port.max_message).map(|(most, _)| most),
        },
        signals_all: path.client.port.efa.is_some(),
        lacks_immediate: iwarp,
        mtu: Some(path.mtu.into()),
    };
    let reads = qp_type.offers(Op::Read) && abilities.why_not(Op::Read).is_none();
    Guarantees {
        name: if iwarp { "iWARP" } else { qp_type.name() },
        abilities,
        ordered: !qp_type.is_datagram(),
        // A completion does not prove that an accelerator sees the data, nor on iWARP that it has arrived at all.
        needs_flush: reads && (peer_on_device || iwarp),
        max_message: narrowest(|port| port.efa.map_or(port.max_message, |efa| efa.max_rdma)),
        one_sided: true,
        work_requests: true,
    }
}

fn lacks(path: &Path, qp_type: QpType) -> Vec<(Op, String)> {
    let without = |has: fn(&PortAttributes) -> bool| {
        let role = [Role::Client, Role::Server].into_iter().find(|role| !has(&path.side(*role).port))?;
        Some(format!("the {role}'s {}", path.side(role).port.nic))
    };
    let no_reads = match qp_type {
        QpType::Srd => without(|port| port.efa.is_some_and(|efa| efa.reads)),
        _ => (path.reads_in_flight(Role::Client) == 0).then(|| "one of these NICs".into()),
    };
    let no_writes = without(|port| port.efa.is_none_or(|efa| efa.writes)).map(|nic| {
        format!("{nic} cannot do RDMA writes, which EFA has from rdma-core 46, driver 2.4 and the cards of p5 on")
    });
    let no_atomics = without(|port| port.atomics).or(no_reads.clone()).map(|nic| format!("{nic} has no atomics"));
    let reasons = [
        (Op::Write, no_writes),
        (Op::Read, no_reads.map(|nic| format!("{nic} cannot do RDMA reads"))),
        (Op::FetchAdd, no_atomics.clone()),
        (Op::CompareSwap, no_atomics),
    ];
    reasons.into_iter().filter_map(|(op, reason)| Some((op, reason?))).collect()
}
