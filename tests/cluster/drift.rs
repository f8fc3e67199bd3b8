//! `--baseline`: what is slower, missing, new or changed, and the clusters that only look so.

use judge::drift::SavedBaseline;
use judge::evidence::{Kind, Stage, Survey};
use judge::survey::SurveyedGpu;
use judge::verdict::{Acceptance, Finding, Grade, Verdict};

use crate::blame::EVERYTHING;
use crate::fat_trees::{Fabric, TWO_TIERS, cluster};
use crate::simulation::fat_tree::LinkDefect;
use crate::simulation::{Defect, Simulation};
use crate::support::{Lab, in_project, json_file};

const NOTHING: [&str; 0] = [];

/// Each as "STATUS HOST NIC PART CAUSE".
fn findings(result: &Acceptance) -> Vec<String> {
    let line = |found: &Finding| {
        let [host, nic] = [&found.host, &found.nic].map(|name| name.as_deref().unwrap_or("-"));
        format!("{} {host} {nic} {} {}", found.status, found.part, found.cause.unwrap())
    };
    result.findings.iter().map(line).collect()
}

fn sign_off(cluster: &mut Simulation) {
    let result = cluster.accept();
    assert_eq!(result.verdict, Verdict::Pass);
    cluster.baseline = Some(SavedBaseline::of(&result, "sign-off.json".into(), "2027-01-04T09:00:00Z".into()));
}

fn identify(host: usize, survey: &mut Survey) {
    survey.facts.insert("kernel".into(), "6.8".into());
    for port in &mut survey.ports {
        let place = port.place.clone().unwrap();
        (port.node_guid, port.serial) = (Some(format!("0x{host}0{place}")), Some(format!("MT{host}-{place}")));
        port.facts.insert("firmware".into(), "28.39".into());
    }
    let gpu = |number| SurveyedGpu {
        kind: Kind::Rocm,
        pci: format!("0000:{number}5:00.0"),
        serial: Some(format!("G{host}-{number}")),
        slot: Some(format!("OAM{number}")),
        is_off_the_bus: false,
    };
    survey.gpus = (1..=2).map(gpu).collect();
}

/// Eight hosts of four NICs that have been signed off.
fn signed_off(noise: f64) -> Simulation {
    let mut cluster = Simulation::new(8, 4, 1);
    (cluster.noise, cluster.survey) = (noise, Box::new(identify));
    sign_off(&mut cluster);
    cluster
}

fn after(change: impl Fn(usize, &mut Survey) + 'static) -> Acceptance {
    let mut cluster = signed_off(0.0);
    cluster.survey = Box::new(move |host, survey| {
        identify(host, survey);
        change(host, survey);
    });
    cluster.accept()
}

#[test]
fn noise_alone_is_no_drift() {
    for seed in 0..10 {
        let mut cluster = Simulation::new(64, 8, seed);
        sign_off(&mut cluster);
        let result = cluster.accept();
        assert_eq!((result.verdict, result.count(Grade::Fail)), (Verdict::Pass, 0), "{:?}", findings(&result));
    }
}

#[test]
fn a_cluster_or_a_rail_that_sank_fails_as_one_though_it_meets_its_limits() {
    let sunk = |share: f64, rails: std::ops::Range<usize>, max_drop| {
        let mut cluster = signed_off(0.003);
        cluster.fabric = Box::new(move |from, _, _| if rails.contains(&from.1) { share } else { 1.0 });
        cluster.limits.max_drop_percent = max_drop;
        cluster.accept()
    };
    let result = sunk(0.92, 0..4, None);
    assert_eq!((findings(&result), result.count(Grade::Fail)), (vec!["fail - - undetermined changed".into()], 32));
    assert!(result.findings[0].evidence.starts_with("32 of 32 NICs are slower"), "{}", result.findings[0].evidence);
    assert_eq!(findings(&sunk(0.92, 2..3, None)), ["fail - mlx5_2 undetermined changed"]);
    assert_eq!([findings(&sunk(0.97, 0..4, None)), findings(&sunk(0.92, 0..4, Some(10.0)))], [NOTHING; 2]);
}

#[test]
fn a_latency_that_rose_everywhere_fails_and_one_more_hop_does_not() {
    for (times, expected) in [(1.6, &["fail - - undetermined changed"][..]), (1.2, &NOTHING)] {
        let mut cluster = signed_off(0.003);
        cluster.accident =
            Box::new(move |_, _, _, _, reading| reading.latency_us = reading.latency_us.map(|us| us * times));
        assert_eq!(findings(&cluster.accept()), expected);
    }
}

#[test]
fn one_part_that_sank_is_named_until_a_retest_finds_it_mended() {
    for (defect, part) in
        [(Defect::Cable(0.92), "cable"), (Defect::Slot(0.92), "slot"), (Defect::GpuPath(0.92), "gpu-path")]
    {
        let mut cluster = signed_off(0.003);
        cluster.plant((2, 1), defect);
        let result = cluster.accept();
        let expected = [format!("fail gpu00003 mlx5_1 {part} changed")];
        assert_eq!((findings(&result), result.count(Grade::Pass)), (expected.to_vec(), 31));
        assert!(result.findings[0].time.is_some());
        assert_eq!(findings(&cluster.retest(&result, &EVERYTHING)), expected);
        assert_eq!(findings(&signed_off(0.003).retest(&result, &EVERYTHING)), NOTHING);
    }
}

