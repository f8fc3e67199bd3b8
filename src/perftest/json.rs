//! perftest's JSON file, with one key on each line.

use serde_json::{Map, Value, json};

use super::invocation::Invocation;
use super::row::{Measured, latency_columns};
use super::text::{Setting, title};

fn figures(row: &Measured) -> Value {
    match row {
        Measured::Bandwidth { own, peer } => {
            let rates = own.plus(*peer);
            json!({"MsgSize": rates.size, "n_iterations": rates.iterations, "BW_peak": rates.peak, "BW_average": rates.average, "MsgRate": rates.mpps})
        }
        Measured::Latency { size, iterations, microseconds, per_second: Some(per_second) } => {
            json!({"MsgSize": size, "n_iterations": iterations, "t_avg": microseconds.mean, "tps_average": per_second})
        }
        Measured::Latency { size, iterations, microseconds, per_second: None } => {
            let [min, max, typical, mean, stdev, p99, p99_9] = latency_columns(microseconds);
            json!({"MsgSize": size, "n_iterations": iterations, "t_min": min, "t_max": max, "t_typical": typical, "t_avg": mean,
                   "t_stdev": stdev, "percentile_99": p99, "percentile_99.9": p99_9})
        }
    }
}

/// `results` is the last row, as in perftest. Where there are more, `all_results` has each.
pub fn write(invocation: &Invocation, settings: &[Setting], rows: &[Measured]) -> String {
    let mut about: Map<String, Value> =
        settings.iter().map(|(_, key, value)| (key.to_string(), value.clone())).collect();
    about.insert("test".into(), title(invocation).replace(' ', "_").into());
    let mut document = json!({"test_info": about, "results": rows.last().map(figures)});
    if rows.len() > 1 {
        document["all_results"] = rows.iter().map(figures).collect();
    }
    format!("{document:#}\n")
}
