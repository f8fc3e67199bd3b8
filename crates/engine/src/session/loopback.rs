//! Both halves of a run in one process.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread;

use anyhow::{Context, Result};
use base::spawn::no_thread;
use machine::pairing::PairMap;
use plan::Plan;

use super::client::{self, Observer};
use super::server::{Defaults, Session};
use crate::measure::result::RunResult;

/// `plans` has one for each NIC.
pub fn run(plans: &[Plan], pairs: &PairMap, observer: &mut dyn Observer) -> RunResult {
    thread::scope(|scope| {
        let connect = |plan: &Plan| {
            // Unless the peer is placed elsewhere, traffic stays inside the one NIC and never touches a cable.
            let placed = plan.peer.memory.as_ref().is_some_and(|memory| memory.accelerator.is_some());
            let defaults = Defaults { nic: plan.local.nic.clone().filter(|_| !placed), memory: None };
            let (near, far) = socket_pair().context("cannot connect to 127.0.0.1; bring the loopback interface up")?;
            // What goes wrong at that end reaches this one as a message.
            let serve = move || Session::accept(far, &defaults).and_then(|session| session.serve(pairs, None, drop));
            thread::Builder::new().spawn_scoped(scope, serve).map_err(no_thread)?;
            Ok(near)
        };
        client::run(plans, pairs, connect, observer)
    })
}

fn socket_pair() -> Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let near = TcpStream::connect(listener.local_addr()?)?;
    loop {
        let (far, from) = listener.accept()?;
        if from == near.local_addr()? {
            near.set_nodelay(true)?;
            far.set_nodelay(true)?;
            return Ok((near, far));
        }
    }
}
