//! For node_exporter's textfile collector, in Prometheus' base units.

use std::collections::BTreeMap;

use base::text::printable;
use judge::verdict::{Acceptance, Grade, NicVerdict, Verdict};

use super::repairs::between_switches;

type Sample = (String, f64);

pub fn write(result: &Acceptance) -> String {
    let verdicts = [Verdict::Pass, Verdict::Fail, Verdict::Incomplete];
    let verdict =
        verdicts.map(|verdict| (labels(&[("verdict", verdict.into())]), f64::from(verdict == result.verdict)));
    let counts = Grade::ALL.map(|status| (labels(&[("status", status.into())]), result.count(status) as f64));
    // Two series with the same labels would have the whole file refused.
    let mut findings: BTreeMap<String, f64> = BTreeMap::new();
    for finding in &result.findings {
        let host = finding.host.as_deref().unwrap_or_default();
        let nic = finding.nic.as_deref().unwrap_or_default();
        let series =
            labels(&[("host", host), ("nic", nic), ("part", finding.part.into()), ("status", finding.status.into())]);
        *findings.entry(series).or_default() += 1.0;
    }
    let mut links: BTreeMap<String, f64> = BTreeMap::new();
    for (finding, link) in result.findings.iter().filter_map(|finding| Some((finding, between_switches(finding)?))) {
        *links.entry(labels(&[("link", &link), ("status", finding.status.into())])).or_default() += 1.0;
    }
    let not_checked = BTreeMap::from_iter(result.not_checked.iter().map(|it| (labels(&[("what", &it.what)]), 1.0)));
    let coverage = result.coverage.iter().flat_map(|it| [("yes", it.crossed), ("no", it.uncrossed.len())]);
    let coverage = coverage.map(|(crossed, count)| (labels(&[("crossed", crossed)]), count as f64));
    let of_nic =
        |nic: &NicVerdict, more: &[(&str, &str)]| labels(&[&[("host", &*nic.host), ("nic", &nic.nic)], more].concat());
    let nics = || result.nics.iter();
    let statuses = nics().map(|nic| (of_nic(nic, &[("status", nic.status.into())]), 1.0));
    let rates = nics().flat_map(|nic| {
        let directions = [("send", nic.send_gbps), ("receive", nic.receive_gbps)].into_iter();
        directions.filter_map(move |(direction, gbps)| {
            Some((of_nic(nic, &[("direction", direction)]), (gbps? * 1e9 / 8.0).round()))
        })
    });
    let latencies = nics().filter_map(|nic| Some((of_nic(nic, &[]), nic.latency_us? / 1e6)));
    let disturbed = nics().map(|nic| (of_nic(nic, &[]), f64::from(nic.disturbed.is_some())));
    [
        family("verdict", "1 for the verdict that was reached.", verdict),
        family("nics", "NICs by status.", counts),
        family("findings", "Entries of the repair list.", findings),
        family("not_checked", "What the verdict says nothing of.", not_checked),
        family("link_findings", "Those of them that lie between switches.", links),
        family("links", "Known links between switches, by whether flows crossed them both ways.", coverage),
        family("nic_status", "1 for the status that each NIC has.", statuses),
        family("nic_bytes_per_second", "Payload rate with good partners.", rates),
        family("nic_latency_seconds", "Median round trip of an RDMA read.", latencies),
        family("nic_disturbed", "1 if a thread lost its CPU in one of the NIC's measurements.", disturbed),
    ]
    .concat()
}

fn family(name: &str, help: &str, samples: impl IntoIterator<Item = Sample>) -> String {
    let name = format!("rdma_gpu_bench_{name}");
    let samples: String = samples.into_iter().map(|(labels, value)| format!("{name}{{{labels}}} {value}\n")).collect();
    format!("# HELP {name} {help}\n# TYPE {name} gauge\n{samples}")
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let label = |(name, value): &(&str, &str)| {
        format!("{name}=\"{}\"", printable(value).replace('\\', "\\\\").replace('"', "\\\""))
    };
    pairs.iter().map(label).collect::<Vec<_>>().join(",")
}
