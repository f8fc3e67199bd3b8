//! The search for what makes a ring slow, against a library whose rate is a function of the ring.

use machine::port::LeftOut;

use crate::cards::Card;
use crate::collective_record::*;
use crate::evidence::{Code, Failure, Kind, LinkLayer, SurveyedPort};
use crate::fleet::Fleet;
use crate::proof::{Ledger, Proof};
use crate::rings::{Group, Rings};
use crate::testing::{Cluster, NOTHING};
use crate::verdict::{Acceptance, Paths};

/// Two rails of 392 Gb/s carry 784.
const HEALTHY: f64 = 760.0;

fn cluster(hosts: usize) -> Cluster {
    let mut cluster = Cluster::on(Kind::Cuda, hosts, 2);
    let nics = vec!["nic0".to_owned(), "nic1".into()];
    let transport = Some(LibraryTransport::Rdma);
    let used = LibraryUse {
        transport,
        nics: nics.clone(),
        offered_nics: nics,
        gpudirect: Some(true),
        ..LibraryUse::default()
    };
    let library = |host| HostLibrary {
        host: format!("host{host}"),
        name: "NCCL".into(),
        version: [2, 28, 3],
        path: Some("libnccl.so".into()),
        used: Some(used.clone()),
        ..HostLibrary::default()
    };
    cluster.evidence.collectives =
        Some(CollectiveRecord { libraries: (0..hosts).map(library).collect(), ..Default::default() });
    for host in 0..hosts {
        let card = |gpu| Card { pci: format!("g{gpu}"), indices: vec![gpu], is_in_use: true, ..Card::default() };
        cluster.survey(host).cards = vec![card(0), card(1)];
        cluster.survey(host).ports.iter_mut().for_each(|port| port.link.link_layer = Some(LinkLayer::InfiniBand));
    }
    cluster
}

fn used(cluster: &mut Cluster, host: usize) -> &mut LibraryUse {
    cluster.evidence.collectives.as_mut().unwrap().libraries[host].used.as_mut().unwrap()
}

/// A ring that gets this share of a healthy one's rate.
fn share(group: &Group, share: f64) -> Ring {
    let whole = if group.hosts.len() == 1 { 3000.0 } else { HEALTHY / if group.gpu.is_some() { 2.0 } else { 1.0 } };
    Ring { busbw_gbps: Some(whole * share), ..Ring::default() }
}

fn slow_if(is_slow: impl Fn(&Group) -> bool) -> impl Fn(&Group) -> Ring {
    move |group| share(group, if is_slow(group) { 0.5 } else { 1.0 })
}

fn crosses(group: &Group, host: usize) -> bool {
    group.hosts.len() > 1 && group.hosts.contains(&host)
}

/// Gives the result, and how many rounds it took.
fn search(Cluster { mut evidence, limits }: Cluster, ring: impl Fn(&Group) -> Ring) -> (Acceptance, u32) {
    let (fleet, mut record) = (Fleet::of(&evidence), evidence.collectives.take().unwrap());
    let mut ledger = Ledger::new(&fleet, &evidence, &limits, Paths::Unknown);
    ledger.add_all(&evidence);
    let (proof, mut round) = (Proof::of(&ledger), 0);
    while let groups @ [_, ..] = &Rings::of(&proof, &record).next()[..] {
        round += 1;
        let gpus = groups.iter().flat_map(|it| {
            it.hosts.iter().flat_map(move |host| it.gpu.map_or(0..2, |gpu| gpu..gpu + 1).map(move |gpu| 2 * host + gpu))
        });
        assert_eq!(base::statistics::distinct(gpus.clone()).len(), gpus.count(), "rings share a GPU in {groups:?}");
        assert!(round < 40, "{groups:?}");
        record.rings.extend(groups.iter().map(|group| {
            let hosts = group.hosts.iter().map(|host| format!("host{host}")).collect();
            Ring { round, hosts, gpu: group.gpu, is_a_trial: group.is_a_trial, ..ring(group) }
        }));
    }
    drop(proof);
    drop(ledger);
    evidence.collectives = Some(record);
    (crate::judge(evidence, limits), round)
}

/// Each as "GRADE HOST GPU CAUSE".
fn named(result: &Acceptance) -> Vec<String> {
    let line = |it: &crate::verdict::Finding| {
        let [host, gpu] = [&it.host, &it.gpu].map(|name| name.as_deref().unwrap_or("-"));
        format!("{} {host} {gpu} {}", it.status, it.cause.unwrap())
    };
    result.findings.iter().map(line).collect()
}

