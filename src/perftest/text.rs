//! perftest's stdout, as the programs that scrape it expect it.
//!
//! Some take any `BW` for a bandwidth test, any `error` or `fail` for a failure, or the first line with the size's
//! digits for the row, so no other line has them.

use serde_json::Value;

use super::job::Job;
use super::keys::Key;
use super::row::{Measured, Rates, latency_columns};
use crate::measure::payload::Payload;
use crate::peer::link::relaxed_ordering;
use crate::peer::site::Site;
use crate::plan::{Connect, Op, Test};
use crate::text::printable;
use crate::verbs::{Connection, Wiring};

const RULE: &str = "---------------------------------------------------------------------------------------\n";
/// The settings that share a line with the one before.
const SECOND_ON_LINE: [&str; 3] = ["Device", "Transport type", "Using SRQ"];
const IN_BYTES: [&str; 2] = ["Mtu", "Max inline data"];

/// Its label in the text, its key in JSON, and its value.
pub type Setting = (&'static str, &'static str, Value);

pub fn settings(job: &Job, site: &Site, wiring: &Wiring, connection: &Connection, checked: bool) -> Vec<Setting> {
    let (row, end) = (job.row(job.largest()), &site.end);
    let path = &site.rdma.as_ref().expect("perftest has no other transport").path;
    let (bandwidth, reads, cadence) = (row.test == Test::Bw, row.op == Op::Read, row.cadence(row.depth()));
    let switch = |on: bool| Some(Value::from(if on { "ON" } else { "OFF" }));
    let when = |holds: bool, value: u32| holds.then(|| Value::from(value));
    let index = end.memory.as_ref().and_then(|memory| memory.strip_prefix("cuda:")?.parse::<u32>().ok());
    let settings = [
        ("Dual-port", "Dual_port", switch(false)),
        ("Device", "Device", end.nic.clone().map(Value::from)),
        ("Number of qps", "Number_of_qps", Some(row.qps.into())),
        ("Transport type", "Transport_type", Some(if path.client.port.iwarp { "IW" } else { "IB" }.into())),
        ("Connection type", "Connection_type", Some("RC".into())),
        ("Using SRQ", "Using_SRQ", switch(false)),
        ("PCIe relax order", "PCIe_relax_order", switch(relaxed_ordering(site, &row))),
        ("ibv_wr* API", "ibv_wr_API", switch(false)),
        ("TX depth", "TX_depth", when(row.initiates(job.role), row.depth())),
        ("RX depth", "RX_depth", when(row.receives(job.role), connection.receive_depth)),
        ("Post List", "Post_List", when(cadence.batch > 1, cadence.batch)),
        ("CQ Moderation", "CQ_Moderation", when(bandwidth, job.row(job.sizes[0]).cadence(row.depth()).signal_every)),
        ("Mtu", "Mtu", Some(wiring.mtu.into())),
        (
            "Link type",
            "Link_type",
            Some(if end.link_layer.as_deref() == Some("Ethernet") { "Ethernet" } else { "IB" }.into()),
        ),
        ("GID index", "GID_index", wiring.global.map(|(index, _)| index.into())),
        ("Max inline data", "Max_inline_data", when(!reads, connection.inline)),
        ("Outstand reads", "Outstand_reads", when(reads, wiring.reads_initiated.into())),
        ("rdma_cm QPs", "rdma_cm_QPs", switch(path.connect == Connect::Cm)),
        ("", "cuda_device", index.map(Value::from)),
        ("Use ROCm memory", "Use_ROCm_memory", job.flags.use_rocm.and(switch(true))),
        ("Data ex. method", "Data_ex_method", Some("Ethernet".into())),
        ("TOS", "TOS", job.flags.tos.map(Value::from)),
        ("Payload check", "Payload_check", switch(checked)),
        ("Emulated by", "Emulated_by", end.emulated.clone().map(Value::from)),
    ];
    settings.into_iter().filter_map(|(label, key, value)| Some((label, key, value?))).collect()
}

/// The size is in hexadecimal, since its digits may be the message's.
pub fn allocation(site: &Site, payload: &Payload) -> String {
    let Some(route) = site.end.registration.filter(|_| !payload.is_host()) else { return String::new() };
    let (bytes, memory) = (payload.buffer.bytes(), site.arena.label());
    format!("allocated {bytes:#x} bytes of GPU buffer on {memory}, registered by {route}\n")
}

