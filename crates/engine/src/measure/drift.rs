//! A run's rows, held against those of an earlier run.

use anyhow::Result;
use base::failure::fail;
use plan::units::{show_number, show_size};
use plan::{Memory, Verify};

use super::result::RunResult;
use super::row::{Figures, Row};

/// Gives a violation to each row that has fallen by more than `max_drop` percent, and warns of rows without a like.
pub fn compare(run: &mut RunResult, baseline: &RunResult, max_drop: f64) -> Result<()> {
    let kind = |memory: &Option<String>| Some(memory.as_ref()?.parse::<Memory>().ok()?.kind);
    let path =
        |run: &RunResult| (run.transport, run.per_nic.len(), [&run.local, &run.remote].map(|end| kind(&end.memory)));
    if path(run) != path(baseline) {
        fail!(
            Usage,
            "the baseline was taken with another --mem, --transport or number of NICs, so its figures cannot be compared"
        );
    }
    let mut compared = 0;
    for row in run.results.iter_mut().filter(|row| row.op.is_some()) {
        let Some(earlier) = baseline.results.iter().find(|earlier| is_like(row, earlier)) else {
            let (test, size) = (row.test(), show_size(row.size));
            run.warnings.push(format!("the baseline has no {test} row of {size} with these settings"));
            continue;
        };
        compared += 1;
        let falls = figures(row).into_iter().zip(figures(earlier)).filter_map(|((name, now), (_, then))| {
            let (now, then) = now.zip(then)?;
            let (share, unit) =
                if matches!(row.figures, Figures::Lat(_)) { (then / now, "µs") } else { (now / then, "Gb/s") };
            let [now, then] = [now, then].map(show_number);
            (share < 1.0 - max_drop / 100.0)
                .then(|| format!("{name} of {now} {unit} is over --max-drop {max_drop} from the baseline's {then}"))
        });
        let falls = Vec::from_iter(falls);
        row.violations.extend(falls);
    }
    if compared == 0 {
        fail!(Usage, "no row of the baseline has the operation, size and settings of one of this run");
    }
    Ok(())
}

fn is_like(row: &Row, earlier: &Row) -> bool {
    let shape = |row: &Row| {
        let it = &row.settings;
        let queues = (it.qps, it.threads, it.depth, it.qp_type, it.post, it.events);
        let posts = (it.batch, it.signal_every, it.inline, it.span);
        let checks_all = it.verify == Some(Verify::Every);
        (row.op, row.test(), row.size, it.bidir, it.rate_gbps, checks_all, it.traffic_class.unwrap_or(0), queues, posts)
    };
    shape(row) == shape(earlier)
}

fn figures(row: &Row) -> [(&'static str, Option<f64>); 2] {
    match &row.figures {
        Figures::Bw(bw) => [("bandwidth", Some(bw.gbps)), ("reverse bandwidth", bw.reverse_gbps)],
        Figures::Lat(latency) => [("median latency", Some(latency.latency_us.p50)), ("", None)],
        _ => [("bandwidth", row.gbps()), ("", None)],
    }
}
