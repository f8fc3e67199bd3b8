//! The TCP baseline. Device memory is staged through pinned host memory.

mod queues;

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use backends::Buffer;
use base::failure::{fail, failure};
use base::net::{self, Deadline};
use plan::{Abilities, FlowSpec, Role};
use verbs::Rendezvous;

use super::{Address, Connect, Connected, Granted, Guarantees, Transport};
use crate::measure::cpu_poster::CpuPoster;
use crate::measure::stop::StopSignal;
use crate::memory::Allocator;
use queues::TcpQueues;

const FIREWALL: &str = "open the firewall for ephemeral TCP ports";

pub struct TcpTransport {
    pub role: Role,
    pub allocator: Allocator,
    /// The server's end of the control connection. Data connections go to the same IP address.
    pub server: SocketAddr,
    pub timeout: Duration,
}

impl Transport for TcpTransport {
    fn guarantees(&self) -> Guarantees {
        Guarantees {
            name: "TCP",
            abilities: Abilities::default(),
            ordered: true,
            needs_flush: false,
            max_message: None,
            one_sided: false,
            work_requests: false,
        }
    }

    fn waits_for_peer(&self) -> bool {
        true
    }

    fn prepare(self: Arc<Self>, row: &FlowSpec, buffer: &Arc<dyn Buffer>) -> Result<(Address, Connect)> {
        let (row, buffer, cookie) = (*row, buffer.clone(), getrandom::u64()?);
        let listener = (self.role == Role::Server).then(|| TcpListener::bind(self.server_at(0))).transpose()?;
        let port = listener.as_ref().map(TcpListener::local_addr).transpose()?.map(|address| address.port());
        let connect = move |peer: Address, stop: &StopSignal| {
            let count = queues::sockets(&row);
            let sockets = match (listener, peer.rendezvous) {
                (Some(listener), _) => self.accept(count, &listener, cookie, stop)?,
                (None, Some(rendezvous)) => self.dial(count, rendezvous, stop)?,
                (None, None) => fail!(Protocol, "the server does not listen for data connections"),
            };
            let queues = TcpQueues::new(sockets, &row, self.role, &buffer, &self.allocator)?;
            Ok(Connected { poster: Box::new(CpuPoster(queues)), granted: Granted::default() })
        };
        Ok((Address { rdma: None, rendezvous: port.map(|port| Rendezvous { port, cookie }) }, Box::new(connect)))
    }
}

impl TcpTransport {
    fn server_at(&self, port: u16) -> SocketAddr {
        let mut address = self.server;
        address.set_port(port);
        address
    }

    /// A data connection opens with the cookie that the control connection carried, and is answered with one byte.
    fn accept(&self, count: u32, listener: &TcpListener, cookie: u64, stop: &StopSignal) -> Result<Vec<TcpStream>> {
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let mut sockets = Vec::new();
        let mut last_arrival = Instant::now();
        while sockets.len() < count as usize {
            stop.check()?;
            if last_arrival.elapsed() > self.timeout {
                fail!(Connect, "no data connection came to {address}; {FIREWALL}");
            }
            let Some((mut socket, _)) = net::accept(listener) else { continue };
            let mut shown = [0; 8];
            let soon = (self.timeout / 4).min(Duration::from_secs(1));
            if Deadline::after(soon, &socket).read_exact(&mut shown).is_ok() && shown == cookie.to_be_bytes() {
                socket.write_all(&[0])?;
                sockets.push(socket);
                last_arrival = Instant::now();
            }
        }
        Ok(sockets)
    }

    fn dial(&self, count: u32, Rendezvous { port, cookie }: Rendezvous, stop: &StopSignal) -> Result<Vec<TcpStream>> {
        let address = self.server_at(port);
        let dial = || {
            let mut socket = TcpStream::connect_timeout(&address, self.timeout)?;
            socket.write_all(&cookie.to_be_bytes())?;
            Deadline::after(self.timeout, &socket).read_exact(&mut [0])?;
            Ok(socket)
        };
        let refused = |error: io::Error| match stop.check() {
            Err(cause) => cause,
            Ok(()) => failure!(Connect, "cannot open a data connection to {address}: {error}; {FIREWALL}"),
        };
        (0..count).map(|_| dial().map_err(refused)).collect()
    }
}
