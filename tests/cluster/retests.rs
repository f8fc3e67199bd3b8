//! A failure clears only when the measurement that showed it is repeated and is clean.

use judge::evidence::Stage;
use judge::resume::Allowed;
use judge::verdict::{Acceptance, Finding, Grade, Verdict};

use crate::blame::{EVERYTHING, findings};
use crate::simulation::{Defect, Place, Simulation, place};

fn cluster(defects: &[(Place, Defect)]) -> Simulation {
    let mut cluster = Simulation::new(32, 2, 7);
    cluster.noise = 0.005;
    defects.iter().for_each(|(place, defect)| cluster.plant(*place, *defect));
    cluster
}

/// The first eight hosts are under one leaf, which has `share` of its uplinks left on rail 0.
fn leaf(share: f64) -> Simulation {
    let mut cluster = cluster(&[]);
    cluster.fabric = Box::new(move |from, to, _| if from.1 == 0 && (from.0 < 8) != (to.0 < 8) { share } else { 1.0 });
    cluster
}

fn failed(mut cluster: Simulation) -> Acceptance {
    let result = cluster.accept();
    assert_eq!(result.verdict, Verdict::Fail);
    result
}

#[test]
fn a_leaf_fails_until_it_is_mended_whichever_hosts_are_retested() {
    let only_the_leaf = Allowed { host: &|host| place(host, "mlx5_0").0 < 8, ..EVERYTHING };
    for share in [0.0, 0.5] {
        let first = failed(leaf(share));
        assert_eq!(leaf(share).retest(&first, &EVERYTHING).verdict, Verdict::Fail);
        assert_eq!(leaf(share).retest(&first, &only_the_leaf).verdict, Verdict::Fail);
        let unproven = cluster(&[]).retest(&first, &only_the_leaf);
        assert!(unproven.findings[0].evidence.contains("were not repeated"), "{:?}", unproven.findings);
        assert_eq!(cluster(&[]).retest(&unproven, &EVERYTHING).verdict, Verdict::Pass);
    }
}

#[test]
fn what_failed_under_load_is_repeated_under_load() {
    let crowded = || {
        let mut cluster = cluster(&[]);
        cluster.fabric = Box::new(|from, _, stage| if stage == Stage::Retest || from.0 % 2 == 0 { 1.0 } else { 0.0 });
        cluster
    };
    let first = failed(crowded());
    assert_eq!(crowded().retest(&first, &EVERYTHING).verdict, Verdict::Fail);
    assert_eq!(cluster(&[]).retest(&first, &EVERYTHING).verdict, Verdict::Pass);
}

#[test]
fn a_finding_on_a_rail_that_is_not_retested_stands() {
    let first = failed(cluster(&[((9, 1), Defect::Cable(0.5))]));
    let second = cluster(&[]).retest(&first, &Allowed { rail: &|rail| rail == "mlx5_0", ..EVERYTHING });
    assert_eq!((findings(&second), second.evidence.measurements.len()), (findings(&first), 0));
}

#[test]
fn a_neighbour_that_the_repair_knocked_is_found_and_the_rest_show_their_age() {
    let first = failed(cluster(&[((9, 1), Defect::Cable(0.5))]));
    let second = cluster(&[((9, 0), Defect::Cable(0.5))]).retest(&first, &EVERYTHING);
    assert_eq!(findings(&second), ["fail 9 mlx5_0 cable"]);
    let fresh: Vec<_> = second.nics.iter().filter(|nic| !nic.carried).map(|nic| place(&nic.host, &nic.rail)).collect();
    assert_eq!(fresh, [(9, 0), (9, 1)]);
    assert!(second.nics.iter().all(|nic| nic.measured.is_some()));
}

#[test]
fn findings_stand_when_no_host_can_be_reached() {
    let defects = [((3, 0), Defect::Slot(0.5)), ((9, 1), Defect::Cable(0.5)), ((20, 0), Defect::Down)];
    let first = failed(cluster(&defects));
    let mut unreachable = cluster(&[]);
    unreachable.launcher_is_broken = true;
    let second = unreachable.retest(&first, &EVERYTHING);
    let failures: Vec<String> = findings(&second).into_iter().filter(|line| line.starts_with("fail")).collect();
    assert_eq!(failures, findings(&first));
    let third = cluster(&[]).retest(&second, &EVERYTHING);
    assert_eq!((third.verdict, third.count(Grade::Pass)), (Verdict::Pass, 64));
}

#[test]
fn a_partner_that_has_gone_bad_is_not_vouched_for_by_its_old_figures() {
    let first = failed(cluster(&[((3, 0), Defect::Cable(0.5))]));
    let clean = cluster(&[]).retest(&first, &EVERYTHING);
    let mut ends = clean.evidence.measurements.iter().map(|it| place(&it.to.host, &it.to.nic));
    let partner = ends.find(|(host, nic)| *host != 3 && *nic == 0).unwrap();
    let mut later = cluster(&[(partner, Defect::Cable(0.5))]);
    let second = later.retest(&first, &EVERYTHING);
    let is_misleading =
        |it: &Finding| it.status == Grade::Fail && it.host.is_none() || it.evidence.contains("fine with others");
    assert!(!second.findings.is_empty() && !second.findings.iter().any(is_misleading), "{:#?}", second.findings);
    let third = later.retest(&second, &EVERYTHING);
    let failures = third.findings.iter().map(|it| Some(place(it.host.as_ref()?, it.nic.as_ref()?)));
    assert_eq!(Vec::from_iter(failures), [Some(partner)], "{:#?}", third.findings);
}

#[test]
fn a_retest_says_what_is_repaired_what_is_still_bad_and_what_is_new() {
    let [repaired, still_bad, knocked] = [(3, 0), (9, 0), (3, 1)].map(|place| (place, Defect::Cable(0.5)));
    let hosts = |findings: Vec<&Finding>| {
        Vec::from_iter(findings.iter().map(|it| place(it.host.as_ref().unwrap(), "mlx5_0").0))
    };
    let progress = |result: &Acceptance| {
        let retest = result.retest.as_ref().unwrap();
        let [bad, new] =
            [&retest.still_bad, &retest.new].map(|all| hosts(all.iter().map(|at| &result.findings[*at]).collect()));
        [hosts(retest.repaired.iter().collect()), bad, new]
    };
    let first = failed(cluster(&[repaired, still_bad]));
    assert!(first.retest.is_none());
    let without_the_first = Allowed { host: &|host| place(host, "mlx5_0").0 != 3, ..EVERYTHING };
    assert_eq!(progress(&cluster(&[]).retest(&first, &without_the_first)), [vec![9], vec![3], vec![]]);

    let second = cluster(&[still_bad, knocked]).retest(&first, &EVERYTHING);
    assert_eq!(progress(&second), [vec![3], vec![9], vec![3]]);
    assert_eq!(progress(&cluster(&[]).retest(&second, &EVERYTHING)), [vec![3, 9, 3], vec![], vec![]]);
}
