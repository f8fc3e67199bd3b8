//! Nothing is lost: results and journals on a full disk, after a hang-up, and as users save them.

use std::fs;

use nix::sys::signal::Signal;

use crate::model::{MEASURING, Model, of_process};
use crate::support::{BINARY, Lab, Ran, Running, in_project, json_file, run};

/// Its one host refuses at once, so the run ends with a result that is incomplete.
const REFUSED: &str = "accept --hosts n1 --launch 'sh -c \"echo Permission denied\" {host}'";

fn lab() -> Lab {
    let lab = Lab::new();
    for name in ["accept.json", "accept.jsonl"] {
        fs::copy(in_project("tests/fixtures").join(name), lab.path(name)).unwrap();
    }
    lab
}

/// Runs a script that may mount file systems. In it, `$0` is the product.
fn shell(lab: &Lab, script: &str) -> Ran {
    run(lab.program(None, "unshare", "--map-root-user --mount bash -c").args([script, BINARY]))
}

fn default_journals(lab: &Lab) -> usize {
    let names = fs::read_dir(lab.path("")).unwrap().map(|entry| entry.unwrap().file_name());
    names.filter(|name| name.to_string_lossy().starts_with("accept-")).count()
}

#[test]
fn a_full_disk_costs_neither_the_earlier_file_nor_the_other_outputs() {
    let lab = lab();
    // The second file is mounted alone in a read-only folder, as in a container, so it is written in place.
    let script = "set -e; mkdir disk alone; mount -t tmpfs -o size=64k none disk; mount -t tmpfs none alone
                  echo earlier | tee disk/a.json disk/b.json >alone/b.json
                  mount --bind disk/b.json alone/b.json; mount -o remount,ro,bind alone
                  set +e; cat /dev/zero >disk/filler
                  for file in disk/a.json alone/b.json; do
                    $0 report accept.json --out $file --out other.csv >table; echo $? $(cat $file)
                  done
                  echo $(ls -A disk); rm disk/filler
                  $0 report accept.json --out alone/b.json >table; cp alone/b.json .";
    let ran = shell(&lab, script).exits(0).says("cannot write disk/a.json: No space left");
    assert_eq!(ran.stdout, "1 earlier\n1 earlier\na.json b.json filler\n");
    assert!(fs::read_to_string(lab.path("other.csv")).unwrap().contains("model_1"));
    assert_eq!(json_file(lab.path("b.json"))["verdict"], "fail");
}

#[test]
fn a_pipe_gets_the_whole_result_and_a_refused_command_leaves_no_file() {
    let lab = lab();
    shell(&lab, "mkfifo pipe.json; cat pipe.json >copy.json & $0 report accept.json --out pipe.json; wait").exits(0);
    assert_eq!(json_file(lab.path("copy.json"))["verdict"], "fail");
    shell(&lab, "ln -s target.json link.json; $0 accept --out link.json").exits(2).says("no hosts");
    assert!(!lab.path("target.json").exists());
}

#[test]
fn a_full_stdout_is_an_error_and_the_files_are_still_written() {
    let lab = lab();
    let accept = format!("{REFUSED} --out saved.json");
    shell(&lab, "$0 report accept.json >/dev/full").exits(1).says("cannot write to stdout: No space left");
    shell(&lab, "$0 doctor >/dev/full").exits(1).says("cannot write to stdout: No space left");
    for arguments in ["devices", "accept --hosts n1 --dry-run", &accept, "--help", "--version"] {
        shell(&lab, &format!("$0 {arguments} >/dev/full")).exits(3).says("cannot write to stdout: No space left");
    }
    assert_eq!(json_file(lab.path("saved.json"))["verdict"], "incomplete");
}

#[test]
fn a_journal_replaces_nothing_and_a_refused_run_leaves_none() {
    let lab = lab();
    std::os::unix::fs::symlink("new.json", lab.path("link.json")).unwrap();
    for (arguments, cause) in [
        ("--journal accept.jsonl", "accept.jsonl exists"),
        ("--journal accept.jsonl --dry-run", "accept.jsonl exists"),
        ("--journal accept.jsonl --retest accept.jsonl", "accept.jsonl exists"),
        ("--journal accept.jsonl --qps 5000", "--qps"),
        ("--journal new.json --qps 5000", "--qps"),
        ("--journal new.json --out sys/../new.json", "both name"),
        ("--journal new.json --out link.json", "both name"),
    ] {
        lab.run_without_nic(&format!("{REFUSED} {arguments}")).exits(2).says(cause);
    }
    // This is refused only once the run has begun.
    for journal in ["--journal new.json", ""] {
        shell(&lab, &format!("ulimit -n 60; $0 {REFUSED} {journal}")).exits(2).says("open files");
    }
    assert!(!lab.path("new.json").exists() && default_journals(&lab) == 0);
    assert!(
        fs::read(lab.path("accept.jsonl")).unwrap() == fs::read(in_project("tests/fixtures/accept.jsonl")).unwrap()
    );
    lab.run_without_nic(&format!("{REFUSED} --journal /dev/null")).exits(3).says("Permission denied");
}

