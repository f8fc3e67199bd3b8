//! Connecting a row's queues. Each row has its own, so a size is measured alike alone and in a sweep.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, poll};

use super::channel::Channel;
use super::frame::Before;
use super::message::{Endpoint, Message, take};
use super::site::{Rdma, Site};
use crate::failure::{fail, failure};
use crate::measure::payload::Payload;
use crate::measure::tcp_queues::{self, TcpQueues};
use crate::measure::verbs_queues::{self, Area, Far, VerbsQueues};
use crate::plan::{Connect, Layout, Notify, Op, Role, RowPlan, Test};
use crate::verbs::{Attempt, Chosen, Connection, Rendezvous};

pub struct Linked {
    pub lanes: Vec<VerbsQueues>,
    pub inline: u32,
    pub chosen: Chosen,
}

/// A write that is watched for must land in order, last byte last.
pub fn relaxed_ordering(site: &Site, row: &RowPlan) -> bool {
    site.fabric.relaxed_ordering && row.notify != Some(Notify::Poll)
}

/// This end's queue pairs for `row`, with its payload registered, and not yet connected.
pub fn prepare(site: &Site, rdma: &Rdma, row: &RowPlan, payload: &Payload) -> Result<Connection> {
    if rdma.path.client.port.iwarp && row.test == Test::Bw && row.receives(Role::Server) {
        fail!(
            Unsupported,
            "iWARP ends a connection whose receiver falls behind, so it has no send bandwidth; use --op write"
        );
    }
    let registration = rdma.registrar.register(&payload.buffer, row.size, relaxed_ordering(site, row))?;
    let scratch = || {
        let host = rdma.host_registrar()?;
        host.register(&host.arena.allocate(1)?, 1, false)
    };
    let scratch = site.flushes_peer().then(scratch).transpose()?;
    Connection::new(&rdma.registrar.domain, verbs_queues::shape(row, site.role, payload), registration, scratch)
}

pub(super) fn over_verbs(
    site: &Site,
    rdma: &Rdma,
    channel: &Channel,
    row: &RowPlan,
    payload: &Payload,
) -> Result<Linked> {
    let (role, mut connection) = (site.role, prepare(site, rdma, row, payload)?);
    let check = || channel.watch().check();
    let attempt = Attempt { near: rdma.path.side(role), wiring: &rdma.wiring, timeout: channel.timeout, check: &check };
    let listens = rdma.path.connect == Connect::Cm && role == Role::Server;
    let rendezvous = listens.then(|| connection.listen(&attempt)).transpose()?;
    let own = Endpoint { queues: connection.ids(), keys: connection.payload.remote.clone(), rendezvous };
    let peer = take!(channel.exchange(Message::Queues(own))?, Message::Queues(peer) => peer);
    let chosen = match (rdma.path.connect, rendezvous, peer.rendezvous) {
        (Connect::Direct, ..) => connection.connect(&rdma.wiring, &peer.queues).map(|()| Chosen::default())?,
        (Connect::Cm, Some(own), _) => connection.accept(&attempt, own)?,
        (Connect::Cm, _, Some(theirs)) => connection.dial(&attempt, rdma.path.server.address.ip, theirs)?,
        _ => fail!(Protocol, "the server does not listen for rdma_cm"),
    };
    let theirs = Layout::new(row, role.other());
    let half = if row.op == Op::Read { theirs.source } else { theirs.target }.unwrap_or(0);
    let far = Far {
        areas: (0..row.qps as usize)
            .map(|queue| Area { keys: peer.keys.clone(), start: half + theirs.area(queue) })
            .collect(),
        flush: theirs.target.filter(|_| site.flushes_peer()).map(|target| peer.keys.place(target)),
    };
    let inline = connection.inline;
    Ok(Linked { lanes: VerbsQueues::new(connection, row, payload.layout, &far)?, inline, chosen })
}

pub(super) fn over_tcp(site: &Site, channel: &Channel, row: &RowPlan, payload: &Payload) -> Result<Vec<TcpQueues>> {
    let count = tcp_queues::sockets(row);
    let sockets =
        if site.role == Role::Server { accept_sockets(channel, count)? } else { dial_sockets(channel, count)? };
    TcpQueues::new(sockets, row, site.role, payload, &site.arena)
}

/// A data connection opens with the cookie that the control connection carried, and is answered with one byte.
fn accept_sockets(channel: &Channel, count: u32) -> Result<Vec<TcpStream>> {
    let mut address = channel.local;
    address.set_port(0);
    let (listener, cookie) = (TcpListener::bind(address)?, getrandom::u64()?);
    listener.set_nonblocking(true)?;
    channel.send(Message::Sockets(Rendezvous { port: listener.local_addr()?.port(), cookie }))?;
    let (mut sockets, mut deadline) = (Vec::new(), Instant::now() + channel.timeout);
    while sockets.len() < count as usize {
        channel.watch().check()?;
        if Instant::now() > deadline {
            fail!(
                Connect,
                "no data connection came to {}; open the firewall for ephemeral TCP ports",
                listener.local_addr()?
            );
        }
        let _ = poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], 50u8);
        let mut socket = match listener.accept() {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => continue,
            accepted => accepted?.0,
        };
        let (mut shown, soon) = ([0; 8], Instant::now() + (channel.timeout / 4).min(Duration::from_secs(1)));
        if (Before { socket: &socket, deadline: soon, interruptible: true }).read_exact(&mut shown).is_ok()
            && shown == cookie.to_be_bytes()
        {
            socket.write_all(&[0])?;
            sockets.push(socket);
            deadline = Instant::now() + channel.timeout;
        }
    }
    Ok(sockets)
}

fn dial_sockets(channel: &Channel, count: u32) -> Result<Vec<TcpStream>> {
    let Rendezvous { port, cookie } = take!(channel.receive()?, Message::Sockets(rendezvous) => rendezvous);
    let mut address: SocketAddr = channel.peer;
    address.set_port(port);
    let dial = || {
        let mut socket = TcpStream::connect_timeout(&address, channel.timeout)?;
        socket.write_all(&cookie.to_be_bytes())?;
        Before { socket: &socket, deadline: Instant::now() + channel.timeout, interruptible: true }
            .read_exact(&mut [0])?;
        Ok(socket)
    };
    let refused = |error: std::io::Error| match channel.watch().check() {
        Err(cause) => cause,
        Ok(()) => failure!(
            Connect,
            "cannot open a data connection to {address}: {error}; open the firewall for ephemeral TCP ports"
        ),
    };
    (0..count).map(|_| dial().map_err(refused)).collect()
}
