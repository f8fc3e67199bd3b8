//! Each requirement on small clusters whose evidence is written by hand, beside the healthy part that looks most like
//! its fault.

mod disturbance;
mod efa;
mod gpu_links;
mod requirements;
mod rings;