#[test]
fn the_default_journal_stays_only_if_no_file_holds_the_result() {
    for (arguments, journals) in [
        ("--out result.json", 0),
        ("--format json >result.json", 0),
        ("--out result.json >/dev/full", 0),
        ("", 1),
        ("--out page.html", 1),
        ("--format json | cat", 1),
        ("--out full.json", 1),
        ("--out result.json --journal accept-named.jsonl", 1),
    ] {
        let lab = Lab::new();
        shell(&lab, &format!("set -o pipefail; ln -s /dev/full full.json; $0 {REFUSED} {arguments}")).exits(3);
        assert_eq!(default_journals(&lab), journals, "{arguments}");
    }
}

#[test]
fn a_hang_up_ends_a_run_with_its_result() {
    let model = Model::new(1);
    let soak = format!("--hosts n[1-2] --soak 1h --out result.json {MEASURING}");
    let accept = model.command(&soak);
    // Like a terminal that has closed, this stdout takes nothing more.
    let mut without_stdout = model.lab.program(None, "sh", "-c 'exec \"$@\" >/dev/full' sh env --default-signal=HUP");
    let mut running = Running::start(without_stdout.args(accept.get_args()));
    running.wait_for("soak, round 1");
    running.signal(Signal::SIGHUP);
    running.signal(Signal::SIGHUP);
    running.finish().exits(130);
    let result = json_file(model.lab.path("result.json"));
    assert!(result["error"]["code"] == "interrupted" && result["measurements"].as_array().unwrap().len() >= 4);
    model.leaves_nothing_running();
}

#[test]
fn a_hang_up_interrupts_a_loopback_unless_it_runs_under_nohup() {
    let lab = Lab::new();
    let start = |wrapper: &str| {
        let arguments =
            format!("--default-signal=HUP {wrapper} {BINARY} loopback --test bw --duration 1h --out run.json");
        let mut running = Running::start(&mut lab.program(Some("nap=2000"), "env", &arguments));
        running.wait_for("path ");
        running
    };
    let running = start("");
    running.signal(Signal::SIGHUP);
    running.finish().exits(130);
    assert_eq!(json_file(lab.path("run.json"))["error"]["code"], "interrupted");

    let running = start("nohup");
    let status = of_process(running.pid(), "status");
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:\t")).unwrap();
    assert_eq!(u64::from_str_radix(ignored, 16).unwrap() & 1, 1, "the lowest bit is SIGHUP's");
}

#[test]
fn the_whole_lines_of_a_damaged_journal_are_read() {
    let lab = lab();
    let journal = fs::read_to_string(lab.path("accept.jsonl")).unwrap();
    let lines: Vec<&str> = journal.split_inclusive('\n').collect();
    let (head, rest) = (lines[..40].concat(), lines[41..].concat());
    let report = |pieces: &[&[u8]]| {
        fs::write(lab.path("cut.jsonl"), pieces.concat()).unwrap();
        lab.run_without_nic("report cut.jsonl --format json").json()
    };
    let clean = report(&[head.as_bytes()]);
    let half_a_character = b"{\"host\":{\"name\":\"n1\",\"lost\":\"8 \xc2";
    for tail in [&[0; 4096][..], half_a_character, b"{\"measurement\":{\"sta\0\0\0\0", b"{\"measurement\":{\"sta\r\n"] {
        assert_eq!(report(&[head.as_bytes(), tail]), clean);
    }
    assert_eq!(report(&[head.trim_end().as_bytes(), &[0; 9]]), clean);

    let count = |result: &serde_json::Value| result["measurements"].as_array().unwrap().len();
    let holed = report(&[head.as_bytes(), b"\0\0\0ment\":1}}\n", rest.as_bytes()]);
    assert_eq!(count(&holed) + 1, count(&report(&[journal.as_bytes()])));
    assert_eq!(holed["error"]["message"], "line 41 of the journal was never written");
}

#[test]
fn files_from_windows_read_as_clean_ones_do() {
    let lab = lab();
    let utf16 = |text: &str| {
        format!("\u{feff}{text}").replace('\n', "\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()
    };
    let saved = |name: &str| fs::read_to_string(lab.path(name)).unwrap();
    for (arguments, text, takes_comments) in [
        ("accept --dry-run --hostfile file", "gpu[01-04] slots=8\nspare\n".to_owned(), true),
        ("report accept.json --limits file", "expect-gbps = 400\n".to_owned(), true),
        ("report file", saved("accept.json"), false),
        ("report file", saved("accept.jsonl"), false),
    ] {
        let read = |bytes: &[u8]| {
            fs::write(lab.path("file"), bytes).unwrap();
            let ran = lab.run_without_nic(arguments);
            assert_ne!(ran.code, Some(2), "{arguments}: {}", ran.stderr);
            ran.stdout
        };
        let clean = read(text.as_bytes());
        assert_eq!(read(&utf16(&text)), clean);
        if takes_comments {
            assert_eq!(read(&[b"# c\xf4t\xe9 nord\n", text.as_bytes()].concat()), clean);
        }
    }
    fs::write(lab.path("file"), b"n1\nn\xe92\n").unwrap();
    lab.run_without_nic("accept --dry-run --hostfile file").exits(2).says("line 2");
    fs::write(lab.path("file"), "expect-gbps =\u{a0}400\n").unwrap();
    lab.run_without_nic("report accept.json --limits file").exits(2).says(r"=\u{a0}400");
}