#[test]
fn a_loopback_that_is_low_once_is_tried_again() {
    let mut cluster = signed_off(0.0);
    cluster.limits.warn_percent = 0.0;
    cluster.accident = Box::new(|from, to, stage, _, reading| {
        reading.gbps = reading
            .gbps
            .map(|gbps| if (from, to, stage) == ((2, 1), (2, 1), Stage::Loopback) { gbps * 0.92 } else { gbps });
    });
    assert_eq!(findings(&cluster.accept()), NOTHING);
}

#[test]
fn a_renamed_nic_or_host_is_no_change_and_a_replaced_part_is() {
    let renamed =
        after(|_, survey| survey.ports.iter_mut().for_each(|port| port.nic = port.nic.replace("mlx5_", "rdma")));
    assert_eq!(findings(&renamed), NOTHING);

    let mut cluster = signed_off(0.0);
    cluster.baseline.as_mut().unwrap().hosts.iter_mut().for_each(|host| host.name.insert_str(0, "old-"));
    assert_eq!(findings(&cluster.accept()), NOTHING);

    let replaced = after(|host, survey| match host {
        1 => (survey.ports[2].node_guid, survey.ports[2].serial) = (Some("0x99".into()), Some("MT99".into())),
        2 => survey.gpus[1].serial = Some("G99".into()),
        // Without root there is no serial, and GPUs may get other addresses.
        3 => survey.ports[0].serial = None,
        4 => survey.gpus[0].pci = "0000:77:00.0".into(),
        _ => {}
    });
    assert_eq!(findings(&replaced), ["warn gpu00002 mlx5_2 slot changed", "warn gpu00003 - gpu-path changed"]);
    assert_eq!(replaced.findings[0].evidence, "the NIC was replaced: its serial is MT99, and was MT1-2");
    assert_eq!(replaced.verdict, Verdict::Pass);
}

#[test]
fn a_part_that_vanished_is_named_by_its_serial_even_if_every_host_lacks_it() {
    let serials =
        |result: &Acceptance| Vec::from_iter(result.findings.iter().map(|it| it.identity.serial.clone().unwrap()));
    for hosts in [5..6, 0..8] {
        let mut cluster = signed_off(0.0);
        hosts.clone().for_each(|host| cluster.plant((host, 1), Defect::Missing));
        let result = cluster.accept();
        assert_eq!(serials(&result), Vec::from_iter(hosts.map(|host| format!("MT{host}-1"))));
        assert!(findings(&result).iter().all(|line| line.starts_with("fail") && line.ends_with("slot missing")));
        assert_eq!(findings(&signed_off(0.0).retest(&result, &EVERYTHING)), NOTHING);
    }
    let result = after(|host, survey| survey.gpus.retain(|gpu| host != 3 || gpu.pci != "0000:15:00.0"));
    assert_eq!(
        (findings(&result), serials(&result)),
        (vec!["fail gpu00004 - gpu-path missing".into()], vec!["G3-1".into()])
    );

    let mut cluster = signed_off(0.0);
    cluster.settings.excluded_nics = vec!["mlx5_1".into()];
    assert_eq!(findings(&cluster.accept()), NOTHING);
}

#[test]
fn new_parts_and_hosts_warn_and_hosts_that_were_not_asked_for_are_noted() {
    let mut cluster = signed_off(0.0);
    let baseline = cluster.baseline.as_mut().unwrap();
    baseline.hosts[0].nics.remove(3);
    baseline.hosts[7].nics.clear();
    baseline.hosts[7].name = "spare1".into();
    let result = cluster.accept();
    assert_eq!(findings(&result), ["warn gpu00001 mlx5_3 slot changed", "warn gpu00008 - host changed"]);
    assert!(result.not_checked.iter().any(|it| it.hosts == ["spare1"]));
}

#[test]
fn an_upgrade_of_many_is_one_finding() {
    let result = after(|host, survey| {
        survey.facts.extend((host < 5).then(|| ("kernel".into(), "6.11".into())));
        survey.ports[0].facts.insert("firmware".into(), if host == 7 { "28.10" } else { "28.41" }.into());
        survey.ports[0].facts.insert("PFC".into(), "on for priority 3".into());
    });
    assert_eq!(
        Vec::from_iter(result.findings.iter().map(|found| &*found.evidence)),
        [
            "kernel changed from 6.8 to 6.11 on gpu[00001-00005]",
            "firmware changed from 28.39 to 28.41 on 7 NICs of gpu[00001-00007]",
            "firmware changed from 28.39 to 28.10"
        ]
    );
}

