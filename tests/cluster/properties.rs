//! What holds of the judge on any cluster. Each seed gives one, with up to three bad parts or a bad leaf.

use rdma_gpu_bench::cluster::evidence::{Code, Evidence, Failure, Stage};
use rdma_gpu_bench::cluster::judge::judge;
use rdma_gpu_bench::cluster::verdict::Verdict;

use crate::blame::EVERYTHING;
use crate::simulation::{Defect, Random, Simulation};

const SEEDS: u64 = 300;
const DEFECTS: [Defect; 14] = [
    Defect::Cable(0.0),
    Defect::Cable(0.6),
    Defect::Sending(0.8),
    Defect::Slot(0.5),
    Defect::GpuPath(0.3),
    Defect::Uplink(0.6),
    Defect::Lossy(0.7),
    Defect::SymbolErrors,
    Defect::Late(4.0),
    Defect::Corrupts,
    Defect::NoGpuMemory,
    Defect::Down,
    Defect::HalfRate,
    Defect::Missing,
];

fn below(random: &mut Random, count: usize) -> usize {
    random.between(0.0, count as f64) as usize
}

fn shuffled(count: usize, random: &mut Random) -> Vec<usize> {
    let mut order: Vec<usize> = (0..count).collect();
    for last in (1..count).rev() {
        order.swap(last, below(random, last + 1));
    }
    order
}

/// With an `order`, the same cluster with its hosts listed in another order.
fn cluster(seed: u64, order: Option<u64>) -> Simulation {
    let mut random = Random::new(seed);
    let (hosts, rails) = (3 + below(&mut random, 30), 2 + below(&mut random, 3));
    let places = order.map_or((0..hosts).collect(), |order| shuffled(hosts, &mut Random::new(order)));
    let mut cluster = Simulation::new(hosts, rails, seed + order.unwrap_or(0));
    cluster.noise = 0.01;
    for _ in 0..below(&mut random, 4) {
        let place = (places[below(&mut random, hosts)], below(&mut random, rails));
        cluster.plant(place, DEFECTS[below(&mut random, DEFECTS.len())]);
    }
    match seed % 6 {
        0 => {
            let (leaf, share) = (places[..hosts / 3].to_vec(), [0.0, 0.5][below(&mut random, 2)]);
            cluster.fabric =
                Box::new(move |from, to, _| if leaf.contains(&from.0) == leaf.contains(&to.0) { 1.0 } else { share });
        }
        // Some flows collide, which is no fault.
        1 => {
            let collides = |from: usize, to: usize, stage| stage == Stage::Pairs && (7 * from + to).is_multiple_of(13);
            cluster.fabric = Box::new(move |from, to, stage| if collides(from.0, to.0, stage) { 0.5 } else { 1.0 });
        }
        _ => {}
    }
    cluster
}

#[test]
fn the_order_of_the_hosts_changes_no_verdict() {
    let mut verdicts = Vec::new();
    for seed in 0..SEEDS {
        let result = cluster(seed, None).accept();
        assert_eq!(cluster(seed, Some(seed + 1)).accept().verdict, result.verdict, "seed {seed}");
        let mut evidence = result.evidence.clone();
        let order = shuffled(evidence.hosts.len(), &mut Random::new(seed));
        evidence.hosts = order.iter().map(|host| evidence.hosts[*host].clone()).collect();
        assert_eq!(judge(evidence, result.limits).verdict, result.verdict, "seed {seed}");
        verdicts.push(result.verdict);
    }
    assert!(verdicts.contains(&Verdict::Pass) && verdicts.contains(&Verdict::Fail));
}

#[test]
fn less_evidence_turns_no_fail_into_a_pass_and_no_pass_into_a_fail() {
    for seed in 0..SEEDS {
        let whole = cluster(seed, None).accept();
        let random = &mut Random::new(seed);
        let cut = |evidence: &mut Evidence, random: &mut Random| {
            evidence.measurements.truncate(below(random, evidence.measurements.len()));
            evidence.error = Some(Failure::new(Code::Interrupted, "interrupted"));
        };
        let cut_before_the_retests = |evidence: &mut Evidence, _: &mut Random| {
            evidence.measurements.retain(|measurement| measurement.stage != Stage::Retest);
            evidence.error = Some(Failure::new(Code::Interrupted, "interrupted"));
        };
        let lose_a_host = |evidence: &mut Evidence, random: &mut Random| {
            let host = below(random, evidence.hosts.len());
            let name = evidence.hosts[host].name.clone();
            (evidence.hosts[host].survey, evidence.hosts[host].lost) = (None, Some("it died".into()));
            evidence.measurements.retain(|measurement| measurement.from.host != name && measurement.to.host != name);
        };
        let ways: [fn(&mut Evidence, &mut Random); 4] = [cut, cut, cut_before_the_retests, lose_a_host];
        for (way, lessen) in ways.iter().enumerate() {
            let mut evidence = whole.evidence.clone();
            lessen(&mut evidence, random);
            let less = judge(evidence, whole.limits);
            assert!(
                [whole.verdict, Verdict::Incomplete].contains(&less.verdict),
                "seed {seed}, way {way}: {:#?}",
                less.findings
            );
        }
    }
}

#[test]
fn a_retest_fails_until_everything_is_mended() {
    for seed in 0..SEEDS {
        let first = cluster(seed, None).accept();
        let second = cluster(seed, None).retest(&first, &EVERYTHING);
        assert_eq!(second.verdict, first.verdict, "seed {seed}: {:#?}", first.findings);
        let mut mended = Simulation::new(first.evidence.hosts.len(), cluster(seed, None).rails, seed);
        mended.noise = 0.01;
        let third = mended.retest(&second, &EVERYTHING);
        assert_eq!(third.verdict, Verdict::Pass, "seed {seed}: {:#?}\n{:#?}", second.findings, third.findings);
    }
}
