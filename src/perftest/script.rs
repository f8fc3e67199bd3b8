//! The order of perftest's steps around the traffic, which differs from one program to the next.

use std::net::IpAddr;

use anyhow::Result;

use super::job::Job;
use super::keys::Key;
use super::meeting::Meeting;
use super::printer::Printer;
use super::row::{Measured, Rates};
use super::traffic::Traffic;
use super::wire::{Meanwhile, Wire};
use crate::failure::fail;
use crate::measure::payload::Payload;
use crate::measure::verbs_queues::{Area, Far, VerbsQueues};
use crate::peer::link;
use crate::peer::site::{Rdma, Site};
use crate::plan::{Connect, Op, Role, RowPlan, Test};
use crate::verbs::{Attempt, Connection, Keys, Place, Rendezvous, Wiring};

struct Script<'a> {
    job: &'a Job,
    wire: &'a Wire,
    keys: Vec<Key>,
    /// The peer takes this end's messages in with receives.
    two_sided: bool,
}

pub fn run(job: &Job, Meeting { wire, site, page, seed }: Meeting, printer: &mut Printer) -> Result<()> {
    let rdma = site.rdma.as_ref().expect("perftest has no other transport");
    // The queues are made once, with room for the largest size.
    let room = RowPlan { size: job.largest().max(page), seed: seed.unwrap_or(0), ..job.row(job.largest()) };
    let mut payload = Payload::new(&site.arena, &room, job.role)?;
    payload.arm_for(&job.sizes);
    let mut connection = link::prepare(&site, rdma, &room, &payload)?;
    let two_sided = room.receives(Role::Server);
    let script = Script { job, wire: &wire, keys: keys(job, rdma, &connection, &payload), two_sided };
    let (theirs, wiring) = script.connect(&site, rdma, &mut connection)?;
    printer.header(&site, &wiring, &payload, &connection, seed.is_some(), [&script.keys, &theirs])?;

    let areas = theirs.iter().map(|key| Area { keys: Keys::whole(key.place), start: 0 }).collect();
    let far =
        Far { areas, flush: seed.map(|_| script.swap_targets(&site, &connection, &payload)).transpose()?.flatten() };
    let lanes = VerbsQueues::new(connection, &room, payload.layout, &far)?;
    script.after_connecting()?;
    script.measure(&mut Traffic::new(job, &wire, &site, lanes, payload, seed.is_some()), printer)?;
    wire.linger();
    Ok(())
}

