//! A port that admits the one connection that brings its key.

use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use super::{PATIENCE, address};
use crate::cluster::protocol::{self, Door};

/// The coordinator sends the key as soon as it connects, and a port scanner must not hold the door for long.
const KEY_PATIENCE: Duration = Duration::from_secs(5);

pub struct Waiting {
    listener: TcpListener,
    address: SocketAddr,
    key: String,
}

impl Waiting {
    pub fn open(interface: Option<&str>) -> Result<Self> {
        let address = address::for_coordinator(interface)?;
        let listener = TcpListener::bind((address, 0)).with_context(|| format!("cannot listen on {address}"))?;
        listener.set_nonblocking(true)?;
        Ok(Self { address: listener.local_addr()?, listener, key: protocol::secret()? })
    }

    pub fn door(&self) -> Door {
        Door { address: self.address, key: self.key.clone() }
    }

    /// None if nobody comes before it is time to give up.
    pub fn admit(self, give_up: impl Fn() -> bool) -> Result<Option<TcpStream>> {
        let began = Instant::now();
        while !give_up() && began.elapsed() < PATIENCE {
            match self.listener.accept() {
                Ok((stream, _)) if self.brings_key(&stream).unwrap_or(false) => return Ok(Some(stream)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::sleep(Duration::from_millis(10)),
                Err(error) if error.kind() != ErrorKind::ConnectionAborted => return Err(error.into()),
                _ => {}
            }
        }
        Ok(None)
    }

    fn brings_key(&self, mut stream: &TcpStream) -> std::io::Result<bool> {
        let mut brought = vec![0; self.key.len()];
        stream.set_read_timeout(Some(KEY_PATIENCE))?;
        stream.read_exact(&mut brought)?;
        stream.set_read_timeout(None)?;
        stream.set_nodelay(true)?;
        // The time that digests take to compare tells nothing of the key.
        Ok(Sha256::digest(&brought) == Sha256::digest(&self.key))
    }
}
