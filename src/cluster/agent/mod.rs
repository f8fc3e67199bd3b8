//! The part of `accept` that runs on each host. It ends when its input does, and its children end with it.

mod address;
mod child;
mod digest;
mod door;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::evidence::Kind;
use super::protocol::{self, Order, Reply};

const HEARTBEAT: Duration = Duration::from_millis(500);
/// A coordinator that is silent for so long has lost its network or its power.
const PATIENCE: Duration = Duration::from_secs(300);

enum Event {
    Order(Order),
    Reply(Reply),
    /// The coordinator has hung up.
    End,
}

/// With `listen`, the standard streams carry only the greeting, and the rest goes over a connection of its own.
pub fn run(listen: bool, interface: Option<String>) -> Result<()> {
    let (events, inbox) = mpsc::channel();
    let door = listen.then(|| door::Waiting::open(interface.as_deref())).transpose()?;
    let (version, machine) = (env!("CARGO_PKG_VERSION").into(), address::machine()?);
    let hello =
        Reply::Hello { protocol: protocol::VERSION, version, machine, door: door.as_ref().map(|door| door.door()) };
    let mut output: Box<dyn Write> = Box::new(std::io::stdout());
    send(&mut output, &hello)?;
    read_orders(std::io::stdin(), events.clone());
    if let Some(door) = door {
        let Some(stream) = door.admit(|| inbox.try_recv().is_ok())? else { return Ok(()) };
        read_orders(stream.try_clone()?, events.clone());
        output = Box::new(stream);
    }

    let (mut token, mut heard, mut spoke) = (String::new(), Instant::now(), Instant::now());
    while heard.elapsed() < PATIENCE {
        match inbox.recv_timeout(HEARTBEAT) {
            Ok(Event::Order(order)) => {
                heard = Instant::now();
                obey(order, &mut token, &interface, &events);
            }
            Ok(Event::Reply(reply @ Reply::Failed(_))) => return send(&mut output, &reply),
            Ok(Event::Reply(reply)) => send(&mut output, &reply)?,
            Ok(Event::End) | Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => {}
        }
        if spoke.elapsed() >= HEARTBEAT {
            spoke = Instant::now();
            send(&mut output, &Reply::Alive)?;
        }
    }
    bail!("the coordinator has fallen silent")
}

fn send(output: &mut dyn Write, reply: &Reply) -> Result<()> {
    output.write_all(protocol::encode(reply).as_bytes())?;
    Ok(output.flush()?)
}

fn read_orders(input: impl Read + Send + 'static, events: Sender<Event>) {
    thread::spawn(move || {
        let lines = BufReader::new(input).lines().map_while(Result::ok);
        for order in lines.filter_map(|line| protocol::decode(&line)) {
            let refusal =
                |error| Event::Reply(Reply::Failed(format!("an order that this version cannot read: {error}")));
            let _ = events.send(order.map_or_else(refusal, Event::Order));
        }
        let _ = events.send(Event::End);
    });
}

/// Each order has a thread, so that the heart beats whatever a child does.
fn obey(order: Order, kept_token: &mut String, interface: &Option<String>, events: &Sender<Event>) {
    let events = events.clone();
    let reply = move |reply| drop(events.send(Event::Reply(reply)));
    match order {
        Order::Start { token, local, memory } => {
            kept_token.clone_from(&token);
            let interface = interface.clone();
            thread::spawn(move || {
                let Err(error) = serve(&token, local, interface.as_deref(), memory, &reply);
                reply(Reply::Failed(format!("{error:#}")));
            });
        }
        Order::Measure { id, runs, seconds } => {
            let token = kept_token.clone();
            thread::spawn(move || {
                let results = runs.iter().map(|arguments| child::run(arguments, &token, Duration::from_secs(seconds)));
                let (reading, emulated) = digest::reading(results);
                reply(Reply::Measured { id, reading, emulated });
            });
        }
        Order::Alive => {}
    }
}

/// Returns when the server has ended, which it never should.
fn serve(
    token: &str,
    local: bool,
    interface: Option<&str>,
    memory: Kind,
    reply: &dyn Fn(Reply),
) -> Result<std::convert::Infallible> {
    let address =
        if local && interface.is_none() { Ipv4Addr::LOCALHOST.into() } else { address::for_peers(interface)? };
    let arguments = |command: &str| [command, "--mem", memory.name()].map(String::from);
    let inventory = child::run(&arguments("devices"), token, protocol::SURVEY_PATIENCE).context("`devices` failed")?;
    let diagnosis = child::run(&arguments("doctor"), token, protocol::SURVEY_PATIENCE).context("`doctor` failed")?;
    let mut server = child::Server::start(address, token)?;
    reply(Reply::Ready {
        server: SocketAddr::new(address, server.port),
        survey: digest::survey(inventory, diagnosis, memory),
    });
    Err(server.wait())
}
