//! Fleets that are not all alike, and faults that most of a fleet has.

use judge::evidence::{Counter, Meaning, Rise, Side};
use judge::evidence::{Evidence, LinkLayer, Reading, Stage, Survey};
use judge::judge;
use judge::resume::Allowed;
use judge::verdict::{Acceptance, Grade, Verdict};

use crate::blame::{always, findings, with};
use crate::simulation::{Defect, Simulation};

/// A healthy cluster whose surveys are changed afterwards.
fn surveyed(hosts: usize, rails: usize, change: impl Fn(usize, &mut Survey)) -> Evidence {
    let mut cluster = Simulation::new(hosts, rails, 0);
    cluster.noise = 0.0;
    let mut evidence = cluster.accept().evidence;
    evidence.hosts.iter_mut().enumerate().for_each(|(host, record)| change(host, record.survey.as_mut().unwrap()));
    evidence
}

fn accepted(hosts: usize, rails: usize, change: impl Fn(usize, &mut Survey) + 'static) -> Acceptance {
    let mut cluster = Simulation::new(hosts, rails, 0);
    (cluster.noise, cluster.survey) = (0.0, Box::new(change));
    cluster.accept()
}

#[test]
fn like_cards_are_held_to_the_best_rate_that_two_reach() {
    let most: Vec<_> = (0..48).map(|host| ((host, 0), Defect::HalfRate)).collect();
    let expected: Vec<String> = (0..48).map(|host| format!("fail {host} mlx5_0 port")).collect();
    always(64, 1, with(&most), &expected.iter().map(String::as_str).collect::<Vec<_>>());
    let one_rail: Vec<_> = (0..4).map(|host| ((host, 7), Defect::HalfRate)).collect();
    always(
        4,
        8,
        with(&one_rail),
        &["fail 0 mlx5_7 port", "fail 1 mlx5_7 port", "fail 2 mlx5_7 port", "fail 3 mlx5_7 port"],
    );
}

#[test]
fn hosts_with_slower_cards_of_their_own_are_judged_among_themselves_and_a_lone_one_is_not() {
    for (older, expected) in [(3, &[][..]), (1, &["fail 0 mlx5_0 port"])] {
        let mut cluster = Simulation::new(8, 1, 0);
        (0..older).for_each(|host| cluster.plant((host, 0), Defect::HalfRate));
        cluster.survey = Box::new(move |host, survey| survey.ports[0].card = Some((host < older).to_string()));
        assert_eq!(findings(&cluster.accept()), expected);
    }
}

#[test]
fn hosts_are_compared_within_their_own_kind() {
    for large in [24, 40] {
        let result = accepted(64, 8, move |host, survey| {
            survey.ports.truncate(if host == 1 {
                7
            } else if host < large {
                8
            } else {
                4
            });
            survey.accelerators = Some(if host == 2 {
                7
            } else if host < large {
                8
            } else {
                4
            });
        });
        assert_eq!(findings(&result), ["fail 1 mlx5_7 slot", "fail 2 - gpu-path"]);
    }
}

#[test]
fn a_nic_that_most_hosts_lack_is_missed_and_one_that_few_have_is_not() {
    let lacking =
        |hosts: usize| accepted(16, 4, move |host, survey| survey.ports.truncate(if host < hosts { 3 } else { 4 }));
    assert_eq!((lacking(11).count(Grade::Fail), lacking(14).verdict), (11, Verdict::Pass));
}

#[test]
fn a_rail_that_is_down_everywhere_is_incomplete_unless_all_are() {
    let down = |rails: usize| {
        (0..4).flat_map(|host| (0..rails).map(move |rail| ((host, rail), Defect::Down))).collect::<Vec<_>>()
    };
    let untested = [0, 1, 2, 3].map(|host| format!("untested {host} mlx5_0 port"));
    always(4, 2, with(&down(1)), &untested.each_ref().map(String::as_str));
    always(4, 2, with(&down(2)), &["fail - mlx5_0 undetermined", "fail - mlx5_1 undetermined"]);
}

