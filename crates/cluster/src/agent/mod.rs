//! The part of `accept` that runs on each host. It ends when its input does, and its workers end with it.

mod address;
mod answers;
mod control;
mod pool;
mod survey;
pub mod worker;

use std::io::{BufRead, BufReader, Read, Write};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use base::time::monotonic;
use engine::protocol::greeting::PROTOCOL;

use crate::protocol::{self, AgentHello, Order, Reply};
use answers::Answerer;
use control::ControlListener;
use pool::{Pool, WorkerEvent};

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
    inputs: Sender<Input>,
    pool: Pool,
    answerer: Answerer,
}

/// With `listen`, the standard streams carry only the hello, and the rest goes over a connection of its own.
pub fn run(listen: bool, interface: Option<String>) -> Result<()> {
    base::process::restore_name()?;
    let (inputs, inbox) = mpsc::channel();
    let listener = listen.then(|| ControlListener::open(interface.as_deref())).transpose()?;
    let events = inputs.clone();
    let pool = Pool::new(move |event| drop(events.send(Input::Worker(event))));
    let mut agent = Agent { inputs, pool, answerer: Answerer::default() };
    let hello = AgentHello {
        protocol: PROTOCOL,
        version: protocol::RELEASE.into(),
        machine: address::machine()?,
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
                order.context("an order that this release cannot read").and_then(|order| agent.carry_out(order))
            }
            Ok(Input::Worker(event)) => agent.pool.handle(event),
            Ok(Input::Answered(parts)) => parts.iter().try_for_each(|part| send(&mut output, part)),
            Ok(Input::End) | Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => Ok(()),
        };
        if let Err(error) = outcome {
            return send(&mut output, &Reply::Failed(format!("{error:#}")));
        }
        for reply in agent.pool.replies() {
            // The coordinator sets its first barrier by this host's clock, so it gets a fresh reading of that.
            if matches!(reply, Reply::Surveyed(..)) {
                send(&mut output, &Reply::Alive(monotonic()))?;
            }
            send(&mut output, &reply)?;
        }
    }
    bail!("the coordinator has fallen silent")
}

impl Agent {
    fn carry_out(&mut self, order: Order) -> Result<()> {
        match order {
            Order::Survey(scope) => self.pool.survey(scope)?,
            Order::Ask { number, question } => {
                let (answerer, inputs) = (self.answerer.clone(), self.inputs.clone());
                let answer = move || drop(inputs.send(Input::Answered(answerer.replies(number, question))));
                thread::Builder::new().spawn(answer).map_err(base::spawn::no_thread)?;
            }
            Order::Open(rank, site) => self.pool.open(rank, site),
            Order::Rank(rank, order) => self.pool.pass_on(rank, order),
            Order::Close(ranks) => self.pool.close(ranks),
            Order::Alive => {}
        }
        Ok(())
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
    reader.map(drop).map_err(base::spawn::no_thread)
}
