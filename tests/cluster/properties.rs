//! What holds of the planner and the judge on any cluster. `scripts/search-clusters` tries many more.

use crate::simulation::truth::search;

/// Prints how the clusters came out, and each that breaks a property in its simplest form.
fn holds(part: u64) {
    let clusters = std::env::var("CLUSTERS").map_or(300, |count| count.parse().unwrap());
    let (counts, breaches) = search((0..clusters).filter(|seed| seed % 2 == part));
    counts.iter().for_each(|(outcome, count)| println!("count\t{outcome}\t{count}"));
    assert!(breaches.is_empty(), "{}", String::from_iter(breaches.iter().map(|it| format!("{it:?}\n"))));
    assert!(counts.contains_key("bad, and fails") && counts.contains_key("healthy, and passes"));
}

#[test]
fn the_properties_hold_for_even_seeds() {
    holds(0);
}

#[test]
fn the_properties_hold_for_odd_seeds() {
    holds(1);
}
