//! What a release promises: saved results open, the protocol is answered, the manual is true, and the packages install.

mod compatibility;
mod exchanges;
mod layers;
mod manual;
mod packages;
#[path = "../support/mod.rs"]
mod support;
