//! A job as the command lines of `client` or `loopback`.

use std::net::SocketAddr;
use std::time::Duration;

use crate::cluster::fleet::Fleet;
use crate::cluster::schedule::{Job, Round};
use crate::cluster::settings::{Settings, duration};
use crate::plan::Test;

/// One for each test. Values stand behind `=`, so that no name can be taken for a flag.
pub fn of(
    fleet: &Fleet,
    round: &Round,
    job: &Job,
    server: SocketAddr,
    settings: &Settings,
    timeout: Duration,
) -> Vec<Vec<String>> {
    let flag = |name: &str, value: Option<u32>| value.map(|value| format!("--{name}={value}"));
    let mut shared = match job.from == job.to {
        true => vec!["loopback".to_owned()],
        false => vec!["client".to_owned(), server.ip().to_string(), format!("--port={}", server.port())],
    };
    shared.extend([
        format!("--nic={}", fleet.nics[job.from].endpoint.nic),
        format!("--peer-nic={}", fleet.nics[job.to].endpoint.nic),
        format!("--mem={}", job.memory),
        format!("--peer-mem={}", job.memory),
        format!("--duration={}ms", duration(round.seconds).as_millis()),
        format!("--timeout={}ms", timeout.as_millis().max(1)),
    ]);
    shared.extend(
        [flag("tclass", settings.tclass.map(u32::from)), flag("sl", settings.sl.map(u32::from))].into_iter().flatten(),
    );
    let run = |test: &Test| {
        let own = match test {
            Test::Lat => vec![Some("--op=read".into()), Some("--size=8".into())],
            _ => vec![
                Some("--op=write".into()),
                Some(format!("--size={}", settings.size)),
                flag("depth", settings.depth),
                flag("qps", settings.qps),
            ],
        };
        shared.iter().cloned().chain([format!("--test={test}")]).chain(own.into_iter().flatten()).collect()
    };
    round.tests.iter().map(run).collect()
}
