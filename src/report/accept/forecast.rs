//! What `--dry-run` prints.

use std::time::Duration;

use crate::cluster::forecast::{Forecast, StageForecast};
use crate::cluster::hosts::compress;
use crate::failure::Status;
use crate::plan::units::show_duration;
use crate::report::{Report, Sheet, table};
use crate::text::count;
use crate::text::printable;

impl Report for Forecast {
    const KIND: &'static str = "plan";

    fn status(&self) -> Status {
        Status::Passed
    }

    fn text(&self) -> String {
        format!(
            "{}: {}\nStarted through {}, and measured on {} memory, all rails at once.\n\n{}\n\
             Expected time: {}, plus the retests of any suspects. No host has been contacted.\n",
            count(self.hosts.len(), "host"),
            compress(self.hosts.iter().map(String::as_str)),
            printable(&self.launcher),
            self.settings.memory,
            table::write(&self.sheet()),
            show_duration(Duration::from_secs(self.expected_seconds.ceil() as u64)),
        )
    }

    fn sheet(&self) -> Sheet {
        let row = |step: &StageForecast| {
            vec![step.stage.as_str().into(), (step.rounds as u64).into(), (step.seconds.ceil() as u64).into()]
        };
        Sheet::new(&["stage", "rounds", "seconds"], self.stages.iter().map(row))
    }
}
