//! The messages for the steps that transports and the payload check take with the peer.

use anyhow::Result;

use super::channel::Channel;
use super::message::{Message, take};
use crate::measure::payload::PayloadCheck;
use crate::measure::verify::CheckPeer;
use crate::transport::Peer;
use crate::transport::rdma::RdmaAddress;
use crate::verbs::Rendezvous;

impl Peer<RdmaAddress> for Channel {
    fn tell(&self, address: RdmaAddress) -> Result<()> {
        self.send(Message::Queues(address.into()))
    }

    fn hear(&self) -> Result<RdmaAddress> {
        Ok(take!(self.receive()?, Message::Queues(address) => address.into()))
    }

    fn check(&self) -> Result<()> {
        self.stop().check()
    }
}

impl Peer<Rendezvous> for Channel {
    fn tell(&self, address: Rendezvous) -> Result<()> {
        self.send(Message::Sockets(address.into()))
    }

    fn hear(&self) -> Result<Rendezvous> {
        Ok(take!(self.receive()?, Message::Sockets(address) => address.into()))
    }

    fn check(&self) -> Result<()> {
        self.stop().check()
    }
}

impl CheckPeer for Channel {
    fn flushed(&self) -> Result<()> {
        take!(self.exchange(Message::Flushed)?, Message::Flushed);
        Ok(())
    }

    fn exchange_checks(&self, own: &PayloadCheck) -> Result<PayloadCheck> {
        Ok(take!(self.exchange(Message::Checked(own.clone().into()))?, Message::Checked(theirs) => theirs.into()))
    }
}