#[test]
fn a_healthy_ring_takes_one_round_and_one_that_its_hosts_hold_back_two() {
    let (result, rounds) = search(cluster(8), slow_if(|_| false));
    assert_eq!((named(&result), rounds), (vec![], 1));
    assert_eq!(result.library.unwrap().ring.unwrap().expected_gbps, Some(784.0));

    let (result, rounds) = search(cluster(8), |_| Ring { busbw_gbps: Some(500.0), ..Ring::default() });
    assert_eq!((named(&result), rounds), (vec![], 2));
    assert_eq!(result.library.unwrap().ring.unwrap().expected_gbps, Some(500.0));
}

#[test]
fn a_slow_ring_within_hosts_excuses_only_what_their_links_account_for() {
    let with = |gbps, off_cpu_share, bad| {
        move |group: &Group| match group.hosts.len() {
            1 => Ring { busbw_gbps: Some(gbps), off_cpu_share, ..Ring::default() },
            _ => slow_if(|it| it.hosts.len() > 1 && (bad == 99 || it.hosts.contains(&bad)))(group),
        }
    };
    assert_eq!(named(&search(cluster(8), with(380.0, 0.3, 2)).0), ["fail host2 - slow"]);
    assert_eq!(named(&search(cluster(8), with(200.0, 0.0, 2)).0), ["fail host2 - slow"]);
    assert_eq!(named(&search(cluster(8), with(200.0, 0.0, 99)).0), NOTHING);

    for (link_gbps, found) in [(400.0, &[][..]), (3000.0, &["fail - - slow"])] {
        let mut linked = cluster(4);
        linked
            .evidence
            .collectives
            .iter_mut()
            .flat_map(|it| &mut it.libraries)
            .for_each(|it| it.link_gbps = Some(link_gbps));
        assert_eq!(named(&search(linked, with(380.0, 0.0, 99)).0), found);
    }

    let mut through_host_memory = cluster(2);
    for host in 0..2 {
        used(&mut through_host_memory, host).uses_host_memory = true;
        for (card, to) in through_host_memory.survey(host).cards.iter_mut().zip(["g1", "g0"]) {
            let (to, kind, distance) = (to.into(), "nvlink".into(), machine::pairing::Distance::Numa);
            card.links = vec![crate::cards::CardLink { to, kind, count: None, gbps: None, distance }];
        }
    }
    let found = named(&search(through_host_memory, with(380.0, 0.0, 99)).0);
    assert!(found.contains(&"fail host0 - setting".into()), "{found:?}");
}

#[test]
fn slow_hosts_and_their_rails_are_named_in_rounds_that_do_not_grow_with_the_hosts() {
    for hosts in [3, 5, 8, 128] {
        for bad in [0, 1, hosts - 1] {
            let (result, rounds) = search(cluster(hosts), slow_if(|it| crosses(it, bad) && it.gpu != Some(0)));
            assert_eq!(named(&result), [format!("fail host{bad} g1 slow")]);
            assert!(rounds <= 9, "{rounds} rounds for host {bad} of {hosts}");
        }
    }
    let (result, _) = search(cluster(16), slow_if(|it| [4, 5, 11].iter().any(|bad| crosses(it, *bad))));
    assert_eq!(named(&result), ["fail host4 - slow", "fail host5 - slow", "fail host11 - slow"]);
}

#[test]
fn a_host_that_is_slow_by_itself_is_named_without_a_partner() {
    let (result, rounds) = search(cluster(8), |it| Ring {
        busbw_gbps: Some(if it.hosts.contains(&6) { 300.0 } else { HEALTHY }),
        ..Ring::default()
    });
    assert_eq!((named(&result), rounds), (vec!["fail host6 - slow".into()], 4));
    assert!(result.findings[0].evidence.starts_with("a ring of its own GPUs reaches 300.00 Gb/s, 39% of the 760.00"));
}

#[test]
fn what_shows_only_between_two_groups_is_found_by_halves() {
    for hosts in [16, 128] {
        let (result, rounds) = search(cluster(hosts), slow_if(|it| it.hosts.contains(&3) && it.hosts.contains(&4)));
        assert_eq!(named(&result), ["fail - - slow"]);
        assert!(result.findings[0].evidence.ends_with("while host[0-3] and host[4-7] each pass by themselves"));
        assert!(rounds <= 4 + hosts.ilog2(), "{rounds} rounds for {hosts}");
    }
}

#[test]
fn what_all_hosts_share_blames_none_of_them() {
    let (result, _) = search(cluster(8), slow_if(|it| it.hosts.len() > 1 && it.gpu != Some(0)));
    assert_eq!(named(&result), ["fail - - slow"]);
    assert!(result.findings[0].evidence.contains("so they share the cause; the rail of GPU 1 is at fault"));
    let (result, _) = search(cluster(2), slow_if(|it| crosses(it, 1)));
    assert!(named(&result) == ["fail - - slow"] && result.findings[0].evidence.contains("which of the two"));
}

