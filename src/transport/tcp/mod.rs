//! The TCP baseline. Device memory is staged through pinned host memory.

mod queues;

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use backends::Buffer;

use super::{Connected, Granted, Guarantees, Peer, Transport};
use crate::failure::{fail, failure};
use crate::memory::Allocator;
use crate::net::{self, Deadline};
use crate::plan::{Abilities, Role, RowPlan};
use crate::verbs::Rendezvous;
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
    type Queues = TcpQueues;
    type Address = Rendezvous;

    fn guarantees(&self) -> Guarantees {
        Guarantees {
            name: "TCP",
            abilities: Abilities::default(),
            ordered: true,
            needs_flush: false,
            max_message: None,
            one_sided: false,
            work_requests: false,
            survives_overrun: true,
        }
    }

    fn connect(
        &self,
        row: &RowPlan,
        buffer: &Arc<dyn Buffer>,
        peer: &dyn Peer<Rendezvous>,
    ) -> Result<Connected<TcpQueues>> {
        let count = queues::sockets(row);
        let sockets = match self.role {
            Role::Server => self.accept(count, peer)?,
            Role::Client => self.dial(count, peer)?,
        };
        let queues = TcpQueues::new(sockets, row, self.role, buffer, &self.allocator)?;
        Ok(Connected { queues, granted: Granted::default() })
    }
}

impl TcpTransport {
    fn server_at(&self, port: u16) -> SocketAddr {
        let mut address = self.server;
        address.set_port(port);
        address
    }

    /// A data connection opens with the cookie that the control connection carried, and is answered with one byte.
    fn accept(&self, count: u32, peer: &dyn Peer<Rendezvous>) -> Result<Vec<TcpStream>> {
        let listener = TcpListener::bind(self.server_at(0))?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let cookie = getrandom::u64()?;
        peer.tell(Rendezvous { port: address.port(), cookie })?;
        let mut sockets = Vec::new();
        let mut last_arrival = Instant::now();
        while sockets.len() < count as usize {
            peer.check()?;
            if last_arrival.elapsed() > self.timeout {
                fail!(Connect, "no data connection came to {address}; {FIREWALL}");
            }
            let Some((mut socket, _)) = net::accept(&listener) else { continue };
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

    fn dial(&self, count: u32, peer: &dyn Peer<Rendezvous>) -> Result<Vec<TcpStream>> {
        let Rendezvous { port, cookie } = peer.hear()?;
        let address = self.server_at(port);
        let dial = || {
            let mut socket = TcpStream::connect_timeout(&address, self.timeout)?;
            socket.write_all(&cookie.to_be_bytes())?;
            Deadline::after(self.timeout, &socket).read_exact(&mut [0])?;
            Ok(socket)
        };
        let refused = |error: io::Error| match peer.check() {
            Err(cause) => cause,
            Ok(()) => failure!(Connect, "cannot open a data connection to {address}: {error}; {FIREWALL}"),
        };
        (0..count).map(|_| dial().map_err(refused)).collect()
    }
}
