//! How well and how fast the real schedule and judge find bad parts in a simulated cluster.
//!
//!     cargo bench --bench cluster [-- HOSTS SEEDS [infiniband] [all-pairs] [RESULT.json]]
//!
//! Hosts have 8 NICs and stand in the racks in no order. They are on a fat tree of three tiers, with 32 NICs and 32
//! uplinks on each leaf. Every figure has 2% of Gaussian noise, and 1% of the NICs and of the links have a bad part.

mod simulation;

use std::collections::HashSet;
use std::time::Instant;

use judge::verdict::{Acceptance, Grade, Part};
use nix::sys::resource::{UsageWho, getrusage};
use rdma_gpu_bench::report::json::Head;
use rdma_gpu_bench::report::{Document, Format, render};

use simulation::fat_tree::{FatTree, LinkDefect, Shape};
use simulation::{Defect, Simulation, place};

const RAILS: usize = 8;
const UNICAST_LIDS: usize = 0xbfff;
const BAD_SHARE: f64 = 0.01;

#[derive(Default)]
struct Tally {
    bad: usize,
    named: usize,
    /// A NIC's fault was laid at another of its parts, or a link is only one of several candidates.
    vague: usize,
    good: usize,
    failed: usize,
}

#[derive(Default)]
struct Score {
    nics: Tally,
    links: Tally,
    uncrossed: usize,
    scheduled_seconds: f64,
    computing_seconds: f64,
}

fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let is_given = |word: &str| arguments.iter().any(|argument| argument == word);
    let runs = match &arguments[..] {
        [hosts, seeds, ..] => vec![(hosts.parse()?, seeds.parse()?, is_given("infiniband"))],
        _ => vec![(1024, 10, true), (1024, 10, false), (10_240, 1, false)],
    };
    println!("Simulated. Times are the worst of any seed; computing is planning and judging.");
    for (hosts, seeds, is_infiniband) in runs {
        anyhow::ensure!(!is_infiniband || hosts * RAILS <= UNICAST_LIDS, "one subnet cannot hold so many NICs");
        let mut score = Score::default();
        for seed in 0..seeds {
            let mut cluster = spoiled(hosts, seed, is_infiniband);
            cluster.settings.all_pairs = is_given("all-pairs");
            let began = Instant::now();
            let document = Document { head: Head::now::<Acceptance>(), body: cluster.accept() };
            score.computing_seconds = score.computing_seconds.max((began.elapsed() - cluster.simulating).as_secs_f64());

            score.add(&cluster, &document.body);
            if let Some(path) = arguments.iter().find(|argument| argument.ends_with(".json")) {
                std::fs::write(path, render(&document, Format::Json)?)?;
            }
        }
        println!("{hosts} hosts on {}, {seeds} seeds", if is_infiniband { "InfiniBand" } else { "Ethernet" });
        score.show(getrusage(UsageWho::RUSAGE_SELF)?.max_rss() / 1024);
    }
    Ok(())
}

/// Slow parts keep 10% to 88% of the rate, lossy ones 70% to 100%, and late ones take 2.5 to 10 times as long.
fn spoiled(hosts: usize, seed: u64, is_infiniband: bool) -> Simulation {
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
    let (mut tree, random) =
        (FatTree { is_infiniband, ..FatTree::new(hosts, RAILS, Shape::THREE_TIERS) }, &mut cluster.random);
    tree.shuffle(random);
    for link in &mut tree.links {
        let (share, lossy) = (random.between(0.1, 0.88), random.between(0.7, 1.0));
        let defects = [
            LinkDefect::Slow(share),
            LinkDefect::SlowUpwards(share),
            LinkDefect::Dead,
            LinkDefect::Lossy(lossy),
            LinkDefect::HalfRate,
        ];
        link.defect = Some(defects[random.between(0.0, 5.0) as usize]).filter(|_| random.between(0.0, 1.0) < BAD_SHARE);
    }
    cluster.tree = Some(tree);
    cluster
}

impl Score {
    fn add(&mut self, cluster: &Simulation, result: &Acceptance) {
        self.scheduled_seconds = self.scheduled_seconds.max(cluster.scheduled_seconds);
        self.uncrossed += result.coverage.as_ref().map_or(0, |coverage| coverage.uncrossed.len());
        self.add_links(cluster.tree.as_ref().unwrap(), result);
        for nic in &result.nics {
            let part = match cluster.defects(place(&nic.host, &nic.rail)) {
                [] => {
                    self.nics.good += 1;
                    self.nics.failed += usize::from(nic.status > Grade::Warn);
                    continue;
                }
                [Defect::Slot(_)] => Part::Slot,
                [Defect::GpuPath(_)] => Part::GpuPath,
                _ => Part::Cable,
            };
            let found = result.finding_of(nic).map(|finding| finding.part);
            self.nics.bad += 1;
            self.nics.named += usize::from(found == Some(part));
            self.nics.vague += usize::from(found.is_some_and(|found| found != part));
        }
    }

    fn add_links(&mut self, tree: &FatTree, result: &Acceptance) {
        let (mut named, mut candidates) = (HashSet::new(), HashSet::new());
        for finding in result.findings.iter().filter(|finding| finding.host.is_none() && finding.status > Grade::Warn) {
            let mut bad = tree.named_by(finding);
            bad.retain(|link| tree.links[*link].defect.is_some());
            self.links.failed += usize::from(bad.is_empty());

            if finding.links.len() == 1 && finding.status == Grade::Fail { &mut named } else { &mut candidates }
                .extend(bad);
        }
        let bad = tree.links.iter().filter(|link| link.defect.is_some()).count();

        self.links.bad += bad;
        self.links.good += tree.links.len() - bad;
        self.links.named += named.len();
        self.links.vague += candidates.difference(&named).count();
    }

    fn show(&self, peak_mebibytes: i64) {
        for (what, Tally { bad, named, vague, good, failed }) in [("NICs ", &self.nics), ("links", &self.links)] {
            let percent = 100.0 * *named as f64 / *bad as f64;
            println!("  bad {what} named rightly  {named} of {bad} ({percent:.2}%), and {vague} less exactly");
            println!("  good {what} failed        {failed} of {good}");
        }
        println!("  links not crossed        {}", self.uncrossed);
        println!("  scheduled time           {:.0} s", self.scheduled_seconds);
        println!("  computing                {:.2} s, {peak_mebibytes} MiB at the peak", self.computing_seconds);
    }
}
