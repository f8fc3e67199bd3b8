//! Shows a run as it goes: its header, rows as they finish, and a progress bar on a terminal.

use anyhow::Result;
use backends::Kind;
use indicatif::{ProgressBar, ProgressStyle};

use crate::failure::Status;
use crate::measure::result::RunResult;
use crate::plan::units::show_size;
use crate::plan::{Plan, Step};
use crate::report::run::text;
use crate::report::{Document, Format, Output, print};
use crate::session::client::Observer;
use crate::text::{say, warn};
use crate::verbs::disable_scatter_to_cqe;

struct Watcher<'a> {
    output: &'a Output,
    bar: ProgressBar,
    warned: usize,
    /// A stdout that fails is reported at the end, and does not cost the files their rows.
    printed: Result<()>,
}

/// Runs `measure` under a watcher, and writes its result. No thread has been started yet.
pub fn watch(plan: &Plan, output: &Output, measure: impl FnOnce(&mut dyn Observer) -> RunResult) -> Result<Status> {
    if plan.local.kind() != Kind::Host || plan.peer.kind() != Kind::Host {
        // SAFETY: the command has started no thread.
        unsafe { disable_scatter_to_cqe() };
    }
    crate::interrupt::catch()?;
    let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {msg}")?;
    let mut watcher = Watcher { output, bar: ProgressBar::no_length().with_style(style), warned: 0, printed: Ok(()) };
    let result = measure(&mut watcher);
    watcher.bar.finish_and_clear();
    watcher.warn(&result);
    let error = result.error.clone();
    let status = result.outcome();
    let written = match output.stdout {
        Format::Table => {
            watcher.show(&text::footer(&result));
            watcher.printed.and(output.save(&Document { head: output.head.clone(), body: result }))
        }
        _ => output.finish(result).map(drop),
    };
    if let Some(error) = error {
        say(format_args!("error: {error}"));
    }
    match written {
        Err(error) if status > Status::Incomplete => Ok(status).inspect(|_| say(format_args!("error: {error:#}"))),
        written => written.map(|()| status),
    }
}

impl Watcher<'_> {
    fn warn(&mut self, result: &RunResult) {
        result.warnings[self.warned..].iter().for_each(|text| self.bar.suspend(|| warn(text)));
        self.warned = result.warnings.len();
    }

    fn show(&mut self, text: &str) {
        if self.output.stdout == Format::Table && self.printed.is_ok() {
            self.printed = self.bar.suspend(|| print(text));
        }
    }
}

impl Observer for Watcher<'_> {
    fn waiting(&mut self, port: &str) -> Result<()> {
        say(format_args!("waiting: another run has {port} on the server"));
        Ok(())
    }

    fn opened(&mut self, result: &RunResult, steps: &[Step]) {
        self.show(&text::header(result));
        self.warn(result);
        self.bar.set_length(steps.len() as u64);
    }

    fn starting(&mut self, step: &Step) {
        self.bar.set_message(match step {
            Step::Transfer(row) => format!("{} {} {}", row.op, row.test, show_size(row.size)),
            Step::Register { size, .. } => format!("reg {}", show_size(*size)),
        });
        // Drawn here and never by a timer, whose thread could disturb the row.
        self.bar.force_draw();
    }

    fn measured(&mut self, result: &RunResult) {
        self.show(&text::row(&result.results, result.results.len() - 1));
        self.bar.set_length(self.bar.length().unwrap_or(0).max(result.results.len() as u64));
        self.bar.inc(1);
        self.warn(result);
    }
}