fn keys(job: &Job, rdma: &Rdma, connection: &Connection, payload: &Payload) -> Vec<Key> {
    let (side, layout, reads) = (rdma.path.side(job.role), &payload.layout, job.program.op == Op::Read);
    let half = if reads { layout.source } else { layout.target }.unwrap_or(0);
    let key = |(queue, id)| Key {
        lid: side.port.lid,
        reads: if reads { side.port.reads_served.into() } else { 1 },
        queue: id,
        place: connection.payload.remote.place(half + layout.area(queue)),
        gid: rdma.path.global.then_some(side.address.gid),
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

    fn connect(&self, site: &Site, rdma: &Rdma, connection: &mut Connection) -> Result<(Vec<Key>, Wiring)> {
        if self.job.program.test == Test::Lat && self.job.program.op != Op::Send {
            self.barrier(&mut || Ok(()))?;
        }
        let theirs = self.swap_all_keys()?;
        let (far, near) = (&theirs[0], rdma.path.side(site.role));
        let wiring = Wiring {
            remote_lid: far.lid,
            global: rdma.wiring.global.zip(far.gid).map(|((index, _), gid)| (index, gid)),
            reads_initiated: far.reads.min(near.port.reads_initiated.into()) as u8,
            reads_served: self.keys[0].reads as u8,
            ..rdma.wiring.clone()
        };
        if wiring.global.is_none() && (far.lid == 0 || near.port.lid == 0) {
            fail!(NoPath, "one end is on InfiniBand and the other on Ethernet; choose devices of one kind with -d");
        }
        if rdma.path.connect == Connect::Direct {
            connection.connect(&wiring, &theirs.iter().map(|key| key.queue).collect::<Vec<_>>())?;
            return Ok((theirs, wiring));
        }
        let attempt = Attempt { near, wiring: &wiring, timeout: site.fabric.timeout, check: &crate::interrupt::check };
        let own = (site.role == Role::Server).then(|| connection.listen(&attempt)).transpose()?;
        let (ip, theirs_listens): (Option<IpAddr>, Option<Rendezvous>) =
            self.wire.confide("rdma_cm address", &(near.address.ip, own), &mut || Ok(()))?;
        let chosen = match (own, theirs_listens) {
            (Some(own), _) => connection.accept(&attempt, own)?,
            (None, Some(rendezvous)) => connection.dial(&attempt, ip, rendezvous)?,
            (None, None) => fail!(Protocol, "the server does not listen for rdma_cm"),
        };
        Ok((theirs, Wiring { mtu: chosen.mtu.unwrap_or(wiring.mtu), ..wiring }))
    }

    /// Between two of this product: a byte of the peer's target to flush it by, if that is device memory.
    fn swap_targets(&self, site: &Site, connection: &Connection, payload: &Payload) -> Result<Option<Place>> {
        let own = payload.layout.target.map(|target| connection.payload.remote.place(target));
        Ok(self.wire.confide("target", &own, &mut || Ok(()))?.filter(|_| site.flushes_peer()))
    }

    /// Every program has one barrier and one more round of keys here, in one order or the other.
    fn after_connecting(&self) -> Result<()> {
        let nothing = &mut || Ok(());
        match self.job.program.op {
            Op::Send => self.barrier(nothing).and_then(|()| self.swap_all_keys().map(drop)),
            _ => self.swap_all_keys().and_then(|_| self.barrier(nothing)),
        }
    }

    fn measure(&self, traffic: &mut Traffic, printer: &mut Printer) -> Result<()> {
        let (job, flags) = (self.job, &self.job.flags);
        if flags.run_infinitely {
            traffic.begin(job.largest())?;
            self.two_sided.then(|| self.barrier(&mut || Ok(()))).transpose()?;
            loop {
                let measured = traffic.run(&|| Ok(()))?;
                self.with_peers(measured, traffic)?.iter().try_for_each(|row| printer.row(row))?;
            }
        }
        let bandwidth = job.program.test == Test::Bw;
        let in_step = self.two_sided || flags.bidirectional;
        let mut last = None;
        for &size in &job.sizes {
            traffic.begin(size)?;
            let measured = self.start(traffic, in_step)?;
            let barrier_first = job.program.op != Op::Send;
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
            if job.role == Role::Server {
                printer.row(&Measured::Bandwidth { own: clients, peer: None })?;
            }
        }
        match (bandwidth, job.program.op) {
            (false, Op::Write) => Ok(()),
            (false, Op::Read) => self.barrier(&mut || traffic.await_client()),
            _ => self.barrier(&mut || traffic.keep_up()),
        }
    }

    /// Adds the other direction of `-b`, unless this end has counted that itself.
    fn with_peers(&self, measured: Option<Measured>, traffic: &mut Traffic) -> Result<Option<Measured>> {
        match measured {
            Some(Measured::Bandwidth { own, peer: None }) if self.job.flags.bidirectional => {
                Ok(Some(Measured::Bandwidth { own, peer: Some(self.swap_rates(&own, &mut || traffic.keep_up())?) }))
            }
            whole => Ok(whole),
        }
    }

    /// Runs one size, after a barrier if the ends go `in_step`. The server's half of it starts the client.
    fn start(&self, traffic: &mut Traffic, in_step: bool) -> Result<Option<Measured>> {
        if in_step && self.job.role == Role::Server {
            let (wire, key) = (self.wire, self.keys[0].encode());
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
        if self.job.role == Role::Client && !self.job.flags.bidirectional {
            return Ok(theirs);
        }
        // A server that takes no part serves any size that fits its buffer.
        let fits = if self.job.flags.bidirectional { size == own.size } else { size > 0 };
        if !fits || ![peak, average, mpps].iter().all(|figure| figure.is_finite() && *figure >= 0.0) {
            fail!(Protocol, "the peer's report is not of this test; give both ends the same -s, -a and -b");
        }
        Ok(theirs.in_unit(self.job.flags.report_gbits))
    }
}
