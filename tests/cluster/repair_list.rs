//! The technician's list.

use std::collections::HashMap;
use std::fs;

use rdma_gpu_bench::report::Document;
use rdma_gpu_bench::report::json::{self, Head};

use crate::fat_trees::{Fabric, TWO_TIERS, cluster};
use crate::simulation::Defect;
use crate::simulation::fat_tree::LinkDefect;
use crate::support::Lab;

#[test]
fn a_row_for_each_part_in_the_order_of_the_racks() {
    let mut cluster = cluster(Fabric::InfiniBand, TWO_TIERS, 1, &[(3, LinkDefect::Slow(0.5))]);
    cluster.survey = Box::new(|host, survey| {
        (survey.ports[1].serial, survey.ports[1].slot) = (Some(format!("MT{host}")), Some("7".into()));
    });
    cluster.plant((1, 1), Defect::Cable(0.5));
    cluster.plant((1, 1), Defect::SymbolErrors);
    cluster.plant((8, 1), Defect::Slot(0.5));
    let lab = Lab::new();
    let document = Document { head: Head::now::<judge::verdict::Acceptance>(), body: cluster.accept() };
    fs::write(lab.path("my result.json"), json::write(&document).unwrap()).unwrap();
    fs::write(lab.path("plan.csv"), "host,Rack,note\ngpu00002,R10,<b>a|b</b>\ngpu00009,=R9,\n").unwrap();
    let listed = lab
        .run_without_nic("report 'my result.json' --cabling plan.csv --repair-list l.csv --repair-list l.md")
        .exits(1);

    let rows: Vec<HashMap<String, String>> =
        csv::Reader::from_path(lab.path("l.csv")).unwrap().deserialize().map(Result::unwrap).collect();
    let cells =
        |columns: [&str; 5]| Vec::from_iter(rows.iter().map(|row| columns.map(|column| &*row[column]).join(" ")));
    assert_eq!(
        cells(["rack", "host", "part", "slot", "serial"]),
        ["'=R9 gpu00009 slot 7 MT8", "R10 gpu00002 cable 7 MT1", "  fabric  "]
    );
    for row in &rows {
        let known = ["switch", "port", "seen", "evidence"].iter().chain(if row["host"].is_empty() {
            &["far_end"][..]
        } else {
            &["guid", "pci"]
        });
        assert!(known.into_iter().all(|column| !row[*column].is_empty()) && !row["evidence"].contains(". "), "{row:?}");
        let retest = row["retest"].strip_prefix("rdma-gpu-bench ").unwrap();
        let plan = lab.run_without_nic(&format!("{retest} --dry-run --format json")).exits(0).stdout;
        assert!(plan.contains(&row["host"]) && retest.contains("--hosts") != row["host"].is_empty(), "{retest}");
    }
    let page = fs::read_to_string(lab.path("l.md")).unwrap();
    assert!(page.contains(r"note: \<b\>a\|b\</b\>") && page.contains("- [ ] Replace it.\n"), "{page}");
    lab.run_without_nic("report 'my result.json' --cabling plan.csv --title 'A & B' --out l.html").exits(1);
    let (html, text) = (fs::read_to_string(lab.path("l.html")).unwrap(), listed.stdout);
    assert!(html.contains(">A &amp; B</p>") && html.contains("<h2>Inventory</h2>"), "{html}");
    for row in rows.iter().filter(|row| !row["host"].is_empty()) {
        let (number, host) = (&row["number"], &row["host"]);
        assert!([&page, &text].iter().all(|it| it.contains(&format!("{number}. FAIL {host} "))), "{page}{text}");
        assert!(html.contains(&format!("{number}. <span class=\"badge\">fail</span> {host} ")), "{html}");
    }
    lab.run_without_nic("report 'my result.json' --repair-list l.txt").exits(2).says(".md, .csv");
}
