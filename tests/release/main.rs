//! What a release promises: saved results open, another protocol is refused, the manual is true, and the packages install.

mod layers;
mod manual;
mod packages;
mod protocol;
mod saved_results;
#[path = "../support/mod.rs"]
mod support;
