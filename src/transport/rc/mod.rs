//! Reliable connections, over InfiniBand, RoCE or iWARP.

mod queues;

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use backends::Buffer;

use super::{Connected, Granted, Guarantees, Peer, Transport};
use crate::failure::{fail, failure};
use crate::memory::Registrar;
use crate::plan::{Connect, Layout, Notify, PathOptions, Role, RowPlan};
use crate::verbs::path::{Path, PathEnd};
use crate::verbs::{CmAttempt, Connection, Device, MrKeys, Negotiated, QpAttrs, QueueId, Rendezvous};
pub use queues::{RcQueues, RemoteArea, RemoteBuffers};

pub struct RcTransport {
    pub registrar: Registrar,
    pub path: Path,
    pub attrs: QpAttrs,
    /// The partition that `--pkey-index` named.
    pub partition: Option<u16>,
    /// The peer's buffers are in device memory.
    pub peer_on_device: bool,
    role: Role,
    options: PathOptions,
}

/// One end's queue pairs and memory, as the other end addresses them.
pub struct RcAddress {
    pub queues: Vec<QueueId>,
    pub keys: MrKeys,
    /// Where a server listens for rdma_cm.
    pub rendezvous: Option<Rendezvous>,
}

/// What it takes to connect to the peer's queue pairs, directly or through rdma_cm.
pub struct RemoteQueuePairs {
    pub queues: Vec<QueueId>,
    pub ip: Option<IpAddr>,
    pub rendezvous: Option<Rendezvous>,
}

impl RcTransport {
    pub fn new(
        registrar: Registrar,
        path: Path,
        role: Role,
        options: PathOptions,
        pkey_index: Option<u16>,
    ) -> Result<Self> {
        let port = &path.side(role).port;
        let partition = |index: u16| -> Result<u16> {
            let keys = registrar.domain.device.partitions(port.number)?;
            let key = keys.get(usize::from(index)).copied().filter(|key| *key != 0);
            key.ok_or_else(|| failure!(NoPath, "{} has no partition key at --pkey-index {index}", port.label()))
        };
        Ok(Self {
            partition: pkey_index.map(partition).transpose()?,
            attrs: QpAttrs::new(&path, role, &options, pkey_index.unwrap_or(0)),
            registrar,
            path,
            peer_on_device: false,
            role,
            options,
        })
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.registrar.domain.device
    }

    /// This end of the path.
    pub fn near(&self) -> &PathEnd {
        self.path.side(self.role)
    }

    /// Looks the peer's partition up in this port's own table.
    pub fn join_partition(&mut self, wanted: u16) -> Result<()> {
        match (self.partition, self.device().partitions(self.attrs.port)?.iter().position(|key| *key == wanted)) {
            (Some(own), _) if own == wanted => {}
            (None, Some(index)) => self.attrs.pkey_index = index as u16,
            _ => fail!(
                NoPath,
                "the peer is in partition {wanted:#06x} and {} is not; check --pkey-index and the subnet manager",
                self.device().name
            ),
        }
        Ok(())
    }

    /// A write whose last byte is polled must land in order.
    pub fn relaxed_ordering(&self, row: &RowPlan) -> bool {
        self.options.relaxed_ordering && row.notify != Some(Notify::Poll)
    }

    /// This end's queue pairs for `row`, with `buffer` registered. They are not yet connected.
    pub fn create_queue_pairs(&self, row: &RowPlan, buffer: &Arc<dyn Buffer>) -> Result<Connection> {
        let payload = self.registrar.register(buffer, row.size, self.relaxed_ordering(row))?;
        let scratch = || {
            let host = self.registrar.for_host_memory()?;
            host.register(&host.allocator.allocate(1)?, 1, false)
        };
        let scratch = self.guarantees().needs_flush.then(scratch).transpose()?;
        let config = queues::config(row, self.role, buffer.host_pointer().is_some());
        Connection::new(&self.registrar.domain, config, payload, scratch)
    }

