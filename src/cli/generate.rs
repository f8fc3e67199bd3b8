use anyhow::Result;
use base::failure::Status;
use base::text::print;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::report::schema;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  rdma-gpu-bench generate man | man -l -
  rdma-gpu-bench generate bash > ~/.local/share/bash-completion/completions/rdma-gpu-bench")]
pub struct Flags {
    /// What to print
    what: What,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum What {
    Man,
    Bash,
    Zsh,
    Fish,
    Schema,
}

pub fn run(flags: Flags, mut command: clap::Command) -> Result<Status> {
    let mut text = Vec::new();
    let complete = |shell: Shell, text: &mut Vec<u8>| {
        clap_complete::generate(shell, &mut command.clone(), env!("CARGO_PKG_NAME"), text)
    };
    match flags.what {
        What::Bash => complete(Shell::Bash, &mut text),
        What::Zsh => complete(Shell::Zsh, &mut text),
        What::Fish => complete(Shell::Fish, &mut text),
        What::Schema => text = schema::write().into_bytes(),
        What::Man => {
            command.build();
            text = man_page(&command)?;
        }
    }
    print(&String::from_utf8(text)?).map(|()| Status::Passed)
}

/// One page, with a section for each command that holds its help.
fn man_page(command: &clap::Command) -> Result<Vec<u8>> {
    let man = Man::new(command.clone());
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    let mut roff = clap_mangen::roff::Roff::new();
    for command in command.get_subcommands().filter(|command| !command.is_hide_set() && command.get_name() != "help") {
        roff.control("SH", [command.get_name().to_uppercase().as_str()]).control("nf", []);
        for line in command.clone().term_width(72).render_long_help().to_string().lines() {
            roff.text([clap_mangen::roff::roman(line)]);
        }
        roff.control("fi", []);
    }
    roff.to_writer(&mut page)?;
    Ok(page)
}
