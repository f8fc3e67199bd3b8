use crate::failure::{Status, fail};

#[derive(clap::Args)]
pub struct Flags {}

pub fn run(_: Flags) -> anyhow::Result<Status> {
    fail!(Usage, "report is not built yet")
}
