use crate::failure::{Status, fail};

#[derive(clap::Args)]
pub struct Flags {}

pub fn run(_: Flags) -> anyhow::Result<Status> {
    fail!(Usage, "agent is not built yet")
}