#[test]
fn a_ring_that_is_slow_only_once_or_without_its_cpus_or_at_its_size_fails_nothing() {
    let rounds = std::cell::Cell::new(0);
    assert_eq!(named(&search(cluster(8), slow_if(|_| rounds.replace(rounds.get() + 1) == 0)).0), NOTHING);
    let waiting = |group: &Group| Ring { off_cpu_share: 0.6, ..slow_if(|it| crosses(it, 2))(group) };
    assert_eq!(named(&search(cluster(8), waiting).0), ["untested - - slow"]);
    let rising =
        |group: &Group| Ring { is_still_rising: group.hosts.len() > 8, ..slow_if(|it| it.hosts.len() > 8)(group) };
    let (result, _) = search(cluster(16), rising);
    assert_eq!(named(&result), NOTHING);
    assert!(result.not_checked.iter().any(|it| it.what == "the rate of a ring of all 16 hosts"));
}

#[test]
fn a_rank_that_breaks_its_rings_fails_only_if_it_does_so_again() {
    let broken = |code, is_named: bool| {
        let failed_ranks =
            Vec::from_iter(is_named.then(|| NamedRank { rank: 7, host: "host3".into(), gpu: "g1".into() }));
        Ring { error: Some(Failure::new(code, "no")), failed_ranks, ..Ring::default() }
    };
    let has_it = |group: &Group| group.hosts.contains(&3) && group.gpu != Some(0);
    let with =
        |code, is_named| move |group: &Group| if has_it(group) { broken(code, is_named) } else { share(group, 1.0) };
    let (result, rounds) = search(cluster(8), with(Code::PeerLost, true));
    assert_eq!((named(&result), rounds), (vec!["fail host3 g1 dead".into()], 3));
    assert_eq!(named(&search(cluster(8), with(Code::Timeout, false)).0), ["fail host3 g1 dead"]);

    let once = |code| {
        let is_first = std::cell::Cell::new(true);
        named(
            &search(cluster(8), |group| if is_first.replace(false) { broken(code, true) } else { share(group, 1.0) }).0,
        )
    };
    assert_eq!([once(Code::PeerLost), once(Code::Mismatch)], [["warn host3 g1 dead"], ["fail - - corrupt"]]);
    // The damage reaches a rank of host 3 from host 5.
    let damaged = |group: &Group| if crosses(group, 5) { broken(Code::Mismatch, true) } else { share(group, 1.0) };
    assert_eq!(named(&search(cluster(8), damaged).0), ["fail host5 - corrupt"]);
}

#[test]
fn a_variable_that_may_help_is_advised_only_once_it_has() {
    let on_roce = || {
        let mut cluster = cluster(4);
        (0..4).for_each(|host| {
            cluster.survey(host).ports.iter_mut().for_each(|it| it.link.link_layer = Some(LinkLayer::Ethernet))
        });
        cluster
    };
    let (result, _) = search(on_roce(), slow_if(|it| it.hosts.len() > 1 && !it.is_a_trial));
    assert_eq!(named(&result), ["fail - - setting"]);
    assert_eq!(result.findings[0].action, "Set `export NCCL_IB_QPS_PER_CONNECTION=4` for jobs.");
    for is_slow in [false, true] {
        assert_eq!(search(on_roce(), slow_if(|it| is_slow && crosses(it, 1))).0.library.unwrap().variables, []);
    }
}

#[test]
fn a_front_end_nic_fails_only_where_the_library_sends_through_it() {
    let with_a_front_end = |is_used: bool| {
        let mut cluster = cluster(3);
        for host in 0..3 {
            let mut port = SurveyedPort { nic: "nic9".into(), ..cluster.survey(host).ports[0].clone() };
            port.link.left_out = Some(LeftOut::FrontEnd);
            cluster.survey(host).ports.push(port);
            used(&mut cluster, host).offered_nics.push("nic9".into());
        }
        used(&mut cluster, 1).nics.extend(is_used.then(|| "nic9".into()));
        search(cluster, slow_if(|_| false)).0
    };
    assert_eq!(named(&with_a_front_end(false)), NOTHING);
    let result = with_a_front_end(true);
    assert_eq!(named(&result), ["fail host1 - setting"]);
    assert_eq!(result.library.unwrap().variables[0].text, "export NCCL_IB_HCA='=nic0:1,nic1:1'");
}

#[test]
fn a_missing_gpudirect_fails_only_where_it_costs_the_ring() {
    let staged = || {
        let mut cluster = cluster(3);
        used(&mut cluster, 2).gpudirect = Some(false);
        cluster
    };
    assert_eq!(named(&search(staged(), slow_if(|_| false)).0), ["warn host2 - setting"]);
    let (result, _) = search(staged(), slow_if(|it| crosses(it, 2) && !it.is_a_trial));
    assert_eq!(named(&result), ["fail host2 - setting"]);
    assert!(result.findings[0].action.starts_with("Set `export NCCL_NET_GDR_LEVEL=SYS`"), "{:?}", result.findings);
}