#[test]
fn a_nic_on_another_port_warns_and_a_cable_that_is_gone_fails() {
    for fabric in [Fabric::Ethernet, Fabric::InfiniBand] {
        let mut then = cluster(fabric, TWO_TIERS, 1, &[]);
        sign_off(&mut then);
        assert_eq!(findings(&then.accept()), NOTHING);
        then.tree.as_mut().unwrap().swapped = Some([(0, 1), (9, 1)]);
        assert_eq!(
            findings(&then.accept()),
            ["warn gpu00001 mlx5_1 cable changed", "warn gpu00010 mlx5_1 cable changed"]
        );
    }
    let mut then = cluster(Fabric::InfiniBand, TWO_TIERS, 1, &[]);
    sign_off(&mut then);
    then.tree.as_mut().unwrap().links[5].defect = Some(LinkDefect::Unplugged);
    let result = then.accept();
    assert_eq!(findings(&result), ["fail - - fabric down"]);
    assert_eq!(then.tree.as_ref().unwrap().named_by(&result.findings[0]), [5]);
    assert_eq!(findings(&cluster(Fabric::InfiniBand, TWO_TIERS, 1, &[]).retest(&result, &EVERYTHING)), NOTHING);
    assert_eq!(findings(&then.retest(&result, &EVERYTHING)), ["fail - - fabric down"]);
    then.discovery.is_off = true;
    assert_eq!(then.retest(&result, &EVERYTHING).verdict, Verdict::Fail);
}

#[test]
fn a_gpu_of_another_kind_and_a_cards_partitions_are_no_change() {
    let mut cluster = signed_off(0.0);
    let baseline = cluster.baseline.as_mut().unwrap();
    let host = &mut baseline.hosts[2];
    host.gpus.push(SurveyedGpu { kind: Kind::Cuda, pci: "0000:03:00.0".into(), serial: None, ..host.gpus[0].clone() });
    host.gpu_count += 1;
    assert_eq!(findings(&cluster.accept()), NOTHING);
    assert_eq!(findings(&after(|_, survey| survey.accelerators = Some(16))), NOTHING);

    // A baseline without addresses has the number that the runtime lists.
    cluster
        .baseline
        .iter_mut()
        .flat_map(|it| &mut it.hosts)
        .for_each(|host| (host.gpus, host.gpu_count) = (Vec::new(), 16));
    cluster.survey = Box::new(|host, survey| {
        identify(host, survey);
        survey.accelerators = Some(16);
    });
    assert_eq!(findings(&cluster.accept()), NOTHING);
}

#[test]
fn a_result_of_the_first_release_serves_and_other_settings_are_refused() {
    let lab = Lab::new();
    let old = in_project("tests/fixtures/accept.json");
    let variant = |name: &str, change: &dyn Fn(&mut serde_json::Value)| {
        let mut result = json_file(&old);
        change(&mut result);
        std::fs::write(lab.path(name), result.to_string()).unwrap();
    };
    let compare = |now: &str, then: &str| lab.run_without_nic(&format!("report {now} --baseline {then} --format json"));
    let changed = |now, then| {
        let result = compare(now, then).exits(1).json();
        result["findings"].as_array().unwrap().iter().filter(|found| found["cause"] == "changed").count()
    };
    variant("same.json", &|_| ());
    variant("larger.json", &|result| result["settings"]["size"] = 8_388_608.into());
    variant("slower.json", &|result| {
        for measurement in result["measurements"].as_array_mut().unwrap() {
            measurement["gbps"] = measurement["gbps"].as_f64().map(|gbps| gbps * 0.92).into();
        }
    });
    assert_eq!([changed("same.json", "same.json"), changed("slower.json", "same.json")], [0, 1]);
    compare("same.json", "larger.json").exits(2).says("larger.json was taken with --size 8M");
    lab.run_without_nic("accept --hosts n1 --dry-run --baseline larger.json").exits(0).says("--size 8M");
    lab.run_without_nic("accept --hosts n1 --dry-run --baseline larger.json --size 1M")
        .exits(2)
        .says("cannot be compared");
    lab.run_without_nic("report slower.json --baseline same.json --out same.json").exits(2).says("would be lost");
    lab.run_without_nic("report slower.json --baseline same.json --out page.html").says("own verdict was fail");
    compare("same.json", "page.html").exits(2).says("give the file of --out FILE.json");
    lab.run_without_nic("report same.json --max-drop 3").exits(2).says("without --baseline");
    lab.run_without_nic("report same.json --baseline same.json --max-drop 0.05").exits(2).says("as in 5");
    compare("same.json", &in_project("tests/fixtures/doctor.json").display().to_string()).exits(2).says("of kind");
}

#[test]
fn a_run_is_held_against_an_earlier_run() {
    let lab = Lab::new();
    let mut run = json_file(in_project("tests/fixtures/run.json"));
    std::fs::write(lab.path("then.json"), run.to_string()).unwrap();
    let row = run["results"].as_array_mut().unwrap().iter_mut().find(|row| row["test"] == "bw").unwrap();
    row["gbps"] = (row["gbps"].as_f64().unwrap() * 0.92).into();
    std::fs::write(lab.path("now.json"), run.to_string()).unwrap();
    let report = |flags| lab.run_without_nic(&format!("report now.json --baseline then.json --min-gbps 0.001 {flags}"));
    report("").exits(1).says("8.0% slower than the earlier");
    report("--max-drop 10").exits(0);
}
