//! Perftest mode: perftest's flags, text and handshake, over the product's own plans and loops.

mod control_queue;
mod counters;
mod cpu_util;
pub mod flags;
mod flow;
mod handshake;
mod invocation;
mod json;
pub mod keys;
mod opening;
mod parameters;
mod printer;
mod program;
mod refusals;
mod row;
mod script;
mod text;
mod traffic;
mod wire;

use anyhow::Result;
pub use invocation::Program;

use base::failure::Status;
use machine::pairing::PairMap;

pub fn run(program: Program, flags: flags::Flags, pairs: &PairMap) -> Result<Status> {
    let mut invocation = invocation::Invocation::new(program, flags)?;
    let mut printer = printer::Printer::new(invocation.clone())?;
    let (candidates, path) = handshake::prepare(&invocation, pairs)?;
    let opening = opening::open(&invocation, &candidates.probe, &path, &printer)?;
    let outcome = handshake::handshake(&mut invocation, candidates, &opening)
        .and_then(|handshake| script::run(&invocation, &opening, handshake, &mut printer));
    outcome.map_err(|error| opening.wire.give_up(error))?;
    printer.finish()
}