pub fn title(job: &Job) -> String {
    let op = match job.program.op {
        Op::Write if job.flags.write_with_imm => "RDMA_Write_imm",
        Op::Write => "RDMA_Write",
        Op::Read => "RDMA_Read",
        Op::Send => "Send",
    };
    let both = if job.flags.bidirectional { " Bidirectional" } else { "" };
    let list = if job.flags.post_list.is_some_and(|count| count > 1) { " Post List" } else { "" };
    format!("{op}{both}{list} {} Test", if job.program.test == Test::Bw { "BW" } else { "Latency" })
}

pub fn header(job: &Job, settings: &[Setting], [own, peers]: [&[Key]; 2]) -> String {
    let mut text = format!("{RULE}{:20}{}", "", title(job));
    for (label, _, value) in settings.iter().filter(|setting| !setting.0.is_empty()) {
        let value = printable(&value.as_str().map_or(value.to_string(), String::from));
        text += &match SECOND_ON_LINE.contains(label) {
            true => format!("\t\t{label:<15}: {value}"),
            false => format!("\n {label:<16}: {value}{}", if IN_BYTES.contains(label) { "[B]" } else { "" }),
        };
    }
    let addresses =
        own.iter().map(|key| address("local", key, job)).chain(peers.iter().map(|key| address("remote", key, job)));
    format!("{text}\n{RULE}{}{RULE}{}", addresses.collect::<String>(), columns(job))
}

fn address(side: &str, key: &Key, job: &Job) -> String {
    let lid = if key.lid == 0 { "0000".into() } else { format!("{:#04x}", key.lid) };
    let mut line = format!(" {side} address: LID {lid} QPN {:#06x} PSN {:#08x}", key.queue.number, key.queue.psn);
    if job.program.op == Op::Read {
        line += &format!(" OUT {:#04x}", key.reads);
    }
    if job.program.op != Op::Send {
        line += &format!(" RKey {:#08x} VAddr {:#016x}", key.place.key, key.place.address);
    }
    let gid = key.gid.map(|gid| format!(" GID: {}\n", gid.octets().map(|byte| format!("{byte:02}")).join(":")));
    line + "\n" + &gid.unwrap_or_default()
}

fn columns(job: &Job) -> String {
    let unit = if job.flags.report_gbits { "Gb/sec" } else { "MiB/sec" };
    match (job.program.test, job.iters) {
        (Test::Bw, _) => format!(" #bytes     #iterations    BW peak[{unit}]    BW average[{unit}]   MsgRate[Mpps]\n"),
        (_, None) => " #bytes        #iterations       t_avg[usec]    tps average\n".into(),
        _ => " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]   \
              99% percentile[usec]   99.9% percentile[usec] \n"
            .into(),
    }
}

fn rates(Rates { size, iterations, peak, average, mpps }: Rates) -> String {
    let decimals = if average < 0.1 { 6 } else { 2 };
    format!(
        " {size:<7}    {iterations:<10}       {peak:<7.decimals$}            {average:<7.decimals$}\t\t     {mpps:<7.6}\n"
    )
}

pub fn row(row: &Measured) -> String {
    match row {
        Measured::Bandwidth { own, peer } => rates(own.plus(*peer)),
        Measured::Latency { size, iterations, microseconds, per_second: Some(per_second) } => {
            format!(" {size:<7}       {iterations}            {:<7.2}        {per_second:<7.2}\n", microseconds.mean)
        }
        Measured::Latency { size, iterations, microseconds, per_second: None } => {
            let [min, max, typical, mean, stdev, p99, p99_9] = latency_columns(microseconds);
            format!(
                " {size:<7} {iterations}          {min:<7.2}        {max:<7.2}      {typical:<7.2}  \t       {mean:<7.2}     \t{stdev:<7.2}\t\t{p99:<7.2} \t\t{p99_9:<7.2}\n"
            )
        }
    }
}

pub fn footer(job: &Job, rows: &[Measured]) -> String {
    let direction = |title: &str, pick: fn(&Rates, &Option<Rates>) -> Option<Rates>| {
        let picked = rows
            .iter()
            .filter_map(|row| if let Measured::Bandwidth { own, peer } = row { pick(own, peer) } else { None });
        format!("\n {title} results: \n{RULE}{}{}{RULE}", columns(job), picked.map(rates).collect::<String>())
    };
    match job.flags.report_both {
        true => format!("{RULE}{}{}", direction("Local", |own, _| Some(*own)), direction("Remote", |_, peer| *peer)),
        false => RULE.into(),
    }
}
