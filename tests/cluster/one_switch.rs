//! A switch for the model NICs, whose ports all flows share max-min fairly.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;

use crate::model::Model;

/// In Gb/s, what the link to a host carries from one sender, and from several.
pub type Downlink = fn(usize) -> [u32; 2];

pub const SOUND: Downlink = |_| [100; 2];

/// Hosts of `nics` NICs, each cabled to it.
pub fn cluster(nics: usize, downlink: Downlink) -> Model {
    let model = Model::new(nics);
    let folder = model.lab.path("");
    model.on_login("all", &format!("export MODEL_FABRIC='{}'; nic+=' nics={nics} gbps=100 nap=500'", folder.display()));
    let listener = UnixListener::bind(folder.join("routes")).unwrap();
    std::thread::spawn(move || {
        for mut asker in listener.incoming().map(Result::unwrap) {
            let mut question = String::new();
            BufReader::new(&asker).read_line(&mut question).unwrap();
            let numbers: Vec<usize> = question.split_whitespace().map(|word| word.parse().unwrap()).collect();
            let [host, nic, to_host, to_nic, _] = numbers[..] else { continue };
            let [up, down] = [2 * (8 * host + nic), 2 * (8 * to_host + to_nic) + 1];
            let [alone, crowded] = downlink(to_host);
            let _ = writeln!(asker, "{up} 100 100\n{down} {alone} {crowded}");
        }
    });
    model
}
