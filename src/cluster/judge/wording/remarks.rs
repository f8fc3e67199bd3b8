//! The notes of a verdict.

use crate::cluster::evidence::Kind;
use crate::cluster::hosts::compress;
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::notes::Note;
use crate::cluster::verdict::Remark;
use crate::plan::units::show_number;
use crate::statistics::distinct;
use crate::text::{count, natural_key};

use super::{fabric, of_check};

pub fn remark(graded: &Graded, note: &Note) -> Remark {
    let name = |host: &usize| graded.evidence.hosts[*host].name.clone();
    let remark = |text: String, hosts: &[usize]| Remark {
        text,
        hosts: distinct(hosts.iter().copied()).iter().map(name).collect(),
    };
    match note {
        Note::Accidents { measurements, passed, hosts } => {
            let short = count(*measurements, "measurement");
            remark(
                format!("{short} fell short between NICs that are fine otherwise; {passed} ran again alone and passed"),
                hosts,
            )
        }
        Note::Collisions { short, all, share, hosts } => {
            let ratio =
                Some(1.0 / share).filter(|ratio| *ratio >= 1.5).map(|it| format!(", as in a fabric of {it:.1}:1"));
            let text = format!(
                "{short} of {all} flows on unknown paths fell short while all ran, as flows that share a link do; together they \
                 carried {:.0}% of their NICs' rate{}",
                100.0 * share,
                ratio.unwrap_or_default()
            );
            remark(text, hosts)
        }
        Note::Fabric(note) => remark(fabric::note(graded, note), &[]),
        Note::Unmeasured { measurements, first_error, hosts } => remark(
            format!("{} could not be made, the first because: {first_error}", count(*measurements, "measurement")),
            hosts,
        ),
        Note::Staggered { measurements, hosts } => {
            let text = format!(
                "{} did not run at the same time as the other flows of their hosts, which could hide a shared bottleneck; \
                 free the hosts' CPUs, or raise --duration",
                count(*measurements, "measurement")
            );
            remark(text, hosts)
        }
        Note::OffCpu { measurements, hosts } => {
            let text = format!(
                "in {} the sending thread lost its CPU for a time, which is left out of the figure; free the hosts' CPUs",
                count(*measurements, "measurement")
            );
            remark(text, hosts)
        }
        Note::Check { check, hosts } => {
            remark(format!("on {}, {}; {}", name(&hosts[0]), of_check(check), check.action), hosts)
        }
        Note::UnreadCounters(unread) => {
            let (first, names) = unread.first_key_value().expect("a note has a NIC");
            let text = format!(
                "errors could go unseen on {} with counters that are unreadable, at their maximum or were reset, \
                 as {} on {}; reset them and run again",
                count(unread.len(), "NIC"),
                Vec::from_iter(names.iter().copied()).join(", "),
                graded.fleet.nics[*first].id
            );
            remark(text, &unread.keys().map(|nic| graded.host_of(*nic)).collect::<Vec<_>>())
        }
        Note::UntestedGpus { gpus, hosts } => {
            let gpu = graded.evidence.hosts[hosts[0]].survey.iter().flat_map(|survey| &survey.gpus).next();
            let why = match gpu.filter(|_| graded.memory() == Kind::Host) {
                Some(gpu) => format!("the run was on host memory; add --mem {}", gpu.kind),
                None => "they are hidden, or their NICs were not tested".into(),
            };
            remark(format!("no measurement went through {}: {why}", count(*gpus, "GPU")), hosts)
        }
        Note::LeftOut { reason, nics, hosts } => {
            let mut nics = Vec::from_iter(nics.iter().copied());
            nics.sort_by_key(|nic| natural_key(nic));
            remark(format!("left out {}: {}", compress(nics), reason.words()), hosts)
        }
        Note::UnrepeatedIncasts(nics) => {
            let text = format!(
                "{} fell short in an incast and were not confirmed alone, so a shared link may be the cause; try `traffic incast`",
                count(nics.len(), "receiver")
            );
            remark(text, &nics.iter().map(|nic| graded.host_of(*nic)).collect::<Vec<_>>())
        }
        Note::Reads(hosts) => {
            let text = format!(
                "bandwidth is that of reads: the EFAs of {} have no RDMA writes, which take rdma-core 46, driver 2.4 and \
                 the cards of p5 on",
                count(hosts.len(), "host")
            );
            remark(text, hosts)
        }
        Note::NotInThisRun(hosts) => Remark {
            text: format!("this run lacks {} of the baseline", count(hosts.len(), "host")),
            hosts: hosts.iter().map(|host| host.to_string()).collect(),
        },
        Note::OtherMemory(memory) => remark(
            format!(
                "the baseline was taken with --mem {memory}, so of the figures only loopback on host memory is compared"
            ),
            &[],
        ),
        Note::HeldByPcie(rails) => {
            let names = compress(rails.iter().map(|rail| graded.fleet.rails[*rail].name.as_str()));
            let gbps = show_number(graded.expected[rails[0]].gbps().unwrap_or_default());
            let hint = if graded.memory() == Kind::Host {
                "; a GPU may be nearer, so try --mem cuda or --mem rocm"
            } else {
                ""
            };
            let nics = rails.iter().flat_map(|rail| &graded.fleet.rails[*rail].nics);
            remark(
                format!(
                    "on {names}, fully trained PCIe links carry less than the port, so {gbps} Gb/s is expected{hint}"
                ),
                &nics.map(|nic| graded.host_of(*nic)).collect::<Vec<_>>(),
            )
        }
    }
}
