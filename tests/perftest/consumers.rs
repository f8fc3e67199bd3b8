//! Each program that scrapes perftest: the flags that it passes, and the rule that it parses by.

use crate::support::{Lab, json_file};
use crate::{both, pair, rows};

const RULE: &str = "---------------------------------------------------------------------------------------";

/// The model's link cannot be read as faster than it is, in Gb/s.
#[track_caller]
fn assert_gigabits(value: f64) {
    assert!(value > 0.0 && value < 420.0, "{value}");
}

fn decimals(line: &str) -> Vec<bool> {
    line.split_whitespace().map(|field| field.contains('.')).collect()
}

#[test]
fn superbench_loopback_takes_the_fourth_of_five_fields() {
    let (_, client) = both(&Lab::new(), "", "ib_write_bw -F --iters=20 -d model_0 -x 0 --report_gbits -a");
    for size in (1..=23).map(|power| (1 << power).to_string()) {
        let mut lines = client.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        assert_gigabits(lines.find(|fields| fields.len() == 5 && fields[0] == size).unwrap()[3].parse().unwrap());
    }
}

#[test]
fn superbench_traffic_tells_the_test_by_bw_and_by_counting_decimals() {
    let lab = Lab::new().under("model-cuda");
    let (_, bandwidth) = both(&lab, "", "ib_write_bw -F -n 50 -d model_0 -s 8388608 -b --use_cuda=0 --report_gbits");
    assert!(bandwidth.says("BW").stdout.lines().any(|line| decimals(line) == [false, false, true, true, true]));
    for program in ["ib_read_lat --use_cuda=0", "ib_send_lat", "ib_write_lat"] {
        let (server, client) = both(&lab, "", &format!("{program} -F -n 50 -d model_0 -s 64 --report_gbits"));
        assert!(
            [&server.stdout, &server.stderr, &client.stdout, &client.stderr].iter().all(|text| !text.contains("BW"))
        );
        assert!(client.stdout.lines().any(|line| decimals(line) == [&[false; 2][..], &[true; 7]].concat()));
    }
}

#[test]
fn azure_takes_the_first_line_with_the_sizes_digits() {
    let lab = Lab::new().under("model-cuda");
    for (size, flags) in [("8388608", "--use_cuda=0 -n 50"), ("1048576", "-D 1 -q 2")] {
        let (_, client) = both(
            &lab,
            "",
            &format!("ib_write_bw -s {size} -x 0 -F --report_gbits --perform_warm_up -d model_0 {flags}"),
        );
        let line = client.stdout.lines().find(|line| line.contains(size)).unwrap();
        assert_gigabits(line.split_whitespace().nth(3).unwrap().parse().unwrap());
    }
}

#[test]
fn the_network_operators_ci_reads_the_servers_log() {
    for (nic, link) in [("roce=1", "Ethernet"), ("", "IB")] {
        let (server, client) = both(&Lab::new(), nic, "ib_write_bw --report_gbits");
        let settings = server.stdout.split_once("RDMA_Write BW Test").unwrap().1.split_once(RULE).unwrap().0;
        assert!(settings.lines().any(|line| line == format!(" Link type       : {link}")), "{settings}");
        assert_eq!((rows(&server)[0].len(), rows(&server)), (5, rows(&client)));
    }
}

#[test]
fn rocms_validation_suite_looks_for_its_words() {
    let lab = Lab::new().under("model-rocm");
    lab.run("", "perftest ib_write_bw --help").exits(0).says("use_rocm_dmabuf");
    let (server, client) =
        both(&lab, "", "ib_write_bw -d model_0 --use_rocm=1 -x 0 --report_gbits -b -F -D 1 -s 65536 -q 2");
    for end in [server, client] {
        let everything = (end.stdout.clone() + &end.stderr).to_lowercase();
        assert!(!everything.contains("error") && !everything.contains("fail"), "{everything}");
        assert!(end.says("bytes of GPU buffer").stdout.lines().any(|line| line.trim_start().starts_with("65536 ")));
    }
}

#[test]
fn nvidias_scripts_read_json_by_the_line_and_a_bare_figure() {
    let lab = Lab::new();
    let by_line = |key: &str| {
        let text = std::fs::read_to_string(lab.path("perftest_out.json")).unwrap();
        let found: Vec<f64> = text
            .lines()
            .filter(|line| line.contains(key))
            .map(|line| line.split([':', ',']).nth(1).unwrap().trim().parse().unwrap())
            .collect();
        assert_eq!(found, [json_file(lab.path("perftest_out.json"))["results"][key].as_f64().unwrap()]);
        found[0]
    };
    let flags = "ib_write_bw --report_gbit -b -q 2 -D 1";
    let (server, client) =
        pair(&lab, "", &format!("{flags} --output=bandwidth"), &format!("{flags} --out_json --report-both"));
    let (bare, table) = (server.exits(0).stdout.trim().parse::<f64>().unwrap(), rows(&client.exits(0)));
    assert!(
        (by_line("BW_average") - bare).abs() < 1e-5 && (table[1][3] + table[2][3] - bare).abs() < 0.02,
        "{table:?}"
    );
    pair(&lab, "", "ib_read_lat", "ib_read_lat --out_json").1.exits(0);
    assert!(by_line("t_avg") >= 4.0);
}
