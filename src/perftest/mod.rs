//! Standing in for perftest: its flags, its text and its handshake, over the product's own plans and loops.

pub mod flags;
mod job;
mod json;
mod keys;
mod meeting;
mod parameters;
mod printer;
mod row;
mod script;
mod text;
mod traffic;
mod wire;

use anyhow::Result;
pub use job::Program;

use crate::failure::Status;
use crate::peer::Surroundings;

pub fn run(program: Program, flags: flags::Flags, surroundings: &Surroundings) -> Result<Status> {
    let job = job::Job::new(program, flags)?;
    let mut printer = printer::Printer::new(&job)?;
    script::run(&job, meeting::meet(&job, surroundings, &printer)?, &mut printer)?;
    printer.finish()
}
