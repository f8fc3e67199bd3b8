//! The part of `accept` that runs on each host. It ends when its input does, and its workers end with it.

mod address;
mod answers;
mod control;
mod counter_watch;
mod digest;
mod pool;
mod survey;
pub mod worker;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Ipv4Addr;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::protocol::{self, AgentHello, Order, Reply};
use super::secret::Secret;
use crate::time::monotonic;
use answers::Answerer;
use control::ControlListener;
use pool::{Pool, WorkerEvent};
use worker::Setup;

const HEARTBEAT: Duration = Duration::from_millis(500);
/// A coordinator that is silent for so long has lost its network or its power.
const TIMEOUT: Duration = Duration::from_secs(300);

enum Input {
    Order(serde_json::Result<Order>),
    Worker(WorkerEvent),
    /// The parts of an answer.
    Answered(Vec<Reply>),
    /// The coordinator has hung up.
    End,
}

struct Agent {
    interface: Option<String>,
    pad: Secret,
    inputs: Sender<Input>,
    /// There is none before the order to survey.
    pool: Option<Pool>,
    answerer: Answerer,
}

/// With `listen`, the standard streams carry only the hello, and the rest goes over a connection of its own.
pub fn run(listen: bool, interface: Option<String>) -> Result<()> {
    crate::process::restore_name()?;
    let (inputs, inbox) = mpsc::channel();
    let listener = listen.then(|| ControlListener::open(interface.as_deref())).transpose()?;
    let mut agent = Agent { interface, pad: Secret::random()?, inputs, pool: None, answerer: Answerer::default() };
    let hello = AgentHello {
        protocol: protocol::VERSION,
        version: protocol::RELEASE.into(),
        machine: address::machine()?,
        pad: agent.pad,
        control: listener.as_ref().map(|listener| listener.address),
    };
    let mut output: Box<dyn Write> = Box::new(std::io::stdout());
    send(&mut output, &Reply::Hello(hello))?;
    read_orders(std::io::stdin(), agent.inputs.clone())?;
    let mut heard = Instant::now();
    if let Some(listener) = listener {
        let Some(stream) = listener.admit(|| inbox.try_recv().is_ok() || heard.elapsed() > TIMEOUT)? else {
            return Ok(());
        };
        read_orders(stream.try_clone()?, agent.inputs.clone())?;
        output = Box::new(stream);
    }

    let mut next_beat = Instant::now();
    while heard.elapsed() < TIMEOUT {
        if Instant::now() >= next_beat {
            next_beat = Instant::now() + HEARTBEAT;
            send(&mut output, &Reply::Alive(monotonic()))?;
        }
        let outcome = match inbox.recv_timeout(next_beat.saturating_duration_since(Instant::now())) {
            Ok(Input::Order(order)) => {
                heard = Instant::now();
                order.context("an order that this release cannot read").and_then(|order| agent.obey(order))
            }
            Ok(Input::Worker(event)) => agent.pool().and_then(|pool| pool.hear(event)),
            Ok(Input::Answered(parts)) => parts.iter().try_for_each(|part| send(&mut output, part)),
            Ok(Input::End) | Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => Ok(()),
        };
        if let Err(error) = outcome {
            return send(&mut output, &Reply::Failed(format!("{error:#}")));
        }
        for reply in agent.pool.iter_mut().flat_map(Pool::replies) {
            // The coordinator places a result's times by the clock, so it gets a fresh reading of that first.
            if matches!(reply, Reply::Surveyed(..) | Reply::Ended) {
                send(&mut output, &Reply::Alive(monotonic()))?;
            }
            send(&mut output, &reply)?;
        }
    }
    bail!("the coordinator has fallen silent")
}

impl Agent {
    fn pool(&mut self) -> Result<&mut Pool> {
        self.pool.as_mut().context("a job came before the survey")
    }

    fn obey(&mut self, order: Order) -> Result<()> {
        match order {
            Order::Survey { secret, local, scope } => {
                let address = match self.interface.as_deref() {
                    None if local => Ipv4Addr::LOCALHOST.into(),
                    interface => address::for_peers(interface)?,
                };
                let inputs = self.inputs.clone();
                let setup = Setup { secret: secret.padded(&self.pad), address };
                self.pool.insert(Pool::new(setup, move |event| drop(inputs.send(Input::Worker(event))))).survey(scope)
            }
            Order::Ask { number, question } => {
                let (answerer, inputs) = (self.answerer.clone(), self.inputs.clone());
                let answer = move || drop(inputs.send(Input::Answered(answerer.replies(number, question))));
                thread::Builder::new().spawn(answer).map(drop).map_err(crate::spawn::no_thread)
            }
            Order::Listen { flow, placement, watches_counters } => {
                self.pool().map(|pool| pool.listen(flow, &placement, watches_counters))
            }
            Order::Connect { flow, plan, peer } => self.pool().map(|pool| pool.connect(flow, plan, peer)),
            Order::Open { rank, plan } => self.pool().map(|pool| pool.open(rank, plan)),
            Order::Step { rank, step } => self.pool().map(|pool| pool.step(rank, step)),
            Order::Start { at } => self.pool().map(|pool| pool.start(at)),
            Order::End => self.pool().map(Pool::end_job),
            Order::Interrupt => self.pool().map(Pool::interrupt),
            Order::Alive => Ok(()),
        }
    }
}

fn send(output: &mut dyn Write, reply: &Reply) -> Result<()> {
    output.write_all(protocol::encode(reply).as_bytes())?;
    Ok(output.flush()?)
}

fn read_orders(input: impl Read + Send + 'static, inputs: Sender<Input>) -> Result<()> {
    let reader = thread::Builder::new().spawn(move || {
        let lines = BufReader::new(input).lines().map_while(Result::ok);
        for order in lines.filter_map(|line| protocol::decode(&line)) {
            let _ = inputs.send(Input::Order(order));
        }
        let _ = inputs.send(Input::End);
    });
    reader.map(drop).map_err(crate::spawn::no_thread)
}