    /// `exchange` tells the peer where this end listens, if it does, and answers with the peer's queue pairs.
    /// `check` fails once the run is over.
    pub fn connect_queue_pairs(
        &self,
        connection: &mut Connection,
        attrs: &QpAttrs,
        check: &dyn Fn() -> Result<()>,
        exchange: impl FnOnce(Option<Rendezvous>) -> Result<RemoteQueuePairs>,
    ) -> Result<Negotiated> {
        let attempt = CmAttempt { near: self.near(), attrs, timeout: self.options.timeout, check };
        match (self.path.connect, self.role) {
            (Connect::Direct, _) => connection.connect(attrs, &exchange(None)?.queues).map(|()| Negotiated::default()),
            (Connect::Cm, Role::Server) => {
                let rendezvous = connection.listen(&attempt)?;
                exchange(Some(rendezvous))?;
                connection.accept(&attempt, rendezvous)
            }
            (Connect::Cm, Role::Client) => match exchange(None)? {
                RemoteQueuePairs { ip, rendezvous: Some(rendezvous), .. } => connection.dial(&attempt, ip, rendezvous),
                _ => fail!(Protocol, "the server does not listen for rdma_cm"),
            },
        }
    }
}

impl Transport for RcTransport {
    type Queues = RcQueues;
    type Address = RcAddress;

    fn guarantees(&self) -> Guarantees {
        let ports = [&self.path.client.port, &self.path.server.port];
        let narrowest = ports.into_iter().min_by_key(|port| port.max_message);
        let iwarp = self.near().port.iwarp;
        Guarantees {
            name: if iwarp { "iWARP" } else { "RC" },
            reliable: true,
            ordered: true,
            // A completion does not prove that an accelerator sees the data, nor on iWARP that it has arrived at all.
            needs_flush: self.peer_on_device || iwarp,
            max_message: narrowest.map(|port| (port.max_message.into(), port.label())),
            one_sided: true,
            work_requests: true,
            waits_for_receives: !iwarp,
            responder_resources: self.path.reads_in_flight(Role::Client) > 0,
        }
    }

    fn connect(
        &self,
        row: &RowPlan,
        buffer: &Arc<dyn Buffer>,
        peer: &dyn Peer<RcAddress>,
    ) -> Result<Connected<RcQueues>> {
        let mut connection = self.create_queue_pairs(row, buffer)?;
        let own = RcAddress { queues: connection.ids(), keys: connection.payload.remote.clone(), rendezvous: None };
        let mut peer_keys = None;
        let negotiated = self.connect_queue_pairs(&mut connection, &self.attrs, &|| peer.check(), |rendezvous| {
            peer.tell(RcAddress { rendezvous, ..own })?;
            let RcAddress { queues, keys, rendezvous } = peer.hear()?;
            peer_keys = Some(keys);
            Ok(RemoteQueuePairs { queues, ip: self.path.side(self.role.other()).address.ip, rendezvous })
        })?;
        let keys = peer_keys.expect("every way of connecting exchanges addresses");
        let theirs = Layout::new(row, self.role.other());
        let area = |queue| RemoteArea { keys: keys.clone(), start: theirs.exposed_area(row.op, queue) };
        let remote = RemoteBuffers {
            areas: (0..row.qps as usize).map(area).collect(),
            target: theirs.target.map(|target| keys.locate(target)),
        };
        let granted = Granted {
            inline: Some(connection.inline),
            relaxed_ordering: Some(self.relaxed_ordering(row)),
            reads_in_flight: row.op.needs().responder_resource.then_some(self.attrs.reads_initiated.into()),
            ack_timeout: (!self.near().port.iwarp).then(|| self.attrs.ack_timeout.duration()),
            negotiated,
        };
        Ok(Connected { queues: RcQueues::new(connection, row, Layout::new(row, self.role), &remote)?, granted })
    }
}
