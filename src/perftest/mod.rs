//! Standing in for perftest: its flags, its text and its handshake, over the product's own plans and loops.

pub mod flags;
mod handshake;
mod invocation;
mod json;
pub(crate) mod keys;
mod parameters;
mod printer;
mod row;
mod script;
mod text;
mod traffic;
mod wire;

use anyhow::Result;
pub use invocation::Program;

use crate::failure::Status;
use crate::machine::pairing::PairMap;

pub fn run(program: Program, flags: flags::Flags, pairs: &PairMap) -> Result<Status> {
    let invocation = invocation::Invocation::new(program, flags)?;
    let mut printer = printer::Printer::new(&invocation)?;
    script::run(&invocation, handshake::handshake(&invocation, pairs, &printer)?, &mut printer)?;
    printer.finish()
}
