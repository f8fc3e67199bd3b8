//! The sentences about what differs from the baseline.

use super::host_list;
use crate::cluster::drift::Figure;
use crate::cluster::evidence::Kind;
use crate::cluster::judge::fault::{Drift, Fault};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::rules::slower::Fall;
use crate::cluster::verdict::{Grade, Part};
use crate::fabric::graph::show_link;
use crate::plan::units::show_number;
use crate::text::count;

pub fn evidence(graded: &Graded, fault: &Fault, drift: &Drift) -> String {
    let unknown = |serial: &Option<String>| serial.clone().unwrap_or("unknown".into());
    match drift {
        Drift::Slower(own) if fault.grade == Grade::Warn => format!("{}, in a single measurement", fall(graded, own)),
        Drift::Slower(own) => fall(graded, own),
        Drift::AllSlower { typical, all } => {
            let nics = fault.place.nics(graded.fleet);
            let hosts =
                host_list(graded, crate::statistics::distinct(nics.iter().map(|nic| graded.host_of(*nic))).into_iter());
            format!(
                "{} of {all} NICs are slower ({hosts}), so no one part is to blame; typically {}",
                nics.len(),
                fall(graded, typical)
            )
        }
        Drift::LinksSlower { then, now } => format!("flows between switches carry {}", against(*now, *then, "Gb/s")),
        Drift::NicGone { now: None, .. } => "missing: the baseline has this NIC".into(),
        Drift::NicGone { now: Some(port), .. } => match port.link.rate_gbps {
            _ if fault.grade == Grade::Untested => "the baseline has this NIC, and it was not passed in".into(),
            Some(gbps) if port.link.is_active() => {
                format!("the port runs at {gbps} Gb/s, and in the baseline at another rate")
            }
            _ => "the port is down, and in the baseline it was in use".into(),
        },
        Drift::GpuGone { had, has, .. } | Drift::NewGpus { had, has } => {
            format!("{} where the baseline has {had}", count(*has, "GPU"))
        }
        Drift::NewHost => "the baseline does not have this host".into(),
        Drift::NewNic => "the baseline does not have this NIC".into(),
        Drift::Replaced { what, then, now } => {
            let part = if fault.part == Part::Cable { "cable" } else { "NIC" };
            format!("the {part} was replaced: its {what} is {now}, and was {then}")
        }
        Drift::GpuReplaced { then, now } => {
            format!("the GPU was replaced: its serial is {}, and was {}", unknown(&now.serial), unknown(&then.serial))
        }
        Drift::Moved { switch, port } => format!("in the baseline it was on {switch} port {port}"),
        Drift::Recabled(then) if fault.grade == Grade::Fail => {
            format!("the baseline has the cable {}, and it is down or gone", show_link(then))
        }
        Drift::Recabled(then) => format!("in the baseline this cable went from {}", show_link(then)),
        Drift::Changed { change: [what, then, now], hosts, nics } => {
            let of = Some(*nics)
                .filter(|nics| *nics > 0)
                .map_or(String::new(), |nics| format!(" on {}", count(nics, "NIC")));
            let word = if of.is_empty() { "on" } else { "of" };
            let hosts = if hosts.is_empty() {
                String::new()
            } else {
                format!(" {word} {}", host_list(graded, hosts.iter().copied()))
            };
            format!("{what} changed from {then} to {now}{of}{hosts}")
        }
        Drift::OtherSettings(flags) => {
            format!("nothing was compared, because the baseline was taken with {}", flags.join(", "))
        }
        Drift::OtherHosts => {
            "nothing was compared, because the baseline has no host of this name or with these NICs".into()
        }
    }
}

fn fall(graded: &Graded, Fall { figure, then, now, .. }: &Fall) -> String {
    let (unit, place) = match figure {
        Figure::HostLoopback => ("Gb/s", format!("in loopback on {} memory", Kind::Host)),
        Figure::GpuLoopback => ("Gb/s", format!("in loopback on {} memory", graded.memory())),
        Figure::Send => ("Gb/s", "in sending".into()),
        Figure::Receive => ("Gb/s", "in receiving".into()),
        Figure::Latency => ("µs", "for a read".into()),
    };
    format!("{}, {place}", against(*now, *then, unit))
}

fn against(now: f64, then: f64, unit: &str) -> String {
    let (percent, way) = (100.0 * (now / then - 1.0).abs(), if now < then { "under" } else { "over" });
    format!("{} {unit}, {percent:.1}% {way} the baseline's {}", show_number(now), show_number(then))
}

/// `None` where the part's usual action holds.
pub fn action(drift: &Drift, grade: Grade) -> Option<&'static str> {
    Some(match drift {
        Drift::Slower(_) | Drift::LinksSlower { .. } | Drift::NicGone { now: Some(_), .. } => return None,
        Drift::AllSlower { .. } => {
            "Check what changed for all of them: firmware, drivers, the BIOS, and the switches' settings."
        }
        Drift::NicGone { .. } | Drift::GpuGone { .. } => super::actions::FIND_IT,
        Drift::Recabled(_) if grade == Grade::Fail => {
            "Reseat the cable at both switches, and see that both ports are on."
        }
        Drift::OtherSettings(_) | Drift::OtherHosts => "Give a baseline of these hosts, taken with these flags.",
        _ => "If that was meant, keep this result as the next baseline.",
    })
}
