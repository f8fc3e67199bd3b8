//! Each parser that the project wrote, with what is done with its result, for `scripts/fuzz`. None may panic or hang.

use base::hosts;
use cluster::journal;
use cluster::launch::gres;
use cluster::traffic::matrix;
use engine::protocol::frame;
use engine::protocol::message::Message;
use engine::rank::Order;
use fabric::graph::Graph;
use fabric::sources::file::Topology;
use fabric::sources::{lldp, port_errors};
use fabric::tiers::Tiers;
use fabric::{cabling, siblings};
use judge::evidence::Evidence;
use judge::limits::ClusterLimits;
use judge::verdict::Acceptance;
use machine::config_space::ConfigSpace;
use machine::physical::{dcb, mlxlink, module};
use machine::vpd;
use perftest::keys::Key;
use plan::{Layout, units};

use crate::report::json::{self, Head};
use crate::report::{Document, Format, render};

/// Gives `bytes` to the parsers of this name.
pub fn parse(name: &str, bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    match name {
        "topology" => topology(&text),
        "cabling" => drop(cabling::read(bytes)),
        "matrix" => drop(matrix::read(&text)),
        "hosts" => {
            let mut list = hosts::HostList::default();
            _ = list.add(&text).map(|()| hosts::compress(list.hosts().iter().map(String::as_str)));
        }
        "units" => {
            _ = (units::parse_sizes(&text), units::parse_flow_labels(&text), units::parse_duration(&text));
            _ = (units::parse_gbps(&text), units::parse_pci(&text));
        }
        "tools" => {
            _ = (
                lldp::from_lldpcli(&text),
                port_errors::read(&text, &text),
                mlxlink::read(&text),
                gres::of_job(&text, &["n1"]),
            )
        }
        "hardware" => hardware(bytes),
        "wire" => wire(bytes),
        "journal" => _ = journal::read(&text).map(|(evidence, limits)| report(evidence, limits)),
        "result" => _ = json::read::<Acceptance>(&text).map(|it| report(it.body.evidence, it.body.limits)),
        _ => panic!("no parser is called {name}"),
    }
}

fn topology(text: &str) {
    let mut topology = Topology::default();
    if let (Ok(()), Some((_, subnet))) = (topology.add("file", text, hosts::expand), &topology.subnet) {
        let mut graph = Graph::default();
        let switches = subnet.draw(&mut graph);
        let leaves =
            subnet.adapters.keys().filter_map(|port| subnet.switch_port(*port)).map(|(guid, _)| switches[&guid]);
        let tiers = Tiers::of(&graph, leaves);
        _ = (siblings::gaps(&graph, &tiers), siblings::low_links(&graph, &tiers, |_| Some(100.0)));
    }
}

fn hardware(bytes: &[u8]) {
    _ = vpd::serial(bytes);
    let space = ConfigSpace(bytes.into());
    _ = (space.is_upstream_port(), space.device_control(), space.ats_enabled(), space.acs_redirects());
    _ = (lldp::from_frame(bytes), dcb::FlowControl::of(bytes).map(|it| it.lossless_class()));
    _ = module::read(&|page, offset, length| {
        Ok(bytes.iter().copied().skip(usize::from(page % 8) * 128 + usize::from(offset)).take(length.into()).collect())
    });
}

fn wire(bytes: &[u8]) {
    _ = (Key::read(&mut &bytes[..]), frame::read::<Message>(bytes, frame::MAX_FRAME));
    if let Ok(Message::Order(Order::Create(ends))) = serde_json::from_slice(bytes) {
        for end in ends {
            _ = end.spec.check().map(|()| Layout::new(&end.spec, end.role));
        }
    }
}

fn report(evidence: Evidence, limits: ClusterLimits) {
    if evidence.fabric.as_ref().is_some_and(|fabric| !fabric.is_whole()) {
        return;
    }
    let document = Document { head: Head::now::<Acceptance>(), body: judge::judge(evidence, limits) };
    _ = [Format::Table, Format::Csv].map(|format| render(&document, format));
}

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn no_seed_and_no_find_makes_a_parser_panic() {
        let mut inputs = 0;
        for parser in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/inputs")).unwrap().map(Result::unwrap) {
            for input in fs::read_dir(parser.path()).unwrap().map(Result::unwrap) {
                println!("{}", input.path().display());
                super::parse(parser.file_name().to_str().unwrap(), &fs::read(input.path()).unwrap());
                inputs += 1;
            }
        }
        assert!(inputs > 0);
    }

    #[test]
    fn the_seeds_of_control_messages_are_ones_that_this_protocol_takes() {
        use super::{Message, Order, frame};

        let order = serde_json::from_slice(include_bytes!("../fuzz/inputs/wire/order")).unwrap();
        let framed = frame::read(&include_bytes!("../fuzz/inputs/wire/frame")[..], frame::MAX_FRAME).unwrap();
        for message in [order, framed] {
            let Message::Order(Order::Create(ends)) = message else { panic!("{message:?}") };
            ends[0].spec.check().unwrap();
        }
    }
}
