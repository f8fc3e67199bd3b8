use crate::failure::{Status, fail};

#[derive(clap::Args)]
pub struct Flags {}

pub fn run(_: Flags) -> anyhow::Result<Status> {
    fail!(Usage, "devices is not built yet")
}
