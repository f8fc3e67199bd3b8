//! How well and how fast the real schedule and judge find bad parts in a simulated cluster.
//!
//!     cargo bench --bench cluster [-- HOSTS SEEDS [all-pairs] [RESULT.json]]
//!
//! Hosts have 8 NICs, every figure has 2% of Gaussian noise, and 1% of the NICs have a bad part.

mod simulation;

use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};
use rdma_gpu_bench::cluster::verdict::{Acceptance, Grade, Part};
use rdma_gpu_bench::report::json::Head;
use rdma_gpu_bench::report::{Document, Format, Report, render};
use simulation::{Defect, Simulation, place};

const RAILS: usize = 8;
const BAD_SHARE: f64 = 0.01;

#[derive(Default)]
struct Score {
    bad: usize,
    named: usize,
    wrong_part: usize,
    good: usize,
    failed: usize,
    warned: usize,
    scheduled_seconds: f64,
    computing_seconds: f64,
}

fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let sizes = match &arguments[..] {
        [hosts, seeds, ..] => vec![(hosts.parse()?, seeds.parse()?)],
        _ => vec![(1024, 100), (10_240, 3)],
    };
    let all_pairs = arguments.iter().any(|argument| argument == "all-pairs");
    println!("Simulated. Times are the worst of any seed; computing is planning, judging and every report format.");
    for (hosts, seeds) in sizes {
        let mut score = Score::default();
        for seed in 0..seeds {
            let mut cluster = spoiled(hosts, seed);
            cluster.settings.all_pairs = all_pairs;
            let began = Instant::now();
            let document = Document { head: Head::now::<Acceptance>(), body: cluster.accept() };
            for format in Acceptance::files().into_iter().map(|(_, format)| format).chain([Format::Table]) {
                std::hint::black_box(render(&document, format)?);
            }
            score.computing_seconds = score.computing_seconds.max(began.elapsed().as_secs_f64());
            score.add(&cluster, &document.body);
            if let Some(path) = arguments.iter().find(|argument| argument.ends_with(".json")) {
                std::fs::write(path, render(&document, Format::Json)?)?;
            }
        }
        score.show(hosts, seeds, getrusage(UsageWho::RUSAGE_SELF)?.max_rss() / 1024);
    }
    Ok(())
}

/// Slow parts keep 10% to 88% of the rate, lossy ones 70% to 100%, and late ones take 2.5 to 10 times as long.
fn spoiled(hosts: usize, seed: u64) -> Simulation {
    let mut cluster = Simulation::new(hosts, RAILS, seed);
    for nic in (0..hosts).flat_map(|host| (0..RAILS).map(move |rail| (host, rail))) {
        let random = &mut cluster.random;
        if random.between(0.0, 1.0) < BAD_SHARE {
            let share = random.between(0.1, 0.88);
            let slow = [Defect::Cable(share), Defect::Sending(share), Defect::Slot(share), Defect::GpuPath(share)];
            let slow = slow[random.between(0.0, 4.0) as usize];
            let defects = [slow, Defect::Lossy(random.between(0.7, 1.0)), Defect::Late(random.between(2.5, 10.0))];
            let defect = defects[random.between(0.0, 3.0) as usize];
            cluster.plant(nic, defect);
        }
    }
    cluster
}

impl Score {
    fn add(&mut self, cluster: &Simulation, result: &Acceptance) {
        self.scheduled_seconds = self.scheduled_seconds.max(cluster.scheduled_seconds);
        for nic in &result.nics {
            let part = match cluster.defects(place(&nic.host, &nic.rail)) {
                [] => {
                    self.good += 1;
                    self.failed += usize::from(nic.status > Grade::Warn);
                    self.warned += usize::from(nic.status == Grade::Warn);
                    continue;
                }
                [Defect::Slot(_)] => Part::Slot,
                [Defect::GpuPath(_)] => Part::GpuPath,
                _ => Part::Cable,
            };
            let found = result.finding_of(nic).map(|finding| finding.part);
            self.bad += 1;
            self.named += usize::from(found == Some(part));
            self.wrong_part += usize::from(found.is_some_and(|found| found != part && found != Part::Undetermined));
        }
    }

    fn show(&self, hosts: usize, seeds: u64, peak_mebibytes: i64) {
        let percent = |part: usize, whole: usize| 100.0 * part as f64 / whole as f64;
        let Self { bad, named, wrong_part, good, failed, warned, scheduled_seconds, computing_seconds } = *self;
        println!("{hosts} hosts, {seeds} seeds");
        println!(
            "  bad parts named rightly  {named} of {bad} ({:.2}%), {wrong_part} as another part",
            percent(named, bad)
        );
        println!("  good NICs failed         {failed} of {good} ({:.4}%), {warned} warned of", percent(failed, good));
        println!("  scheduled time           {scheduled_seconds:.0} s");
        println!("  computing                {computing_seconds:.2} s, {peak_mebibytes} MiB at the peak");
    }
}
