//! The README's commands, the schema, and the links between the pages.

use std::fs;

use crate::support::{Lab, in_project};

#[test]
fn the_readmes_commands_run() {
    let readme = fs::read_to_string(in_project("README.md")).unwrap();
    let blocks = readme.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let lines = blocks.flat_map(str::lines).map(|line| line.split(" #").next().unwrap().trim());
    let (lab, mut server, mut commands) =
        (Lab::new().under("model-rocm").under("model-ccl").with("KFD_MODEL_GPUS", "1"), None, 0);
    for line in lines {
        let Some(arguments) = line.strip_prefix("rdma-gpu-bench ") else {
            let program = line.split(' ').next().unwrap();
            assert!(program == "cargo" || in_project(program).is_file(), "{line}");
            continue;
        };
        commands += 1;
        if arguments == "server" {
            server = Some(lab.server("host=2", ""));
            continue;
        }
        // Every host is this machine. A deep queue outlasts the naps of the model NIC.
        let port = server.as_ref().unwrap().port;
        let arguments = arguments.replace("node2 --launch ssh", "localhost --launch 'env HOST={host} sh -c'");
        let arguments = arguments.replace("before.json", "after.json");
        let arguments =
            arguments.replace("node2", &format!("127.0.0.1 --port {port}")).replace("--min-gbps 360", "--min-gbps 1");
        let short = match arguments.split(' ').next().unwrap() {
            "collective" => "--size 4K --no-diagnosis --force",
            "watch" => "--passive --duration 2s --listen 127.0.0.1:0",
            _ => "--duration 120ms --depth 512",
        };
        let here = format!("'127.0.0.[1-2]' --launch 'env MODEL_HOST={{host}} sh -c' {short}");
        let (nic, tests) = if arguments.starts_with("accept") { ("gbps=100 nap=2000", "--test bw") } else { ("", "") };
        let ran = lab.run(nic, &arguments.replace("'gpu[001-128]'", &format!("{here} {tests}")));
        // An ordinary user's limit on locked memory rightly fails that one check.
        let only_memlock_fails = ran.stdout.contains("fail    memlock") && ran.stdout.contains("checks: 1 fail,");
        ran.exits(if only_memlock_fails { 1 } else { 0 });
    }
    assert!(commands >= 9 && lab.path("run.html").exists() && lab.path("sign-off.html").exists());
}

#[test]
fn the_schema_is_that_of_the_types() {
    let made = Lab::new().run_without_nic("generate schema").exits(0).stdout;
    assert!(
        made == fs::read_to_string(in_project("docs/schema.json")).unwrap(),
        "run: cargo run generate schema >docs/schema.json"
    );
}

#[test]
fn every_link_leads_to_a_file() {
    let pages = fs::read_dir(in_project("docs")).unwrap().map(|entry| entry.unwrap().path());
    for page in pages.chain([in_project("README.md")]).filter(|page| page.extension().is_some_and(|it| it == "md")) {
        for link in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let target = link.split([')', '#']).next().unwrap();
            assert!(page.with_file_name(target).exists(), "{}: {target}", page.display());
        }
    }
}
