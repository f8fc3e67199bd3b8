//! The source keeps to the layers of docs/architecture.md.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::in_project;

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

#[test]
fn a_folder_imports_only_from_those_below_it() {
    let page = fs::read_to_string(in_project("docs/architecture.md")).unwrap();
    let layers: Vec<&str> = page.lines().filter_map(|line| line.strip_prefix("| `src/")?.split('`').next()).collect();
    let folders =
        fs::read_dir(in_project("src")).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    for folder in folders {
        let place = layers.iter().position(|layer| folder.ends_with(layer)).expect("the page lists every folder");
        for file in files_in(&folder) {
            let source = fs::read_to_string(&file).unwrap();
            for above in &layers[..place] {
                assert!(!source.contains(&format!("crate::{above}::")), "{} imports from {above}", file.display());
            }
            assert!(layers[place] == "verbs" || !source.contains("rdma_sys"), "{}", file.display());
        }
    }
}
