//! Connecting all the links of a rank at once.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use anyhow::Result;

use super::{LinkPlan, Purpose};
use crate::failure::{Code, Failure, catch_panic, failure};
use crate::machine::pairing::PairMap;
use crate::measure::payload::Payload;
use crate::measure::stop::StopSignal;
use crate::plan::{PathOptions, Placement, Role, RowPlan};
use crate::session::candidates::Candidates;
use crate::session::endpoint::Endpoint;
use crate::spawn::no_thread;
use crate::transport::rdma::{RdmaAddress, RdmaQueues, RdmaTransport};
use crate::transport::{Connected, Granted, Peer, Transport};
use crate::verbs::path::{self, Offer};

/// A rank whose NIC is open, and whose peers are not yet known.
pub struct Opened(Candidates);

/// This rank's end of a link.
pub struct Link {
    pub purpose: Purpose,
    pub role: Role,
    pub row: RowPlan,
    pub needs_flush: bool,
    pub payload: Payload,
    pub queues: RdmaQueues,
    pub granted: Granted,
}

/// The way from the thread that connects a link to its peer.
struct Relay<'a> {
    told: Sender<RdmaAddress>,
    heard: Receiver<RdmaAddress>,
    stop: &'a StopSignal,
}

impl Peer<RdmaAddress> for Relay<'_> {
    fn tell(&self, address: RdmaAddress) -> Result<()> {
        self.told.send(address).map_err(|_| ended())
    }

    fn hear(&self) -> Result<RdmaAddress> {
        self.heard.recv().map_err(|_| ended())
    }

    fn check(&self) -> Result<()> {
        self.stop.check()
    }
}

pub fn ended() -> anyhow::Error {
    failure!(PeerLost, "its job was ended")
}

impl Opened {
    pub fn new(placement: &Placement, options: PathOptions, pairs: &PairMap) -> Result<Self> {
        Candidates::new(placement, options, pairs).map(Self)
    }

    /// Its port, and that port's partition keys.
    pub fn offer(&self) -> Result<(Offer, Vec<u16>)> {
        let port = &self.0.offer.ports[0];
        let device = self.0.probe.device(&port.nic).and_then(|device| device.as_ref().ok());
        let keys = device.map(|device| device.partitions(port.number)).transpose()?.unwrap_or_default();
        Ok((self.0.offer.clone(), keys.into_iter().filter(|key| key << 1 != 0).collect()))
    }

    /// `exchange` trades this end's address of each link for its peer's. rdma_cm waits for the peer, so each link has a thread.
    pub fn connect(
        self,
        plans: Vec<LinkPlan>,
        stop: &StopSignal,
        exchange: impl FnOnce(Vec<RdmaAddress>) -> Result<Vec<RdmaAddress>>,
    ) -> Result<(Endpoint, Vec<Link>)> {
        let (endpoint, transports) = self.transports(&plans)?;
        let lay_out = |(plan, transport): (&LinkPlan, &RdmaTransport)| {
            let guarantees = transport.guarantees();
            let row = RowPlan { seed: plan.seed, ..plan.sweep.only_row(&guarantees.abilities) };
            let row = row.probe_row().unwrap_or(row);
            row.check().and_then(|()| guarantees.check(&row))?;
            Ok((row, Payload::new(&transport.registrar.allocator, &row, plan.role())?))
        };
        let laid_out = plans.iter().zip(&transports).map(lay_out).collect::<Result<Vec<_>>>()?;
        let connected = thread::scope(|scope| {
            let (mut threads, mut tellers, mut hearers) = (Vec::new(), Vec::new(), Vec::new());
            for (transport, (row, payload)) in transports.iter().zip(&laid_out) {
                let ((told, teller), (hearer, heard)) = (mpsc::channel(), mpsc::channel());
                let connect =
                    move || catch_panic(|| transport.connect(row, &payload.buffer, &Relay { told, heard, stop }));
                threads.push(thread::Builder::new().spawn_scoped(scope, connect).map_err(no_thread)?);
                tellers.push(teller);
                hearers.push(hearer);
            }
            let own = tellers.iter().map(|teller| teller.recv().map_err(|_| ended())).collect::<Result<_>>();
            for (hearer, address) in hearers.into_iter().zip(own.and_then(exchange).unwrap_or_default()) {
                let _ = hearer.send(address);
            }
            let outcomes = threads.into_iter().map(|thread| thread.join().expect("a panic has become an error"));
            let (mut connected, mut errors) = (Vec::new(), Vec::new());
            outcomes.for_each(|outcome| outcome.map_or_else(|error| errors.push(error), |link| connected.push(link)));
            // The link that failed has ended the others.
            errors.into_iter().min_by_key(|error| Failure::of(error).code == Code::PeerLost).map_or(Ok(connected), Err)
        })?;
        let parts = plans.into_iter().zip(transports).zip(laid_out).zip(connected);
        let links = parts.map(|(((plan, transport), (row, payload)), Connected { mut queues, granted })| Link {
            role: plan.role(),
            purpose: plan.purpose,
            row,
            needs_flush: transport.guarantees().needs_flush,
            payload,
            queues: queues.remove(0),
            granted,
        });
        Ok((endpoint, links.collect()))
    }

    /// One for each link. They share a protection domain.
    fn transports(self, plans: &[LinkPlan]) -> Result<(Endpoint, Vec<RdmaTransport>)> {
        let Candidates { offer, options, placement, .. } = &self.0;
        let choose = |plan: &LinkPlan| match plan.role() {
            Role::Client => path::choose(offer, &plan.peer.offer, options),
            Role::Server => path::choose(&plan.peer.offer, offer, options),
        };
        let paths = plans.iter().map(choose).collect::<Result<Vec<_>>>()?;
        let (pkey_index, is_on_device) = (placement.pkey_index, placement.kind() != backends::Kind::Host);
        let probes = plans.iter().any(|plan| plan.posts && plan.purpose == Purpose::Probe);
        let mut endpoint = Endpoint::new(self.0, paths.first(), plans[0].role(), 1 + u32::from(probes), &[])?;
        let registrar = endpoint.open_rdma(paths[0].clone())?.registrar;
        let mut transports = Vec::new();
        for (plan, path) in plans.iter().zip(paths) {
            let is_barrier = plan.purpose == Purpose::Barrier;
            let registrar = if is_barrier { registrar.for_host_memory()? } else { registrar.clone() };
            let mut transport = RdmaTransport::new(registrar, path, plan.role(), endpoint.options.clone(), pkey_index)?;
            transport.peer_on_device = is_on_device && !is_barrier;
            endpoint.warnings.extend(transport.join_partition(None, &plan.peer.pkeys)?);
            transports.push(transport);
        }
        endpoint.warnings.dedup();
        Ok((endpoint, transports))
    }
}
