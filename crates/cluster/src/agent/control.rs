//! The port on which an agent waits for the coordinator, when a launcher gives it no streams of its own.

use std::net::{TcpListener, TcpStream};

use anyhow::Result;
use base::net;
use engine::protocol::greeting;

use super::address;
use crate::protocol::ControlAddress;
use crate::secret::Secret;

pub struct ControlListener {
    listener: TcpListener,
    pub address: ControlAddress,
}

impl ControlListener {
    pub fn open(interface: Option<&str>) -> Result<Self> {
        let listener = net::bind(Some(address::for_coordinator(interface)?), 0)?;
        Ok(Self { address: ControlAddress { address: listener.local_addr()?, key: Secret::random()? }, listener })
    }

    /// The one connection that proves the key, or `None` if it is time to give up first.
    pub fn admit(self, give_up: impl Fn() -> bool) -> Result<Option<TcpStream>> {
        let Some(stream) = greeting::admit_first(&self.listener, &self.address.key.token(), give_up) else {
            return Ok(None);
        };
        stream.set_read_timeout(None)?;
        stream.set_write_timeout(None)?;
        Ok(Some(stream))
    }
}
