//! Control exchanges that release 0.1.0 had with itself, and their comparison with this build's.
//!
//! A file of tests/fixtures/exchanges starts with how both ends were run. Each further line is one message.

use serde_json::Value;

use super::in_project;
use super::relay::read_frame;

/// The fields whose values differ from one run to the next. All other values must be the recorded ones.
const VOLATILE: [&[&str]; 4] = [
    // Of the machine and the build.
    &["tool", "boot_id", "host", "cpus", "warnings", "message", "mismatch", "counters"],
    // Random, or chosen by a driver.
    &["psn", "cookie", "queues/number", "keys/address", "keys/keys", "rendezvous/port", "sockets/port"],
    // Warm-up sends as much as it has time for.
    &["posted"],
    // Measured.
    &["seconds", "gbps", "reverse_gbps", "mpps", "line_rate_share", "ceiling_share", "latency_us", "register_us"],
];
/// Measured too, and null unless the machine stalled for a while.
const INTERVALS: &str = "interval";

const OF_THE_SPAN: [&str; 4] =
    ["/row/tuning/span", "/checked/bytes", "/measured/checked_bytes", "/measured/settings/span"];

pub struct Recording {
    /// The model NIC's settings at both ends.
    pub nic: String,
    /// The script of tests/lab that both ends ran under.
    pub under: Option<String>,
    /// The client's.
    pub flags: String,
    lines: Vec<Value>,
    masked: Vec<String>,
}

impl Recording {
    pub fn open(name: &str) -> Self {
        let text = std::fs::read_to_string(in_project(&format!("tests/fixtures/exchanges/{name}.jsonl"))).unwrap();
        let mut lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let head = lines.remove(0);
        let field = |name: &str| head[name].as_str().map(String::from);
        // Over verbs the release kept a small message in one cache line, unless it was given a span.
        let walks = field("flags").is_some_and(|flags| !flags.contains("--span") && !flags.contains("tcp"));
        let masked = OF_THE_SPAN.iter().filter(|_| walks).map(ToString::to_string).collect();
        Self { nic: field("nic").unwrap(), under: field("under"), flags: field("flags").unwrap(), lines, masked }
    }

    /// The values at these JSON pointers into a message must be there, but may differ from the recorded ones.
    pub fn masking(mut self, pointers: &[&str]) -> Self {
        self.masked.extend(pointers.iter().map(ToString::to_string));
        self
    }

    fn mask(&self, message: &Value) -> Value {
        let mut message = message.clone();
        for pointer in &self.masked {
            if let Some(value) = message.pointer_mut(pointer) {
                *value = Value::Null;
            }
        }
        message
    }

    /// `said` holds the bytes that the client and the server sent.
    #[track_caller]
    pub fn assert_repeated_by(&self, said: [Vec<u8>; 2]) {
        for (end, bytes) in ["client", "server"].into_iter().zip(said) {
            let mut frames = bytes.strip_prefix(b"RDMAGPUB").expect("the magic");
            let new = std::iter::from_fn(|| read_frame(&mut frames)).filter(|message| message != "heartbeat");
            let old = self.lines.iter().filter(|line| line["from"] == end).map(|line| line["message"].clone());
            let [old, new] = [old.collect(), new.collect()].map(with_relative_seeds);
            assert_eq!(old.len(), new.len(), "{}: the {end} said {new:#?}", self.flags);
            for (old, new) in old.iter().zip(&new) {
                compare(&self.mask(old), &self.mask(new), &format!("{}: {end}", self.flags));
            }
        }
    }
}

/// The first row's seed is random, and the others follow from it.
fn with_relative_seeds(mut messages: Vec<Value>) -> Vec<Value> {
    let mut first = None;
    for seed in messages.iter_mut().filter_map(|message| message.pointer_mut("/row/seed")) {
        let value = seed.as_u64().unwrap();
        *seed = value.wrapping_sub(*first.get_or_insert(value)).into();
    }
    messages
}

#[track_caller]
fn compare(old: &Value, new: &Value, path: &str) {
    let is_among = |field: &&str| path.contains(&format!("/{field}/")) || path.ends_with(&format!("/{field}"));
    let is_volatile = VOLATILE.concat().iter().any(is_among) && !path.contains("/finish/");
    match (old, new) {
        _ if path.contains(INTERVALS) => {}
        (Value::Object(old), Value::Object(new)) => {
            for (key, value) in old {
                let path = format!("{path}/{key}");
                compare(value, new.get(key).unwrap_or_else(|| panic!("{path} is gone")), &path);
            }
            // The released server refuses a plan with a field that it does not know.
            if (path.contains("/open") || path.contains("/row")) && !path.contains("/offer") {
                assert_eq!(Vec::from_iter(old.keys()), Vec::from_iter(new.keys()), "{path}");
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).for_each(|(old, new)| compare(old, new, path));
        }
        // This build may announce more than the release did.
        (Value::Array(_), Value::Array(_)) if path.ends_with("/capabilities") => {}
        // The release sent writes of up to 236 bytes inline, which is past what fits mlx5's BlueFlame buffer.
        _ if path.ends_with("/measured/settings/inline") && *old == 236 && *new == 220 => {}
        // It sent 28 inline for bandwidth, which suits only mlx5.
        _ if path.ends_with("/measured/settings/inline") && *old == 28 && *new == 0 => {}
        _ if is_volatile => assert_eq!(std::mem::discriminant(old), std::mem::discriminant(new), "{path}"),
        _ => assert_eq!(old, new, "{path}"),
    }
}