#[test]
fn a_healthy_qdr_rail_passes_and_a_slow_one_does_not() {
    for (gbps, verdict) in [(31.7, Verdict::Pass), (27.0, Verdict::Fail)] {
        let mut evidence = surveyed(4, 1, |_, survey| {
            (survey.ports[0].link.link_layer, survey.ports[0].link.rate_gbps) =
                (Some(LinkLayer::InfiniBand), Some(40.0));
        });
        evidence.measurements.iter_mut().for_each(|measurement| measurement.reading.gbps = Some(gbps));
        assert_eq!(judge(evidence, Default::default()).verdict, verdict);
    }
}

#[test]
fn a_slow_majority_is_laid_at_its_slots_and_slow_gpu_paths_everywhere_at_those() {
    for slow in [36, 58] {
        let hosts: Vec<usize> = (0..64).filter(|host| host * 37 % 64 < slow).collect();
        let defects: Vec<_> = hosts.iter().map(|host| ((*host, 0), Defect::Slot(0.5))).collect();
        let expected: Vec<String> = hosts.iter().map(|host| format!("fail {host} mlx5_0 slot")).collect();
        always(64, 1, with(&defects), &expected.iter().map(String::as_str).collect::<Vec<_>>());
    }
    let everywhere: Vec<_> = (0..16).map(|nic| ((nic / 2, nic % 2), Defect::GpuPath(0.3))).collect();
    assert!(always(8, 2, with(&everywhere), &["fail - - gpu-path"]).findings[0].action.contains("ACS, the IOMMU"));
}

#[test]
fn one_hosts_nics_are_compared_with_each_other() {
    let untested = |rail| format!("untested 0 mlx5_{rail} undetermined");
    let expected = ["fail 0 mlx5_2 gpu-path".into(), untested(0), untested(1), untested(3)];
    always(1, 4, with(&[((0, 2), Defect::GpuPath(0.3))]), &expected.each_ref().map(String::as_str));
}

#[test]
fn no_tier_explains_a_path_of_500_microseconds_though_many_are_so_long() {
    for every in [8, 2] {
        let mut cluster = Simulation::new(64, 1, 0);
        cluster.accident = Box::new(move |from, to, _, _, reading: &mut Reading| {
            let is_long = from != to && (from.0 * 3 + to.0 * 5) / 2 % every == 0;
            reading.latency_us = reading.latency_us.map(|usual| if is_long { 500.0 } else { usual });
        });
        assert_eq!(cluster.accept().verdict, Verdict::Fail, "one in {every}");
    }
}

#[test]
fn a_nic_that_is_dead_with_two_partners_and_then_fine_flaps() {
    let prepare = |cluster: &mut Simulation| {
        cluster.fabric = Box::new(|from, to, stage| f64::from(!(stage == Stage::Pairs && from.0 == 0 && to.0 != 7)));
    };
    always(8, 1, prepare, &["fail 0 mlx5_0 undetermined"]);
}

#[test]
fn of_two_hosts_the_nic_that_is_slow_across_rails_too_is_named() {
    let prepare = |cluster: &mut Simulation| {
        cluster.settings.cross_rail = true;
        cluster.plant((1, 3), Defect::Cable(0.4));
    };
    always(2, 8, prepare, &["fail 1 mlx5_3 cable"]);
}

#[test]
fn a_retest_of_a_nics_name_reaches_both_rails_that_have_it() {
    let cluster = |has_a_bad_cable: bool| {
        let mut cluster = Simulation::new(8, 1, 0);
        (0..3).for_each(|host| cluster.plant((host, 0), Defect::HalfRate));
        cluster.accident = Box::new(move |from, to, _, _, reading| {
            if has_a_bad_cable && from != to && [1, 5].contains(&to.0) {
                reading.counters.push(Counter::new(Side::To, Rise::new("symbol_error", Meaning::LinkError, 40)));
            }
        });
        cluster.survey = Box::new(|host, survey| survey.ports[0].card = Some((host < 3).to_string()));
        cluster
    };
    let failed = cluster(true).accept();
    assert_eq!(Vec::from_iter(failed.rails.iter().map(|rail| &rail.name)), ["mlx5_0", "mlx5_0 (2)"]);
    assert_eq!(findings(&failed), ["fail 1 mlx5_0 cable", "fail 5 mlx5_0 cable"]);
    let allowed = Allowed { host: &|_| true, rail: &|name| name == "mlx5_0" };
    assert_eq!(findings(&cluster(false).retest(&failed, &allowed)), [""; 0]);
}
