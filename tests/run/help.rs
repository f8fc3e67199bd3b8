//! What `-h` and `--help` offer.

use crate::support::Lab;

#[test]
fn the_short_help_fits_a_screen_and_has_examples_and_the_long_one_has_its_flags() {
    let lab = Lab::new();
    for command in
        ["server", "client", "loopback", "devices", "copy", "doctor", "check", "accept", "traffic", "report", "compare"]
    {
        let [short, long] =
            ["-h", "--help"].map(|flag| lab.run_without_nic(&format!("{command} {flag}")).exits(0).stdout);
        assert!(short.lines().count() <= 24 && short.contains(&format!("  rdma-gpu-bench {command}")), "{short}");
        assert!(
            short.split([' ', '\n']).filter(|word| word.starts_with("--")).all(|flag| long.contains(flag)),
            "{short}"
        );
    }
}
