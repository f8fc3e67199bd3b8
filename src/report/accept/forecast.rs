//! What `--dry-run` prints.

use std::time::Duration;

use base::failure::Status;
use base::hosts::compress;
use base::text::count;
use base::text::printable;
use cluster::forecast::{Forecast, StageForecast};
use plan::units::show_duration;

use crate::report::{Report, Sheet, table};

impl Report for Forecast {
    const KIND: &'static str = "plan";

    fn status(&self) -> Status {
        Status::Passed
    }

    fn text(&self) -> String {
        format!(
            "{}: {}\nStarted through {}, and measured on {}, all rails at once.\n\n{}\n\
             Expected time: {}, plus the retests of any suspects. No host has been contacted.\n",
            count(self.hosts.len(), "host"),
            compress(self.hosts.iter().map(String::as_str)),
            printable(&self.launcher),
            match self.finds_memory {
                true => "whichever GPUs are there".into(),
                false => format!("{} memory", self.settings.memory),
            },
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
