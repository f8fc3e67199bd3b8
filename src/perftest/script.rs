//! The order of perftest's steps around the traffic, which differs from one program to the next.

use std::net::IpAddr;

use anyhow::Result;

use super::handshake::Handshake;
use super::invocation::Invocation;
use super::keys::Key;
use super::printer::Printer;
use super::row::{Measured, Rates};
use super::text;
use super::traffic::Traffic;
use super::wire::{Meanwhile, Wire};
use crate::failure::fail;
use crate::measure::payload::Payload;
use crate::plan::{Connect, Role, RowPlan, Test};
use crate::protocol::wire;
use crate::transport::Transport;
use crate::transport::rdma::{RdmaQueues, RdmaTransport, RemoteArea, RemoteBuffers, RemoteQueuePairs};
use crate::verbs::{Connection, MrKeys, QpAttrs, RemoteAddr};

struct Script<'a> {
    invocation: &'a Invocation,
    wire: &'a Wire,
    keys: Vec<Key>,
    /// The peer takes this end's messages in with receives.
    two_sided: bool,
}

pub fn run(
    invocation: &Invocation,
    Handshake { wire, endpoint, transport, page, seed }: Handshake,
    printer: &mut Printer,
) -> Result<()> {
    // The queues are made once, with room for the largest size.
    let room = RowPlan {
        size: invocation.largest().max(page),
        seed: seed.unwrap_or(0),
        ..invocation.row(invocation.largest())
    };
    transport.guarantees().check(&invocation.row(invocation.largest()))?;
    let mut payload = Payload::new(&endpoint.allocator, &room, invocation.role)?;
    payload.arm_for(&invocation.sizes);
    let mut connection = transport.create_queue_pairs(&room, &payload.buffer)?;
    let two_sided = room.receives(Role::Server);
    let script =
        Script { invocation, wire: &wire, keys: keys(invocation, &transport, &connection, &payload), two_sided };
    let (theirs, attrs) = script.connect(&transport, &mut connection)?;
    let settings = text::settings(invocation, &endpoint, &transport, &attrs, &connection, seed.is_some());
    printer.header(settings, &text::allocation(&endpoint, &payload), [&script.keys, &theirs])?;

    let areas = theirs.iter().map(|key| RemoteArea { keys: MrKeys::whole(key.place), start: 0 }).collect();
    let target = seed.map(|_| script.swap_targets(&connection, &payload)).transpose()?.flatten();
    let queues = RdmaQueues::new(connection, &room, payload.layout, &RemoteBuffers { areas, target })?;
    script.after_connecting()?;
    script.measure(
        &mut Traffic::new(invocation, &wire, &endpoint, transport.guarantees(), queues, payload, seed.is_some()),
        printer,
    )?;
    wire.linger();
    Ok(())
}

fn keys(invocation: &Invocation, transport: &RdmaTransport, connection: &Connection, payload: &Payload) -> Vec<Key> {
    let side = transport.near();
    let op = invocation.program.op;
    let key = |(queue, id)| Key {
        lid: side.port.lid,
        reads: if op.needs().responder_resource { side.port.reads_served.into() } else { 1 },
        queue: id,
        place: connection.payload.remote.locate(payload.layout.exposed_area(op, queue)),
        gid: transport.path.global.then_some(side.address.gid),
    };
    connection.ids().into_iter().enumerate().map(key).collect()
}

impl Script<'_> {
    fn swap_key(&self, key: &Key, meanwhile: Meanwhile) -> Result<Key> {
        self.wire.swap("key message", &key.encode(), meanwhile, |from| Key::read(from))
    }

    fn swap_all_keys(&self) -> Result<Vec<Key>> {
        self.keys.iter().map(|key| self.swap_key(key, &mut || Ok(()))).collect()
    }

    fn barrier(&self, meanwhile: Meanwhile) -> Result<()> {
        self.swap_key(&self.keys[0], meanwhile).map(drop)
    }

    fn connect(&self, transport: &RdmaTransport, connection: &mut Connection) -> Result<(Vec<Key>, QpAttrs)> {
        if self.invocation.program.test == Test::Lat && self.invocation.program.op.needs().addresses_peer {
            self.barrier(&mut || Ok(()))?;
        }
        let theirs = self.swap_all_keys()?;
        let far = &theirs[0];
        let near = transport.near();
        let attrs = QpAttrs {
            remote_lid: far.lid,
            global: transport.attrs.global.zip(far.gid).map(|((index, _), gid)| (index, gid)),
            reads_initiated: far.reads.min(near.port.reads_initiated.into()) as u8,
            reads_served: self.keys[0].reads as u8,
            ..transport.attrs_for(&self.invocation.row(self.invocation.largest()))
        };
        if attrs.global.is_none() && (far.lid == 0 || near.port.lid == 0) {
            fail!(NoPath, "one end is on InfiniBand and the other on Ethernet; choose devices of one kind with -d");
        }
        let queues = theirs.iter().map(|key| key.queue).collect();
        let negotiated = transport.connect_queue_pairs(connection, &attrs, &crate::interrupt::check, |rendezvous| {
            if transport.path.connect == Connect::Direct {
                return Ok(RemoteQueuePairs { queues, ip: None, rendezvous: None });
            }
            let own = (near.address.ip, rendezvous.map(wire::Rendezvous::from));
            let (ip, rendezvous): (Option<IpAddr>, _) =
                self.wire.exchange_ext("rdma_cm address", &own, &mut || Ok(()))?;
            Ok(RemoteQueuePairs { queues, ip, rendezvous: rendezvous.map(Into::into) })
        })?;
        Ok((theirs, QpAttrs { mtu: negotiated.mtu.unwrap_or(attrs.mtu), ..attrs }))
    }

    /// Between two of this product: a byte of the peer's target to flush it by.
    fn swap_targets(&self, connection: &Connection, payload: &Payload) -> Result<Option<RemoteAddr>> {
        let own =
            payload.layout.target.map(|target| connection.payload.remote.locate(target)).map(wire::RemoteAddr::from);
        Ok(self.wire.exchange_ext("target", &own, &mut || Ok(()))?.map(Into::into))
    }

    /// Every program has one barrier and one more round of keys here, in one order or the other.
    fn after_connecting(&self) -> Result<()> {
        let nothing = &mut || Ok(());
        match self.invocation.program.op.needs().addresses_peer {
            false => self.barrier(nothing).and_then(|()| self.swap_all_keys().map(drop)),
            true => self.swap_all_keys().and_then(|_| self.barrier(nothing)),
        }
    }

    fn measure(&self, traffic: &mut Traffic, printer: &mut Printer) -> Result<()> {
        let invocation = self.invocation;
        let flags = &self.invocation.flags;
        if flags.run_infinitely {
            traffic.begin(invocation.largest())?;
            self.two_sided.then(|| self.barrier(&mut || Ok(()))).transpose()?;
            loop {
                let measured = traffic.run(&|| Ok(()))?;
                self.with_peers(measured, traffic)?.iter().try_for_each(|row| printer.row(row))?;
            }
        }
        let bandwidth = invocation.program.test == Test::Bw;
        let in_step = self.two_sided || flags.bidirectional;
        let mut last = None;
        for &size in &invocation.sizes {
            traffic.begin(size)?;
            let measured = self.start(traffic, in_step)?;
            let barrier_first = invocation.program.op.needs().addresses_peer;
            let barrier_after = bandwidth && in_step && flags.all;
            if barrier_after && barrier_first {
                self.barrier(&mut || traffic.keep_up())?;
            }
            let measured = self.with_peers(measured, traffic)?;
            if barrier_after && !barrier_first {
                self.barrier(&mut || traffic.keep_up())?;
            }
            measured.iter().try_for_each(|row| printer.row(row))?;
            last = measured;
        }
        if bandwidth && !in_step {
            // The server of a one-sided test measures nothing, and prints the client's last row.
            self.barrier(&mut || traffic.await_client())?;
            let own = if let Some(Measured::Bandwidth { own, .. }) = last { own } else { Rates::default() };
            let clients = self.swap_rates(&own, &mut || Ok(()))?;
            if invocation.role == Role::Server {
                printer.row(&Measured::Bandwidth { own: clients, peer: None })?;
            }
        }
        if !bandwidth && !invocation.program.conventions().barrier_ends_latency {
            return Ok(());
        }
        let is_idle = !bandwidth && !invocation.row(1).is_ping_pong();
        self.barrier(&mut || if is_idle { traffic.await_client() } else { traffic.keep_up() })
    }

    /// Adds the other direction of `-b`, unless this end has counted that itself.
    fn with_peers(&self, measured: Option<Measured>, traffic: &mut Traffic) -> Result<Option<Measured>> {
        match measured {
            Some(Measured::Bandwidth { own, peer: None }) if self.invocation.flags.bidirectional => {
                Ok(Some(Measured::Bandwidth { own, peer: Some(self.swap_rates(&own, &mut || traffic.keep_up())?) }))
            }
            whole => Ok(whole),
        }
    }

    /// Runs one size, after a barrier if the ends go `in_step`. The server's half of it starts the client.
    fn start(&self, traffic: &mut Traffic, in_step: bool) -> Result<Option<Measured>> {
        if in_step && self.invocation.role == Role::Server {
            let wire = self.wire;
            let key = self.keys[0].encode();
            wire.read("key message", |from| Key::read(from))?;
            return traffic.run(&|| wire.write("key message", &key));
        }
        in_step.then(|| self.barrier(&mut || Ok(()))).transpose()?;
        traffic.run(&|| Ok(()))
    }

    /// Five steps of 8 bytes. The figures are in the sender's unit.
    fn swap_rates(&self, own: &Rates, meanwhile: Meanwhile) -> Result<Rates> {
        let size = u64::from_be_bytes(self.wire.swap_bytes("report", own.size.to_be_bytes(), meanwhile)?);
        let swap =
            |value: u64| self.wire.swap_bytes("report", value.to_be_bytes(), &mut || Ok(())).map(u64::from_be_bytes);
        let iterations = swap(own.iterations)?;
        let [peak, average, mpps] =
            [swap(own.peak.to_bits())?, swap(own.average.to_bits())?, swap(own.mpps.to_bits())?].map(f64::from_bits);
        let theirs = Rates { size, iterations, peak, average, mpps };
        // An idle perftest server sends whatever its stack holds.
        if self.invocation.role == Role::Client && !self.invocation.flags.bidirectional {
            return Ok(theirs);
        }
        // A server that takes no part serves any size that fits its buffer.
        let fits = if self.invocation.flags.bidirectional { size == own.size } else { size > 0 };
        if !fits || ![peak, average, mpps].iter().all(|figure| figure.is_finite() && *figure >= 0.0) {
            fail!(Protocol, "the peer's report is not of this test; give both ends the same -s, -a and -b");
        }
        Ok(theirs.in_unit(self.invocation.flags.report_gbits))
    }
}
